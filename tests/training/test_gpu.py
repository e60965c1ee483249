import json

import pytest
import torch
import yaml
from commands import TINY, list_runs, read_result, run_command
from configs import list_options
from stopping import stop_after_step

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
CUDA = "trainer.accelerator=cuda"


@pytest.mark.parametrize("model", list_options("model"))
def test_each_architecture_steps_scores_and_samples(gptlab, model):
    gptlab("train", f"model={model}", "data=pydoc", "trainer.max_steps=2", CUDA, "out=run")
    assert read_result("run")["hardware"]["device"] == torch.cuda.get_device_name(0)
    on_cpu = json.loads(gptlab("evaluate", "run", "--device", "cpu", "--json").out)
    assert on_cpu["val_loss"] == pytest.approx(read_result("run")["val_loss"], abs=1e-2)
    assert gptlab("sample", "run", "--device", "cuda", "--prompt", "The").out.startswith("The")


@pytest.mark.parametrize(
    "change", ["trainer.precision=auto", "trainer.precision=16-mixed", "compile=true"]
)
def test_fast_paths_learn_what_float32_does(gptlab, tmp_path, change):
    gptlab("train", *TINY, CUDA, "trainer.precision=32-true", "out=plain")
    gptlab("train", *TINY, CUDA, change, "out=fast")
    assert read_result("fast")["val_loss"] == pytest.approx(
        read_result("plain")["val_loss"], abs=0.1
    )
    if change.endswith("auto") and torch.cuda.get_device_capability()[0] >= 8:
        config = yaml.safe_load((tmp_path / "fast/config.yaml").read_text())
        assert config["trainer"]["precision"] == "bf16-mixed"


@pytest.mark.parametrize(
    "change",
    [
        ["model.dropout=0.2", "model.attention_dropout=0.2"],
        ["model.ngram_rows=[500,500]", "model.ngram_dropout=0.3", "trainer.gradient_clip_val=0.1"],
        ["model=lstm", "model.dropout=0.2", "optim=adamw"],
        ["data=lines", "data.path=numbers.txt", "data.batch_size=4"],
        ["trainer.precision=auto"],
        ["data.batch_size=256"],  # over 3,072 tokens, an embedding's gradient takes other kernels
    ],
    ids=["dropout", "ngrams", "lstm", "lines", "autocast", "large batch"],
)
def test_a_graph_trains_as_its_kernels_do_one_by_one(gptlab, monkeypatch, tmp_path, change):
    (tmp_path / "numbers.txt").write_text("\n".join(str(n**3) for n in range(300)))
    base = [*TINY, CUDA, "trainer.precision=32-true", *change]
    gptlab("train", *base, "out=replayed")
    assert read_result("replayed")["declined"] == {}
    monkeypatch.setattr("gptlab.backends.selection.is_eligible", lambda *_: False)
    gptlab("train", *base, "out=launched")
    assert read_result("replayed")["val_loss"] == pytest.approx(
        read_result("launched")["val_loss"], abs=1e-3
    )


@pytest.mark.parametrize("compile", ["false", "true"])
@pytest.mark.parametrize(
    "change", ["trainer.accumulate_grad_batches=2", "model.activation=torch.nn.GELU"]
)
def test_accumulated_steps_and_own_layers_learn_what_the_cpu_does(gptlab, change, compile):
    base = [*TINY, "optim=adamw", "model.activation=gelu", "trainer.precision=32-true"]
    gptlab("train", *base, "trainer.accelerator=cpu", "out=cpu")
    gptlab("train", *base, CUDA, change, f"compile={compile}", "out=gpu")
    assert read_result("gpu")["val_loss"] == pytest.approx(read_result("cpu")["val_loss"], abs=1e-3)


def test_more_devices_than_cards_are_refused(tmp_path):
    cards = torch.cuda.device_count()
    asked = [f"trainer.devices={cards + 1}", f"data.batch_size={cards + 1}", f"out={tmp_path}"]
    assert f"use trainer.devices={cards}" in run_command("train", *TINY, *asked, status=2).stderr


@pytest.mark.parametrize("optim", list_options("optim"))
def test_resuming(gptlab, monkeypatch, optim):
    base = [*TINY, CUDA, f"optim={optim}", "model.dropout=0.1", "trainer.precision=32-true"]
    gptlab("train", *base, "out=straight")
    stop_after_step(monkeypatch, 7)
    gptlab("train", *base, "out=resumed", status=130)
    gptlab("train", *base, "out=resumed")
    assert read_result("resumed")["val_loss"] == pytest.approx(
        read_result("straight")["val_loss"], abs=1e-3
    )


def test_a_sweep_shares_the_cards(tmp_path):
    devices = "1,2" if torch.cuda.device_count() > 1 else "1"
    run_command(
        "train", "-m", *TINY, CUDA, f"trainer.devices={devices}", "seed=1,2,3", f"out={tmp_path}"
    )
    assert {read_result(folder)["status"] for folder in list_runs(tmp_path)} == {"finished"}
