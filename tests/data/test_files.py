import pytest

from gptlab.data.sources.files import find_files
from gptlab.errors import GptlabError


@pytest.fixture
def books(tmp_path, save_file):
    expected = ["a.txt", "b/c.txt", "d.md"]
    hidden = [".DS_Store", ".git/e.txt", "Thumbs.db"]
    run = ["outputs/run/result.json", "outputs/run/config.yaml", "outputs/run/samples.txt"]
    sweep = ["sweep/sweep.json", "sweep/job/samples.txt"]
    for name in reversed(expected + hidden + run + sweep):
        save_file("words", f"my [2024] 本/{name}")
    return tmp_path / "my [2024] 本"


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", ["a.txt", "b/c.txt", "d.md"]),
        ("**", ["a.txt", "b/c.txt", "d.md"]),
        ("*.txt", ["a.txt"]),
        ("**/*.txt", ["a.txt", "b/c.txt"]),
        ("**/*.{md,txt}", ["a.txt", "b/c.txt", "d.md"]),
        ("{a.*,b}", ["a.txt", "b/c.txt"]),
        ("[bd]*", ["b/c.txt", "d.md"]),
        ("outputs/run/samples.txt", ["outputs/run/samples.txt"]),
    ],
)
def test_files_come_sorted_without_hidden_ones_or_runs(pattern, names, books):
    assert find_files(str(books / pattern), "data.path") == [books / name for name in names]


def test_a_path_that_exists_is_not_a_glob(save_file):
    save_file("the glob's match", "notes1.txt")
    path = save_file("the file itself", "notes[1].txt")
    assert find_files(str(path), "data.path") == [path]


def test_links_are_followed_once(save_file, tmp_path):
    save_file("words", "elsewhere/a.txt")
    directory = save_file("words", "books/b.txt").parent
    (directory / "a").symlink_to(tmp_path / "elsewhere")
    (directory / "loop").symlink_to(directory)
    assert find_files(str(directory), "data.path") == [directory / "a/a.txt", directory / "b.txt"]


@pytest.mark.parametrize("pattern", ["missing.txt", "*.rst", "outputs"])
def test_no_files_is_an_error_that_names_the_key(pattern, books):
    with pytest.raises(GptlabError, match=r"data\.val_path=.* no file"):
        find_files(str(books / pattern), "data.val_path")
