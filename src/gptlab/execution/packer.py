"""Which jobs train together as one batched model, and how many. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from gptlab.backends.eligibility import find_batching_obstacle
from gptlab.errors import GptlabError, is_out_of_memory
from gptlab.execution.hardware import Hardware, resolve_device_type
from gptlab.execution.job import Job
from gptlab.terminal import print_line

MAX_GROUP_SIZE = {"cpu": 32, "cuda": 256}
MAX_STEP_FLOPS = {"cpu": 4e8, "cuda": 2e10}
"""Of one run. A longer step is not bound by dispatch, so `auto` leaves it alone."""
MIN_CPU_GROUP_SIZE = 3  # `vmap` about doubles the dispatch time
MAX_CPU_PADDING = 1.5  # the tokens of a padded batch of lines, over its targets
MIN_CPU_STEPS = 100  # a shorter run does not repay the checks of a group
FREE_GPU_FLOPS = 5e9  # a group's step up to this size takes about as long as a smaller one
MEMORY_SHARE = 8  # as many groups as may share a device


@dataclass
class Packer:
    group_size: int | str
    """`hydra.launcher.group_size`."""
    hardware: Hardware
    size_limits: dict[str, int] = field(default_factory=dict)
    """By group key: the size that is left after running out of memory."""
    obstacles: dict[str, str] = field(default_factory=dict)
    """By group key: why its jobs run alone."""

    def pack(self, jobs: Sequence[Job], lane_count: int) -> list[list[Job]]:
        """Partition `jobs`, the earliest first, for `lane_count` idle cores or GPUs."""
        by_key: dict[str, list[Job]] = {}
        for job in jobs:
            by_key.setdefault(job.group_key, []).append(job)
        groups = []
        for key, members in by_key.items():
            count = self._count_groups(members, math.ceil(lane_count / len(by_key)))
            if reason := self.obstacles.get(key):
                members = [replace(job, declined={"batched": reason}) for job in members]
            ends = [len(members) * index // count for index in range(count + 1)]
            groups += [members[start:end] for start, end in pairwise(ends)]
        order = {job.config.out: index for index, job in enumerate(jobs)}
        return sorted(groups, key=lambda group: order[group[0].config.out])

    def count_free_members(self, job: Job) -> int:
        """Return the size up to which a group of such jobs costs about as much as a small one."""
        if self._get_device(job) != "cuda":
            return 0
        limit = self._get_size_limit(job)
        return 0 if limit == 1 else min(limit, int(FREE_GPU_FLOPS / count_member_flops(job)))

    def record_failure(self, group: Sequence[Job], error: str) -> None:
        """Halve a group that ran out of memory. After any other error, its jobs run alone."""
        if error.startswith("cannot write"):  # a full disk would fail lone runs too
            raise GptlabError(error)
        key = group[0].group_key
        if is_out_of_memory(RuntimeError(error)) or "killed" in error:
            self.size_limits[key] = size = min(len(group) // 2, self.size_limits.get(key, 10**9))
            print_line(f"note      a group of {len(group)} runs ran out of memory: trying {size}")
        else:
            self._decline(group[0], error.removeprefix("RuntimeError: "))

    def _count_groups(self, jobs: Sequence[Job], lane_count: int) -> int:
        count = math.ceil(len(jobs) / self._get_size_limit(jobs[0])) if len(jobs) > 1 else 1
        if self.group_size != "auto":
            return count
        count = min(len(jobs), math.ceil(count / lane_count) * lane_count)  # no lane stays idle
        min_size = MIN_CPU_GROUP_SIZE if self._get_device(jobs[0]) == "cpu" else 1
        return count if len(jobs) >= min_size * count else len(jobs)

    def _get_size_limit(self, job: Job) -> int:
        key = job.group_key
        limit = self.group_size if isinstance(self.group_size, int) else self._choose_size(job)
        if limit > 1 and (obstacle := find_batching_obstacle(job.config)):
            self._decline(job, obstacle)
        return 1 if key in self.obstacles else min(limit, self.size_limits.get(key, limit))

    def _choose_size(self, job: Job) -> int:
        config, device, flops = job.config, self._get_device(job), count_member_flops(job)
        if flops > MAX_STEP_FLOPS.get(device, 0):
            return 1
        memory = self.hardware.gpu_memory
        if device == "cpu":  # the compiled step is quicker still, and a lone run packs its lines
            is_compiled = job.compiles if config.compile == "auto" else config.compile
            is_padded = flops > MAX_CPU_PADDING * job.step_flops
            if is_compiled or is_padded or config.trainer.max_steps < MIN_CPU_STEPS:
                return 1
            memory = self.hardware.memory
        return max(1, min(MAX_GROUP_SIZE[device], memory // MEMORY_SHARE // estimate_memory(job)))

    def _get_device(self, job: Job) -> str:
        return resolve_device_type(job.config.trainer.accelerator, self.hardware)

    def _decline(self, job: Job, reason: str) -> None:
        if reason not in self.obstacles.values():
            runs = "the runs" if job.arm == "all" else f"runs like {job.arm}"
            print_line(f"note      {runs} are not batched: {reason}")
        self.obstacles[job.group_key] = reason


def count_member_flops(job: Job) -> float:
    """Return the FLOPs of one member's step, whose lines are padded to whole windows."""
    data = job.config.data
    windows = data.batch_size * (2 if job.dataset.longest > data.block_size else 1)
    return 6 * job.size.dense * windows * data.block_size


def estimate_memory(job: Job) -> int:
    """Return about how many bytes one member adds to its group."""
    size, data = job.size, job.config.data
    # A layer has an activation for each row of its matrix.
    floats_per_token = 8 * size.dense / math.sqrt(size.matrix or size.dense)
    floats_per_token += 4 * job.dataset.tokenizer.vocab_size
    return round(4 * (8 * size.params + floats_per_token * data.batch_size * data.block_size))
