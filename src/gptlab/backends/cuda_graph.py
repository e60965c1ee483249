"""Both passes as one CUDA graph: a small model's kernels take longer to launch than to run."""

from collections.abc import Callable

import torch
from torch import Tensor

from gptlab.backends.equivalence import check_equivalence
from gptlab.backends.replay import ReplayBackend, copy_padded
from gptlab.data.batches import Batch
from gptlab.data.modules import MicroBatch

GRAPH_TOLERANCE = 0.01  # atomic additions in bfloat16 come in any order


class CudaGraphBackend(ReplayBackend):
    def capture(self, shape: tuple[int, int], example: MicroBatch) -> None:
        """Capture the passes for batches of at most `shape`, and check them on `example`."""
        self.batch = Batch(*(example.batch.inputs.new_zeros(shape) for _ in range(2)))
        self.replay_graph, self.results = capture_graph(lambda: self.run_eagerly(self.batch))
        self.begin_micro_batch(example)
        replayed = self.replay(example.batch)
        self.begin_micro_batch(example)
        check_equivalence(replayed, self.run_eagerly(self.batch), GRAPH_TOLERANCE)

    def replay(self, batch: Batch) -> list[Tensor]:
        copy_padded(self.batch, batch)
        self.replay_graph()
        return self.results


def capture_graph[T](
    function: Callable[[], T],
    after_warm_up: Callable[[T], None] = lambda _: None,
    list_generators: Callable[[], list[torch.Generator]] = list,
) -> tuple[Callable[[], None], T]:
    """Return a function that replays `function`'s kernels, and the result that it overwrites."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # restores the current stream even if the capture fails
        after_warm_up(function())  # loading, tuning and compiling kernels cannot be captured
        for generator in list_generators():
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=stream):
            result = function()
    return graph.replay, result
