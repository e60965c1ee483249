import pytest
from hypothesis import given
from hypothesis import strategies as st

from gptlab.execution.hardware import Hardware
from gptlab.execution.launchers.local import make_slots
from gptlab.execution.launchers.slots import ResourceRequirement, Slots

SLOTS_PER_GPU = 3


def compute_loads(leases, gpus):
    """The share of each GPU that is promised."""
    return [
        sum(
            1 if lease.requirement.shares else SLOTS_PER_GPU
            for lease in leases
            if gpu in lease.gpus
        )
        / SLOTS_PER_GPU
        for gpu in range(gpus)
    ]


@pytest.mark.parametrize("gpus", [1, 2, 8])
@given(st.data())
def test_no_gpu_is_oversubscribed_or_idle_while_a_job_fits(gpus, data):
    kinds = [
        ResourceRequirement(gpus=1, shares=True),
        *(ResourceRequirement(gpus=n) for n in (1, 2, 4, 8) if n <= gpus),
    ]
    waiting = data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=40))
    slots, running = Slots(cores=4, gpus=gpus, jobs_per_gpu=SLOTS_PER_GPU, memory=1), []
    while waiting or running:
        leases = slots.acquire_leases(waiting)
        assert all(len(set(lease.gpus)) == waiting[index].gpus for index, lease in leases.items())
        running += leases.values()
        waiting = [requirement for index, requirement in enumerate(waiting) if index not in leases]
        busy = compute_loads(running, gpus)
        assert max(busy) <= 1
        for requirement in waiting:
            assert min(busy) == 1 if requirement.shares else busy.count(0) < requirement.gpus
        slots.release_lease(running.pop(data.draw(st.integers(0, len(running) - 1))))


def test_small_jobs_spread_over_the_gpus_before_they_share():
    leases = Slots(4, 2, SLOTS_PER_GPU, 1).acquire_leases(
        [ResourceRequirement(gpus=1, shares=True)] * 4
    )
    assert [lease.gpus for lease in leases.values()] == [(0,), (1,), (0,), (1,)]


def test_cores_and_memory_limit_the_jobs_and_an_oversized_one_runs_alone():
    assert list(
        Slots(4, 0, 1, 1).acquire_leases([ResourceRequirement(cores=n) for n in (1, 2, 2, 1, 1)])
    ) == [0, 1, 3]
    assert list(
        Slots(4, 0, 1, 10).acquire_leases([ResourceRequirement(cores=1, memory=4)] * 4)
    ) == [0, 1]
    assert list(
        Slots(2, 0, 1, 1).acquire_leases(
            [ResourceRequirement(cores=4), ResourceRequirement(cores=1)]
        )
    ) == [0]


@pytest.mark.parametrize(
    ("cores", "gpus", "gib", "indices"),
    [(64, 1, 80, 8), (16, 4, 80, 4), (16, 1, 6, 3), (16, 1, 1, 1), (2, 8, 80, 1)],
)
def test_a_gpu_is_shared_as_far_as_its_cores_and_memory_go(cores, gpus, gib, indices):
    gpu_hardware = {"gpus": ("card",) * gpus, "gpu_memory": gib * 2**30}
    assert (
        make_slots(Hardware(cores=cores, threads=1, memory=1, **gpu_hardware), "auto").slots_per_gpu
        == indices
    )
