"""gptlab installed as users install it, with nothing from the checkout in reach."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import TINY

ROOT = Path(__file__).parent.parent
UV = Path(sys.executable).with_name("uv")


def call_command(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_compares_and_samples_in_an_empty_directory(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call_command("git", "clone", ROOT, "clone", cwd=tmp_path)
        call_command(UV, "build", "--out-dir", "dist", "clone", cwd=tmp_path)
        (package,) = tmp_path.glob("dist/*.whl")
    call_command(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    constraints = ROOT / "constraints.txt"
    call_command(UV, "pip", "install", "--python", "env", "-c", constraints, package, cwd=tmp_path)

    empty, gptlab = tmp_path / "empty", tmp_path / "env/bin/gptlab"
    empty.mkdir()
    assert call_command(gptlab, "train", *TINY, "out=run", cwd=empty).stderr == ""
    assert call_command(gptlab, "sample", "run", "--prompt", "The", cwd=empty).stdout.startswith(
        "The"
    )
    settings = ["optim.lr=0.01", "compare.max_seeds=3", "compare.margin=1", "out=sweep"]
    compared = call_command(gptlab, "compare", *TINY, "model.bias=false,true", *settings, cwd=empty)
    assert "verdict" in compared.stdout and compared.stderr == ""
    assert (empty / "sweep/report.html").exists()


def test_make_refuses_an_old_python_in_one_line(tmp_path):
    python = tmp_path / "python"
    script = "import sys; sys.version_info = (3, 14, 0); exec(sys.argv[2])"
    python.write_text(f"#!{sys.executable}\n{script}\n")
    python.chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "demo", f"PYTHON={python}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "needs Python 3.15" in line
    assert not (tmp_path / ".venv").exists()
