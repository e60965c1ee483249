"""What the seeds that confirm a `same` may change."""

import pytest

from gptlab.analysis.decision import ArmEvidence, compute_verdict
from gptlab.analysis.intervals import Rule
from gptlab.analysis.requests import Observation


@pytest.mark.parametrize(("later_gap", "expected"), [(0.01, "same"), (0.1, "worse")])
def test_they_overturn_it_only_for_a_difference_beyond_the_margin(later_gap, expected):
    gaps = [0.004, 0.01, 0.006] + [later_gap + 0.001 * (seed % 3) for seed in range(17)]
    arms = {
        name: ArmEvidence({s: Observation((), s, 2 + w * g, 2 + w * g) for s, g in enumerate(gaps)})
        for name, w in (("baseline", 0), ("idea", 1))
    }
    result = compute_verdict({"idea": 1, "baseline": -1}, arms, Rule(0.05, margin=0.05), 20)
    assert result.interval[0] > 0 and result.verdict == expected
