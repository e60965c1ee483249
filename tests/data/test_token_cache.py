import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptlab.data import token_cache
from gptlab.errors import GptlabError


def test_jobs_that_start_together_build_once():
    builds, start = [], threading.Barrier(4)

    def build_entry(directory):
        builds.append(directory)
        time.sleep(0.1)
        (directory / "file").write_text("whole")

    def run_job(_):
        start.wait()
        return (
            token_cache.get_or_build_entry("test", "together", build_entry)[0] / "file"
        ).read_text()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_job, range(4))) == ["whole"] * 4
    assert len(builds) == 1


def test_a_killed_build_leaves_nothing_that_is_used():
    script = (
        "import os; from gptlab.data.token_cache import get_or_build_entry\n"
        "get_or_build_entry('test', 'killed', "
        "lambda f: [(f / 'half').touch(), os.kill(os.getpid(), 9)])"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    directory, value = token_cache.get_or_build_entry("test", "killed", lambda _: "rebuilt")
    assert value == "rebuilt"
    assert not (directory / "half").exists()


def test_a_full_disk_is_reported_and_the_partial_entry_removed(monkeypatch, tmp_path):
    def build_entry(directory):
        (directory / "half").touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("GPTLAB_CACHE_DIR", str(tmp_path))
    with pytest.raises(GptlabError, match=r"No space left.*GPTLAB_CACHE_DIR"):
        token_cache.get_or_build_entry("test", "full", build_entry)
    assert list(tmp_path.rglob("half")) == []


def test_changed_code_does_not_use_old_entries(monkeypatch):
    token_cache.get_or_build_entry("test", "code", lambda _: "old")
    assert token_cache.get_or_build_entry("test", "code", lambda _: "new")[1] == "old"
    monkeypatch.setattr(token_cache, "_compute_code_digest", lambda: "edited")
    assert token_cache.get_or_build_entry("test", "code", lambda _: "new")[1] == "new"


def test_a_large_file_is_read_again_only_when_touched(save_file, monkeypatch):
    reads = []
    monkeypatch.setattr(token_cache, "ALWAYS_HASHED_BYTES", 0)
    path = save_file("before")
    first = token_cache.compute_content_digest([path])
    monkeypatch.setattr(
        token_cache, "compute_file_digest", lambda file: reads.append(file) or "other"
    )
    assert (token_cache.compute_content_digest([path]), reads) == (first, [])
    os.utime(save_file("after!"), (0, 0))
    assert token_cache.compute_content_digest([path]) != first
