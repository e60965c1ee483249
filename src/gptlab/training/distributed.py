"""The ranks of one job: their collective operations, and Lightning's strategy for them."""

import os
from typing import TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy

from gptlab.training.network import find_network_interface
from gptlab.training.placement import Placement

T = TypeVar("T")


class ProcessGroup:
    def __init__(self, placement: Placement, accelerator: str) -> None:
        self.rank, self.ranks = placement.rank, placement.ranks
        self.device = torch.device(accelerator)
        if accelerator == "cuda":
            self.device = torch.device("cuda", placement.gpu % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
        if self.ranks > 1:
            store, *_ = next(dist.rendezvous(placement.meeting, self.rank, self.ranks))
            os.environ.setdefault("GLOO_SOCKET_IFNAME", find_network_interface(placement, store))
            # Gradients go by NCCL. Our own numbers go by gloo, and never make a GPU wait.
            backend = "cpu:gloo,cuda:nccl" if accelerator == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.ranks)

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the rank that prints and writes."""
        return self.rank == 0

    def configure_threads(self, count: int) -> None:
        torch.set_num_threads(count)
        torch.set_flush_denormal(True)  # unused rows' moments decay into denormals, which are slow

    def sum(self, *values: float) -> list[float]:
        if self.ranks == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total)
        return total.tolist()

    def gather_floats(self, value: float) -> list[float]:
        """Return every rank's `value`, in one exchange and without pickling."""
        return self.sum(*(value if rank == self.rank else 0.0 for rank in range(self.ranks)))

    def broadcast_object(self, value: T) -> T:
        box = [value]
        if self.ranks > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value)
        return values

    def has_shared_gpu(self) -> bool:
        if self.device.type != "cuda":
            return False
        card = str(torch.cuda.get_device_properties(self.device).uuid)
        return len(set(self.gather(card))) < self.ranks

    def close(self) -> None:
        if self.ranks > 1:
            self.sum(0)  # nobody leaves while rank 0 is still writing
            dist.destroy_process_group()

    def create_strategy(self, find_unused_parameters: bool) -> Strategy:
        if self.ranks == 1:
            return SingleDeviceStrategy(self.device)
        return DDPStrategy(
            parallel_devices=[self.device],
            gradient_as_bucket_view=True,
            find_unused_parameters=find_unused_parameters,
        )

    def create_environment(self) -> LightningEnvironment:
        """Every rank is presented as a node with one device, so Lightning starts no process."""
        return _ExternalEnvironment(self.rank)


class _ExternalEnvironment(LightningEnvironment):
    """Replaces Lightning's detection of SLURM, torchrun or MPI."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.rank
