"""Kill training at random moments, continue it, and compare it with an uninterrupted run.

python benchmarks/faults.py --kills 100 --seed 1
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import chdir, suppress
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

STEPS = 60
KILLS_PER_RUN = 10
TIMEOUT_SECONDS = 300
SETTINGS = [
    *("data=text", "data.path=text.txt", "data.block_size=16", "data.batch_size=8"),
    *("model.n_layer=1", "model.n_embd=16", "model.dropout=0.1", f"trainer.max_steps={STEPS}"),
    *("trainer.log_every_n_steps=2", "trainer.val_check_interval=15", "trainer.accelerator=cpu"),
    "trainer.checkpoint_seconds=0.02",  # so that saves also fall between logged steps
]
KINDS = {"single": [], "two ranks": ["trainer.devices=2"], "sweep": ["-m", "seed=1,2,3"]}


class Command:
    """`gptlab train` in a process of its own, forked from a server that has done the imports.

    The command forks its ranks from that same server, so they are its siblings.
    """

    def __init__(self, *arguments: object) -> None:
        forkserver.set_forkserver_preload(["gptlab.execution.preload", "gptlab.sweeps.command"])
        forkserver.ensure_running()
        server = forkserver._forkserver
        self.arguments = list(map(str, arguments))
        self.server = psutil.Process(server._forkserver_pid)
        self.log = Path(f"command-{time.monotonic_ns()}.log").absolute()
        # Python 3.12's fork server has no authentication key.
        names = ("_forkserver_address", "_forkserver_authkey")
        connection = {name: getattr(server, name, None) for name in names}
        self.process = multiprocessing.get_context("forkserver").Process(
            target=_run_train_command,
            args=(self.arguments, dict(os.environ), self.log, connection),
        )
        self.process.start()

    def list_ranks(self) -> list[psutil.Process]:
        return [child for child in self.server.children() if child.pid != self.process.pid]

    def wait_until(self, reached: Callable[[], object], poll_seconds: float = 0.002) -> bool:
        """Wait for a moment in the command's life. False if it ends first."""
        wait_for(lambda: reached() or not self.process.is_alive(), poll_seconds)
        return self.process.is_alive()

    def wait_for_exit(self) -> int | None:
        """The exit status, once the command has ended and left no rank behind."""
        wait_for(lambda: not self.process.is_alive() and not self.list_ranks())
        return self.process.exitcode


def _run_train_command(
    arguments: list[str], env: dict[str, str], log: Path, connection: dict
) -> None:
    from gptlab.train import main

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ.update(env)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    vars(forkserver._forkserver).update(connection)
    forkserver.ensure_running = forkserver._forkserver.ensure_running = lambda: None
    main(arguments)


def wait_for(reached: Callable[[], object], poll_seconds: float = 0.02) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not reached():
        if time.monotonic() > deadline:
            raise TimeoutError("a process hangs, or has outlived its command")
        time.sleep(poll_seconds)


def write_text(directory: Path) -> None:
    words = random.Random(0).choices(["the", "quick", "brown", "fox", "jumps", "over"], k=1500)
    (directory / "text.txt").write_text(" ".join(words))


def read_outcome(out: Path) -> dict[str, Any]:
    """All that must not depend on faults, for each run in a run or sweep directory."""
    import torch

    found = {}
    for run in sorted(path.parent for path in out.rglob("result.json")):
        name, result = run.relative_to(out), json.loads((run / "result.json").read_text())
        for key in ("status", "steps", "tokens", "val_loss", "best_val_loss", "best_step"):
            found[f"{name}/{key}"] = result[key]
        with (run / "metrics.csv").open(newline="") as file:
            found[f"{name}/metrics"] = [row | {"seconds": ""} for row in csv.DictReader(file)]
        found[f"{name}/samples"] = (run / "samples.txt").read_text()
        for which in ("last", "best"):
            model = torch.load(run / f"checkpoints/{which}.ckpt", weights_only=True)["model"]
            found[f"{name}/{which}"] = {key: w.numpy().tobytes() for key, w in model.items()}
    return found


