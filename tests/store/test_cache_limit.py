"""The cache's limit and its command."""

import os
import subprocess
import sys

import pytest

from gptlab.data.token_cache import get_or_build_entry
from gptlab.store import disk_cache


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "_held", set())
    return tmp_path / "cache"


def make_entry(key):
    return get_or_build_entry(
        "test", key, lambda directory: (directory / "file").write_bytes(bytes(10**5))
    )[0]


def fill_entry(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(10**5))
    return path


def test_the_least_recently_used_go_first(directory, monkeypatch):
    step = fill_entry(directory / "steps" / ("a" * 64) / "step.so").parent
    made = [make_entry("a"), step, make_entry("b"), make_entry("c")]
    for age, path in enumerate(made):
        os.utime(path, (age, age))
    make_entry("a")
    disk_cache._held.clear()  # as if that run had ended
    monkeypatch.setenv("GPTLAB_CACHE_GB", "0.00035")
    assert [path.exists() for path in [make_entry("d"), *made]] == [True, True, False, False, True]

    monkeypatch.setenv("GPTLAB_CACHE_GB", "0")
    assert make_entry("e").exists()
    assert len(disk_cache.list_entries()) == 2


def test_clearing_spares_what_is_in_use_and_what_is_not_ours(directory, gptlab):
    theirs = ["notes.txt", "data/train/a.txt", f"data/{'0' * 32}/a", "steps/1/a", "compiled/en/a"]
    theirs = [fill_entry(directory / name) for name in theirs]
    disk_cache.hold_compiler_cache()
    used, idle = make_entry("used"), make_entry("idle")
    killed = fill_entry(idle.with_suffix(".partial") / "half")
    disk_cache._held.clear()
    script = "from gptlab.store.disk_cache import *; "
    script += f"hold_entry(Path({str(used)!r})); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", script], **pipes) as run:
        run.stdout.readline()
        assert "0.3 MB in 3 entries, 1 in use" in gptlab("cache").out
        assert "removed           0.2 MB" in gptlab("cache", "--clear").out
        assert [path.exists() for path in (used, idle, killed)] == [True, False, False]
        run.kill()
    gptlab("cache", "--clear")
    assert list((directory / "data").glob("test-*")) == []
    assert all(path.exists() for path in theirs)


def test_the_compilers_cache_is_one_entry(directory, gptlab):
    disk_cache.hold_compiler_cache()
    graph = fill_entry(directory / "compiled/fxgraph/a")
    assert "0.1 MB in 1 entry, 1 in use" in gptlab("cache", "--clear").out
    disk_cache._held.clear()
    gptlab("cache", "--clear")
    assert not graph.exists()


def test_a_bad_limit_is_named(directory, gptlab, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE_GB", "lots")
    assert "a number of gigabytes, or inf" in gptlab("cache", status=2).err
    monkeypatch.setenv("GPTLAB_CACHE_GB", "inf")
    assert "of inf GB" in gptlab("cache").out


def test_an_entry_held_through_a_link_is_in_use(directory, tmp_path):
    library = directory / "steps" / ("0" * 64)
    library.mkdir(parents=True)
    (tmp_path / "link").symlink_to(library.parent)
    disk_cache.hold_entry(tmp_path / "link" / library.name)
    disk_cache.trim_cache(0)
    assert library.exists()
