import os
from pathlib import Path

import pytest
from faults.fixtures import in_a_directory_with_text, uninterrupted  # noqa: F401
from faults.process_control import TESTS


@pytest.fixture
def tests_on_python_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS), prepend=os.pathsep)


@pytest.fixture
def install_slurm(monkeypatch, tmp_path):
    """Replaces each SLURM command with a shell script, which is empty unless it is given."""

    def write_scripts(**scripts):
        Path("bin").mkdir()
        for name in ("sbatch", "scancel", "sinfo", "squeue", "srun"):
            Path("bin", name).write_text(f"#!/bin/sh\n{scripts.get(name, '')}\n")
            Path("bin", name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    return write_scripts
