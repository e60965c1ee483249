"""False verdicts and power over thousands of simulated sweeps, each judged as a real one is."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from analysis.synthetic_runs import make_config, make_result

from gptlab.analysis.study import Run, Study
from gptlab.analysis.verdict import judge_study
from gptlab.store.run import RunDirectory
from gptlab.store.sweep import Entry

SWEEPS, SD = 2000, 0.01
TWO = [("a", {}), ("b", {})]
NAMED = [(name, {}) for name in "abcd"]
GRID = [(None, {"norm": norm, "activation": act}) for norm, act in product("ab", "cd")]


def simulate_sweeps(arms, means=0.0, sds=SD, seeds=(5,)):
    """Yield each sweep's (label, verdict) pairs, over a look at each count in `seeds`."""
    result = make_result(make_config(0, {}), 2.0)
    runs = [
        Run(
            directory=RunDirectory(Path()),
            entry=Entry(folder="", name=name, axes=axes, seed=seed),
            result=replace(result),
        )
        for seed in range(max(seeds))
        for name, axes in arms
    ]
    noise = np.random.default_rng(0).standard_normal((SWEEPS, max(seeds), len(arms)))
    for losses in (2 + np.add(means, noise * sds)).reshape(SWEEPS, -1).tolist():
        for run, loss in zip(runs, losses, strict=True):
            run.result.val_loss = loss
        yield [
            (estimate.contrast.label, estimate.verdict)
            for look, count in enumerate(seeds, 1)
            for estimate in judge_study(Study(runs[: count * len(arms)], {}), look=look)
            .comparisons[0]
            .estimates
        ]


def compute_false_rate(arms, **design):
    sweeps = simulate_sweeps(arms, **design)
    return np.mean([any(verdict != "unresolved" for _, verdict in sweep) for sweep in sweeps])


EQUAL_ARMS = {
    "two arms": {"arms": TWO},
    "four named arms": {"arms": NAMED},
    "a grid with its effects": {"arms": GRID},
    "one noisy arm": {"arms": NAMED, "sds": [SD, SD, SD, 10 * SD]},
    "a noisy baseline in a grid": {"arms": GRID, "sds": [10 * SD, SD, 3 * SD, SD]},
}


@pytest.mark.parametrize(
    "design",
    [
        pytest.param(design, id=name, marks=[pytest.mark.slow] * (design["arms"] is GRID))
        for name, design in EQUAL_ARMS.items()
    ],
)
def test_equal_arms_rarely_get_a_verdict(design):
    assert 0.01 < compute_false_rate(**design) <= 0.06


@pytest.mark.parametrize(
    "arms", [TWO, pytest.param(NAMED, marks=pytest.mark.slow)], ids=["two arms", "four arms"]
)
def test_equal_arms_extended_twice_rarely_get_a_verdict(arms):
    assert 0.01 < compute_false_rate(arms, seeds=(5, 10, 20)) <= 0.08


def test_three_standard_deviations_are_found():
    sweeps = simulate_sweeps(NAMED, means=[0, 0, -3 * SD, 0])
    assert np.mean([("c", "better") in sweep for sweep in sweeps]) >= 0.65
