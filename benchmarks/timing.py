"""Timing whole commands, and printing how they compare."""

import os
import statistics
import subprocess
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Trial:
    seconds: float
    memory: int = 0
    loss: float | None = None
    output: str = ""


def time_command(command: list, cwd: Path | None = None, env: dict | None = None) -> Trial:
    """One run. Memory is the peak, sampled every two seconds, of its processes' shares (PSS)."""
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | (env or {}),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while True:
            try:
                status = process.wait(2)
                break
            except psutil.TimeoutExpired:
                with suppress(psutil.Error):
                    family = [p.memory_full_info() for p in (process, *process.children(True))]
                    peak = max(peak, sum(getattr(info, "pss", info.rss) for info in family))
        seconds = time.perf_counter() - started
        output.seek(0)
        if status:
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:]}")
        return Trial(seconds, peak, output=output.read())


Contender = Callable[[int], Trial]
"""Runs the work once, with the seed that it is given."""


def compare_timings(
    title: str, contenders: dict[str, Contender], options: Namespace
) -> dict[str, Trial]:
    """Take turns, seed by seed. Returns each one's median time and mean loss.

    Ratios are of medians, against the first contender.
    """
    trials: dict[str, list[Trial]] = {name: [] for name in contenders}
    for turn, seed in enumerate(options.seeds):
        sits_out = options.peer_rounds is not None and turn >= options.peer_rounds
        for name, contender in list(contenders.items())[sits_out:]:
            trials[name].append(contender(seed))
    print(f"\n{title}")
    print(f"{'':<34}{'median':>11}{'range':>17}{'sooner':>9}{'mean loss':>11}{'peak MB':>9}")
    first = statistics.median(trial.seconds for trial in next(iter(trials.values())))
    results = {}
    for name, runs in trials.items():
        times = [trial.seconds for trial in runs]
        median, memory = statistics.median(times), max(trial.memory for trial in runs)
        scale, unit = (1, "s") if first > 0.5 else (1e3, "ms")
        losses = [trial.loss for trial in runs if trial.loss is not None]
        results[name] = Trial(median, memory, statistics.mean(losses) if losses else None)
        print(
            f"{name:<34}{f'{median * scale:.2f} {unit}':>11}"
            f"{f'{min(times) * scale:.2f}-{max(times) * scale:.2f}':>17}{first / median:>8.2f}x"
            f"{f'{results[name].loss:.4f}' if losses else '':>11}"
            f"{f'{memory / 1e6:.0f}' if memory else '':>9}",
            flush=True,
        )
    return results
