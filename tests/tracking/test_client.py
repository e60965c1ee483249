import importlib.util
import subprocess
import sys
from importlib import resources

import pytest
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tracking.directories import append_training_rows, make_run

from gptlab.config.parsing import parse_value
from gptlab.config.schema import LoggerConfig
from gptlab.errors import GptlabError
from gptlab.tracking.client import Tracker
from gptlab.tracking.tensorboard_views import TensorBoardView


def load_logger_preset(name):
    text = resources.files("gptlab.conf").joinpath(f"logger/{name}.yaml").read_text()
    values = OmegaConf.to_container(OmegaConf.create(text), resolve=True)
    return parse_value(LoggerConfig, values, "logger")


def test_the_client_imports_no_large_library():
    code = "import sys, gptlab.tracking.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"wandb", "torch", "pandas", "tensorboard"} & set(modules)


@pytest.mark.parametrize("name", ["none", "wandb", "tensorboard"])
def test_a_tracker_with_no_runs_prints_nothing(name, capfd):
    with Tracker(load_logger_preset(name)):
        pass
    assert capfd.readouterr() == ("", "")


def test_no_logger_writes_nothing(tmp_path):
    run = make_run(tmp_path / "run")
    before = set(tmp_path.rglob("*"))
    with Tracker(load_logger_preset("none")) as tracker:
        tracker.follow_run(run)
        tracker.release_run(run)
    assert set(tmp_path.rglob("*")) == before


def test_a_missing_extra_is_named(monkeypatch):
    logger = load_logger_preset("tensorboard")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(GptlabError, match=r"gptlab\[tensorboard\]"):
        Tracker(logger)


@pytest.mark.slow
def test_tensorboard_shows_a_resumed_run_whole(tmp_path, capfd):
    run = make_run(tmp_path / "run", "interrupted", steps=20)
    earlier_view = TensorBoardView(run)
    assert earlier_view.publish_updates()
    earlier_view.close()
    with Tracker(load_logger_preset("tensorboard")) as tracker:
        tracker.follow_run(run)
        append_training_rows(run, 40, "finished")
        tracker.release_run(run)

    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    losses = events.Scalars("train_loss")
    assert [event.step for event in losses] == [10, 20, 30, 40]
    assert losses[-1].wall_time - losses[0].wall_time == pytest.approx(7.5)
    by_tokens = events.Scalars("by_tokens/val_loss")
    assert [(event.step, event.value) for event in by_tokens] == [(1280, 2), (2560, 1)]
    assert b"zorblax" in events.Tensors("samples/text_summary")[0].tensor_proto.string_val[0]
    assert capfd.readouterr() == (f"TensorBoard: tensorboard --logdir {run.path}\n", "")
