"""The tables and figures for a paper."""

import re
import shutil
import subprocess

import pytest
from analysis.synthetic_runs import BASE, LOWER, make_arm, write_sweep

from gptlab.reporting.report import write_report

NAMES = ["a_b 100% \\end{table}", "[x] & $y^2 #1 ~{|<\\", "*λ=0.5 ≤ 中 é"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    arms = [
        make_arm([x - width / 200 for x in losses], {"model.n_embd": width}, name, flops=width**2)
        for width in (16, 32)
        for name, losses in zip(NAMES, (BASE, LOWER, LOWER), strict=True)
    ]
    sweep = write_sweep(tmp_path_factory.mktemp("paper"), *arms)
    write_report([sweep], within="model.n_embd")
    return sweep


def test_the_tex_compiles_whatever_the_arms_are_called(directory):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not on PATH")
    document = r"\documentclass{article}\begin{document}\input{summary}\end{document}"
    (directory / "paper.tex").write_text(document)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper"]
    done = subprocess.run(command, cwd=directory, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert r"a\_b 100\% \textbackslash{}end\{table\}" in (directory / "summary.tex").read_text()


def test_a_name_stays_in_its_markdown_cell(directory):
    table = (directory / "summary.md").read_text().split("\n\n")[1].splitlines()
    assert len(table) == 2 + len(NAMES)
    assert len({line.replace("\\\\", "").replace("\\|", "").count("|") for line in table}) == 1
    assert "-0.0504" in table[3] and "better" in table[3]


def test_the_caption_gives_the_level_and_the_method(directory):
    caption = re.search(r"\\caption.*", (directory / "summary.tex").read_text())[0]
    assert r"95\% confidence intervals from a t-test paired by seed" in caption
    assert "for 6 comparisons (Bonferroni)" in caption  # 2 arms at 2 widths, and their trends
    assert "sequential" not in caption and "tuned" not in caption


def test_the_figures_have_labels_and_no_headline(directory):
    forest, scaling = ((directory / f"{name}.svg").read_text() for name in ("report", "scaling"))
    assert "a_b 100%" in forest and "Furthest" not in forest
    assert "Furthest" in (directory / "report.html").read_text()
    assert "training FLOPs" in scaling and "parameters" in scaling
    for name in ("report", "scaling"):
        assert (directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
