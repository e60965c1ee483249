"""The commands that are timed: gptlab's, the plain baseline's, and the peers' where given."""

import csv
import itertools
import json
import math
import os
import re
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import Contender, Trial, time_command
from gptlab.store.files import LOCK

PYTHON, HERE = sys.executable, Path(__file__).parent
DATA = Path(os.environ.get("GPTLAB_DATA_DIR", "data")).absolute()
WARM_UP = 50  # steps left out of a step's time

# The flags that nanoGPT's README gives for a CPU, but for the length of the run.
NANOGPT_CPU = (
    "--device=cpu --eval_iters=20 --log_interval=1 --block_size=64 --batch_size=12 "
    "--n_layer=4 --n_head=4 --n_embd=128 --dropout=0.0 --lr_decay_iters=2000"
)


def make_gptlab_contender(
    *overrides: str,
    per_step: Callable | None = None,
    loss: str = "val_loss",
    cache: Path | None = None,
) -> Contender:
    """One run, by default with empty caches. `per_step` picks from its steps' times."""

    def run_trial(seed: int) -> Trial:
        with tempfile.TemporaryDirectory() as temp_directory:
            out = Path(temp_directory, "run")
            command = [PYTHON, "-m", "gptlab.train", *overrides, f"seed={seed}", f"out={out}"]
            trial = time_command(command, env={"GPTLAB_CACHE_DIR": str(cache or temp_directory)})
            if not per_step:
                trial.loss = json.loads((out / "result.json").read_text())[loss]
                return trial
            with (out / "metrics.csv").open() as file:
                rows = [(int(row["step"]), float(row["seconds"])) for row in csv.DictReader(file)]
        spans = itertools.pairwise(row for row in rows if row[0] >= WARM_UP)
        return Trial(per_step((b[1] - a[1]) / (b[0] - a[0]) for a, b in spans))

    return run_trial


def make_gptlab_sweep_contender(*overrides: str, cache: Path | None = None) -> Contender:
    def run_trial(_: int) -> Trial:
        with tempfile.TemporaryDirectory() as temp_directory:
            command = [
                PYTHON,
                "-m",
                "gptlab.train",
                "-m",
                *overrides,
                f"out={temp_directory}/sweep",
            ]
            trial = time_command(command, env={"GPTLAB_CACHE_DIR": str(cache or temp_directory)})
            results = [
                json.loads(p.read_text()) for p in Path(temp_directory).glob("sweep/*/result.json")
            ]
        trial.loss = statistics.mean(result["val_loss"] for result in results)
        return trial

    return run_trial


def make_throughput_contender(*overrides: str, run_count: int) -> Contender:
    """Seconds for each run of a sweep, from the first job's start to the last one's result."""

    def run_trial(seed: int) -> Trial:
        with tempfile.TemporaryDirectory() as directory:
            out, seeds = Path(directory, "sweep"), f"seed=range({seed},{seed + run_count})"
            command = [PYTHON, "-m", "gptlab.train", "-m", *overrides, seeds, f"out={out}"]
            trial = time_command(command, env={"GPTLAB_CACHE_DIR": directory})
            paths = list(out.glob("*/result.json"))
            seconds = max(p.stat().st_mtime for p in paths) - (out / LOCK).stat().st_mtime
            loss = statistics.mean(json.loads(path.read_text())["val_loss"] for path in paths)
        return Trial(seconds / run_count, trial.memory, loss)

    return run_trial


def make_gptlab_compare_contender(*overrides: str) -> Contender:
    """With empty caches, on seeds that no other round has. It must settle every arm."""

    def run_trial(seed: int) -> Trial:
        with tempfile.TemporaryDirectory() as temp_directory:
            out = Path(temp_directory, "sweep")
            command = [PYTHON, "-m", "gptlab.compare", *overrides, f"seed={seed}001", f"out={out}"]
            trial = time_command(command, env={"GPTLAB_CACHE_DIR": temp_directory})
            with (out / "summary.csv").open(encoding="utf-8-sig") as file:
                verdicts = [row["verdict"] for row in csv.DictReader(file)]
            runs = len(json.loads((out / "sweep.json").read_text())["jobs"])
        print(f"compare: {runs} runs in {trial.seconds:.0f} s: {', '.join(verdicts)}", flush=True)
        if "unresolved" in verdicts:
            raise SystemExit(f"{command} did not settle:\n{trial.output[-3000:]}")
        return trial

    return run_trial


