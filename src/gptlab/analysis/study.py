"""The input of a report: runs, the arms that they form, and the metric that compares them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from gptlab.analysis.axes import LEARNING_RATE_KEY
from gptlab.analysis.requests import Observation, Point
from gptlab.config.identity import format_value
from gptlab.errors import GptlabError
from gptlab.store.run import Result, RunDirectory
from gptlab.store.sweep import CompareRecord, Entry, SweepRecord

TERMINAL_STATUSES = ("diverged", "finished", "failed")
"""In order of precedence: of two runs with one seed, the earlier status here is counted."""


@dataclass(frozen=True, kw_only=True)
class Run:
    """One job. Until it starts, only its entry is known."""

    directory: RunDirectory
    entry: Entry
    sweep: Path | None = None
    result: Result | None = None
    config: dict[str, Any] = field(default_factory=dict)
    """The resolved config, under flat keys."""
    identity: dict[str, Any] = field(default_factory=dict)
    """What the runs of an arm have in common: the identity without its seed."""
    code_accepted: bool = False
    """Whether the user accepted a change of code for this run."""
    repeat: bool = False
    """Whether another run with this arm and seed is counted instead."""

    @property
    def status(self) -> str:
        return self.result.status if self.result else "queued"

    def get_final_metric(self, metric_name: str) -> float | None:
        return self.result.get_final_metric(metric_name) if self.result else None


@dataclass(frozen=True)
class Study:
    """All the runs in the directories given, with the records of those that are sweeps."""

    runs: list[Run]
    sweeps: dict[Path, SweepRecord]
    other_text: str | None = None
    """The name of the text on which the runs were scored, if not their validation one."""

    @property
    def counted(self) -> list[Run]:
        return [run for run in self.runs if not run.repeat]

    @property
    def single_run(self) -> bool:
        return len(self.runs) == 1 and not self.sweeps

    @property
    def unfinished(self) -> bool:
        pending = any(record.pending for record in self.sweeps.values())
        if self.compare:  # at its time limit, it may leave its first runs unfinished
            return pending
        return pending or any(run.status not in TERMINAL_STATUSES for run in self.counted)

    @property
    def compare(self) -> CompareRecord | None:
        return self.get_sweep_setting("compare")

    @property
    def has_trials(self) -> bool:
        return any(run.result and run.result.trial for run in self.runs)

    @property
    def has_learning_rate_sweep(self) -> bool:
        """Whether there are several arms, each run at several learning rates."""
        arms = group_by_key(self.counted, lambda r: r.entry.format_arm_label([LEARNING_RATE_KEY]))
        label_counts = [len({r.entry.format_arm_label() for r in runs}) for runs in arms.values()]
        return len(arms) > 1 and min(label_counts) > 1

    def get_sweep_setting(self, setting: str) -> Any:
        """Return a field of sweep.json, from the first sweep that sets it."""
        return next(filter(None, (getattr(r, setting) for r in self.sweeps.values())), None)


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str
    comparable: bool = True
    scale: float = 1.0
    """For a logged metric: the amount that tuning treats as one nat. Negative to maximize it."""

    @classmethod
    def from_logged_metric(cls, metric_name: str, margin: float, mode: str) -> "Metric":
        return cls(metric_name, metric_name, scale=margin / 0.01 * (-1 if mode == "max" else 1))

    @property
    def direction(self) -> str:
        return f"{'lower' if self.scale > 0 else 'higher'} is better"

    @property
    def is_loss(self) -> bool:
        return self.unit != self.name

    def to_nats(self, value: float | None) -> float | None:
        return None if value is None else value / self.scale

    def convert_margin(self, margin: float) -> float:
        """Return `margin` in the units of `to_nats`."""
        return margin / abs(self.scale)

    def get_best_score(self, result: Result) -> float | None:
        """Return a finished run's score, scaled to its best checkpoint."""
        score = result.get_final_metric(self.name)
        if score is None or not (self.is_loss and result.val_loss and result.best_val_loss):
            return score
        return score * result.best_val_loss / result.val_loss

    def build_observation(self, point: Point, seed: int, result: Result) -> Observation:
        loss = self.to_nats(result.get_final_metric(self.name))
        best = self.to_nats(self.get_best_score(result)) or 0.0
        return Observation(point, seed, loss, best, self.compute_units_per_nat([result]))

    def compute_units_per_nat(self, results: Iterable[Result]) -> float:
        """Return the factor that converts nats per token to `unit`, for these `results`."""
        ratios = (r.val_bpb / r.val_loss for r in results if r.val_bpb and r.val_loss)
        return next(ratios, 1.0) if self.unit == STRIDED_BITS.unit else 1.0


