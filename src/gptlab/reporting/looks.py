"""looks.json: the sets of runs on which a verdict has been given.

Adding runs until a verdict appears inflates the false positive rate, so each new set of runs is
a further look, with a stricter confidence level. The same runs are always the same look.
"""

from dataclasses import asdict, dataclass
from pathlib import Path

from gptlab.analysis.study import Study
from gptlab.analysis.verdict import Verdict
from gptlab.config.identity import compute_digest
from gptlab.errors import GptlabError
from gptlab.store.files import FORMAT, read_record, write_json

LOOKS = "looks.json"


@dataclass(frozen=True)
class Look:
    number: int
    evidence: str  # a digest of the finished runs
    runs: int
    baseline: str
    best_of: str | None
    within: str | None = None


class Looks:
    """The looks recorded in a study's sweeps and in `directory`, where new ones are written."""

    def __init__(self, study: Study, directory: Path) -> None:
        self._directory = directory
        runs = [run for run in study.counted if run.status == "finished"]
        losses = ([r.identity, r.entry.seed, r.get_final_metric("val_loss")] for r in runs)
        self._evidence = compute_digest(sorted(map(compute_digest, losses)))
        known = {look.evidence: look for p in [*study.sweeps, directory] for look in _read_looks(p)}
        self._earlier = known.get(self._evidence)
        self.number = self._earlier.number if self._earlier else len(known) + 1

    def record_look(self, verdict: Verdict) -> None:
        """Record `verdict`, unless it has no interval or `compare` has allowed for its looks."""
        if verdict.family and not self._earlier and not verdict.study.compare:
            looks = list(map(asdict, [*_read_looks(self._directory), self._make_look(verdict)]))
            write_json(self._directory / LOOKS, {"format": FORMAT, "looks": looks})

    def has_changed_spec(self, verdict: Verdict) -> bool:
        """Return whether these runs were first judged with another baseline, key or `within`."""
        return bool(verdict.family) and self._earlier not in (None, self._make_look(verdict))

    def _make_look(self, verdict: Verdict) -> Look:
        best_of = verdict.tuning.keys[0] if verdict.tuning else None
        baseline, run_count = verdict.comparisons[0].baseline.label, len(verdict.study.counted)
        return Look(verdict.look, self._evidence, run_count, baseline, best_of, verdict.within)


def _read_looks(directory: Path) -> list[Look]:
    path = directory / LOOKS
    try:
        return [Look(**look) for look in read_record(path)["looks"]] if path.exists() else []
    except (KeyError, TypeError):
        raise GptlabError(f"{path} was not written by gptlab.") from None
