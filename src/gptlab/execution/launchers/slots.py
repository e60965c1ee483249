"""Allocates this machine's cores, GPUs and memory to concurrent jobs."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceRequirement:
    cores: int = 0
    gpus: int = 0
    among: tuple[int, ...] = ()
    """The allowed GPU indices. Empty means all."""
    shares: bool = False
    """Whether the job is small enough to share its one GPU."""
    memory: int = 0


@dataclass(frozen=True)
class Lease:
    requirement: ResourceRequirement
    gpus: tuple[int, ...]


class Slots:
    """Each GPU has `jobs_per_gpu` slots. A job with `shares` takes one, and any other all."""

    def __init__(self, cores: int, gpus: int, jobs_per_gpu: int, memory: int) -> None:
        self.cores, self.gpus, self.slots_per_gpu, self.memory = cores, gpus, jobs_per_gpu, memory
        self.leases: list[Lease] = []

    def acquire_lease(self, requirement: ResourceRequirement) -> Lease | None:
        """Return a lease if the job fits now. A job that exceeds a total runs alone."""
        held = [lease.requirement for lease in self.leases]
        for kind, total in (("cores", self.cores), ("memory", self.memory)):
            requested, used = (
                getattr(requirement, kind),
                sum(getattr(other, kind) for other in held),
            )
            if requested and used and requested + used > total:
                return None
        max_used = self.slots_per_gpu - self._count_slots(requirement)
        gpus = sorted(requirement.among or range(self.gpus), key=self._count_used_slots)[
            : requirement.gpus
        ]
        if len(gpus) < requirement.gpus or any(
            self._count_used_slots(gpu) > max_used for gpu in gpus
        ):
            return None
        self.leases.append(Lease(requirement, tuple(gpus)))
        return self.leases[-1]

    def acquire_leases(self, waiting: Sequence[ResourceRequirement]) -> dict[int, Lease]:
        """Return a lease, by index in `waiting`, for each job that fits, the earliest first."""
        granted, refused = {}, set()
        for index, requirement in enumerate(waiting):
            if requirement not in refused and (lease := self.acquire_lease(requirement)):
                granted[index] = lease
            else:
                refused.add(requirement)
        return granted

    def release_lease(self, lease: Lease) -> None:
        self.leases.remove(lease)

    def _count_slots(self, requirement: ResourceRequirement) -> int:
        return 1 if requirement.shares else self.slots_per_gpu

    def _count_used_slots(self, gpu: int) -> int:
        return sum(
            self._count_slots(lease.requirement) for lease in self.leases if gpu in lease.gpus
        )
