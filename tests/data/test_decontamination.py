"""The validation text stands for the corpus, and was not trained on."""

import random

import pytest
from commands import make_prose
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data.corpus import load_corpus
from gptlab.data.decontamination import PassageIndex


def list_windows(text):
    return {text[at : at + 100] for at in range(len(text) - 99)}


def remove_overlap_naively(text, validation):
    """The oracle: every character that lies in a validation window goes."""
    held = list_windows(validation)
    starts = [at for at in range(len(text)) if text[at : at + 100] in held]
    covered = {index for at in starts for index in range(at, at + 100)}
    return "".join(character for at, character in enumerate(text) if at not in covered)


@given(st.randoms(use_true_random=True), st.integers(1, 700))
def test_exactly_the_passages_of_100_characters_are_found(draw, chunk):
    validation = "".join(draw.choices("abé𝄞", k=600))
    pieces = []
    for _ in range(6):
        start, size = draw.randrange(600), draw.choice([49, 98, 99, 100, 101, 150, 400])
        pieces += [validation[start : start + size], "x" * draw.choice([0, 1, 7, 230])]
    text = "".join(pieces)

    def make_chunks(whole):
        return [whole[at : at + chunk] for at in range(0, len(whole), chunk)]

    assert "".join(
        PassageIndex(make_chunks(validation)).remove_passages(make_chunks(text))
    ) == remove_overlap_naively(text, validation)


@pytest.mark.parametrize("split", ["spread", "tail"])
def test_a_copied_file_does_not_leak(save_file, load_splits, data_config, tmp_path, split):
    for number, seed in enumerate([0, 1, 2, 3, 3]):
        save_file(make_prose(3000 + 400 * (number == 0), seed=seed), f"{number}.txt")
    train, validation = load_splits("text", tmp_path, split=split)
    assert not list_windows(train) & list_windows(validation)
    assert 0.02 < load_corpus(data_config("text", tmp_path, split=split)).overlap_share < 0.12


def test_a_validation_file_cut_from_the_training_file_does_not_leak(save_file, load_splits):
    text = make_prose(2000)
    validation = text[3000:4000]
    train, _ = load_splits("text", save_file(text), val_path=save_file(validation, "val.txt"))
    assert train == text[:3000] + text[4000:]


def test_a_removal_does_not_create_a_validation_passage(save_file, load_splits):
    first, second = make_prose(40, seed=1)[:120], make_prose(40, seed=2)[:120]
    text = make_prose(500) + first[:60] + second + first[60:]
    train, validation = load_splits(
        "text", save_file(text), val_path=save_file(f"{first}#{second}", "val.txt")
    )
    assert not list_windows(train) & list_windows(validation)


def test_validation_lines_and_their_passages_leave_a_list(save_file, load_splits):
    passage = make_prose(60, ["la", "da", "hey"])
    lines = [f"name {number}" for number in range(200)]
    train = save_file("\n".join([*lines, f"A{passage}B"]))
    kept, _ = load_splits(
        "lines", train, val_path=save_file(f"name 3\nname 4\nC{passage}D", "val.txt")
    )
    assert kept == [*lines[:3], *lines[5:], "AB"]


def test_lines_from_one_template_are_refused_and_not_cut(gptlab, save_file):
    template = make_prose(40, ["answer", "the", "question", "briefly"])[:105].replace("\n", " ")
    lines = [f"{template} {number} {number**50}" for number in range(300, 600)]
    listed = ["data=lines", f"data.path={save_file(chr(10).join(lines))}", "trainer.max_steps=2"]
    assert "100% of the lines" in gptlab("train", *listed, status=2).err


def test_a_text_that_is_mostly_overlap_is_refused_or_flagged(gptlab, save_file):
    toy = [
        "data=text",
        f"data.path={save_file('To be, or not to be. ' * 500)}",
        "trainer.max_steps=2",
    ]
    error = gptlab("train", *toy, status=2).err
    assert "repeats itself" in error and "data.overlap=keep" in error
    assert "leaked" in gptlab("train", *toy, "data.overlap=keep", "out=run").out
    assert "leaked" in gptlab("report", "run").out


