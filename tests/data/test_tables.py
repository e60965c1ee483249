"""A column of CSV or JSON Lines, as spreadsheets and scripts write them."""

import csv
import io
import json
import unicodedata

import pytest

from gptlab.data.corpus import load_corpus
from gptlab.errors import GptlabError

VALUES = ["Zoë", "Smith, Jo", "a;b|c", 'the "Kid"', "two\nlines", "NA", "null", "007", "漢字"]
ROWS = [["id", "prénom", "count"]] + [[i, value, 3] for i, value in enumerate(VALUES)]


def to_csv(rows=ROWS, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def to_json_lines(values=VALUES, **options):
    return "".join(json.dumps({"id": 1, "prénom": value}, **options) + "\n" for value in values)


SAVED = {
    "comma.csv": to_csv(),
    "semicolon.csv": to_csv(delimiter=";"),
    "bar.csv": to_csv(delimiter="|"),
    "tab.tsv": to_csv(delimiter="\t"),
    "export.txt": to_csv(delimiter="\t"),
    "quoted.CSV": "\ufeff" + to_csv(quoting=csv.QUOTE_ALL),
    "title.csv": "Names of 2018, by count\n\n" + to_csv(delimiter=";"),
    "padded title.csv": to_csv([["Names", "", ""], *ROWS]),
    "hint.csv": "sep=;\n" + to_csv(delimiter=";"),
    "empty rows.csv": to_csv([*ROWS[:3], [], ["", "", ""], [9, "", 3], *ROWS[3:], []]),
    "trailing.csv": to_csv([[*row, ""] for row in ROWS]),
    "joined.csv": to_csv([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "one column.csv": to_csv([[row[1]] for row in ROWS]),
    "decomposed.csv": unicodedata.normalize("NFD", to_csv()),
    "plain.jsonl": to_json_lines(ensure_ascii=False),
    "gaps.ndjson": "\ufeff" + to_json_lines([None, " ", *VALUES]).replace("\n", "\r\n\r\n"),
    "escaped.json": to_json_lines(
        unicodedata.normalize("NFD", value).replace("\n", "\r\n") for value in VALUES
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_column_gives_its_values(name, save_file, load_splits):
    path = save_file(SAVED[name], name)
    train, validation = load_splits("lines", path, column="prénom")
    assert sorted(train + validation) == sorted(VALUES)
    assert "".join(load_splits("text", path, column="prénom")) == "\n".join(VALUES)


def test_json_numbers_are_read_as_written(save_file, load_splits):
    train, validation = load_splits(
        "lines", save_file('{"n": 1.50}\n{"n": 1e3}\n', "n.jsonl"), column="n"
    )
    assert sorted(train + validation) == ["1.50", "1e3"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,Name\n1,x\n", "no header with data.column=name.*'id', 'Name'"),
        ("a.csv", "name,name\nx,y\n", "more than one column"),
        ("a.csv", 'id,name\n1,"x\ny"\n2,Smith, Jo\n', "line 4, does not fit.*double quotes"),
        ("a.csv", "name\nx\nSmith, Jo\n", "line 3, does not fit"),
        ("a.csv", "name,id\nx,1\nTotal: 1\n", "line 3, does not fit"),
        ("a.csv", 'id,name\n1,"x\n2,y\n', "line 2, is not CSV"),
        ("a.csv", "name\nid;name\n1;x\n2;y\n", "header on line 1 or line 2"),
        ("a.csv", "id,word\n1,name\n2,x\n3,y\n", "header on line 2 or line 1"),
        ("a.jsonl", '{"name": "x"}\n{"name": \n', "line 2, is not JSON"),
        ("a.json", '[{"name": "x"},\n{"name": "y"}', "line 2, is not JSON"),
        ("a.jsonl", '{"name": "x"}\n{"Name": "y"}\n', "line 2, has no data.column=name.*'Name'"),
        ("a.jsonl", '{"name": true}\n', "line 1, has no text"),
        ("a.jsonl", '{"name": "x\\u0000"}\n', "line 1, has a NUL"),
        ("a.jsonl", '{"name": "x\\ud83d"}\n', "line 1, has .*ud83d"),
        ("a.csv", "name\n" + "x" * 200_000, "line 2, has an item over the limit"),
    ],
    ids=range(15),
)
def test_an_ambiguous_table_is_refused_with_its_cause(
    name, content, message, save_file, load_splits
):
    with pytest.raises(GptlabError, match=message):
        load_splits("lines", save_file(content, name), column="name")


@pytest.mark.parametrize("kind", ["text", "lines"])
@pytest.mark.parametrize("name", ["comma.csv", "plain.jsonl"])
def test_a_table_needs_a_column_even_if_its_bytes_are_cached(name, kind, save_file, load_splits):
    assert all(load_splits(kind, save_file(SAVED[name], "raw.txt")))
    with pytest.raises(GptlabError, match=r"is a table.*data\.column"):
        load_splits(kind, save_file(SAVED[name], name))


@pytest.mark.parametrize(("header", "column"), [("", "0"), ("text\n", "text")])
def test_a_tsv_of_one_column_keeps_its_commas(header, column, save_file, load_splits):
    items = ["yes, sir", "no, madam", "well, then"]
    train, validation = load_splits(
        "lines", save_file(header + "\n".join(items), "a.tsv"), column=column
    )
    assert sorted(train + validation) == sorted(items)


@pytest.mark.parametrize(
    "values",
    [
        ["plain", '"An opening quote', "between", 'a closing one"'],
        ["plain", '"Stop," she said', '"Yes"'],
        ["plain", 'a 3" nail', '"Yes"'],
    ],
    ids=["unbalanced", "speech", "inch mark"],
)
@pytest.mark.parametrize("pattern", ["7\t{}\n", "{}\t7\n"])
def test_a_tsv_is_read_with_or_without_quoting(values, pattern, save_file, load_splits):
    header = pattern.format("text")
    unquoted = header + "".join(map(pattern.format, values))
    rows = [
        [value if cell == "{}" else cell for cell in pattern.split()] for value in ["text", *values]
    ]
    for content in (unquoted, to_csv(rows, delimiter="\t")):
        train, validation = load_splits("lines", save_file(content, "a.tsv"), column="text")
        assert sorted(train + validation) == sorted(values)


@pytest.mark.parametrize(
    ("content", "as_csv", "as_plain"),
    [
        ('id\ttext\n1\t"a, b"\n2\tc\n', ["a, b", "c"], ['"a, b"', "c"]),
        ('text\n"a\nb"\nc\n', ["a\nb", "c"], ['"a', 'b"', "c"]),
    ],
)
def test_ambiguous_quoting_is_settled_by_its_key(content, as_csv, as_plain, save_file, load_splits):
    path = save_file(content, "a.tsv")
    with pytest.raises(GptlabError, match=r"line 2, .*data\.quoting=csv.*data\.quoting=none"):
        load_splits("lines", path, column="text")
    for quoting, expected in (("csv", as_csv), ("none", as_plain)):
        train, validation = load_splits("lines", path, column="text", quoting=quoting)
        assert sorted(train + validation) == expected


def test_conflicting_evidence_of_quoting_is_not_resolved_silently(save_file, load_splits):
    path = save_file('size\ttext\n3" wide\t"say ""hi"""\n4\tplain\n', "a.tsv")
    with pytest.raises(GptlabError, match=r"data\.quoting=csv"):
        load_splits("lines", path, column="text")


@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_a_missing_column_error_lists_the_header(delimiter, save_file, load_splits):
    content = "Title\nbody;score\n" + "one, two, three, four;1\n" * 5
    with pytest.raises(GptlabError, match=r"it has 'body', 'score'\."):
        load_splits("lines", save_file(content.replace(";", delimiter), "a.txt"), column="text")


def test_chat_turns_without_text_are_skipped_and_counted(save_file, load_splits, data_config):
    turns = [
        {"say": "hello there"},
        {"sticker": "cat.webp"},
        {"say": ["a ", {"type": "italic", "text": "very"}, " good day"]},
        {"say": [{"type": "text", "text": "see this"}, {"type": "image", "url": "a.png"}]},
        {"say": "half \ud83d"},
        {"say": "nul \0"},
        {"say": None},
    ]
    path = save_file(json.dumps({"turns": turns}), "chat.json")
    train, validation = load_splits("lines", path, column="turns[].say")
    assert sorted(train + validation) == ["a very good day", "hello there", "see this"]
    label, note = load_corpus(data_config("lines", path, column="turns[].say")).notes[-1]
    assert label == "skipped" and note.startswith("5 values without text") and "'sticker'" in note


def test_a_csv_value_with_a_nul_is_skipped(save_file, load_splits):
    path = save_file("id,name\n1,Ann\n2,B\0b\n3,Cy\n", "a.csv")
    assert sorted(map(tuple, load_splits("lines", path, column="name"))) == [("Ann",), ("Cy",)]


def test_a_column_that_most_records_lack_is_refused(save_file, load_splits):
    records = [{"name": "x"}, {"name": "y"}, *[{"title": "z"}] * 3]
    with pytest.raises(GptlabError, match=r"it has 'title'\.\n3 of 5 values have no text"):
        load_splits("lines", save_file(json.dumps(records), "a.json"), column="name")