LOSS = Metric("val_loss", "nats per token")
STRIDED_BITS = Metric("val_strided_bpb", "bits per byte")
WINDOWED_BITS = Metric("val_bpb", "bits per byte", comparable=False)


def choose_fair_metric(runs: Sequence[Run]) -> Metric:
    """Return the metric that is comparable across `runs`, which share a validation text."""
    segmentations = {
        get_segmentation(c["data.block_size"], c["data.tokenizer"], r.identity["tokenizer"])
        for r in runs
        if (c := r.config)
    }
    if len(segmentations) < 2:
        return LOSS
    finished = [run for run in runs if run.status == "finished"]
    strided = all(run.get_final_metric(STRIDED_BITS.name) is not None for run in finished)
    return STRIDED_BITS if strided else WINDOWED_BITS


def get_segmentation(block_size: int, tokenizer: str, tokenizer_hash: str) -> tuple[Any, ...]:
    """Return a key that is equal for runs whose `val_loss` values are comparable."""
    return block_size, tokenizer, None if tokenizer in ("char", "byte") else tokenizer_hash


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in seed, or also in the `tuned` axes."""

    runs: list[Run]
    label: str
    levels: dict[str, str]
    """The arm's value on each axis. Its name, if it has one, is its value on the axis `arm`."""

    @classmethod
    def from_runs(cls, runs: list[Run], tuned: Sequence[str] = ()) -> "Arm":
        entry = runs[0].entry
        levels = {key: format_value(value) for key, value in entry.axes.items() if key not in tuned}
        named = {"arm": entry.name} if entry.name else {}
        return cls(runs, entry.format_arm_label(without=tuned), named | levels)

    def get_label_without(self, key: str) -> str:
        return " ".join(v if k == "arm" else f"{k}={v}" for k, v in self.levels.items() if k != key)

    @property
    def results(self) -> list[Result]:
        return [run.result for run in self.runs if run.result]

    def get_scores(self, metric_name: str) -> dict[int, float]:
        """Return the final metric of each finished run, by seed."""
        finals = ((run.entry.seed, run.get_final_metric(metric_name)) for run in self.runs)
        return {seed: value for seed, value in finals if value is not None}

    def compute_mean(self, metric_name: str) -> float | None:
        scores = self.get_scores(metric_name)
        return fmean(scores.values()) if scores else None

    def count_runs(self, *statuses: str) -> int:
        return sum(run.status in statuses for run in self.runs)

    def get_values(self, key: str) -> set[str]:
        return {format_value(run.config[key]) for run in self.runs if key in run.config}


def group_arms_by_text(study: Study, tuned: Sequence[str]) -> list[list[Arm]]:
    """Return the arms in their listed order, grouped by validation text."""
    groups = group_by_key(study.counted, lambda run: run.entry.format_arm_label(without=tuned))
    arms = [Arm.from_runs(runs, tuned) for runs in groups.values()]
    texts = {arm.label: result.held_out_hash for arm in arms for result in arm.results}
    first = next(iter(texts.values()), None)  # the default for an arm with no started run
    return list(group_by_key(arms, lambda arm: texts.get(arm.label, first)).values())


def group_by_level(arms: list[Arm], within: str | None) -> list[list[Arm]]:
    """Group `arms` by their value of the key `within`."""
    if within is None:
        return [arms]
    if not all(within in arm.levels for arm in arms):
        keys = ", ".join(key for key in arms[0].levels if key != "arm")
        advice = f"choose one of {keys}" if keys else "leave it out"
        raise GptlabError(f"--within {within} is not swept: {advice}.")
    return list(group_by_key(arms, lambda arm: arm.levels[within]).values())


def has_code_differences(runs: Iterable[Run]) -> bool:
    """Return whether a source file that several of `runs` use differs between them."""
    files = {file for run in runs if run.result for file in run.result.code_files.items()}
    return len(dict(files)) < len(files)


def group_by_key[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Group `items` by `key`, in order of first appearance."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
