"""The choices made for a GPU, tested without one."""

from dataclasses import replace

import pytest
from configs import compose_config

from gptlab.errors import GptlabError
from gptlab.execution.hardware import Hardware, count_available_cores, resolve_job
from gptlab.execution.job import ModelSize, plan_job

LAPTOP = Hardware(cores=8, threads=4, memory=16 * 10**9, compiler=True)
ONE_GPU = replace(LAPTOP, gpus=("new",), gpu_memory=8 * 10**9, bfloat16=True)
OLD_GPUS = replace(ONE_GPU, gpus=("old", "old"), bfloat16=False)
SMALL = ModelSize(200_000, 200_000)


@pytest.fixture
def resolved(tmp_path):
    def resolve_config(hardware, *overrides, size=SMALL):
        job = plan_job(compose_config("data=pydoc", *overrides), "").replace_config(
            out=str(tmp_path)
        )
        return resolve_job(replace(job, size=size), hardware).config

    return resolve_config


@pytest.mark.parametrize(
    ("hardware", "accelerator", "precision", "threads"),
    [
        (LAPTOP, "cpu", "32-true", 4),
        (ONE_GPU, "cuda", "bf16-mixed", 1),
        (OLD_GPUS, "cuda", "32-true", 1),
    ],
)
def test_device_and_precision_are_detected(resolved, hardware, accelerator, precision, threads):
    trainer = resolved(hardware).trainer
    assert (trainer.accelerator, trainer.precision, trainer.threads) == (
        accelerator,
        precision,
        threads,
    )


def test_a_cpu_takes_bfloat16_only_if_asked_and_if_it_has_it(resolved):
    zen, asked = replace(LAPTOP, cpu_bfloat16=True), "trainer.precision=bf16-native"
    assert resolved(zen).trainer.precision == "32-true"
    chosen = [resolved(hardware, asked).trainer.precision for hardware in (zen, ONE_GPU)]
    assert chosen == ["bf16-mixed"] * 2
    chosen = [resolved(hardware, asked).trainer.precision for hardware in (LAPTOP, OLD_GPUS)]
    assert chosen == ["32-true"] * 2


@pytest.mark.parametrize(
    ("hardware", "override", "message"),
    [
        (ONE_GPU, "trainer.devices=2", "trainer.devices=1"),
        (LAPTOP, "trainer.accelerator=cuda", "not on this machine"),
        (OLD_GPUS, "trainer.precision=bf16-mixed", "16-mixed or 32-true"),
        (LAPTOP, "trainer.num_nodes=2", "torchrun or srun"),
        (replace(LAPTOP, compiler=False), "compile=true", "compiler"),
    ],
)
def test_what_the_hardware_lacks_is_refused(resolved, hardware, override, message):
    with pytest.raises(GptlabError, match=message):
        resolved(hardware, override)


def test_a_model_must_fit_the_gpu_rather_than_the_host(resolved):
    large = ModelSize(7 * 10**8, 7 * 10**8)
    assert resolved(LAPTOP, size=large).trainer.accelerator == "cpu"
    with pytest.raises(GptlabError, match=r"model\.n_embd"):
        resolved(ONE_GPU, size=large)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_cores_respect_affinity_and_container_limits(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert count_available_cores(tmp_path) == cores
