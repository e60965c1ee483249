"""Run and sweep directories with made-up results, written through the store."""

import csv
import math

from gptlab.config.identity import compute_digest
from gptlab.store.metrics import Row
from gptlab.store.run import Result, RunDirectory
from gptlab.store.sweep import Entry, SweepDirectory, SweepRecord

STEPS, TOKENS_PER_STEP = 1000, 256
SAMPLE = "ROMEO:\nWhat light is this, that all the world doth know?\n\nJULIET:\nNay, good my lord."


def make_config(seed, settings):
    config = {
        "model": {"name": "gpt", "n_layer": 3, "norm": "rmsnorm", "activation": "relu2"},
        "data": {"name": "shakespeare", "tokenizer": "char", "vocab_size": 512, "block_size": 8}
        | {"split": "tail"},
        "optim": {"name": "adamw", "lr": 0.003},
        "trainer": {"max_steps": STEPS, "devices": 1},
        "seed": seed,
        "compile": False,
        "recipe": None,
        "out": None,
    }
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if section in config and isinstance(config[section], dict):
            config[section][name or "name"] = value
        else:
            config[key] = value
    return config


def make_result(config, outcome, **fields):
    """`outcome` is the final loss, or the status of a run that has none."""
    finished, text = not isinstance(outcome, str), config["data"]["name"]
    finals = {"val_loss": outcome, "best_val_loss": outcome} if finished else {}
    defaults = {
        "status": "finished" if finished else outcome,
        "steps": STEPS,
        "tokens": STEPS * TOKENS_PER_STEP,
        "params": 42369,
        "vocab_size": 65,
        "val_bpb": outcome / math.log(2) if finished else None,
        "val_tokens": 111539,
        "bigram_loss": 2.4819,
        "train_seconds": 4.7,
        "hardware": {"device": "cpu", "load": 0.1},
        "id": "run",
        "command": f"python -m gptlab.train seed={config['seed']}",
        "data_hash": compute_digest(text),
        "held_out_hash": compute_digest([text, "held out"]),
        "tokenizer_hash": compute_digest(config["data"]["tokenizer"]),
        "code_fingerprint": "c0de0001",
        "code_files": {"models/gpt.py": "1"},
    }
    return Result(**defaults | finals | fields)


def write_run(path, outcome, seed=1, settings=None, sample=SAMPLE, rows=10, **fields):
    run, config = RunDirectory(path), make_config(seed, settings or {})
    result = make_result(config, outcome, **fields)
    path.mkdir(parents=True, exist_ok=True)
    run.write_result(result)
    run.write_config(config)
    run.write_samples([sample])
    lines = []
    for step in range(STEPS // rows, STEPS + 1, STEPS // rows):
        loss = (result.val_loss or 3.0) + 90 / (step + 40) - 90 / (STEPS + 40)
        train_loss = loss - 0.03 + 0.02 * math.sin(step * seed)
        val_loss = loss if step % 100 == 0 else None
        row = Row(step, step * TOKENS_PER_STEP, step * 0.0047, train_loss, val_loss, 0.003, 1.0)
        lines.append(row)
    run.metrics.write_rows(lines)
    return path


def make_arm(outcomes, axes=None, name=None, first_seed=1, settings=None, **fields):
    """The jobs of an arm, one for each outcome. None is a job that has not started."""
    axes = axes or {}
    return [
        (
            Entry(
                folder=f"run-{compute_digest([name, axes])[:8]}-{seed}",
                name=name,
                axes=axes,
                seed=seed,
            ),
            outcome,
            {"settings": axes | (settings or {}), **fields},
        )
        for seed, outcome in enumerate(outcomes, first_seed)
    ]


def write_sweep(path, *arms, **record):
    jobs = [job for jobs in arms for job in jobs]
    path.mkdir(parents=True, exist_ok=True)
    command = "python -m gptlab.train experiment=made_up"
    entries = [entry for entry, *_ in jobs]
    SweepDirectory(path).write_record(
        SweepRecord(id="sweep", command=command, jobs=entries, **record)
    )
    for entry, outcome, fields in jobs:
        if outcome is not None:
            write_run(path / entry.folder, outcome, entry.seed, **fields)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


BASE = [2.131, 2.118, 2.142, 2.127, 2.135]
LOWER = [2.079, 2.071, 2.089, 2.080, 2.082]
HIGHER = [2.192, 2.176, 2.204, 2.185, 2.198]
NEAR = [2.134, 2.113, 2.145, 2.121, 2.139]
RMS, LAYER, NONE = ({"model.norm": norm} for norm in ("rmsnorm", "layernorm", "none"))
