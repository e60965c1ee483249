"""Unified diffs of the custom source files that the arms' runs keep in `source/`."""

import difflib
from typing import NamedTuple

from gptlab.analysis.study import Run, group_by_key
from gptlab.analysis.verdict import Comparison
from gptlab.store.snapshot import Snapshot

MAX_LINES = 2000


class SourceDiff(NamedTuple):
    labels: list[str]  # the arms that have this diff against the baseline
    lines: tuple[str, ...]


def compute_source_diffs(comparison: Comparison) -> list[SourceDiff]:
    runs = {arm.label: run for arm in comparison.arms for run in arm.runs if run.result}
    if not (baseline := runs.get(comparison.baseline.label)):
        return []
    diffs = {label: _diff_runs(baseline, run) for label, run in runs.items()}
    groups = group_by_key(diffs, diffs.__getitem__)
    return [SourceDiff(labels, lines) for lines, labels in groups.items() if lines]


def _diff_runs(baseline: Run, run: Run) -> tuple[str, ...]:
    old, new = (Snapshot.from_directory(r.directory.source).files for r in (baseline, run))
    if not (old and new) and (not run.sweep or run.sweep != baseline.sweep):
        return ()  # one may be from a version that kept no source
    lines: list[str] = []
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) == new.get(name):
            continue
        contents = [files.get(name, b"") for files in (old, new)]
        before, after = (content.decode(errors="replace").splitlines() for content in contents)
        is_text = b"\0" not in b"".join(contents)
        diff = difflib.unified_diff(before, after, f"a/{name}", f"b/{name}", lineterm="")
        lines += (is_text and list(diff)) or [f"Files a/{name} and b/{name} differ"]
    if len(lines) > MAX_LINES:
        lines[MAX_LINES:] = [f"… {len(lines) - MAX_LINES:,} more lines; see source/ in each run"]
    return tuple(lines)
