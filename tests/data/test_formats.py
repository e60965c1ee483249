"""Each file format must give the data hash of the equivalent plain text."""

import bz2
import gzip
import io
import json
import lzma
import random
import sys
import tarfile
import zipfile

import numpy as np
import pandas
import pyarrow
import pytest
from compression import zstd

from gptlab.data.corpus import load_corpus
from gptlab.errors import GptlabError

ITEMS = ["red fox", "blue owl", "grey elk", "Zoë's 漢 𝄞"]
PLAIN = "\n".join(ITEMS).encode()
RECORDS = [{"id": number, "text": item} for number, item in enumerate(ITEMS)]
TURNS = {"turns": [{"who": "a", "say": item} for item in ITEMS]}
FRAME = pandas.DataFrame(RECORDS)


def make_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def make_tar(members, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def make_arrow(open_writer):
    table, file = pyarrow.Table.from_pylist(RECORDS), io.BytesIO()
    with open_writer(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return file.getvalue()


def compress_with_long_window(content):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    return compressor.compress(content) + compressor.flush()


def format_rows(pattern):
    return "".join(pattern.format(item) + "\n" for item in ITEMS)


MACOS_ZIP_MEMBERS = {
    "b/2.txt": PLAIN[8:],
    "b/": "",
    "b/1.txt": "red fox",
    "__MACOSX/b/._1.txt": "\0",
}
TAR_MEMBERS = {"./b/10.txt": PLAIN[8:], "./b/9.txt": b"red fox", "./b/LICENSE": b"Terms"}
SAVED_DATASET = {
    "dataset_dict.json": "{}",
    "train/state.json": "{}",
    "train/data-00000-of-00001.arrow": make_arrow(pyarrow.ipc.new_stream),
    "train/cache-0123456789abcdef.arrow": make_arrow(pyarrow.ipc.new_stream),
}
FORMATS = {
    "a.tar": (make_tar(TAR_MEMBERS, "w"), None),
    "a.tgz": (make_tar(TAR_MEMBERS), None),
    "a.tar.zst": (make_tar(TAR_MEMBERS, "w:zst"), None),
    "long.txt.zst": (compress_with_long_window(PLAIN), None),
    "saved.zip": (make_zip(SAVED_DATASET), "text"),
    "a.arrow": (make_arrow(pyarrow.ipc.new_file), "text"),
    "a.txt.gz": (gzip.compress(PLAIN[:5]) + gzip.compress(PLAIN[5:]), None),
    "a.TXT.BZ2": (bz2.compress(PLAIN), None),
    "a.xz": (lzma.compress(PLAIN), None),
    "a.zip": (make_zip(MACOS_ZIP_MEMBERS), None),
    "a.csv.gz": (gzip.compress(FRAME.to_csv().encode("utf-8-sig")), "text"),
    "a.jsonl.zst": (zstd.compress(FRAME.to_json(orient="records", lines=True).encode()), "text"),
    "tables.zip": (make_zip({"README.md": "# Animals", "a.parquet": FRAME.to_parquet()}), "text"),
    "a.parquet": (FRAME.to_parquet(row_group_size=3), "text"),
    "a.parquet.gzip": (FRAME.to_parquet(compression="gzip"), "text"),
    "named.parquet.gz": (FRAME.to_parquet(compression="gzip"), "text"),
    "packed.parquet.gz": (gzip.compress(FRAME.to_parquet()), "text"),
    "gaps.parquet": (
        pandas.DataFrame({"a.b": [None, *map(str.encode, ITEMS)]}).to_parquet(),
        "a.b",
    ),
    "turns.parquet": (pandas.DataFrame([TURNS]).to_parquet(), "turns[].say"),
    "one line.json": (json.dumps(RECORDS), "text"),
    "indented.json": (json.dumps(RECORDS, indent=2, ensure_ascii=False), "text"),
    "array.jsonl": (json.dumps([*RECORDS, {"text": float("nan")}]), "text"),
    "indented.jsonl": ("\n".join(json.dumps(record, indent=1) for record in RECORDS), "text"),
    "strings.json": (json.dumps(ITEMS), None),
    "strings too.json": (json.dumps(ITEMS), "text"),
    "wrapped.json": (json.dumps({"data": RECORDS}), "data[].text"),
    "by column.json": (FRAME.to_json(), "text[]"),
    "by value.json": (FRAME.to_json(orient="values"), "1"),
    "by value.jsonl": (format_rows('["x", "{}"]'), "1"),
    "no header.csv": (format_rows("{},F,0"), "0"),
    "no header.txt": (format_rows("1,5;{};2,5"), "1"),
    "one column.csv": (format_rows('"{}"'), "0"),
    "numbered.csv": (pandas.DataFrame(ITEMS).to_csv(), "0"),
    "by year.csv": ("id,2020\n" + format_rows("1,{}"), "2020"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_hashes_like_plain_text(name, save_file, data_config, tiny_chunks):
    content, column = FORMATS[name]
    for kind in ("text", "lines"):
        corpus = load_corpus(data_config(kind, save_file(content, name), column=column))
        assert corpus.hash == load_corpus(data_config(kind, save_file(PLAIN))).hash
    assert corpus.documents == len(ITEMS)


@pytest.mark.parametrize(("record", "column"), [({"lines": ITEMS}, "lines"), (TURNS, "turns.say")])
def test_a_list_is_one_document_with_a_line_for_each_element(
    record, column, save_file, data_config
):
    reference = load_corpus(data_config("text", save_file(PLAIN)))
    forms = {"a.jsonl": json.dumps(record), "a.parquet": pandas.DataFrame([record]).to_parquet()}
    for name, content in forms.items():
        corpus = load_corpus(data_config("text", save_file(content, name), column=column))
        assert (corpus.hash, corpus.documents) == (reference.hash, 1)


def test_source_code_is_text_although_it_has_json(save_file, load_splits, tmp_path):
    files = {"README.md": "# a\n", "a.js": "let a\n", "package.json": '{"name": "a long name"}'}
    for name, content in files.items():
        save_file(content, name)
    assert "".join(load_splits("text", tmp_path)) == "".join(files.values())


@pytest.mark.parametrize(
    ("files", "kind", "invalid_column", "advice", "valid_column"),
    [
        ({"a.parquet": FRAME.to_parquet()}, "text", None, "one of 'id', 'text'", "text"),
        ({"a.parquet": FRAME.to_parquet()}, "text", "Text", "one of 'id', 'text'", "text"),
        ({"a.json": json.dumps(RECORDS)}, "text", None, "'id', 'text'.*data.column=NAME", "text"),
        ({"a.csv": format_rows("{},F"), "README": "x"}, "text", None, "0 for the first", "0"),
        ({"a.txt": format_rows("{},F")}, "lines", "name", "from data.column=0", "0"),
        ({"a.json": json.dumps(TURNS)}, "text", "turns", r"data.column=turns\.NAME", "turns.say"),
        ({"a.json": FRAME.to_json()}, "text", "text", r"data.column=text\[]", "text[]"),
        ({"a.json": json.dumps(TURNS)}, "lines", "turns.say", r"put \[] after", "turns[].say"),
    ],
    ids=range(8),
)
def test_advice_on_columns_works(
    files, kind, invalid_column, advice, valid_column, save_file, load_splits, tmp_path
):
    for name, content in files.items():
        save_file(content, name)
    with pytest.raises(GptlabError, match=advice):
        load_splits(kind, tmp_path, column=invalid_column)
    assert all(load_splits(kind, tmp_path, column=valid_column))
    assert "".join(load_splits("text", tmp_path, column=valid_column)) == PLAIN.decode()


@pytest.mark.parametrize("title", ["Animals,,\n", "Animals\n\n"])
def test_a_title_is_not_taken_for_a_row_without_a_header(title, save_file, load_splits):
    with pytest.raises(GptlabError, match="a title, 'Animals': remove it"):
        load_splits("lines", save_file(title + format_rows("{},F,1"), "a.csv"), column="0")


def test_a_glob_separates_tables_from_plain_files(save_file, load_splits, tmp_path):
    save_file(PLAIN, "a.txt")
    save_file(FRAME.to_csv(), "b.csv")
    with pytest.raises(GptlabError, match=r"mixes .*b\.csv.*glob"):
        load_splits("text", tmp_path)
    assert load_splits("text", tmp_path / "**/*.txt") == load_splits(
        "text", tmp_path / "*.csv", column="text"
    )


IDS = np.random.default_rng(0).zipf(1.3, 3000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "latin-1"])
@pytest.mark.parametrize(
    ("name", "content", "seems"),
    [
        ("train.bin", (IDS % 50257).astype(np.uint16).tobytes(), "token ids"),
        ("val.bin", (IDS % 64 + 1).astype(np.uint8).tobytes(), "token ids"),
        ("noise", random.Random(0).randbytes(3000) + bytes(4), "binary data"),
        ("photo.txt", b"\x89PNG\r\n\x1a\n" + bytes(40), "a png file"),
        ("paper.pdf", b"%PDF-1.4\nplain letters", "a pdf file"),
        ("a.gz", make_tar(TAR_MEMBERS), "a tar archive"),
    ],
    ids=range(6),
)
def test_the_error_for_a_binary_file_names_its_type(
    name, content, seems, encoding, save_file, load_splits
):
    with pytest.raises(GptlabError, match=f"{name} seems to be {seems}, not text: .*give") as error:
        load_splits("text", save_file(content, name), encoding=encoding)
    assert "encoding" not in str(error.value).partition("seems")[2]


@pytest.mark.parametrize(
    "name", ["a.txt.gz", "a.TXT.BZ2", "a.xz", "a.zip", "a.jsonl.zst", "a.parquet", "a.tgz"]
)
def test_a_truncated_file_is_rejected(name, save_file, load_splits):
    content, column = FORMATS[name]
    for broken in (content[:-9], b"<html>Not Found</html>"):
        with pytest.raises(GptlabError, match=f"{name} is cut short, damaged or not what"):
            load_splits("text", save_file(broken, name), column=column)


def test_the_limit_on_unpacking_covers_all_of_a_zip(save_file, load_splits, monkeypatch):
    monkeypatch.setattr("gptlab.data.sources.unpacking.ALWAYS_UNPACKED", 0)
    members = {f"{number}.txt": f"{number}\n" * 40_000 for number in range(4)}
    with pytest.raises(GptlabError, match=r"a\.zip unpacks to over .* unpack it"):
        load_splits("lines", save_file(make_zip(members), "a.zip"))
    assert all(load_splits("text", save_file("".join(members.values())), overlap="keep"))


def test_an_oversized_record_is_rejected(save_file, load_splits, monkeypatch):
    monkeypatch.setattr("gptlab.data.sources.json_rows.MAX_ROW", 70_000)
    items = [f"item {number}" for number in range(20_000)]
    with pytest.raises(GptlabError, match=r"line 1, starts a record over the limit.*as an array"):
        load_splits("lines", save_file(json.dumps({"a": items}), "a.json"), column="a[]")
    assert sum(map(len, load_splits("lines", save_file(json.dumps(items), "a.json")))) == len(items)


def test_parquet_names_its_extra(save_file, load_splits, monkeypatch):
    path = save_file(pandas.DataFrame({"other": ITEMS}).to_parquet(), "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(GptlabError, match=r"pip install 'gptlab\[parquet]'"):
        load_splits("text", path, column="other")


def test_several_tar_archives_are_read_in_order(save_file, load_splits, tmp_path):
    save_file(make_tar({"a.txt": PLAIN[8:]}), "part10.tar.gz")
    save_file(make_tar({"a.txt": b"red fox"}), "part2.tar.gz")
    assert "".join(load_splits("text", tmp_path)) == PLAIN.decode()


def test_the_limit_on_unpacking_covers_a_tar_archive(save_file, load_splits, monkeypatch):
    monkeypatch.setattr("gptlab.data.sources.unpacking.ALWAYS_UNPACKED", 0)
    path = save_file(make_tar({".hidden": bytes(3 * 10**6), "a.txt": PLAIN}), "a.tgz")
    with pytest.raises(GptlabError, match=r"a\.tgz unpacks to over"):
        load_splits("text", path)
