"""A sweep whose four runs train as one group, and its comparison with the same runs alone."""

from pathlib import Path

import numpy as np
import pytest
from commands import list_runs, read_result
from faults.process_control import TRAPPED, read_outcome

MEMBERS = [
    *(setting for setting in TRAPPED if not setting.startswith("model.activation")),
    *("optim.schedule=faults.group_trap.get_constant_factor", "trainer.precision=64-true"),
    *("-m", "seed=1,2,3,4"),
]
GROUPED = [*MEMBERS, "hydra.launcher.group_size=4"]


def read_group_sizes(out="out"):
    return [read_result(run)["hardware"].get("group_size", 1) for run in list_runs(out)]


def read_states(out="out"):
    return [(read_result(run)["status"], read_result(run)["steps"]) for run in list_runs(out)]


def assert_equals_lone_runs(uninterrupted, out="out"):
    """Compare weights, losses, samples and metrics.csv with those of undisturbed lone runs."""
    actual, expected = read_outcome(Path(out)), uninterrupted(*MEMBERS)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if key.endswith(("/last", "/best")):
            for name, weight in value.items():
                pair = np.frombuffer(actual[key][name]), np.frombuffer(weight)
                np.testing.assert_allclose(*pair, rtol=0, atol=1e-9, err_msg=f"{key} {name}")
        elif key.endswith("/metrics"):
            assert list_cells(actual[key]) == pytest.approx(list_cells(value), abs=1e-9), key
        else:
            assert actual[key] == pytest.approx(value, abs=1e-9), key


def list_cells(rows):
    return [cell and float(cell) for row in rows for cell in row.values()]
