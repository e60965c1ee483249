"""A sweep's progress: a live view on a terminal, and a line for each event anywhere else."""

import math
import sys
import time
from collections import Counter
from collections.abc import Sequence

from rich.live import Live
from rich.text import Text

from gptlab.config.command_line import shorten_path
from gptlab.execution.job import Job
from gptlab.execution.launchers.base import Event
from gptlab.terminal import escape_control_characters, format_duration, print_line

MAX_SHOWN_JOBS = 16  # running jobs with a line of their own
LOG_INTERVAL_SECONDS = 30


class ProgressView:
    def __init__(self) -> None:
        self.ends: Counter[str] = Counter()
        self.contrast_lines: list[str] = []
        self.started = self.shown_at = time.monotonic()
        self.live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() else None

    def show_ended(self, members: Sequence[tuple[Event, str]], left: int) -> None:
        """Print one line for a job or a run group. Each member comes with its result's summary."""
        results = [event.result for event, _ in members if event.result]
        self.ends.update(result.status for result in results)
        total, ((first, summary), *others) = self.ends.total() + left, members
        if failed := [pair for pair in members if pair[0].result.status == "failed"]:  # type: ignore[union-attr]
            first, summary = failed[0]
            summary += f"\n    log: {shorten_path(first.log or first.job.run.log)}"
        elif others:
            losses = [result.val_loss for result in results if result.val_loss is not None]
            diverged = sum(result.status == "diverged" for result in results)
            parts = [f"{min(losses):.4f} to {max(losses):.4f}"] if losses else []
            summary = ", ".join(parts + [f"{diverged} diverged"] * bool(diverged))
        count = f"[{self.ends.total():>{len(str(total))}}/{total}]"
        print_line(f"{count} {_format_label([event.job for event, _ in members])}  {summary}")

    def refresh_view(
        self,
        launched: Sequence[list[Job]],
        waiting: int,
        contrast_lines: list[str],
        deadline: float = math.inf,
    ) -> None:
        """`contrast_lines` are a comparison's intervals so far, and `deadline` its time limit."""
        now = time.monotonic()
        has_changed = bool(self.ends) and contrast_lines != self.contrast_lines
        if now - self.shown_at < (
            0.25 if self.live else 0 if has_changed else LOG_INTERVAL_SECONDS
        ):
            return
        self.contrast_lines = contrast_lines
        self.shown_at, ends = now, self.ends
        lines, done, running = [], float(ends.total()), 0
        total = ends.total() + sum(map(len, launched)) + waiting
        for group in (group for group in launched if group[0].run.exists()):  # the rest are queued
            row, steps = group[0].run.metrics.read_last_row(), group[0].config.trainer.max_steps
            done, running = (
                done + (len(group) * row.step / steps if row else 0),
                running + len(group),
            )
            state = f"step {row.step:,}/{steps:,}  loss {row.train_loss:.4f}" if row else "starting"
            lines.append(f"  {_format_label(group)}  {state}")
        seconds = (now - self.started) * (total - done) / done if done else math.inf
        seconds = min(seconds, max(0, deadline - now))
        left = format_duration(seconds) if seconds < math.inf else "?"
        headline = (
            f"{total - ends.total() - running} queued, {running} running, "
            f"{ends['finished'] + ends['diverged']} done, {ends['failed']} failed; {left} left"
        )
        text = escape_control_characters(
            "\n".join(
                [
                    headline,
                    *contrast_lines[:MAX_SHOWN_JOBS],
                    *lines[:MAX_SHOWN_JOBS] * (not has_changed or bool(self.live)),
                ]
            )
        )
        if self.live:
            self.live.start()
            self.live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
        else:
            print_line(text)

    def close(self) -> None:
        if self.live:
            self.live.stop()


def _format_label(group: Sequence[Job]) -> str:
    """Return a job's arm and seed, or else what the arms of a group's members have in common."""
    job, *others = group
    if others:
        words = [
            word for word in str(job.arm).split() if all(word in str(o.arm).split() for o in others)
        ]
        return " ".join([*words, f"({len(group)} runs)"]).removeprefix("all ")
    seed = "tuning" if job.tuning else f"seed={job.config.seed}"
    return f"{job.arm} {seed}".removeprefix("all ")