def make_baseline_contender(*arguments: str, per_step: bool = False) -> Contender:
    def run_trial(seed: int) -> Trial:
        return _parse_output(
            time_command([PYTHON, HERE / "baseline.py", *arguments, "--seed", seed]), per_step
        )

    return run_trial


def make_shell_loop_contender(*arguments: str, runs: int, width: int | None = None) -> Contender:
    """Norm × activation with the plain script: two runs of each arm, scaled up to `runs`.

    Each run has all the cores or, under `xargs -P width`, one.
    """

    def run_trial(seed: int) -> Trial:
        cores = width or 1
        arms = itertools.product(("rmsnorm", "layernorm"), ("relu2", "gelu"))
        flags = [f"--norm {norm} --activation {activation}" for norm, activation in arms]
        flags *= math.lcm(8, cores) // len(flags)  # so that no core idles at the end
        with tempfile.NamedTemporaryFile("w") as lines:
            print(*flags, sep="\n", file=lines, flush=True)
            script = [PYTHON, HERE / "baseline.py", *arguments, "--seed", seed]
            loop = 'xargs -L 1 -P "$0" "$@" < "$LINES_FILE"'
            env = {"LINES_FILE": lines.name} | ({"OMP_NUM_THREADS": "1"} if width else {})
            trial = time_command(["sh", "-c", loop, cores, *script], env=env)
        return Trial(trial.seconds * runs / len(flags), trial.memory)

    return run_trial


def make_nanogpt_contender(checkout: Path, flags: str, per_step: bool = False) -> Contender:
    """nanoGPT's train.py, in a copy of the checkout. Preparing its data is not timed."""

    def run_trial(_: int) -> Trial:
        with tempfile.TemporaryDirectory() as temp_directory:
            copy = shutil.copytree(
                checkout, Path(temp_directory, "peer"), ignore=lambda *_: [".git"]
            )
            shutil.copyfile(DATA / "tinyshakespeare.txt", copy / "data/shakespeare_char/input.txt")
            time_command([PYTHON, "data/shakespeare_char/prepare.py"], copy)
            command = [PYTHON, "train.py", "config/train_shakespeare_char.py", *flags.split()]
            return _parse_output(
                time_command(command, copy, {"TORCHINDUCTOR_CACHE_DIR": temp_directory}), per_step
            )

    return run_trial


def make_makemore_contender(checkout: Path) -> Contender:
    """Its loss is on a split of its own, with repeats on both sides, so it is not shown."""

    def run_trial(seed: int) -> Trial:
        with tempfile.TemporaryDirectory() as temp_directory:
            flags = [
                "-i",
                DATA / "names.txt",
                "-o",
                temp_directory,
                "--max-steps",
                8000,
                "--seed",
                seed,
            ]
            return time_command([PYTHON, checkout / "makemore.py", *flags])

    return run_trial


def make_inner_contender(*arguments: object) -> Contender:
    """Work that benchmarks/inner.py times from inside its process."""
    return lambda _: Trial(
        float(time_command([PYTHON, HERE / "inner.py", *arguments]).output.split()[-1])
    )


def _parse_output(trial: Trial, per_step: bool) -> Trial:
    """The plain baseline and nanoGPT print their steps and losses alike."""
    if per_step:
        steps = re.findall(r"iter (\d+): loss \S+ time ([\d.]+)ms", trial.output)
        return Trial(statistics.median(float(ms) / 1e3 for n, ms in steps if int(n) >= WARM_UP))
    trial.loss = min(map(float, re.findall(r"val loss ([\d.]+)", trial.output)))
    return trial
