"""Memory and open files over a sweep of many tiny jobs, and over one long run.

python benchmarks/memory.py --jobs 200 --steps 100000
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from gptlab.store.run import RunDirectory

TINY = ["data=pydoc", "model=bigram", "data.batch_size=8", "trainer.max_steps=5"]
FLAT_MB, FLAT_FILES = 10, 4


class Reading(NamedTuple):
    done: float
    """The share of the work."""
    megabytes: float
    files: int


def watch_process(arguments: Sequence[str], done: Callable[[], float]) -> list[Reading]:
    """Readings of the command's own process, for as long as it has work to do."""
    command = [sys.executable, "-m", "gptlab.train", *arguments]
    process, readings = psutil.Popen(command, stdout=subprocess.DEVNULL), []
    while process.poll() is None:
        with suppress(psutil.Error):
            megabytes, files = process.memory_info().rss / 1e6, process.num_fds()
            if (share := done()) < 1:
                readings.append(Reading(share, megabytes, files))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(process.returncode)
    return readings


def show_readings(title: str, readings: list[Reading]) -> bool:
    """Print each fifth of the work. Flat means no growth after the first, which loads libraries."""
    fifths = [[r for r in readings if int(r.done * 5) == fifth and r.done] for fifth in range(5)]
    if not all(fifths[1:]):
        raise SystemExit(f"{title} is too short to measure.")
    megabytes = [median(r.megabytes for r in fifth) for fifth in fifths[1:]]
    files = [median(r.files for r in fifth) for fifth in fifths[1:]]
    flat = megabytes[-1] - megabytes[0] < FLAT_MB and files[-1] - files[0] <= FLAT_FILES
    print(f"{title}: {'flat' if flat else 'GROWING'}")
    for fifth, (size, count) in enumerate(zip(megabytes, files, strict=True), 1):
        print(f"  {fifth * 20}–{fifth * 20 + 20}%\t{size:7.1f} MB  {count:3.0f} open files")
    return flat


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args(argv)
    with TemporaryDirectory() as directory:
        sweep, run = Path(directory, "sweep"), RunDirectory(Path(directory, "run"))
        over_sweep = watch_process(
            ["-m", *TINY, f"seed=range({options.jobs})", f"out={sweep}"],
            lambda: len(list(sweep.glob("*/samples.txt"))) / options.jobs,
        )
        flat = show_readings(f"the launcher of {options.jobs:,} jobs", over_sweep)
        over_run = watch_process(
            ["recipe=microgpt", f"trainer.max_steps={options.steps}", f"out={run.path}"],
            lambda: row.step / options.steps if (row := run.metrics.read_last_row()) else 0,
        )
        flat &= show_readings(f"microgpt for {options.steps:,} steps", over_run)
    raise SystemExit(not flat)


if __name__ == "__main__":
    main()
