"""Time five edits through the loop of docs/loop.md, as whole commands, from an empty cache.

python benchmarks/edit_loop.py [OVERRIDE ...]

The overrides replace the default, `recipe=small_gpt trainer.max_steps=1000`. Each question is asked
again in a new directory. A clearly bad edit is then also asked with `compare.reuse=false`, which by
then finds its compiled step in the cache, so the ratio is conservative.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gptlab.config.identity import compute_digest
from gptlab.store.run import RunDirectory

DEFAULT_OVERRIDES = ["recipe=small_gpt", "trainer.max_steps=1000"]
SOURCE = """import torch.nn.functional as F
from torch import nn


class Mine(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.up = nn.Linear(config.n_embd, 4 * config.n_embd)
        self.down = nn.Linear(4 * config.n_embd, config.n_embd)

    def forward(self, x, context):
        hidden = F.relu(self.up(x))
        return self.down(hidden)
"""
# The name, whether it is clearly bad, and a replacement that applies whatever was kept before.
EDITS = [
    ("square the activation", False, "self.up(x))", "self.up(x)).square()"),
    ("remove the MLP's output", True, "return self.down", "return 0 * self.down"),
    ("gate the hidden units", False, "down(hidden", "down(hidden.roll(1, -1).sigmoid() * hidden"),
    ("narrow the MLP to one unit", True, "4 * config.n_embd", "1"),
    ("widen the MLP to 8x", False, "4 * config", "8 * config"),
]


def run_git(*arguments: str) -> None:
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run(["git", *identity, *arguments], check=True, stdout=subprocess.DEVNULL)


def time_comparison(out: str, *overrides: str) -> tuple[float, dict]:
    """Return the seconds of the command, and its verdict.json."""
    command = [sys.executable, "-m", "gptlab.compare", "model.mlp=my_model.Mine", *overrides]
    command += ["compare.baseline_ref=HEAD", "compare.require=better", f"out={out}"]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if done.returncode not in (0, 3):
        sys.exit(done.stdout + done.stderr)
    return seconds, json.loads(Path(out, "verdict.json").read_text())


def count_retrained_runs(directory: Path) -> int:
    """Return how many finished runs below `directory` repeat the training of another."""
    counts: Counter[str] = Counter()
    for path in directory.glob("*/*/result.json"):
        run = RunDirectory(path.parent)
        result = run.read_result()
        if result.status == "finished" and not result.reused_from:
            counts[compute_digest(result.compute_identity(run.read_config()))] += 1
    return counts.total() - len(counts)


def run_edits(overrides: list[str]) -> None:
    source = Path("my_model.py")
    source.write_text(SOURCE)
    run_git("init", "--quiet")
    run_git("add", source.name)
    run_git("commit", "--message", "Add the MLP")
    print("| edit | verdict | trained | reused | seconds | repeated | reuse=false | ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for index, (name, is_bad, old, new) in enumerate(EDITS):
        assert old in source.read_text()
        source.write_text(source.read_text().replace(old, new))
        seconds, report = time_comparison(f"outputs/{index}", *overrides)
        repeated, again = time_comparison(f"outputs/{index}-repeated", *overrides)
        assert again["trained_runs"] == 0
        verdict, without_reuse = report["arms"][1]["verdict"], " | "
        if is_bad:
            reference, _ = time_comparison(f"no_reuse/{index}", *overrides, "compare.reuse=false")
            without_reuse = f"{reference:.1f} | {seconds / reference:.2f}"
        counts = f"{report['trained_runs']} | {report['reused_runs']}"
        times = f"{seconds:.1f} | {repeated:.1f} | {without_reuse}"
        print(f"| {name} | {verdict} | {counts} | {times} |", flush=True)
        if verdict == "better":
            run_git("commit", "--all", "--message", name)
        else:
            run_git("checkout", "--quiet", source.name)
    print(f"\nRuns trained twice: {count_retrained_runs(Path('outputs'))}")


def main() -> None:
    os.environ["GPTLAB_DATA_DIR"] = str(Path(os.environ.get("GPTLAB_DATA_DIR", "data")).absolute())
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cache:
        os.environ["GPTLAB_CACHE_DIR"] = cache
        with contextlib.chdir(directory):
            run_edits(sys.argv[1:] or DEFAULT_OVERRIDES)


if __name__ == "__main__":
    main()
