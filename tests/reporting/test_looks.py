"""Looking again with more runs costs; looking again at the same runs does not."""

import pytest
from analysis.synthetic_runs import (
    BASE,
    LAYER,
    LOWER,
    NEAR,
    NONE,
    RMS,
    make_arm,
    read_csv,
    write_sweep,
)
from scipy import stats

from gptlab.reporting.report import CHANGED_SPEC_NOTE, write_report

pytestmark = pytest.mark.usefixtures("no_drawing")


def write_sweep_with_seeds(path, count):
    return write_sweep(path, make_arm(BASE[:count], RMS), make_arm(LOWER[:count], LAYER))


def test_added_seeds_tighten_the_level(tmp_path):
    looks = [
        write_report([write_sweep_with_seeds(tmp_path, n)]).verdict.look for n in (3, 3, 4, 5, 5)
    ]
    assert looks == [1, 1, 2, 3, 3]
    row = read_csv(tmp_path / "summary.csv")[1]
    expected = stats.ttest_rel(LOWER, BASE).confidence_interval(1 - 0.05 / 9)
    assert (float(row["ci_low"]), float(row["ci_high"])) == pytest.approx(tuple(expected))


def test_numbers_without_a_verdict_are_not_a_look(tmp_path):
    write_report([write_sweep_with_seeds(tmp_path, 1)])
    write_report([write_sweep(tmp_path, make_arm(BASE, RMS), make_arm([*LOWER[:4], None], LAYER))])
    assert write_report([write_sweep_with_seeds(tmp_path, 5)]).verdict.look == 1


def test_an_added_arm_is_a_look(tmp_path):
    write_report([write_sweep_with_seeds(tmp_path, 5)])
    write_sweep(tmp_path, make_arm(BASE, RMS), make_arm(LOWER, LAYER), make_arm(NEAR, NONE))
    report = write_report([tmp_path])
    assert report.verdict.look == 2
    assert any("look 2" in note for note in report.notes)


def test_another_baseline_is_the_same_look_with_a_note(tmp_path):
    write_report([write_sweep_with_seeds(tmp_path, 5)])
    report = write_report([tmp_path], baseline="model.norm=layernorm")
    assert report.verdict.look == 1
    assert CHANGED_SPEC_NOTE in report.notes
    assert CHANGED_SPEC_NOTE not in write_report([tmp_path]).notes


def test_the_best_rate_of_a_sweep_over_rates_is_no_change_of_question(tmp_path):
    arms = [
        make_arm([loss + learning_rate for loss in losses], norm | {"optim.lr": learning_rate})
        for norm, losses in ((RMS, BASE), (LAYER, LOWER))
        for learning_rate in (0.01, 0.1)
    ]
    write_report([write_sweep(tmp_path, *arms)])
    assert CHANGED_SPEC_NOTE not in write_report([tmp_path], best_of="optim.lr").notes


def test_a_look_follows_the_sweep_wherever_the_report_goes(tmp_path):
    first = write_sweep_with_seeds(tmp_path / "first", 3)
    write_report([first], out=tmp_path / "elsewhere")
    more = make_arm(BASE[3:], RMS, first_seed=4), make_arm(LOWER[3:], LAYER, first_seed=4)
    both = [first, write_sweep(tmp_path / "more", *more)]
    assert write_report(both, out=tmp_path / "both").verdict.look == 2
