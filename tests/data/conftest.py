import pytest

from gptlab.config.schema import DataConfig
from gptlab.data.corpus import TRAIN, VALIDATION, load_corpus


@pytest.fixture(scope="session")
def data_config():
    """Makes a DataConfig from a name, a path and any other settings."""

    def make_config(name, path=None, *, val_path=None, **settings):
        defaults = {
            "column": None,
            "encoding": "utf-8",
            "split": "tail" if name in ("shakespeare", "pydoc") else "spread",
            "overlap": "remove",
            "tokenizer": "char",
            "vocab_size": 300,
            "tokenizer_name": None,
            "block_size": 8,
            "batch_size": 4,
        }
        paths = {"path": path and str(path), "val_path": val_path and str(val_path)}
        return DataConfig(name=name, **paths, **defaults | settings)

    return make_config


@pytest.fixture
def save_file(tmp_path):
    """Writes text or bytes, exactly as given, to a file in the test's directory."""

    def write_file(content, name="corpus.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def load_splits(data_config):
    """Loads a corpus, and gives its training and validation texts, or lists of items."""

    def load_texts(*args, **settings):
        corpus = load_corpus(data_config(*args, **settings))
        texts = [(corpus.directory / side).read_bytes().decode() for side in (TRAIN, VALIDATION)]
        return [text.split("\0")[:-1] for text in texts] if corpus.lines else texts

    return load_texts


@pytest.fixture
def tiny_chunks(monkeypatch, tmp_path_factory):
    """Puts a chunk's edge inside every line, with a cache that holds no earlier answer."""
    monkeypatch.setattr("gptlab.data.text.CHUNK_SIZE", 3)
    monkeypatch.setenv("GPTLAB_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
