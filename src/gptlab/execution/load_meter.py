"""Measures the CPU load of other processes while a job trains."""

import operator
import os
import time

import psutil


class LoadMeter:
    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.start = self._read_cpu_times()

    def measure_load(self) -> float:
        """Return the fraction of all cores used by other processes, assuming equal ranks."""
        seconds, total_busy, own_busy = map(operator.sub, self._read_cpu_times(), self.start)
        other_busy = max(0.0, total_busy - own_busy * self.ranks)
        return round(other_busy / seconds / (os.cpu_count() or 1), 2)

    def _read_cpu_times(self) -> tuple[float, float, float]:
        machine, process_time = psutil.cpu_times(), os.times()
        return time.monotonic(), machine.user + machine.nice + machine.system, sum(process_time[:4])
