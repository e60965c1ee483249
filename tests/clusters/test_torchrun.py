import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from commands import read_result
from faults.process_control import (
    TRAPPED,
    Command,
    disarm_trap,
    list_trapped_pids,
    read_outcome,
    start_process_group,
    wait_for,
)

from gptlab.execution.torchrun import detect_external_launch

TORCHRUN = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def start_two_nodes(*second_only):
    """The second node is given a directory that it must never touch."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                start_process_group(
                    [
                        *torchrun,
                        f"--node-rank={node}",
                        "-m",
                        "gptlab.train",
                        *TRAPPED,
                        *node_overrides,
                    ],
                    f"node{node}",
                )
            )
            for node, node_overrides in enumerate([["out=out"], ["out=unused", *second_only]])
        ]


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def check_finishes_as_one_node_would(uninterrupted):
    with start_two_nodes() as nodes:
        assert [node.wait() for node in nodes] == [0, 0], Path("node0").read_text()
    assert read_outcome(Path("out")) == uninterrupted("trainer.devices=2", *TRAPPED)
    assert not Path("unused").exists() and "validation" not in Path("node1").read_text()


@pytest.mark.slow
def test_two_ranks_in_torchruns_environment_give_what_two_devices_do(uninterrupted, monkeypatch):
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    nodes = []
    expected = uninterrupted("trainer.devices=2", *TRAPPED)  # the server starts outside a launch
    with monkeypatch.context() as patch:
        for rank, out in enumerate(["out=out", "out=unused"]):
            rank_environment = {
                "WORLD_SIZE": 2,
                "LOCAL_WORLD_SIZE": 1,
                "RANK": rank,
                "LOCAL_RANK": 0,
            }
            for name, value in (rendezvous | rank_environment).items():
                patch.setenv(name, str(value))
            nodes.append(Command(*TRAPPED, out))
    assert [node.wait_for_exit() for node in nodes] == [0, 0], nodes[0].log.read_text()
    assert read_outcome(Path("out")) == expected
    assert not Path("unused").exists() and "validation" not in nodes[1].log.read_text()


@pytest.mark.slow
def test_two_nodes_give_what_one_node_with_two_devices_does(uninterrupted):
    check_finishes_as_one_node_would(uninterrupted)


@pytest.mark.slow
def test_a_signal_to_one_node_stops_both_and_they_continue(uninterrupted):
    Path("hold").touch()
    with start_two_nodes() as nodes:
        wait_for(lambda: len(list_trapped_pids()) == 2)
        nodes[1].terminate()
        wait_for(lambda: len(list_trapped_pids()) == 1)
        disarm_trap()
        assert all(node.wait() for node in nodes)
    assert (read_result("out")["status"], read_result("out")["steps"]) == ("interrupted", 10)
    assert "Interrupted. Continue with:" in Path("node0").read_text()
    check_finishes_as_one_node_would(uninterrupted)


@pytest.mark.slow
def test_nodes_that_disagree_are_refused():
    with start_two_nodes("seed=2") as nodes:
        assert all(node.wait() for node in nodes)
    assert "error: the ranks disagree on seed" in Path("node0").read_text()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("env", "arguments", "named"),
    [
        (TORCHRUN, [], "give out="),
        (
            TORCHRUN,
            ["out=out", "trainer.devices=4"],
            "trainer.devices=4, but the launcher started 2",
        ),
        (TORCHRUN, ["-m", "seed=1,2"], "-m does not run under torchrun"),
        ({}, ["trainer.num_nodes=2"], "trainer.num_nodes=2 needs torchrun or srun"),
        ({}, ["trainer.strategy=fsdp"], "trainer.strategy"),
    ],
)
def test_what_is_not_supported_is_named(gptlab, monkeypatch, env, arguments, named):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    assert named in gptlab("train", *TRAPPED, *arguments, status=2).err


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[03-05,09],big1", "gpu03"), ("r[1,2]-n[08-09]", "r1-n08")],
)
def test_srun_ranks_meet_on_the_first_node(monkeypatch, nodes, first):
    step = {"STEP_NUM_TASKS": 8, "STEP_NUM_NODES": 4, "STEP_NODELIST": nodes, "STEP_ID": 0}
    for name, value in (step | {"JOB_ID": 77, "PROCID": 5, "LOCALID": 1}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    launch = detect_external_launch()
    assert (launch.nodes, launch.placement.rank, launch.placement.gpu) == (4, 5, 1)
    assert launch.placement.meeting.startswith(f"tcp://{first}:")
