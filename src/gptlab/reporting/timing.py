"""Which runs' seconds are comparable: those of one hardware and one run group size."""

from collections import Counter
from statistics import fmean

from gptlab.analysis.verdict import Comparison, Verdict
from gptlab.config.identity import compute_digest
from gptlab.store.run import Result

# These describe a run's settings or the machine's load, which the flag `timed apart` covers.
IGNORED_KEYS = dict.fromkeys(("load", "products", "threads", "ranks"))


def compute_mean_seconds(comparison: Comparison) -> dict[str, float]:
    """Return each arm's mean `train_seconds`, under the most common conditions that all share."""
    arms = _list_timings(comparison)
    counts = Counter(conditions for runs in arms.values() for conditions, _ in runs)
    for shared, _ in counts.most_common():
        seconds = {label: [s for c, s in runs if c == shared] for label, runs in arms.items()}
        if all(seconds.values()):
            return {label: fmean(values) for label, values in seconds.items()}
    return {}


def has_uniform_timing(comparison: Comparison) -> bool:
    return len({c for runs in _list_timings(comparison).values() for c, _ in runs}) < 2


def describe_timing(verdict: Verdict) -> list[str]:
    notes = (
        "Seconds are from the runs whose hardware and group size all arms have in common."
        if compute_mean_seconds(comparison)
        else "Seconds are omitted: the arms ran on different hardware or in different group sizes."
        for comparison in verdict.comparisons
        if not has_uniform_timing(comparison)
    )
    return list(dict.fromkeys(notes))


def _list_timings(comparison: Comparison) -> dict[str, list[tuple[str, float]]]:
    """Return the conditions and the seconds of the finished runs, for each arm that has any."""
    arms = {a.label: [r for r in a.results if r.status == "finished"] for a in comparison.arms}
    return {
        label: [(_hash_conditions(result), result.train_seconds) for result in results]
        for label, results in arms.items()
        if results
    }


def _hash_conditions(result: Result) -> str:
    return compute_digest({"group_size": 1} | result.hardware | IGNORED_KEYS)
