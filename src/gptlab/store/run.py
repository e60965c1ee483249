"""A run directory."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from gptlab.config.identity import get_identity_settings
from gptlab.errors import GptlabError
from gptlab.store.files import FORMAT, read_record, write_json, write_text
from gptlab.store.metrics import MetricsFile
from gptlab.store.migration import migrate_config, relocate_paths
from gptlab.store.snapshot import Snapshot

Status = Literal["running", "finished", "interrupted", "diverged", "failed"]
RESULT = "result.json"
OVERFIT_NATS = 0.01
"""A final loss this far above the best is more than noise."""


@dataclass(kw_only=True)
class Result:
    """result.json. A metric that is unknown or not finite is None."""

    format: int = FORMAT
    status: Status = "running"
    error: str | None = None
    steps: int = 0
    tokens: int = 0
    flops: float | None = None
    params: int | None = None
    vocab_size: int
    val_loss: float | None = None
    best_val_loss: float | None = None
    best_step: int | None = None
    val_bpb: float | None = None
    val_strided_bpb: float | None = None
    val_tokens: int
    bigram_loss: float | None = None
    figures: dict[str, float] = field(default_factory=dict)
    """The last value of `train_loss`, and of everything that was logged."""
    overlap_removed: float = 0.0
    overlap_kept: float = 0.0
    train_seconds: float = 0.0
    tokens_per_second: float | None = None
    id: str
    command: str
    commit: str | None = None
    """The git commit of the user's files. `source/` has them with any uncommitted edits."""
    reused_from: str | None = None
    """The `id` of the run that this is a copy of."""
    trial: bool = False
    """Whether another sweeper chose the settings by their results. No verdict rests on it."""
    data_hash: str
    held_out_hash: str
    tokenizer_hash: str
    parent_hash: str | None = None
    code_fingerprint: str
    code_files: dict[str, str]
    code_changes: list[dict[str, Any]] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)
    """Each backend that was tried and rejected, with the reason."""
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    def get_final_metric(self, metric_name: str) -> float | None:
        """Return a logged metric or a field, or None unless the run has finished."""
        value = self.figures.get(metric_name, getattr(self, metric_name, None))
        return value if self.status == "finished" else None

    def compute_identity(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the settings of `config` that affect the result, and the hashes of its inputs."""
        hashes = {"data": self.data_hash, "tokenizer": self.tokenizer_hash}
        code = {"parent": self.parent_hash, "code": self.code_fingerprint}
        return get_identity_settings(config) | hashes | code


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def exists(self) -> bool:
        return (self.path / RESULT).is_file()

    @property
    def metrics(self) -> MetricsFile:
        return MetricsFile(self.path / "metrics.csv")

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def source(self) -> Path:
        """The snapshot of the custom code that the run trained with."""
        return self.path / "source"

    def get_checkpoint_path(self, which: str = "last") -> Path:
        return self.path / "checkpoints" / f"{which}.ckpt"

    def read_result(self) -> Result:
        try:
            return Result(**read_record(self.path / RESULT))
        except TypeError:
            raise GptlabError(f"{self.path / RESULT} was not written by gptlab.") from None

    def write_result(self, result: Result) -> None:
        write_json(self.path / RESULT, asdict(result) | {"format": FORMAT})

    def has_config(self) -> bool:
        """Return False only if the run was killed between its first two writes."""
        return (self.path / "config.yaml").is_file()

    def read_config(self) -> dict[str, Any]:
        """Return the resolved config as plain values."""
        path = self.path / "config.yaml"
        try:
            config = migrate_config(yaml.load(path.read_bytes(), yaml.CSafeLoader))
            return relocate_paths(config, self.path)
        except (yaml.YAMLError, KeyError, TypeError):
            raise GptlabError(f"{path} is damaged: restore it, or use another directory.") from None

    def write_config(self, config: dict[str, Any]) -> None:
        text = yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        write_text(self.path / "config.yaml", text)

    def read_samples(self) -> str:
        """Return one passage, or one item per line; empty until the run ends."""
        path = self.path / "samples.txt"
        return path.read_bytes().decode() if path.exists() else ""

    def write_samples(self, samples: list[str]) -> None:
        write_text(self.path / "samples.txt", "".join(f"{sample}\n" for sample in samples))


def activate_run_source(run: Path, trust_code: bool) -> AbstractContextManager[None]:
    """Return a context in which custom code comes from the run's snapshot, if that is trusted."""
    return (
        Snapshot.from_directory(RunDirectory(run).source).activate()
        if trust_code
        else nullcontext()
    )


def find_checkpoint(path: Path, which: str = "last") -> Path:
    """Return the checkpoint file for `path`, which is a run directory or a file."""
    path = path.expanduser()
    if path.is_file():
        return path
    if not path.exists():
        raise GptlabError(f"{path} does not exist: give a run directory or a checkpoint file.")
    checkpoint = RunDirectory(path).get_checkpoint_path(which)
    if checkpoint.is_file():
        return checkpoint
    if RunDirectory(path).exists():
        raise GptlabError(_explain_missing_checkpoint(RunDirectory(path), which))
    inside = next((run for run in sorted(path.iterdir()) if RunDirectory(run).exists()), None)
    hint = f"give one of its runs, such as {inside}" if inside else "give the directory of a run"
    raise GptlabError(f"{path} is not a run directory: {hint}.")


def _explain_missing_checkpoint(run: RunDirectory, which: str) -> str:
    status = run.read_result().status
    if status == "diverged":
        fix = "train it again in another out, with a lower optim.lr"
        return f"{run.path} diverged, and has no {which} checkpoint: {fix}."
    if status == "finished":
        fix = "restore it, or train it in another out"
        return f"{run.path} has lost its {which} checkpoint: {fix}."
    return f"{run.path} has no {which} checkpoint yet: let its training go further."
