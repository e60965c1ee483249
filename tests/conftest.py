"""What every test shares: a private cache, a silent W&B, and the corpora where they are at hand."""

import importlib
import os
import re
import signal
import sys
from multiprocessing import forkserver
from pathlib import Path

import pytest
from hydra._internal.hydra import Hydra
from hypothesis import settings

from gptlab.config.sampling import Sampling

settings.register_profile("gptlab", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("gptlab")

sys.path.append(str(Path(sys.prefix, "oracles")))  # where `make test` puts transformers
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ["GPTLAB_DATA_DIR"] = str(Path(os.environ.get("GPTLAB_DATA_DIR", "data")).absolute())


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GPTLAB_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def extended_preload():
    set_preload = forkserver.set_forkserver_preload
    forkserver.set_forkserver_preload = lambda names, **_: set_preload([*names, "server_preload"])


@pytest.fixture(scope="session")
def corpora():
    """Skips the test unless both public corpora are on disk; tests never download them."""
    directory = Path(os.environ["GPTLAB_DATA_DIR"])
    for name in ("tinyshakespeare.txt", "names.txt"):
        if not (directory / name).exists():
            pytest.skip(f"{name} is not in {directory}: set GPTLAB_DATA_DIR")
    return directory


@pytest.fixture
def no_figures(monkeypatch):
    """For sweeps in this process whose figures nobody opens: drawing costs as much as a job."""
    monkeypatch.setattr("gptlab.reporting.report.write_figures", lambda *arguments: None)


@pytest.fixture
def short_samples(monkeypatch):
    """Limits the text samples of runs in this process, which take a third of a tiny run's time."""

    def create_sampling(**settings):
        is_text = settings["num_samples"] == 1
        return Sampling(**settings | {"max_tokens": 8} if is_text else settings)

    monkeypatch.setattr("gptlab.execution.results.Sampling", create_sampling)


@pytest.fixture
def single_composition(monkeypatch):
    """Hydra composes every config twice, first only to read `hydra.mode`: skip that if unset."""
    get_mode = Hydra.get_mode

    def get_mode_if_set(hydra, config_name, overrides):
        schemes = {source.scheme() for source in hydra.config_loader.get_sources()}
        is_custom = config_name != "config" or "file" in schemes
        may_be_set = is_custom or any(re.search("hydra|experiment", each) for each in overrides)
        return get_mode(hydra, config_name, overrides) if may_be_set else None

    monkeypatch.setattr(Hydra, "get_mode", get_mode_if_set)


@pytest.fixture
def gptlab(capsys, tmp_path, monkeypatch, short_samples, single_composition):
    """Calls a command's `main` in this process, from an empty directory. Returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def call_command(command, *arguments, status=0):
        capsys.readouterr()
        try:
            importlib.import_module(f"gptlab.{command}").main(list(map(str, arguments)))
            code = 0
        except SystemExit as exit:
            code = exit.code
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        printed = capsys.readouterr()
        assert code == status, printed.out + printed.err
        return printed

    return call_command
