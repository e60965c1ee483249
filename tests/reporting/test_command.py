"""gptlab report, from its arguments to its files and what it prints."""

import json
import subprocess
import sys
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from analysis.synthetic_runs import (
    BASE,
    LAYER,
    LOWER,
    NEAR,
    RMS,
    make_arm,
    read_csv,
    write_run,
    write_sweep,
)
from matplotlib.image import imread

from gptlab import api
from gptlab.errors import GptlabError
from gptlab.report import main
from gptlab.store.sweep import CompareRecord

FILES = {"runs.csv", "summary.csv", "report.html", "report.png", "verdict.json"}


@pytest.fixture
def sweep(tmp_path):
    return write_sweep(tmp_path / "sweep", make_arm(BASE, RMS), make_arm(LOWER, LAYER))


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_a_sweep_gets_its_files_and_a_verdict(sweep, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    main([str(sweep)])
    *lines, last = capsys.readouterr().out.splitlines()
    assert "model.norm=layernorm is better than model.norm=rmsnorm" in " ".join(lines)
    assert "bigram scores 2.4819" in " ".join(" ".join(lines).split())
    assert max(map(len, lines)) <= 80
    assert last == f"Report: {sweep / 'report.html'}"
    assert list_names(sweep) >= FILES
    header = (sweep / "summary.csv").read_text().splitlines()[0]
    assert header.startswith("arm,n,mean,delta,ci_low,ci_high,verdict,")
    assert len(read_csv(sweep / "runs.csv")) == 10
    assert imread(sweep / "report.png").std() > 0


@pytest.mark.usefixtures("no_drawing")
def test_a_long_label_keeps_its_value_whole(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    arms = (
        make_arm(BASE, {"model.activation": "gelu"}),
        make_arm(LOWER, {"model.activation": "my.LongSnakeLayer"}),
    )
    main([str(write_sweep(tmp_path, *arms))])
    assert "my.LongSnakeLayer" in [line.strip() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize("columns", [None, "200", "70"])
def test_the_tables_fit_100_columns_and_lose_nothing(tmp_path, capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns) if columns else monkeypatch.delenv("COLUMNS", False)
    keys = {"optim.lr": 0.0503, "optim.weight_decay": 0.125, "optim.embedding_lr_factor": 7.5}
    arms = [
        make_arm(
            losses, {"model.activation": "my_model.GatedActivation"} | norm | keys, flops=flops
        )
        for losses, norm, flops in ((BASE, RMS, 1e9), (LOWER, LAYER, 2e9))
    ]
    chosen = {jobs[0][0].format_arm_label(without=keys): list(keys.values()) for jobs in arms}
    axes = [{"key": key} for key in keys]
    plan = CompareRecord(margin=0.01, pairs="baseline", first_seed=1, axes=axes, chosen=chosen)
    main([str(write_sweep(tmp_path, *arms, compare=plan, tuning_seeds=[1]))])
    tables = capsys.readouterr().out.partition("Delta is")[0].partition("\narm ")[2]
    assert max(map(len, tables.splitlines())) <= min(100, int(columns or 100))
    cells = {*keys, "0.0503", "0.125", "7.5", "baseline", "42.4K", "2B", "4.7", "unequal", "cost,"}
    assert cells | {"model.norm=layernorm"} <= set(tables.split())


@pytest.mark.usefixtures("no_drawing")
@pytest.mark.parametrize(("losses", "settled"), [(LOWER, True), (NEAR, False), ([None], False)])
def test_json_prints_only_the_typed_rows_of_the_summary(tmp_path, capsys, losses, settled):
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(losses, LAYER))
    main([str(tmp_path), "--json"])
    printed = capsys.readouterr()
    record = json.loads(printed.out)
    assert record == json.loads((tmp_path / "verdict.json").read_text())
    assert "Report: " in printed.err
    assert record["settled"] is settled
    assert (record["trained_runs"], record["reused_runs"]) == (5 if None in losses else 10, 0)
    as_text = [{k: "" if v is None else str(v) for k, v in row.items()} for row in record["arms"]]
    assert as_text == read_csv(tmp_path / "summary.csv")
    baseline = record["arms"][0]
    assert (baseline["n"], baseline["mean"], baseline["ci_low"]) == (5, pytest.approx(2.1306), None)


def test_users_text_stays_text(tmp_path, capsys):
    labels = ["=1+1", "[red]$\\x$[/b]\x1b[2J", "@sum"]
    arms = [
        make_arm([x - n for x in BASE], {"optim.lr": -n}, name) for n, name in enumerate(labels)
    ]
    main([str(write_sweep(tmp_path, *arms))])
    printed = capsys.readouterr().out
    assert "[red]$\\x$[/b]\\x1b[2J" in printed
    assert "\x1b" not in printed
    summary, runs = read_csv(tmp_path / "summary.csv"), read_csv(tmp_path / "runs.csv")
    assert summary[0]["arm"] == runs[0]["arm"] == "'=1+1 optim.lr=0"
    assert summary[2]["arm"].startswith("'@sum")
    assert float(summary[2]["delta"]) == pytest.approx(float(runs[-1]["optim.lr"]))


@pytest.mark.parametrize("outcome", [None, "running", "diverged"])
def test_a_sweep_with_nothing_finished_still_has_a_report(tmp_path, capsys, outcome):
    arms = [
        make_arm([outcome] * 3, norm | {"optim.lr": lr}) for norm in (RMS, LAYER) for lr in (1, 2)
    ]
    main([str(write_sweep(tmp_path, *arms, best_of="optim.lr"))])
    assert "No verdict" in capsys.readouterr().out
    assert [row["verdict"] for row in read_csv(tmp_path / "summary.csv")] == ["baseline", ""]


@pytest.mark.usefixtures("no_drawing")
def test_several_directories_go_under_outputs(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main([str(sweep), str(write_run(tmp_path / "run", 2.1, seed=6))])
    (directory,) = (tmp_path / "outputs").iterdir()
    assert [row["n"] for row in read_csv(directory / "summary.csv")] == ["6", "5"]
    assert not list_names(sweep) & FILES


@pytest.mark.usefixtures("no_drawing")
def test_out_is_refused_unless_it_is_ours(sweep, tmp_path, capsys):
    for _ in range(2):
        main([str(sweep), "--out", str(tmp_path / "ours")])
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main([str(sweep), "--out", str(tmp_path)])
    assert "is not a gptlab report" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_text() == "mine"


@pytest.mark.usefixtures("no_drawing")
def test_wandb_publishes_each_directory_with_its_own_summary(sweep, tmp_path, monkeypatch):
    published = {}
    client = SimpleNamespace(
        publish_directory=lambda f: published.update({f: read_csv(f / "summary.csv")})
    )
    monkeypatch.setitem(sys.modules, "gptlab.tracking.client", client)
    run = write_run(tmp_path / "run", 2.1, seed=6)
    main([str(sweep), str(run), "--out", str(tmp_path / "both"), "--wandb"])
    assert {directory: len(rows) for directory, rows in published.items()} == {sweep: 2, run: 1}


def test_a_run_whose_model_cannot_be_opened_gets_a_note(tmp_path, capsys, monkeypatch):
    def refuse_inspection(run, trust_code):
        raise GptlabError(f"trust_code is {trust_code}")

    inspection = SimpleNamespace(inspect_run=refuse_inspection)
    monkeypatch.setitem(sys.modules, "gptlab.inference.inspection", inspection)
    main([str(write_run(tmp_path, 2.1)), "--trust-code"])
    printed = capsys.readouterr()
    assert "trust_code is True" in printed.err
    assert "Validation loss 2.1000" in printed.out
    assert list_names(tmp_path) >= FILES


@pytest.mark.parametrize(("name", "message"), [("no", "does not exist"), (".", "not a run or")])
def test_a_wrong_directory_is_reported_before_the_slow_imports(tmp_path, name, message):
    command = [sys.executable, "-X", "importtime", "-m", "gptlab.report", str(tmp_path / name)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert message in done.stderr.splitlines()[-1]
    assert not any(slow in done.stderr for slow in ("numpy", "matplotlib", "torch"))


@pytest.mark.usefixtures("no_drawing")
def test_a_moved_project_is_judged_on_its_test_split(gptlab, tmp_path, monkeypatch):
    random = Random(0)
    train, validation, test = ("".join(random.choices("abc de\n", k=n)) for n in (3000, 300, 300))
    (tmp_path / "old/corpus").mkdir(parents=True)
    for name, text in {"train": train, "validation": validation, "test": test}.items():
        (tmp_path / f"old/corpus/{name}.txt").write_text(text)
    (tmp_path / "old/seen.txt").write_text(train[500:1000])
    monkeypatch.chdir(tmp_path / "old")
    overrides = "model=bigram data=text data.path=corpus trainer.max_steps=2 compile=false out=run"
    gptlab("train", *overrides.split())
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new"))

    assert "Kneser-Ney" in gptlab("report", "run").out
    [row] = json.loads(gptlab("report", "run", "--split", "test", "--json").out)["arms"]
    assert row["mean"] == pytest.approx(api.load("run").score(test).loss)
    assert (row["text"], row["flags"]) == ("test", "")
    assert float(read_csv(Path("run/summary.csv"))[0]["mean"]) != pytest.approx(row["mean"])
    [row] = json.loads(gptlab("report", "run", "--text", "seen.txt", "--json").out)["arms"]
    assert row["flags"] == "leaked"
