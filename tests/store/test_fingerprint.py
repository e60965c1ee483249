"""Which edits of a user's code count as a change."""

import hashlib

import pytest

from gptlab.store.fingerprint import (
    PACKAGE,
    find_edited_code,
    hash_custom_code,
    hash_package_code,
)

CONFIG = {"activation": {"_target_": "edited_ideas.Used"}}
CODE = '''
"""Ideas."""
import math
from edited_helpers import gain as factor

SCALE = 2
TABLE = {}

def register(function):
    TABLE["f"] = function

@register
def registered():
    return 1

class Base:
    offset = 1

class Used(Base):
    def forward(self, x):
        """Scales."""
        return SCALE * factor() * x * math.pi  # a comment

class Other:
    value = 1

if __name__ == "__main__":
    print(Other())
'''
HELPERS = "def gain():\n    return 3\n\ndef spare():\n    return 4\n"


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("a comment", "another", []),
        ("Scales.", "Multiplies.", []),
        ('"""Ideas."""', "import json", []),
        ("SCALE * factor()", "(SCALE   * factor())", []),
        ("value = 1", "value = 2", []),
        ("print(Other())", "print(1)", []),
        ("return 4", "return 5", []),
        ("math.pi", "math.e", ["edited_ideas.py:Used"]),
        ("offset = 1", "offset = 2", ["edited_ideas.py:Base"]),
        ("SCALE = 2", "SCALE = 3", ["edited_ideas.py:SCALE"]),
        ("SCALE = 2", "SCALE = 2\nUNUSED = 1", []),
        ("SCALE = 2", "SCALE = 2\nSEEDED = torch.manual_seed(1)", ["edited_ideas.py"]),
        ("class Other:", "@torch.no_grad()\ndef aside(): pass\nclass Other:", []),
        ("return 1", "return 2", ["edited_ideas.py"]),
        ("return 3", "return 5", ["edited_helpers.py:gain"]),
        ("gain as factor", "spare as factor", ["edited_ideas.py:factor"]),
    ],
)
def test_only_what_the_class_can_do_counts(tmp_path, monkeypatch, old, new, changed):
    files = {tmp_path / "edited_ideas.py": CODE, tmp_path / "edited_helpers.py": HELPERS}
    for path, text in files.items():
        path.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    before = hash_custom_code(CONFIG)
    assert old in CODE + HELPERS
    for path, text in files.items():
        path.write_text(text.replace(old, new))
    assert find_edited_code(before, CONFIG) == changed


def test_the_fingerprint_covers_training_code_but_not_launchers_or_display():
    included = [
        "models/gpt.py",
        "training/step.py",
        "data/sampler.py",
        "execution/job.py",
        "seeds.py",
    ]
    excluded = ["execution/launchers/local.py", "execution/display.py", "reporting/page.py"]
    assert all((PACKAGE / name).exists() for name in excluded)
    assert [n for n in included + excluded if f"gptlab/{n}" in hash_package_code()] == included


# What `ast.unparse` prints for one statement: on Python 3.11 and 3.15, and on 3.12.1 and 3.13.0.
F_STRING_SPELLINGS = ["""Used = f"{d['a']:>{w}} {x!r}\"""", "Used = f'{d['a']:>{w}} {x!r}'"]


def test_f_strings_hash_alike_on_every_python_and_match_stored_hashes(tmp_path, monkeypatch):
    (tmp_path / "edited_ideas.py").write_text(F_STRING_SPELLINGS[0])
    monkeypatch.syspath_prepend(tmp_path)
    key = "edited_ideas.py:Used"
    hashes = [hashlib.sha256(text.encode()).hexdigest()[:16] for text in F_STRING_SPELLINGS]
    assert hash_custom_code(CONFIG)[key] == hashes[1]
    assert [find_edited_code({key: stored}, CONFIG) for stored in hashes] == [[], []]
    (tmp_path / "edited_ideas.py").write_text(F_STRING_SPELLINGS[0].replace("'a'", "'b'"))
    assert [find_edited_code({key: stored}, CONFIG) for stored in hashes] == [[key], [key]]


def test_the_cached_package_hashes_follow_an_edit(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("gptlab.store.fingerprint.PACKAGE", tmp_path)
    hashes = []
    for source in ("SEED = 1", "SEED = 1", "SEED = 2", "SEED = 1  # a comment"):
        (tmp_path / "seeds.py").write_text(source)
        hashes.append(hash_package_code.__wrapped__()["gptlab/seeds.py"])
    assert [value == hashes[0] for value in hashes] == [True, True, False, True]
