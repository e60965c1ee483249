"""The schema of an experiment file, which is a named sweep."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from gptlab.config.parsing import describe_unknown_key
from gptlab.errors import GptlabError


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Settings use the keys of the command line, such as `model.norm`."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Shared by all jobs."""
    grid: dict[str, list[Any]] = field(default_factory=dict)
    """Keys to sweep, `seed` among them."""
    arms: dict[str, dict[str, Any] | None] = field(default_factory=dict)
    """Named arms, each with its own settings and, under `grid`, its own values to sweep."""
    compare: dict[str, Any] | None = None
    """If given, the experiment is a comparison, with these values for the `compare.` keys."""
    baseline: str | None = None
    best_of: str | None = None
    tuning_seeds: list[int] = field(default_factory=lambda: [1001, 1002])

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Experiment":
        names = [f"experiment.{known.name}" for known in fields(cls)]
        for key in {f"experiment.{key}" for key in values} - {*names}:
            raise GptlabError(describe_unknown_key(key, names))
        return cls(**values)

    def to_comparison(self) -> "Experiment":
        """Return the experiment without the seed and learning rate grids, which `compare` sets."""
        removed = ("seed", *["optim.lr"] * (self.best_of == "optim.lr"))

        def filter_grid(grid: dict[str, Any]) -> dict[str, Any]:
            return {key: values for key, values in grid.items() if key not in removed}

        arms = {n: a and a | {"grid": filter_grid(a.get("grid", {}))} for n, a in self.arms.items()}
        return replace(self, grid=filter_grid(self.grid), arms=arms, best_of=None)

    def __post_init__(self) -> None:
        _check_rule(isinstance(self.settings, dict), "settings must map keys to values")
        _check_rule(isinstance(self.arms, dict), "arms must map names to settings")
        _check_rule(isinstance(self.compare, dict | None), "compare must map keys to values")
        _check_rule(isinstance(self.baseline, str | None), "baseline must name one arm")
        _check_rule(
            isinstance(self.best_of, str | None),
            "best_of must be one key, such as optim.lr. To tune several, leave it out, "
            "and give gptlab.compare an interval(LOW,HIGH) for each",
        )
        _check_grid(self.grid, "grid")
        for name, arm in self.arms.items():
            _check_rule(isinstance(name, str), f"arms has the name {name}: put it in quotes")
            _check_rule(isinstance(arm, dict | None), f"arms.{name} must map keys to values")
            _check_grid((arm or {}).get("grid", {}), f"arms.{name}.grid")
        seeds = self.tuning_seeds
        is_pair = isinstance(seeds, list) and len(seeds) == 2 and seeds[0] != seeds[1]
        _check_rule(is_pair, "tuning_seeds must list two different seeds")


def _check_grid(grid: Any, key: str) -> None:
    is_valid = isinstance(grid, dict) and all(isinstance(v, list) and v for v in grid.values())
    _check_rule(is_valid, f"{key} must map each key to a list of values")


def _check_rule(is_valid: bool, rule: str) -> None:
    if not is_valid:
        raise GptlabError(f"experiment.{rule}.")
