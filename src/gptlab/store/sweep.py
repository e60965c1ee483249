"""A sweep directory: sweep.json lists the jobs, and each started job has a run directory."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gptlab.config.identity import format_value
from gptlab.errors import GptlabError
from gptlab.store.files import FORMAT, read_record, write_json
from gptlab.store.run import RunDirectory

SWEEP = "sweep.json"
REVISION_AXIS = "revision"
"""The axis of `compare.baseline_ref`: the baseline's short commit hash, or `working-tree`."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One job of a sweep, started or not."""

    folder: str
    """The run directory's name."""
    name: str | None
    """The arm's name, in an experiment with named arms."""
    axes: dict[str, Any]
    """This job's value for each swept key but `seed`, in the order of the command."""
    seed: int

    def format_arm_label(self, without: Collection[str] = ()) -> str:
        """Return a label such as `no_rope optim.lr=0.01`, omitting the axes in `without`."""
        axes = [f"{key}={format_value(v)}" for key, v in self.axes.items() if key not in without]
        return " ".join([self.name, *axes] if self.name else axes) or "all"


@dataclass(frozen=True, kw_only=True)
class CompareRecord:
    """The settings of `compare`, and the tuned values that it chose."""

    margin: float
    pairs: str
    metric: str = "val_loss"
    mode: str = "min"
    min_seeds: int = 3
    """The default is the first look, at which a comparison without this key could stop."""
    within: str | None = None
    equal: str | None = None
    half_width: float | None = None
    baseline_ref: str | None = None
    """The full commit hash."""
    step_seconds: dict[str, list[float]] = field(default_factory=dict)
    """For `equal=seconds`: the quartiles of each arm's time for a step, measured once."""
    first_seed: int
    axes: list[dict[str, Any]]
    """The tuned keys, each with its range and scale."""
    chosen: dict[str, list[float]]
    """For each arm's label, its values of those keys."""


@dataclass(kw_only=True)
class SweepRecord:
    format: int = FORMAT
    id: str
    command: str
    """The command that reproduces the sweep, without `out`."""
    jobs: list[Entry]
    """Arms first appear here in the order in which they were listed."""
    earlier_commands: list[str] = field(default_factory=list)
    """Earlier commands in this directory, if they made jobs that `command` does not list."""
    baseline: str | None = None
    best_of: str | None = None
    tuning_seeds: list[int] = field(default_factory=list)
    """The tuning seeds of `compare`, or the two on which an experiment's `best_of` is chosen."""
    compare: CompareRecord | None = None
    spare: list[Entry] = field(default_factory=list)
    """Jobs that `compare` ran speculatively, or for an earlier command. No verdict counts them."""
    pending: bool = False
    """Whether further jobs will be planned from the results of these."""
    accepted_code: dict[str, str] = field(default_factory=dict)
    """Code fingerprints that the user accepted, each with the one that it continues."""

    def get_group_name(self, tuning: bool) -> str:
        """Return the logger's group for the verdict's runs, or for the tuning runs."""
        return f"{self.id}-tuning" if tuning else self.id


@dataclass(frozen=True)
class SweepDirectory:
    path: Path

    def exists(self) -> bool:
        return (self.path / SWEEP).is_file()

    @property
    def source(self) -> Path:
        """The snapshot of a comparison's custom code and configs, for `compare.snapshot`."""
        return self.path / "source"

    def get_run_directory(self, entry: Entry) -> RunDirectory:
        return RunDirectory(self.path / entry.folder)

    def read_record(self) -> SweepRecord:
        record = read_record(self.path / SWEEP)
        try:
            record["spare"] = [Entry(**job) for job in record.get("spare", ())]
            record["jobs"] = [Entry(**job) for job in record["jobs"]]
            record["compare"] = record.get("compare") and CompareRecord(**record["compare"])
            return SweepRecord(**record)
        except (KeyError, TypeError):
            raise GptlabError(f"{self.path / SWEEP} was not written by gptlab.") from None

    def write_record(self, record: SweepRecord) -> None:
        write_json(self.path / SWEEP, asdict(record) | {"format": FORMAT})
