"""Which files are trained on, validated on and skipped."""

import json
import shutil

import pytest
from commands import TINY, make_prose, read_result

from gptlab.config.command_line import escape_override
from gptlab.data.corpus import load_corpus, load_scored_text
from gptlab.errors import GptlabError

PNG = b"\x89PNG\r\n\x1a\n" + bytes(4000)
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.fixture
def save_named_files(save_file, tmp_path):
    """Write files that each contain their own name, and return their directory."""

    def write_files(*names):
        for name in names:
            save_file(f"{name}\n", f"set/{name}")
        return tmp_path / "set"

    return write_files


@pytest.mark.parametrize(
    ("train", "validation", "skipped"),
    [
        (["x.train.txt"], ["x.valid.txt"], ["x.test.txt", "vocab.txt", "README", "load.py"]),
        (["train-1-a3.txt", "train-2-f0.txt"], ["dev-1-9c.txt"], ["test-1-77.txt"]),
        (["train/test pilot.txt"], ["val/a.txt"], ["test/train robbery.txt"]),
        (["de/storyTrain.txt", "en/train.txt"], ["en/validation.txt"], ["de/storyTest.txt"]),
        (["corpus.txt"], ["valid.txt"], ["test.txt"]),
        (["train/a.py"], ["valid/b.py"], ["test/c.py"]),
    ],
)
def test_named_splits_are_used_as_named(train, validation, skipped, save_named_files, load_splits):
    directory = save_named_files(*train, *validation, *skipped)
    assert load_splits("lines", directory) == [train, validation]
    assert load_splits("text", directory / "**") == [
        "".join(f"{name}\n" for name in names) for names in (train, validation)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["README.md", "model.py", "test/data.txt", "test/test_model.py", "train.py"],
        ["dev/tool.py", "setup.py", "test/a.py", "train/loop.py"],
        ["a test of faith.txt", "contest.txt", "the last train.txt"],
        ["part2.txt", "part9.txt", "part10.txt"],
    ],
)
def test_other_names_are_no_splits(names, save_named_files, load_splits):
    text = "".join(load_splits("text", save_named_files(*names), split="tail"))
    assert text.splitlines() == names


def test_the_test_split_is_never_the_validation_split(save_file, load_splits, tmp_path):
    save_file("a\nb\n", "set/train.txt")
    save_file("secret\n", "set/test.txt")
    assert sorted(load_splits("lines", tmp_path / "set")) == [["a"], ["b"]]
    save_file("c\n", "set/valid.txt")
    other = save_file("d\n", "other.txt")
    assert load_splits("lines", tmp_path / "set", val_path=other) == [["a", "b"], ["d"]]
    assert load_splits("lines", other, val_path=tmp_path / "set") == [["d"], ["c"]]
    with pytest.raises(GptlabError, match="has no train split"):
        load_splits("lines", tmp_path / "set/{test,valid}.txt")


def test_files_that_are_not_the_corpus_are_skipped_and_listed(
    save_named_files, save_file, data_config
):
    directory = save_named_files(
        "LICENSE-MIT", "Readme.md", "license_plates.txt", "names.txt", "get.py"
    )
    save_file(PNG, "set/logo.png")
    corpus = load_corpus(data_config("lines", directory))
    assert corpus.documents == 2
    assert sorted(map(tuple, corpus.notes)) == [
        ("read", "license_plates.txt, names.txt"),
        ("skipped", "LICENSE-MIT, Readme.md (metadata)"),
        ("skipped", "get.py (source code)"),
        ("skipped", "logo.png (binary)"),
    ]


def test_a_readme_is_not_the_corpus_of_a_directory_of_images(save_file, load_splits, tmp_path):
    save_file(make_prose(50), "README.md")
    save_file(PNG, "a.png")
    with pytest.raises(GptlabError, match=r"a\.png seems to be a png file"):
        load_splits("text", tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.parquet", "a.zip", "a.jsonl.gz"])
def test_a_git_lfs_pointer_is_refused(name, save_file, load_splits, tmp_path):
    save_file(make_prose(50), "b.txt")
    save_file(LFS_POINTER, name)
    with pytest.raises(GptlabError, match=f"{name} is a Git LFS pointer: run `git lfs pull`"):
        load_splits("text", tmp_path)


def test_the_legacy_reader_reads_every_file_in_lexical_order(save_named_files, load_splits):
    names = ["README", "part10.txt", "part2.txt", "test.txt", "train.txt"]
    text = "".join(load_splits("text", save_named_files(*names), split="tail", reader="legacy"))
    assert text.splitlines() == names


def test_a_brace_glob_is_one_value():
    assert escape_override("data.path=a/*.{c,py},b") == "data.path='a/*.{c,py}','b'"


@pytest.mark.parametrize("kind", ["text", "lines"])
def test_the_leaked_share_is_that_of_the_scored_text(kind, save_file, data_config):
    seen, unseen = ("".join(f"{word} {n:03}\n" for n in range(100)) for word in ("old", "new"))
    config = data_config(kind, save_file(seen * 3), val_path=save_file("x\ny\n", "val.txt"))
    for text, expected in ((seen, 1), (unseen, 0), (unseen * 3 + seen, 0.25)):
        scored = load_scored_text(config, save_file(text, "scored.txt"), load_corpus(config))
        assert scored.overlap_share == pytest.approx(expected, abs=0.002)


def test_a_moved_project_scores_its_splits(gptlab, save_file, tmp_path):
    texts = {name: make_prose(300, seed=seed) for seed, name in enumerate(["train", "dev", "test"])}
    for name, text in texts.items():
        save_file(text, f"old/set/{name}.txt")
    gptlab("train", *TINY[1:], "data=text", "data.path=old/set/*.{txt,md}", "out=old/run")
    shutil.move("old", "new")

    def evaluate_run(*flags):
        return json.loads(gptlab("evaluate", "new/run", "--json", *flags).out)

    assert evaluate_run()["val_loss"] == pytest.approx(read_result("new/run")["val_loss"])
    test = evaluate_run("--split", "test")
    assert test == evaluate_run("--text", "new/set/test.txt")
    assert test["val_tokens"] == len(texts["test"]) - 1 and "leaked" not in test
    assert evaluate_run("--text", "new/set/train.txt")["leaked"] == 1
    assert "leaked: 100.0%" in gptlab("evaluate", "new/run", "--text", "new/set/train.txt").out
    gptlab("train", "--config-path", "new/run", "out=again")
    assert read_result("again")["data_hash"] == read_result("new/run")["data_hash"]

    unknown = save_file("é" + texts["test"] * 200 + "漢", "unknown.txt")
    assert "lacks 'é', '漢'" in gptlab("evaluate", "new/run", "--text", unknown, status=2).err
    (tmp_path / "new/set/test.txt").unlink()
    assert "no test split" in gptlab("evaluate", "new/run", "--split", "test", status=2).err
