"""Decides which files belong to a corpus, and to which of its named splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from gptlab.config.schema import DataConfig
from gptlab.data.sources.binary import is_binary
from gptlab.data.sources.unpacking import File
from gptlab.errors import GptlabError

Selection = dict[str, list[File]]
"""Files by their split, which is one of `SPLIT_NAMES`, or by the reason to skip them."""

SPLIT_NAMES = {
    "train": re.compile(r"train(ing|set)?", re.I),
    "validation": re.compile(r"(val|valid|validation|dev)(set)?", re.I),
    "test": re.compile(r"test(ing|set)?", re.I),
}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
MIN_SPLIT_SHARE = 0.1  # of all bytes; below it, names such as train.txt are a coincidence
LEGACY_METADATA = re.compile(
    r"(?i:(readme|licen[cs]e|copying)(\.md|\.rst|\.txt)?|dataset_infos?\.json)"
)
METADATA = re.compile(
    rf"{LEGACY_METADATA.pattern}|(README|LICEN[CS]E|COPYING|NOTICE|CITATION)([-_.].*)?"
    r"|dataset_dict\.json|cache-[0-9a-f]{16}.*\.arrow"
)
SOURCE_CODE = re.compile(
    r"\.(py|ipynb|[ch](pp)?|cc|cu|cs|[jt]sx?|java|kt|go|rs|rb|php|lua|sh|r|jl|swift|scala)"
)


def select_files(files: list[File], config: DataConfig) -> Selection:
    """Group `files` by split. Without named splits, all of the corpus is under `train`."""
    if config.reader == "legacy":
        return {"train": files}
    arrow_directories = {file.path.parent for file in files if file.suffix == ".arrow"}
    reasons = {}
    for file in files:
        is_arrow_state = file.path.name == "state.json" and file.path.parent in arrow_directories
        if is_arrow_state or METADATA.fullmatch(file.path.name):
            reasons[file] = "metadata"
        elif is_binary(file):
            reasons[file] = "binary"
    content = [file for file in files if file not in reasons]
    code = [file for file in content if SOURCE_CODE.fullmatch(file.suffix)]
    if not content:
        return {"train": files}  # reading them explains what is wrong
    if splits := find_named_splits(content):
        reasons |= splits
    elif code and not config.lines and config.column is None:  # a source tree keeps its README
        reasons = {file: reason for file, reason in reasons.items() if reason == "binary"}
    elif len(code) < len(content):
        reasons |= dict.fromkeys(code, "source code")
    return group_files(files, reasons)


def select_splits(
    select: Callable[[list[Path]], Selection], paths: list[Path], val_paths: list[Path], name: str
) -> Selection:
    """Apply `select` to `paths`. The files of `val_paths`, if any, are the validation split."""
    selection = select(paths)
    if "train" not in selection:
        raise GptlabError(f"{name} has no train split: give the files to train on.")
    if val_paths:
        selection["replaced by data.val_path"] = selection.pop("validation", [])
        groups = select(val_paths)
        split = "validation" if groups.keys() & {"validation", "test"} else "train"
        if split not in groups:
            raise GptlabError("data.val_path has a train and a test split: give it other files.")
        selection["validation"] = groups.pop(split)
        selection["in data.val_path"] = [file for files in groups.values() for file in files]
    return selection


def group_files(files: list[File], labels: dict[File, str]) -> Selection:
    groups = defaultdict(list)
    for file in files:
        groups[labels.get(file, "train")].append(file)
    return dict(groups)


def find_named_splits(files: list[File]) -> dict[File, str]:
    """Return each file's split, if two splits are named after the same path prefix."""
    root = get_common_directory([file.path for file in files])
    labels, labels_by_prefix = {}, defaultdict(set)
    for file in files:
        path = file.path.relative_to(root)
        # train.py and test_model.py are no splits, but the directories above them may be.
        if match := _match_split(path.parent if SOURCE_CODE.fullmatch(file.suffix) else path):
            labels[file] = match[1]
            labels_by_prefix[match[0]].add(match[1])
    others = [file for file in files if file not in labels]
    if (
        all(len(names) < 2 for names in labels_by_prefix.values())
        or (others and any(SOURCE_CODE.fullmatch(file.suffix) for file in labels))
        or sum(file.size for file in labels) < MIN_SPLIT_SHARE * sum(file.size for file in files)
    ):
        return {}
    has_train = "train" in labels.values()
    for file in others:
        is_code = SOURCE_CODE.fullmatch(file.suffix)
        labels[file] = "source code" if is_code else "in no split" if has_train else "train"
    return labels


def get_common_directory(paths: list[Path]) -> Path:
    return Path(os.path.commonpath({path.parent for path in paths}))


def _match_split(path: Path) -> tuple[tuple[str, ...], str] | None:
    """Return the path before the outermost split name, and that split."""
    for index, part in enumerate(path.parts):
        starts = {
            split: word.start()
            for word in WORD.finditer(part)
            for split, pattern in SPLIT_NAMES.items()
            if pattern.fullmatch(word[0])
        }
        if len(starts) == 1:  # train_test_split/ names none
            split, start = starts.popitem()
            return (*path.parts[:index], part[:start]), split
    return None


def describe_selection(selection: Selection, used: list[str]) -> list[tuple[str, str]]:
    """Return a label and a line of text for each group. The groups in `used` were read."""
    selection = {group: files for group, files in selection.items() if files}
    root = get_common_directory([file.path for files in selection.values() for file in files])
    notes = []
    for group, files in selection.items():
        names = ", ".join(str(file.path.relative_to(root)) for file in files[:3])
        names = names.encode(errors="replace").decode()  # a file name may be any bytes
        more = f" and {len(files) - 3:,} more" if len(files) > 3 else ""
        is_named = group != "train" or len(selection.keys() & SPLIT_NAMES) > 1
        notes.append(
            ("read" if group in used else "skipped", names + more + f" ({group})" * is_named)
        )
    return sorted(notes, key=lambda note: note[0])
