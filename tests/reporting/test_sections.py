"""Provisional losses, comparable seconds, source diffs and the cached per-token differences."""

import re

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, RMS, make_arm, write_run, write_sweep

from gptlab.reporting.charts import make_curves_chart
from gptlab.reporting.gain import compute_gain
from gptlab.reporting.report import write_verdict
from gptlab.reporting.source_diff import MAX_LINES, compute_source_diffs
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import CompareRecord


def test_a_comparison_that_ends_during_tuning_shows_provisional_losses(tmp_path, capsys):
    trials = [(RMS, 0.01, [2.3]), (RMS, 0.03, [2.2]), (RMS, 0.1, [2.0, "diverged"])]
    trials += [(LAYER, 0.01, [2.25]), (LAYER, 0.03, ["interrupted"])]
    arms = [make_arm(losses, norm | {"optim.lr": lr}) for norm, lr, losses in trials]
    axes = [{"key": "optim.lr"}]
    plan = CompareRecord(margin=0.01, pairs="baseline", first_seed=3, axes=axes, chosen={})
    report = write_verdict([write_sweep(tmp_path, *arms, compare=plan, tuning_seeds=[1, 2])])
    rows = [(row["provisional"], row["optim.lr"], row["mean"]) for row in report.record["arms"]]
    assert rows == [(2.2, 0.03, None), (2.25, 0.01, None)]
    assert not report.record["settled"]
    report.print_verdict()
    printed = capsys.readouterr().out
    assert printed.index("provisional") < printed.index("2.2000") < printed.index("no interval")
    assert "95%" not in printed
    report.render_files()
    texts = re.findall(r"<!-- (.*?) -->", (tmp_path / "report.svg").read_text())
    assert {"provisional: tuning runs", "learning rate", "0.03", "0.1"} <= set(texts)


@pytest.mark.parametrize(("half_width", "settled"), [(0.05, True), (0.001, False)])
def test_an_interval_beyond_half_width_is_not_settled(tmp_path, half_width, settled):
    settings = {"margin": 0.01, "pairs": "baseline", "first_seed": 1, "half_width": half_width}
    plan = CompareRecord(axes=[], chosen={}, **settings)
    arms = make_arm(BASE, RMS, reused_from="earlier"), make_arm(LOWER[:4], LAYER)
    report = write_verdict([write_sweep(tmp_path, *arms, compare=plan)])
    record = report.record
    assert (record["arms"][1]["verdict"], record["settled"]) == ("better", settled)
    assert (record["trained_runs"], record["reused_runs"]) == (4, 5)
    assert ("did not reach compare.half_width=0.001" in report.sections[0].headline) != settled


def make_timed_arm(losses, norm, timings):
    """Return an arm whose seeds have these `(device, group_size, seconds)`."""
    return [
        job
        for seed, (loss, (device, size, seconds)) in enumerate(zip(losses, timings, strict=False))
        for job in make_arm(
            [loss],
            norm,
            first_seed=seed,
            hardware={"device": device, "load": 0.1 * seed}
            | ({"group_size": size} if size else {}),
            train_seconds=seconds,
        )
    ]


@pytest.mark.parametrize(
    ("timings", "expected", "note"),
    [
        ([("cpu", 1, 6), ("cpu", None, 8)], [4, 7], None),
        ([("cpu", 1, 6), ("cpu", 16, 1)], [4, 6], "have in common"),
        ([("cpu", 16, 1), ("cpu", 16, 1)], [None, None], "are omitted"),
        ([("cuda", 1, 1), ("cuda", 1, 1)], [None, None], "are omitted"),
    ],
)
def test_seconds_come_from_one_hardware_and_group_size(tmp_path, timings, expected, note):
    baseline = make_timed_arm(BASE, RMS, [("cpu", None, 3), ("cpu", None, 5)])
    report = write_verdict([write_sweep(tmp_path, baseline, make_timed_arm(LOWER, LAYER, timings))])
    assert [row["train_seconds"] for row in report.record["arms"]] == expected
    notes = [line for line in report.notes if line.startswith("Seconds")]
    assert [note in line for line in notes] == [True] * bool(note)
    assert ("seconds" in make_curves_chart(report.sections[0])["axes"]) == (note is None)


def write_source(run_directory, files):
    for name, content in files.items():
        (run_directory / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (run_directory / "source" / name).write_bytes(content)


def test_arms_with_the_same_edit_share_a_diff(tmp_path):
    old = {"a.py": b"x = 1\n", "table.bin": b"\0\1", "same.py": b"y = 1\n"}
    new = old | {"a.py": b"x = 2\n", "table.bin": b"\0\2", "lib/b.py": b"z = 3\n"}
    sources = {"base": old, "first": new, "second": new, "unedited": old}
    sources["long"] = old | {"a.py": b"\n" * 2 * MAX_LINES}
    arms = [make_arm([2.0], name=name) for name in sources]
    write_sweep(tmp_path, *arms)
    for [(entry, *_)] in arms:
        write_source(tmp_path / entry.folder, sources[entry.name])
    shared, long = compute_source_diffs(write_verdict([tmp_path]).verdict.comparisons[0])
    assert shared.labels == ["first", "second"]
    assert shared.lines == (
        *("--- a/a.py", "+++ b/a.py", "@@ -1 +1 @@", "-x = 1", "+x = 2"),
        *("--- a/lib/b.py", "+++ b/lib/b.py", "@@ -0,0 +1 @@", "+z = 3"),
        "Files a/table.bin and b/table.bin differ",
    )
    assert len(long.lines) == MAX_LINES + 1 and "more lines" in long.lines[-1]


def test_a_run_that_kept_no_source_gets_no_diff(tmp_path):
    runs = [write_run(tmp_path / norm, 2.0, settings={"model.norm": norm}) for norm in "ab"]
    write_source(runs[1], {"a.py": b"x = 1\n"})
    [comparison] = write_verdict(runs, out=tmp_path / "report").verdict.comparisons
    assert compute_source_diffs(comparison) == []


def test_differences_are_computed_once_for_identical_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE_DIR", str(tmp_path / "cache"))

    def get_source_directory(name, **fields):
        arms = make_arm(BASE, RMS), make_arm(LOWER, LAYER, **fields)
        sweep = write_sweep(tmp_path / name, *arms)
        for result in sweep.glob("*/result.json"):
            checkpoint = RunDirectory(result.parent).get_checkpoint_path()
            checkpoint.parent.mkdir()
            checkpoint.touch()
        verdict = write_verdict([sweep]).verdict
        return compute_gain(verdict, lambda pairs: {"in": pairs[0][0].parent.name})["in"]

    assert get_source_directory("first") == "first"
    assert get_source_directory("repeated") == "first"
    assert get_source_directory("edited", code_fingerprint="c0de0002") == "edited"
