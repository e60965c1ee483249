"""Small run and sweep directories, as training would leave them."""

from dataclasses import replace

from PIL import Image

from gptlab.config.schema import WandbConfig
from gptlab.store.metrics import Row
from gptlab.store.run import Result, RunDirectory
from gptlab.store.sweep import Entry, SweepDirectory, SweepRecord

OFFLINE = WandbConfig(kind="wandb", project="tests", entity=None, mode="offline", timeout=30)
DATA = {
    "name": "names",
    "path": None,
    "val_path": None,
    "column": None,
    "encoding": "utf-8",
    "split": "spread",
    "overlap": "remove",
    "tokenizer": "char",
    "vocab_size": 512,
    "tokenizer_name": None,
    "block_size": 16,
    "batch_size": 4,
}


def make_run(path, status="finished", steps=30, seed=1, data=None, data_hash="d", **settings):
    path.mkdir(parents=True)
    run = RunDirectory(path)
    hashes = {"held_out_hash": "h", "tokenizer_hash": "t", "code_fingerprint": "c"}
    run.write_result(
        Result(
            id=f"id-{path.name}",
            command=f"gptlab train out={path}",
            error=f"cannot write {path}" if status == "failed" else None,
            vocab_size=28,
            val_tokens=100,
            data_hash=data_hash,
            code_files={str(path / "model.py"): "c"},
            **hashes,
        )
    )
    run.write_config(
        {
            "model": {"name": "gpt", "norm": "rmsnorm"},
            "data": DATA | (data or {}),
            "logger": {"kind": "none"},
            "seed": seed,
            "init_from": None,
            "out": str(path),
        }
        | settings
    )
    run.metrics.truncate_to_step(0)
    append_training_rows(run, steps, status)
    return run


def append_training_rows(run, steps, status):
    """Log every tenth step up to `steps`, validate at every twentieth, and end with `status`."""
    last = run.metrics.read_last_row()
    for step in range(last.step + 10 if last else 10, steps + 1, 10):
        val_loss = None if step % 20 else 40 / step
        run.metrics.append_row(Row(step, step * 64, step / 4, 30 / step, val_loss, 0.01, 1.0))
    final = 1.5 if status == "finished" else None
    if final:
        run.write_samples(["emma", "zorblax"])
    run.write_result(replace(run.read_result(), status=status, steps=steps, val_loss=final))


def make_sweep(path, key="model.norm", values=("rmsnorm", "layernorm"), seeds=(1, 2)):
    jobs = [
        Entry(folder=f"arm{index}-seed{seed}", name=None, axes={key: value}, seed=seed)
        for seed in seeds
        for index, value in enumerate(values)
    ]
    for job in jobs:
        make_run(path / job.folder, seed=job.seed)
    sweep = SweepDirectory(path)
    sweep.write_record(SweepRecord(id="sweep-1", command="gptlab train -m", jobs=jobs))
    (path / "summary.csv").write_text(
        f"arm,n,delta,verdict\n{jobs[0].format_arm_label()},2,,baseline\n{jobs[1].format_arm_label()},2,-0.5,better\n"
    )
    Image.new("RGB", (8, 8)).save(path / "report.png")
    return sweep
