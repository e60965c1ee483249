import json
from dataclasses import replace

import pytest
from commands import mark_slow
from tracking.directories import OFFLINE, append_training_rows, make_run, make_sweep
from wandb_reader import read_offline_runs

from gptlab.errors import GptlabError
from gptlab.tracking.client import Tracker, publish_directory
from gptlab.tracking.curves import ROWS_PER_UPDATE, read_next_rows


def track_runs(*runs, logger=OFFLINE):
    with Tracker(logger) as tracker:
        for run in runs:
            tracker.follow_run(run)
            tracker.release_run(run)


def track_sweep(sweep):
    with Tracker(OFFLINE) as tracker:
        for job in sweep.read_record().jobs:
            tracker.follow_run(sweep.get_run_directory(job), "sweep-1", job.format_arm_label())
            tracker.release_run(sweep.get_run_directory(job))
        tracker.summarise_sweep(sweep)


def test_a_run_has_its_config_curves_and_samples_and_no_path(tmp_path, capfd):
    data = {"tokenizer_name": str(tmp_path / "my files/tokenizer")}
    run = make_run(tmp_path / "run", data=data, model={"name": "own", "table": [str(tmp_path)]})
    track_runs(run)

    [seen] = read_offline_runs(run.path)
    assert (seen.id, seen.project, seen.exit_code) == ("id-run", "tests", 0)
    assert (seen.config["seed"], seen.config["data"]["block_size"]) == (1, 16)
    assert seen.get_curve("train_loss", "_step") == [(10, 3), (20, 1.5), (30, 1)]
    assert seen.get_curve("by_tokens/val_loss", "tokens") == [(1280, 2)]
    assert seen.get_curve("by_seconds/val_loss", "seconds") == [(5, 2)]
    assert (seen.summary["status"], seen.summary["val_loss"]) == ("finished", 1.5)
    assert seen.read_table("samples") == [{"sample": "emma"}, {"sample": "zorblax"}]
    assert '"/' not in seen.text and str(tmp_path) not in seen.text and "my files" not in seen.text
    kinds = {json.loads(line)["type"] for line in seen.text.splitlines()}
    assert kinds == {"header", "run", "telemetry", "metric", "summary", "history", "files", "exit"}
    assert list((seen.directory / "files").rglob("*.*")) == [seen.get_file("samples")]
    line = f"W&B: recorded offline (as asked). To upload: wandb sync {run.path}/wandb/offline-run-*"
    assert capfd.readouterr() == (line + "\n", "")


def test_wandb_mode_disabled_records_nothing_unless_overridden(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    run = make_run(tmp_path / "run")
    before = set(run.path.rglob("*"))
    track_runs(run, logger=replace(OFFLINE, mode="auto"))
    assert set(run.path.rglob("*")) == before
    assert "nothing was recorded" in capfd.readouterr().out
    track_runs(run, logger=replace(OFFLINE, mode="offline"))
    assert len(read_offline_runs(run.path)) == 1


def test_each_run_ends_with_its_status_and_a_damaged_one_is_reported(tmp_path, capsys):
    damaged = make_run(tmp_path / "damaged")
    (damaged.path / "result.json").write_text("{")
    others = [make_run(tmp_path / s, s) for s in ("diverged", "failed", "interrupted", "running")]
    track_runs(damaged, *others, others[0])

    runs = read_offline_runs(tmp_path)
    ends = [(run.summary["status"], run.exit_code) for run in runs]
    assert ends == [("diverged", 1), ("failed", 1), ("interrupted", 130), ("failed", 1)]
    assert not any(str(tmp_path) in run.text for run in runs)
    [line] = capsys.readouterr().out.splitlines()
    assert "result.json is damaged" in line and "--wandb" in line


def test_a_long_curve_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("gptlab.tracking.curves.ROWS_PER_UPDATE", 2)
    run = make_run(tmp_path / "run")
    pieces = [[row.step for row in read_next_rows(run, step)] for step in (0, 21, 31)]
    assert pieces == [[10, 20], [30], []]


@pytest.mark.parametrize("steps", [60, mark_slow(10 * ROWS_PER_UPDATE + 10)])
@pytest.mark.slow
def test_a_resumed_run_has_one_whole_curve(tmp_path, steps):
    run = make_run(tmp_path / "run", "interrupted")
    (run.path / "summary.csv").write_text("arm,n\nall,1\n")  # a single run has no summary run
    publish_directory(run.path)
    assert [seen.id for seen in read_offline_runs(run.path)] == ["id-run"]
    run.metrics.truncate_to_step(20)
    with Tracker(OFFLINE) as tracker:
        tracker.follow_run(run)
        append_training_rows(run, steps, "finished")
        tracker.release_run(run)

    [seen] = read_offline_runs(run.path)
    assert [step for step, _ in seen.get_curve("lr")] == list(range(10, steps + 1, 10))
    assert seen.exit_code == 0


@pytest.mark.slow
def test_a_continued_sweep_publishes_only_what_is_new(tmp_path, capsys):
    sweep = make_sweep(tmp_path)
    record = sweep.read_record()
    sweep.write_record(replace(record, jobs=record.jobs[:2]))
    track_sweep(sweep)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.wandb")}
    sweep.write_record(record)
    track_sweep(sweep)

    *jobs, summary = read_offline_runs(tmp_path)
    assert len(before) == 3
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert [(run.config["arm"], run.config["seed"]) for run in jobs] == [
        (f"model.norm={norm}", seed) for norm in ("rmsnorm", "layernorm") for seed in (1, 2)
    ]
    assert {run.group for run in [*jobs, summary]} == {"sweep-1"}
    assert summary.read_table("verdict") == [
        {"arm": "model.norm=rmsnorm", "n": 2, "delta": None, "verdict": "baseline"},
        {"arm": "model.norm=layernorm", "n": 2, "delta": -0.5, "verdict": "better"},
    ]
    assert summary.get_file("figure").read_bytes() == (tmp_path / "report.png").read_bytes()
    patterns = f"{tmp_path}/*/wandb/offline-run-* {tmp_path}/wandb/offline-run-*"
    assert capsys.readouterr().out.endswith(f"wandb sync {patterns}\n")


def test_publishing_a_sweep_afterwards_keeps_arms_apart_and_their_paths_out(tmp_path):
    paths = [str(tmp_path / name / "corpus.txt") for name in "ab"]
    sweep = make_sweep(tmp_path / "sweep", "data.path", paths, seeds=[1])
    publish_directory(sweep.path)

    first, second, summary = runs = read_offline_runs(sweep.path)
    assert first.config["arm"] != second.config["arm"]
    assert [row["arm"] for row in summary.read_table("verdict")] == [
        r.config["arm"] for r in runs[:2]
    ]
    assert summary.get_file("figure") is None
    assert {(run.project, run.group) for run in runs} == {("gptlab", "sweep-1")}
    assert not any(str(tmp_path) in run.text for run in runs)


def test_publishing_needs_a_run_that_has_ended(tmp_path):
    for directory in (tmp_path / "missing", make_run(tmp_path / "run", "running").path):
        with pytest.raises(GptlabError, match="no run that has ended"):
            publish_directory(directory)