def _count_rows(out: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in out.rglob("metrics.csv"))


def _find_partial_checkpoints(out: Path) -> set[tuple[Path, int]]:
    """The checkpoints that are being written, or were when their writer died."""
    with suppress(FileNotFoundError):
        return {(path, path.stat().st_mtime_ns) for path in out.rglob(".*.ckpt.partial")}
    return set()


def _inject_kill(command: Command, out: Path, rows: float, rng: random.Random) -> str | None:
    """Kill the command, a rank or all, after some rows are logged. Returns when it landed."""
    moment = rng.choices(["start", "step", "save"], [1, 3, 3])[0]
    kill_targets, delay, which = (
        rng.choice(["command", "rank", "all"]),
        rng.random(),
        rng.randrange(2),
    )
    earlier, logged = _find_partial_checkpoints(out), _count_rows(out)
    if moment != "start":
        command.wait_until(lambda: _count_rows(out) > max(rows, logged))
    time.sleep(delay * (0.5 if moment == "start" else 0.01))
    ranks = command.list_ranks()  # beforehand, as finding them takes longer than a save does
    if moment == "save":
        command.wait_until(lambda: _find_partial_checkpoints(out) - earlier, poll_seconds=0.0005)
    if kill_targets == "rank" and ranks:
        ranks = [ranks[which % len(ranks)]]
    else:
        command.process.kill()
    for rank in ranks if kill_targets != "command" else []:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    if kill_targets == "rank" and "-m" in command.arguments:
        command.wait_until(lambda: "FAILED" in command.log.read_text())
        command.process.kill()  # or its other jobs would finish, and leave little to kill
    if command.wait_for_exit() == 0:
        return None
    return "during a save" if _find_partial_checkpoints(out) - earlier else "elsewhere"


def run_kill_trial(kind: str, kills: int, rng: random.Random) -> Counter[str]:
    """Kill one kind of command this often, in the current directory. Raises if anything is lost."""
    write_text(Path.cwd())

    def start_command(out: Path) -> Command:
        return Command(*KINDS[kind], *SETTINGS, f"out={out}")

    def finish_command(out: Path) -> dict[str, Any]:
        command = start_command(out)
        if command.wait_for_exit():
            raise AssertionError(f"{out} did not finish:\n{command.log.read_text()}")
        return read_outcome(out)

    reference = Path(f"{kind} uninterrupted")
    expected, landed = finish_command(reference), Counter[str]()
    while (left := kills - landed.total()) > 0:
        out = Path(f"{kind} {rng.getrandbits(32):08x}")
        for share in sorted(rng.random() for _ in range(min(left, KILLS_PER_RUN))):
            command = start_command(out)
            if not (when := _inject_kill(command, out, share * _count_rows(reference), rng)):
                break
            if "Traceback" in (printed := command.log.read_text()):
                raise AssertionError(f"{out} crashed:\n{printed}")
            landed[when] += 1
        if (actual := finish_command(out)) != expected:
            keys = sorted(key for key in expected | actual if actual.get(key) != expected.get(key))
            raise AssertionError(f"{out} differs from the uninterrupted run in {keys}")
    return landed


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    os.environ["OMP_NUM_THREADS"] = "1"
    report = os.fdopen(os.dup(1), "w", buffering=1)
    with TemporaryDirectory() as directory, chdir(directory), Path("ranks.log").open("w") as log:
        os.dup2(log.fileno(), 1)  # ranks print wherever their server does
        os.environ["GPTLAB_CACHE_DIR"] = str(Path(directory, "cache"))
        for index, kind in enumerate(KINDS):
            kills = len(range(index, options.kills, len(KINDS)))
            landed = run_kill_trial(kind, kills, random.Random(f"{options.seed} {kind}"))
            saves = landed["during a save"]
            print(f"{kind}: {kills} kills, {saves} during a save; nothing lost", file=report)
    os.dup2(report.fileno(), 1)


if __name__ == "__main__":
    main()
