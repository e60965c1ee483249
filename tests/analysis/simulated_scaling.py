"""Simulated ladders, on which the baseline's loss is a known function of its compute."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
from analysis.designs import FINISHED, run_comparison
from analysis.simulated_arms import Design, SimulatedArms

from gptlab.analysis.intervals import LOOKS
from gptlab.analysis.study import Run, Study
from gptlab.analysis.verdict import judge_study
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import CompareRecord, Entry, SweepRecord

WIDTH = "model.n_embd"


@dataclass(frozen=True)
class Ladder:
    multiplier: float = 1.0
    """The second arm does as well as the baseline would with this many times the compute."""
    widths: tuple[int, ...] = (16, 32, 64)
    reducible: float = 1.2
    """The loss that compute can take away, at the first width."""
    exponent: float = 0.15
    early: float = 0.0
    """A further loss that falls quickly, so that the curve is no single power law."""
    sd: float = 0.006
    seeds: int | None = 5
    """None adds seeds until the arms are settled, as `compare` does."""

    def compute_loss(self, compute):
        return 1.3 + self.reducible * compute**-self.exponent + self.early / compute

    def simulate_verdict(self, number):
        rng, runs = np.random.default_rng(number), []
        sweeps = {}
        if not self.seeds:
            plan = CompareRecord(margin=0.01, pairs="baseline", first_seed=1, axes=[], chosen={})
            sweeps = {Path(): SweepRecord(id="", command="", jobs=[], compare=plan)}
        for seed in count(1):
            runs += self._simulate_runs(seed, rng)
            if seed == self.seeds or (not self.seeds and seed in LOOKS):
                verdict = judge_study(Study(runs, sweeps), within=WIDTH)
                verdict_labels = [
                    e.verdict for level in verdict.comparisons for e in level.estimates
                ]
                if self.seeds or "unresolved" not in verdict_labels or seed == 12:
                    return verdict

    def _simulate_runs(self, seed, rng):
        seed_noise = 0.004 * rng.standard_normal()
        for width in self.widths:
            compute = (width / self.widths[0]) ** 2.5
            for name, worth in (("base", 1), ("idea", self.multiplier)):
                loss = (
                    self.compute_loss(compute * worth)
                    + seed_noise
                    + self.sd * rng.standard_normal()
                )
                metrics = {"val_loss": loss, "best_val_loss": loss, "flops": 1e9 * compute}
                entry = Entry(folder="", name=name, axes={WIDTH: width}, seed=seed)
                result = replace(FINISHED, params=12 * width**2, **metrics)
                yield Run(directory=RunDirectory(Path()), entry=entry, result=result)


PLANTED = {
    "1.4 times, a sweep": Ladder(1.4),
    "1.4 times, a comparison": Ladder(1.4, seeds=None),
    "0.7 times": Ladder(0.7),
    "3 times, on a curve that bends sharply": Ladder(3, exponent=0.4),
    "2 times, on a nearly flat curve": Ladder(2, reducible=0.25, seeds=8),
    "1.15 times, which is barely resolved": Ladder(1.15),
    "1.4 times, with little noise": Ladder(1.4, sd=0.0005),
    "3 times, bending sharply, with little noise": Ladder(3, exponent=0.4, sd=0.0005),
    "1.4 times, on two power laws, with little noise": Ladder(1.4, early=0.5, sd=0.0005),
    "2 times, on five uneven sizes": Ladder(2, widths=(16, 24, 48, 64, 128)),
}


def check_coverage(ladder, number):
    """For each multiplier that the report states, whether its interval holds the planted one."""
    stated = [
        e.multiplier for c in ladder.simulate_verdict(number).comparisons for e in c.estimates
    ]
    return [found.low <= ladder.multiplier <= found.high for found in stated if found]


def has_false_sweep_verdict(number):
    verdict = Ladder().simulate_verdict(number)
    estimates = [*verdict.trends, *(e for c in verdict.comparisons for e in c.estimates)]
    return any(estimate.verdict in ("better", "worse") for estimate in estimates)


def simulate_tuned_ladder(number, curves=("relu2", "gelu"), gains=(0, 0, 0)):
    """Three sizes of two arms, each with its own best rate, through `compare`'s procedure."""
    minima = [-0.2 * size - gain * arm for size, gain in enumerate(gains) for arm in (0, 1)]
    world = SimulatedArms(Design(curves * 3, tuple(minima)), number)
    return run_comparison(world, levels=[(0, 1), (2, 3), (4, 5)], level_positions=[0, 1, 2])


def has_false_comparison_verdict(number, curves=("relu2", "gelu")):
    return any(
        s.verdict in ("better", "worse") for s in simulate_tuned_ladder(number, curves).results
    )
