"""Fixtures that the tests of faults and of clusters share."""

import functools
import shutil
import subprocess
from contextlib import chdir

import pytest
from faults.process_control import disarm_trap, finish_command, read_outcome, write_text


@pytest.fixture(autouse=True)
def in_a_directory_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text(tmp_path)
    yield
    disarm_trap()


@pytest.fixture
def disk(tmp_path):
    """A real file system of 16 MB."""
    directory = tmp_path / "disk"
    directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", directory]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs Linux and root")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture
def short_samples():
    """Overrides the shared fixture: these tests compare samples with those of other processes."""


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """What a command leaves if nothing disturbs it."""

    @functools.cache
    def run_uninterrupted(*arguments):
        directory = tmp_path_factory.mktemp("uninterrupted")
        write_text(directory)
        with chdir(directory):
            finish_command(*arguments, "out=out")
        return read_outcome(directory / "out")

    return run_uninterrupted
