"""GPUs that cannot be used, Macs and clusters, against stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from commands import TINY, read_result
from torch.utils._python_dispatch import TorchDispatchMode

from gptlab.execution.torchrun import detect_external_launch
from gptlab.inference import devices
from gptlab.training import network
from gptlab.training.distributed import ProcessGroup
from gptlab.training.placement import Placement


@pytest.fixture
def gpu(monkeypatch):
    """Lists one GPU, as NVML would, until CUDA_VISIBLE_DEVICES hides it."""

    def install_gpu(properties):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
        monkeypatch.setattr(
            "torch.cuda.device_count", lambda: len(os.getenv("CUDA_VISIBLE_DEVICES"))
        )
        monkeypatch.setattr("torch.cuda.get_device_properties", properties)
        monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_80", "compute_90"])

    devices.find_cuda_problem.cache_clear()
    yield install_gpu
    devices.find_cuda_problem.cache_clear()


def raise_old_driver(_):
    raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please")


def get_old_gpu_properties(_):
    return SimpleNamespace(name="Tesla P100", major=6, minor=0, total_memory=10**10)


@pytest.mark.parametrize(
    ("properties", "cause"),
    [
        (raise_old_driver, "too old (found version 12020)"),
        (get_old_gpu_properties, "no kernels for the Tesla P100"),
    ],
)
def test_a_gpu_that_cannot_run_is_named_and_the_cpu_works(gptlab, gpu, properties, cause):
    gpu(properties)
    assert gptlab("train", *TINY, "trainer.accelerator=cpu", "out=cpu").err == ""
    assert cause in gptlab("train", *TINY, "out=auto").err
    assert read_result("auto")["val_loss"] == read_result("cpu")["val_loss"]
    error = gptlab("train", *TINY, "trainer.accelerator=cuda", status=2).err
    assert cause in error and "trainer.accelerator=cpu" in error
    gptlab("evaluate", "auto")
    assert cause in gptlab("sample", "auto", "--device", "cuda", status=2).err


@pytest.mark.parametrize(("version", "usable"), [((7, 0), False), ((8, 9), True), ((12, 0), True)])
def test_kernels_serve_later_gpus_as_cuda_says(gpu, version, usable):
    gpu(lambda _: SimpleNamespace(name="card", major=version[0], minor=version[1]))
    assert (devices.find_cuda_problem() is None) is usable


def test_training_and_scoring_avoid_what_mps_lacks(gptlab):
    class WithoutTake(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator is not torch.ops.aten.take.default
            return operator(*args, **kwargs or {})

    with WithoutTake():
        gptlab("train", *TINY, "trainer.max_steps=1", "data.block_size=512", "out=run")
    assert read_result("run")["status"] == "finished"


def test_macos_never_forks():
    code = (
        "import multiprocessing, sys; sys.platform = 'darwin'\n"
        "from gptlab.execution import processes; print(processes._CONTEXT.get_start_method())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "spawn\n"


def test_validating_and_scoring_use_no_tf32(gptlab, monkeypatch):
    allowed, forward = {True: set(), False: set()}, torch.nn.LSTM.forward

    def record_forward(self, *arguments):
        allowed[self.training].add(torch.backends.cudnn.allow_tf32)
        return forward(self, *arguments)

    monkeypatch.setattr(torch.nn.LSTM, "forward", record_forward)
    gptlab("train", *TINY, "model=lstm", "out=run")
    gptlab("evaluate", "run")
    assert allowed == {True: {True}, False: {False}}


def test_an_interactive_srun_shell_is_no_launch(monkeypatch):
    step = {"STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 1, "STEP_NODELIST": "a", "STEP_ID": 0}
    shell = {"JOB_ID": 7, "PROCID": 0, "LOCALID": 0, "PTY_PORT": 4000, "TASK_PID": os.getppid()}
    for name, value in (step | shell).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert detect_external_launch() is None
    monkeypatch.setenv("SLURM_TASK_PID", str(os.getpid()))  # `srun python ...` from that shell
    assert detect_external_launch().placement.ranks == 4


def test_gloo_gets_the_interface_that_leads_to_the_other_nodes(monkeypatch):
    """The first node's own name resolves to loopback, as it does on Debian."""
    gpus = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "10.0.0.1"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in gpus.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: listed)
    routes = {"first": "127.0.0.1", "10.0.0.2": "10.0.0.1"}
    monkeypatch.setattr(network, "_find_local_address", routes.__getitem__)
    store, used = torch.distributed.HashStore(), []
    store.set("gptlab/address/1", "10.0.0.2")
    monkeypatch.setattr("torch.distributed.rendezvous", lambda *_: iter([(store, 0, 2)]))
    monkeypatch.setattr(
        "torch.distributed.init_process_group",
        lambda *_, **__: used.append(os.getenv("GLOO_SOCKET_IFNAME")),
    )
    with patch.dict(os.environ):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        ProcessGroup(Placement(0, 2, 0, "tcp://first:1"), "cpu")
        os.environ["GLOO_SOCKET_IFNAME"] = "docker0"
        ProcessGroup(Placement(0, 2, 0, "tcp://first:1"), "cpu")
    assert used == ["ib0", "docker0"]
