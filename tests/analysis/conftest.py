import pytest

from gptlab.analysis.verdict import judge_study
from gptlab.reporting.loading import load_study
from gptlab.reporting.tables import make_arm_rows


@pytest.fixture
def summarise():
    """Return a function that gives the rows of summary.csv by arm, without plotting."""

    def summarise_arms(*directories, **options):
        verdict = judge_study(load_study(directories), **options)
        return {row["arm"]: row for c in verdict.comparisons for row in make_arm_rows(verdict, c)}

    return summarise_arms


@pytest.fixture
def no_drawing(monkeypatch):
    """Disable the page and the figures of reports."""
    for writer in ("write_page", "write_figures"):
        monkeypatch.setattr(f"gptlab.reporting.report.{writer}", lambda *arguments: None)
