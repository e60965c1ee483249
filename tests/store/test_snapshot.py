"""Imports and reads under a snapshot, while the files on disk have other content."""

import importlib
import inspect
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from gptlab.errors import GptlabError
from gptlab.store.snapshot import Snapshot, to_snapshot_name


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project/layers").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.syspath_prepend(tmp_path / "project")
    yield
    for name in ("layers", "layers.gain"):
        sys.modules.pop(name, None)


def test_two_snapshots_of_one_module_load_in_one_process_and_the_original_returns():
    Path("layers/gain.py").write_text("VALUE = 0\n")
    original = importlib.import_module("layers.gain")
    for value in (1, 2):
        source = f"VALUE = {value}\ndef get_value():\n    return {value}\n"
        with Snapshot({"layers/gain.py": source.encode()}).activate():
            from layers import gain

            assert (gain.VALUE, gain.__file__) == (value, original.__file__)
            assert f"return {value}" in inspect.getsource(gain.get_value)
    assert importlib.import_module("layers.gain") is original


def test_a_deleted_module_is_imported_and_a_library_is_not_shadowed(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path("late").absolute())])
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    with Snapshot({"deleted_helper.py": b"VALUE = 3", "late/colorsys.py": b""}).activate():
        assert importlib.import_module("deleted_helper").VALUE == 3
        assert hasattr(importlib.import_module("colorsys"), "rgb_to_hsv")
    assert "deleted_helper" not in sys.modules


def test_an_edited_file_is_read_from_the_snapshot_or_not_at_all():
    np.save("table.npy", [1.5])
    snapshot = Snapshot({"table.npy": Path("table.npy").read_bytes(), "scale.txt": b"2\n"})
    np.save("table.npy", [9.0])
    Path("scale.txt").write_text("9\n")
    with snapshot.activate():
        assert np.load("table.npy").tolist() == [1.5]
        assert Path("scale.txt").absolute().read_text() == "2\n"
        with pytest.raises(GptlabError, match=r"scale\.txt differs"):
            os.open("scale.txt", os.O_RDONLY)
    assert Path("scale.txt").read_text() == "9\n"


def test_a_stored_snapshot_stays_inside_its_directory_and_replaces_the_earlier_one():
    Snapshot({"earlier.py": b"0"}).write_directory(Path("source"))
    snapshot = Snapshot({"../shared/helper.py": b"1", "layers/gain.py": b"2"})
    snapshot.write_directory(Path("source"))
    assert Snapshot.from_directory(Path("source")) == snapshot
    assert sorted(path.name for path in Path().iterdir()) == ["layers", "source"]


def test_a_snapshot_of_gptlabs_checkout_leaves_gptlab_imported():
    package = importlib.import_module("gptlab.conf")
    with Snapshot({to_snapshot_name(package.__file__): b""}).activate():
        assert importlib.import_module("gptlab.errors").GptlabError is GptlabError
