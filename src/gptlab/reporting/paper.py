"""summary.md and summary.tex: the verdict's tables, to paste into a paper."""

import re
from pathlib import Path
from unicodedata import normalize

from gptlab.analysis.verdict import Verdict
from gptlab.reporting import formatting
from gptlab.reporting.sections import (
    VERDICT_COLUMNS,
    Cells,
    Section,
    find_filled_columns,
    make_trend_cells,
)
from gptlab.store.files import write_text

_WRAPPED = {"arm": 0.3, "effect": 0.4, "pair": 0.4, "trend": 0.4, "flags": 0.15}  # of linewidth
_TEXT = (*_WRAPPED, "verdict")
_TEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_TEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "×": r"$\times$"}
_TEX |= {"[": "{[}", "]": "{]}", "*": "{*}"} | {mark: f"\\{mark}" for mark in "&%$#_{}"}
_RULES = "% Plain rules, unless booktabs is loaded.\n" + "".join(
    rf"\providecommand{{\{name}rule}}{{\hline}}" for name in ("top", "mid", "bottom")
)


def write_paper_tables(directory: Path, verdict: Verdict, sections: list[Section]) -> None:
    tables, method, trends = [], _describe_intervals(verdict), make_trend_cells(verdict)
    for section in sections:
        arms, columns = section.arms, find_filled_columns(section.arms)
        results = [name for name in columns if name in ("arm", *VERDICT_COLUMNS)]
        costs = [name for name in columns if name not in (*VERDICT_COLUMNS, "best loss")]
        provisional = f" {formatting.PROVISIONAL_NOTE}" * ("provisional" in columns)
        tables += [
            (section.caption + method + provisional, arms, results),
            ("The size and training cost of the same arms.", arms, costs),
            (section.caption + method, section.effects, find_filled_columns(section.effects)),
        ]
    change = "The change in each delta, from the smallest size to the largest."
    tables.append((change + method, trends, find_filled_columns(trends)))
    shown = [(caption, rows, columns) for caption, rows, columns in tables if rows]
    write_text(directory / "summary.md", "\n".join(_render_markdown(*table) for table in shown))
    write_text(directory / "summary.tex", "\n".join([_RULES, *(_render_latex(*t) for t in shown)]))


def _describe_intervals(verdict: Verdict) -> str:
    """Return the caption's sentences on the confidence level and the method, after a space."""
    if not formatting.has_intervals(verdict):
        return ""
    level = formatting.format_confidence_level(verdict)
    direction = verdict.comparisons[0].metric.direction
    corrections = [f"for {verdict.family} comparisons (Bonferroni)"] * (verdict.family > 1)
    corrections += ["for sequential testing"] * bool(verdict.study.compare or verdict.look > 1)
    corrected = f", corrected {' and '.join(corrections)}" * bool(corrections)
    text = f" Delta is arm minus baseline; {direction}. Intervals are {level} confidence intervals"
    text += f" from a t-test paired by seed{corrected}."
    if verdict.tuning:
        keys = ", ".join(map(formatting.format_key_name, verdict.tuning.keys))
        text += f" Each arm's {keys} was tuned on separate seeds, and the intervals are widened"
        text += " by a bound on the tuning error."
    return text


def _render_markdown(caption: str, rows: list[Cells], columns: list[str]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~!]", r"\\\g<0>", " ".join(text.split()))

    lines = [map(escape_text, columns), ["---" if name in _TEXT else "---:" for name in columns]]
    lines += [[escape_text(row[name]) for name in columns] for row in rows]
    return "\n".join([escape_text(caption), "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def _escape_latex_character(character: str) -> str:
    """Escape `character`. One that pdflatex's fonts may lack is written as its code point."""
    letter = normalize("NFD", character)[0]
    known = " " <= letter <= "~" and ord(character) < 256
    return _TEX.get(character, character if known else f"U+{ord(character):04X}")


def _render_latex(caption: str, rows: list[Cells], columns: list[str]) -> str:
    def escape_text(text: str) -> str:
        latex_text = "".join(map(_escape_latex_character, " ".join(text.split())))
        return re.sub(r"(?<!\S)-(?=\d)", "$-$", latex_text)

    def format_line(cells: list[str]) -> str:
        texts = [
            r"\raggedright " + re.sub("[=.](?=[A-Za-z])", r"\g<0>\\allowbreak ", escape_text(cell))
            if name in _WRAPPED
            else escape_text(cell)
            for name, cell in zip(columns, cells, strict=True)
        ]
        return " & ".join(texts) + r" \tabularnewline"

    kinds = {name: rf"p{{{share}\linewidth}}" for name, share in _WRAPPED.items()}
    alignment = "".join((kinds | {"verdict": "l"}).get(name, "r") for name in columns)
    head = [r"\begin{table}", r"\centering\footnotesize", rf"\caption{{{escape_text(caption)}}}"]
    head += [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", format_line(columns), r"\midrule"]
    body = [format_line([row[name] for name in columns]) for row in rows]
    return "\n".join([*head, *body, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])
