"""Run directories as earlier releases wrote them. They are never regenerated.

format_2 is from 0.2.0 on Python 3.11 and torch 2.13. Its `*_finished` directories hold the metrics
of the interrupted runs' commands, run to the end by that release.
"""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from commands import list_runs, read_result, read_table

from gptlab.store.metrics import MetricsFile, Row

LINE = "First Citizen:\nBefore we proceed any further, hear me speak.\n"


@pytest.fixture
def sweep(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "sweep")


def test_it_is_reported_on(gptlab, sweep, no_figures):
    recorded = read_table(sweep / "summary.csv")
    gptlab("report", sweep)
    for before, now in zip(recorded, read_table(sweep / "summary.csv"), strict=True):
        assert [now[key] for key in ("arm", "n", "verdict")] == [
            before[key] for key in ("arm", "n", "verdict")
        ]
        assert float(now["mean"]) == pytest.approx(float(before["mean"]))
    assert gptlab("report", list_runs(sweep)[0]).err == ""
    assert (list_runs(sweep)[0] / "report.html").exists()


def test_it_is_scored_and_sampled_from(gptlab, sweep):
    Path("line.txt").write_text(LINE)
    metrics = json.loads(
        gptlab("evaluate", list_runs(sweep)[0], "--text", "line.txt", "--json").out
    )
    assert metrics["val_loss"] == pytest.approx(2.791470, abs=1e-5)
    flags = ["--prompt", "ROMEO:", "--max-tokens", 12, "--temperature", 0, "--checkpoint", "best"]
    assert gptlab("sample", list_runs(sweep)[0], *flags).out == "ROMEO:\nThe t he t \n"


def test_its_validation_loss_is_reproduced(gptlab, sweep, corpora):
    metrics = json.loads(gptlab("evaluate", list_runs(sweep)[-1], "--json").out)
    assert metrics["val_loss"] == pytest.approx(
        read_result(list_runs(sweep)[-1])["val_loss"], abs=1e-5
    )


def copy_runs(name, stored_directory, output_directory):
    """Copy a fixture, and replace `stored_directory` in its data paths with `output_directory`."""
    shutil.copytree(Path(__file__).with_name(name), output_directory, dirs_exist_ok=True)
    for path in output_directory.rglob("config.yaml"):
        path.write_text(path.read_text().replace(stored_directory, str(output_directory)))
    for path in output_directory.rglob("*.ckpt"):
        content = torch.load(path)
        if (data := content["config"]["data"])["path"]:
            data["path"] = data["path"].replace(stored_directory, str(output_directory))
        torch.save(content, path)


@pytest.fixture
def custom_data_runs(gptlab, tmp_path):
    sys.modules.pop("own_layer", None)
    copy_runs("format_1_own_data", "/corpora", tmp_path)


@pytest.mark.parametrize("run", ["text", "lines"])
def test_custom_data_is_scored_on_the_split_that_made_the_run(gptlab, custom_data_runs, run):
    metrics = json.loads(gptlab("evaluate", run, "--trust-code", "--json").out)
    assert metrics["val_tokens"] == read_result(run)["val_tokens"]
    assert metrics["val_loss"] == pytest.approx(read_result(run)["val_loss"], abs=1e-5)
    gptlab("train", "--config-path", run, "out=again")
    assert read_result("again")["data_hash"] == read_result(run)["data_hash"]


def test_an_edit_to_its_custom_class_is_noticed(gptlab, custom_data_runs):
    Path("own_layer.py").write_text(Path("own_layer.py").read_text().replace("2 *", "3 *"))
    assert "own_layer.py" in gptlab("evaluate", "text", "--trust-code", status=2).err


def test_an_interrupted_run_continues(gptlab, custom_data_runs):
    command = [*shlex.split(read_result("interrupted")["command"])[3:], "out=interrupted"]
    assert "data.split was hash and is now spread" in gptlab("train", *command, status=2).err
    gptlab("train", *command, "data.split=hash", "accept_code_change=true")
    assert read_result("interrupted")["val_loss"] == pytest.approx(
        read_result("lines")["val_loss"], abs=1e-5
    )
    assert len(read_table("interrupted/metrics.csv")) == 5


