"""The data of the page's section "Where the difference is". It is cached, as it needs torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gptlab.analysis.study import LOSS
from gptlab.analysis.verdict import Verdict
from gptlab.data.token_cache import compute_file_digest, get_or_build_entry

Differences = Callable[[list[tuple[Path, Path]]], dict[str, Any]]
DIFFERENCE_SEEDS = 3
IMPLEMENTATION = Path(__file__).parents[1] / "inference" / "differences.py"


def compute_gain(verdict: Verdict, differences: Differences) -> dict[str, Any] | None:
    """Return the per-token loss differences, if the last comparison has two arms in one unit."""
    comparison = verdict.comparisons[-1]
    if len(comparison.arms) != 2 or comparison.metric is not LOSS or verdict.study.other_text:
        return None
    arms = comparison.select_top_arms(2)
    baseline, arm = ({r.entry.seed: r for r in a.runs if r.status == "finished"} for a in arms)
    pairs = [(arm[seed], baseline[seed]) for seed in arm if seed in baseline][:DIFFERENCE_SEEDS]
    runs = [run for pair in pairs for run in pair]
    if not runs or not all(run.directory.get_checkpoint_path().exists() for run in runs):
        return None
    key = [[run.identity, run.entry.seed, run.get_final_metric(LOSS.name)] for run in runs]
    paths = [(first.directory.path, second.directory.path) for first, second in pairs]
    _, gain = get_or_build_entry(
        "differences", [key, compute_file_digest(IMPLEMENTATION)], lambda _: differences(paths)
    )
    return gain | {"arm": arms[1].label, "seeds": len(pairs)}
