"""Files as people save them."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptlab.data import text
from gptlab.data.corpus import load_corpus
from gptlab.data.sources.text_files import read_chunks
from gptlab.data.sources.unpacking import open_file
from gptlab.errors import GptlabError

CLEAN = "Zoë\nJosé\nМария\n한국어\nemma\n𝄞 clef\nolivia\n"  # noqa: RUF001
SAVED = {
    "crlf": (CLEAN.replace("\n", "\r\n").encode(), "utf-8"),
    "cr": (CLEAN.replace("\n", "\r").encode(), "utf-8"),
    "bom": (CLEAN.encode("utf-8-sig"), "utf-8"),
    "decomposed": (unicodedata.normalize("NFD", CLEAN).encode(), "utf-8"),
    "utf-16": (CLEAN.encode("utf-16"), "utf-16"),
    "utf-16-le with a bom": (("\ufeff" + CLEAN).encode("utf-16-le"), "utf-16-le"),
    "gb18030": (CLEAN.encode("gb18030"), "gb18030"),
}


@pytest.mark.parametrize("kind", ["text", "lines"])
@pytest.mark.parametrize("form", SAVED)
def test_encoding_and_line_ends_do_not_change_the_hash(
    form, kind, save_file, data_config, tiny_chunks
):
    content, encoding = SAVED[form]
    clean = load_corpus(data_config(kind, save_file(CLEAN)))
    other = load_corpus(data_config(kind, save_file(content, "other.txt"), encoding=encoding))
    assert (other.hash, other.held_out_hash) == (clean.hash, clean.held_out_hash)


def test_lines_ignore_blank_lines_and_surrounding_spaces(save_file, load_splits):
    padded = "\n \t\n" + CLEAN.replace("\n", " \xa0\n\n\t").rstrip()
    assert load_splits("lines", save_file(padded, "padded.txt")) == load_splits(
        "lines", save_file(CLEAN)
    )


@given(
    content=st.text("ae \r\n\u0301\u0323\u1112\u1161\u11ab\u0b47\u0b3e漢", max_size=30),
    size=st.integers(1, 5),
)
def test_streaming_equals_normalising_the_whole(content, size, tmp_path_factory, data_config):
    path = tmp_path_factory.getbasetemp() / "streamed.txt"
    path.write_bytes(content.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_SIZE", size)
        streamed = "".join(read_chunks(open_file(path, data_config("text"))))
    assert streamed == unicodedata.normalize("NFC", path.read_text("utf-8"))


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("café au lait".encode("cp1252"), "utf-8", r"corpus.txt .* byte 3 is 0xe9.*data.encoding"),
        ("é".encode() * 100_000 + b"\xff.", "utf-8", "byte 200,000 is 0xff"),
        ("cut short é".encode()[:-1], "utf-8", "byte 10 is 0xc3"),
        (CLEAN.encode("utf-16"), "utf-8", "byte 0 is 0xf.*utf-16"),
        ("plain words".encode("utf-16-le"), "utf-8", "corpus.txt .* character 1:.*data.encoding"),
        (b"a" * 100_000 + b"\0", "utf-8", "NUL at character 100,000"),
        (b"plain words.", "utf-16", "corpus.txt is not utf-16.*data.encoding"),
        (b"plain words.", "klingon", "data.encoding=klingon"),
        (b"plain words.", "base64", "data.encoding=base64"),
    ],
    ids=range(9),
)
def test_bytes_that_are_not_text_are_located(content, encoding, message, save_file, load_splits):
    with pytest.raises(GptlabError, match=message):
        load_splits("text", save_file(content), encoding=encoding)


def test_a_line_over_the_limit_is_refused_before_the_rest_is_read(save_file, load_splits):
    train, validation = load_splits("lines", save_file("a\n" + "b" * 100_000))
    assert sorted(map(len, train + validation)) == [1, 100_000]
    with pytest.raises(GptlabError, match=r"line 3, is over the limit of 100,000.*data=text"):
        load_splits("lines", save_file(b"a\n\n" + b"b" * 500_000 + b"\xff"))


def test_utf8_files_beside_another_encoding_stay_utf8(save_file, load_splits, tmp_path):
    save_file("déjà vu\n", "a.txt")
    save_file("crème brûlée\n".encode("cp1252"), "b.txt")
    with pytest.raises(GptlabError, match=r"b\.txt .*data\.encoding=cp1252"):
        load_splits("text", tmp_path)
    assert "".join(load_splits("text", tmp_path, encoding="cp1252")) == "déjà vu\ncrème brûlée\n"
    assert "Ã©" in "".join(load_splits("text", tmp_path, encoding="cp1252", reader="legacy"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_stray_byte_in_utf8_is_no_reason_to_change_the_encoding(encoding, save_file, load_splits):
    with pytest.raises(GptlabError, match=r"byte 15 is 0xe9\. The rest is mostly UTF-8"):
        load_splits("text", save_file("déjà vu café".encode() + b"\xe9 "), encoding=encoding)


def test_the_boms_of_concatenated_files_are_removed(save_file, load_splits):
    path = save_file("\ufeffann\nbo\n\ufeffcy\n")
    assert sorted(item for split in load_splits("lines", path) for item in split) == [
        "ann",
        "bo",
        "cy",
    ]
    assert any("\ufeffcy" in split for split in load_splits("lines", path, reader="legacy"))