def test_a_run_prints_the_removed_overlap(gptlab, save_file):
    text = make_prose(2000)
    paths = [f"data.path={save_file(text)}", f"data.val_path={save_file(text[:700], 'val.txt')}"]
    printed = gptlab("train", "data=text", *paths, "trainer.max_steps=1").out
    assert "700 bytes of training text" in printed and "taken out" in printed


def test_a_books_licence_is_a_tenth_of_the_validation_text_not_all_of_it(save_file, load_splits):
    lines = [f"{'story' if n < 9000 else 'LICENCE'} line {n}\n" for n in range(10_000)]
    train, validation = load_splits("text", save_file("".join(lines)))
    held = validation.splitlines(keepends=True)
    assert sorted([*train.splitlines(keepends=True), *held]) == sorted(lines)
    assert len(validation) == pytest.approx(len("".join(lines)) / 10, rel=0.01)
    assert sum("LICENCE" in line for line in held) / len(held) == pytest.approx(0.1, abs=0.04)


def test_short_documents_are_held_out_entirely(save_file, load_splits):
    songs = ["\n".join(f"song {n} verse {verse}" for verse in range(8)) for n in range(600)]
    table = save_file("text\n" + "".join(f'"{song}"\n' for song in songs), "songs.csv")
    _, validation = load_splits("text", table, column="text")
    whole = [song for song in songs if song in validation]
    assert validation == "".join(f"{song}\n" for song in whole)
    assert len(whole) == pytest.approx(60, abs=2)


@given(st.randoms(use_true_random=True), st.sampled_from(["é漢𝄞abc", "ab é", "ab\n漢", "abcdefgh"]))
def test_spreading_loses_nothing_and_holds_out_a_tenth(
    tmp_path_factory, data_config, draw, letters
):
    text = "".join(draw.choices(letters, k=draw.choice([11, 1999, 2000, 2001, 30_000])))
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text(f"x{text}", encoding="utf-8")
    directory = load_corpus(data_config("text", path)).directory
    train, validation = ((directory / side).read_text("utf-8") for side in ("train", "held_out"))
    assert sorted(train + validation) == sorted(f"x{text}")
    assert len(validation) == pytest.approx(len(text) / 10, rel=0.3, abs=1)


def test_a_filler_stays_in_training(save_file, load_splits, data_config):
    names = [f"name{number}" for number in range(3000)]
    # A word that the lowest hashes would hold out.
    filler = next(w for w in load_splits("lines", save_file("\n".join(names)))[1])
    lines = names + [filler] * 1500
    random.Random(0).shuffle(lines)
    path = save_file("\n".join(lines))
    train, validation = load_splits("lines", path)
    assert (train.count(filler), validation.count(filler), len(validation)) == (1501, 0, 300)
    assert load_splits("lines", path, split="hash")[1].count(filler) == 1501

    val = save_file("\n".join(["ava", "mia", "zoe", *[filler] * 50]), "val.txt")
    assert load_splits("lines", path, val_path=val) == [lines, ["ava", "mia", "zoe"]]


@pytest.mark.parametrize("split", ["spread", "tail"])
@pytest.mark.parametrize("distinct", [5000, 20])
def test_a_list_holds_out_no_more_than_the_cap(
    save_file, load_splits, monkeypatch, split, distinct
):
    monkeypatch.setattr("gptlab.data.splitting.MAX_VALIDATION_SIZE", 12)
    lines = [f"{number % distinct:05}" for number in range(5000)]
    train, validation = load_splits("lines", save_file("\n".join(lines)), split=split)
    assert len(validation) == 2 and not set(train) & set(validation)
    assert split != "tail" or validation == lines[-2:]
