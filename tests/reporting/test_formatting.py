from pathlib import Path

import pytest
from analysis.synthetic_runs import BASE, LAYER, LOWER, RMS, make_arm, write_sweep


@pytest.mark.parametrize(("margin", "minor"), [("0.1", True), ("0.052", False)])
def test_a_gain_whose_whole_interval_is_within_the_margin_says_so(
    gptlab, no_drawing, margin, minor
):
    write_sweep(Path("sweep"), make_arm(BASE, RMS), make_arm(LOWER, LAYER))  # -0.050 ± 0.004
    printed = " ".join(gptlab("report", "sweep", "--margin", margin).out.split())
    assert "is better than" in printed
    assert ("less than the margin" in printed) == minor
