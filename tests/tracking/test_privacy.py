import json
import re

import pytest
from tracking.directories import DATA, make_run

from gptlab.config.parsing import parse_config
from gptlab.config.privacy import redact_paths
from gptlab.config.schema import DataConfig
from gptlab.data.corpus import load_corpus
from gptlab.tracking.privacy import select_shareable_samples

SECRETS = [f"secret number {number}" for number in range(200)]


def make_custom_data_run(tmp_path, name, samples):
    path = tmp_path / "corpus.txt"
    path.write_text("\n".join(SECRETS))
    data = {"name": name, "path": str(path)}
    corpus = load_corpus(parse_config(DataConfig, DATA | data))
    run = make_run(tmp_path / "run", data=data, data_hash=corpus.hash)
    run.write_samples(samples)
    return run


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/home/ann/a.txt", "<>a.txt"),
        ("/a.txt", "<>a.txt"),
        ("~ann/files (copy 2)/a,b/*.txt", "<>*.txt"),
        ("data.path=/home/ann lee/a.txt init_from=runs/b", "data.path=<>a.txt init_from=runs/b"),
        ("file:///home/ann/a.txt", "file:<>a.txt"),
        ("openai-community/gpt2", "openai-community/gpt2"),
        ("../data/*/a.txt", "../data/*/a.txt"),
    ],
)
def test_absolute_paths_lose_their_directories(text, shown):
    assert re.sub(r"<\w{4}>", "<>", redact_paths({"key": [text]})["key"][0]) == shown


def test_items_of_custom_data_are_left_out(tmp_path):
    run = make_custom_data_run(tmp_path, "lines", [*SECRETS[:3], "made up"])
    assert select_shareable_samples(run) == ["made up"]


def test_an_item_with_line_breaks_is_left_out_whole(tmp_path):
    path = tmp_path / "corpus.json"
    path.write_text(json.dumps([secret.replace(" ", "\n") for secret in SECRETS]))
    data = {"name": "lines", "path": str(path)}
    corpus = load_corpus(parse_config(DataConfig, DATA | data))
    run = make_run(tmp_path / "run", data=data, data_hash=corpus.hash)
    run.write_samples([r'"secret\nnumber\n3"', r'"made\nup"'])
    assert select_shareable_samples(run) == ["made\nup"]


def test_a_passage_that_repeats_a_line_is_left_out(tmp_path):
    run = make_custom_data_run(tmp_path, "text", [f"made up\n{SECRETS[3]}\nmore"])
    assert select_shareable_samples(run) == []
    run.write_samples(["made up\n\nmore"])
    assert select_shareable_samples(run) == ["made up\n\nmore"]


def test_nothing_is_shared_if_the_corpus_has_changed(tmp_path):
    run = make_custom_data_run(tmp_path, "lines", ["made up"])
    (tmp_path / "corpus.txt").write_text("\n".join(SECRETS[:50]))
    assert select_shareable_samples(run) == []


def test_nothing_is_shared_of_a_fine_tuned_run_without_its_corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("GPTLAB_DATA_DIR", str(tmp_path))
    assert select_shareable_samples(make_run(tmp_path / "run", init_from="parent")) == []