@pytest.fixture
def format_2(gptlab, tmp_path):
    sys.modules.pop("custom_layer", None)
    copy_runs("format_2", "/tmp/corpora", tmp_path)


def get_arguments(run):
    return [*shlex.split(read_result(run)["command"])[3:], f"out={run}"]


def test_a_format_2_comparison_is_reported_scored_and_sampled(gptlab, format_2, no_figures):
    recorded = read_table("comparison/summary.csv")
    gptlab("report", "comparison")
    for before, now in zip(recorded, read_table("comparison/summary.csv"), strict=True):
        assert (now["arm"], now["n"]) == (before["arm"], before["n"])
        assert float(now["mean"]) == pytest.approx(float(before["mean"]))
    run = list_runs("comparison")[0]
    metrics = json.loads(gptlab("evaluate", run, "--json").out)
    assert metrics["val_loss"] == pytest.approx(read_result(run)["val_loss"], abs=1e-5)
    assert len(gptlab("sample", run, "--prompt", "the", "--max-tokens", 9).out) == 13


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_format_2_run_continues_to_the_losses_of_its_release(gptlab, format_2, optimizer):
    run = f"{optimizer}_interrupted"
    assert "accept_code_change=true" in gptlab("train", *get_arguments(run), status=2).err
    gptlab("train", *get_arguments(run), "accept_code_change=true")
    assert read_result(run)["code_changes"][0]["step"] == 21
    expected_rows = read_table(f"{optimizer}_finished/metrics.csv")
    for row, expected in zip(read_table(f"{run}/metrics.csv"), expected_rows, strict=True):
        for key in ("step", "lr", "train_loss", "val_loss"):
            assert float(row[key] or 0) == pytest.approx(float(expected[key] or 0), abs=1e-4)


def test_a_format_2_custom_class_opens_until_it_is_edited(gptlab, format_2):
    metrics = json.loads(gptlab("evaluate", "custom", "--trust-code", "--json").out)
    assert metrics["val_loss"] == pytest.approx(read_result("custom")["val_loss"], abs=1e-5)
    Path("custom_layer.py").write_text(Path("custom_layer.py").read_text().replace("2.0", "3.0"))
    assert "custom_layer.py:OPTIONS" in gptlab("evaluate", "custom", "--trust-code", status=2).err


def test_a_pydoc_run_of_another_python_opens_and_refusals_name_the_cause(gptlab, format_2):
    assert gptlab("sample", "pydoc", "--prompt", "The").out.startswith("The")
    assert gptlab("report", "pydoc").err == ""
    assert Path("pydoc/report.html").exists()
    assert "between Python versions" in gptlab("evaluate", "pydoc", status=2).err
    Path("line.txt").write_text("The class of an object.")
    assert "over 22 tokens" in gptlab("evaluate", "pydoc", "--text", "line.txt").out
    error = gptlab("train", *get_arguments("pydoc"), status=2).err
    assert "started on Python 3.11.7" in error and "between Python versions" in error


def test_a_later_format_is_refused(gptlab, sweep):
    path = list_runs(sweep)[0] / "result.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    assert "upgrade gptlab" in gptlab("report", sweep, status=2).err


def test_a_row_that_was_cut_short_is_not_read(tmp_path):
    metrics = MetricsFile(tmp_path / "metrics.csv")
    metrics.truncate_to_step(0)
    rows = [Row(step, 8 * step, 0.5, 2.0, None, 0.1, 1.0) for step in range(1, 100)]
    for row in rows:
        metrics.append_row(row)
    with metrics.path.open("a") as file:
        file.write("100,800,0.")
    assert (metrics.read_rows(), metrics.read_last_row()) == (rows, rows[-1])
    metrics.truncate_to_step(3)
    assert metrics.read_rows() == rows[:3]
