"""gptlab's sweepers. Every Hydra application imports this file, so it imports little."""

from typing import Any

from hydra.plugins.sweeper import Sweeper


class GridSweeper(Sweeper):
    """`hydra/sweeper=grid`: every combination of the listed values, and then a verdict."""

    compares = False

    def __init__(self, params: Any) -> None:
        """`params` are read from the config, where their interpolations are still in place."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.context, self.task, self.master = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> None:
        from gptlab.sweeps.command import run_sweep

        run_sweep(self.master, self.context, self.task.invocation, self.compares)


class CompareSweeper(GridSweeper):
    """`hydra/sweeper=compare`: tunes each combination, and adds seeds until all are settled."""

    compares = True
