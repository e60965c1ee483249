"""`torch.compile`, which works for any model. Every process traces the model again."""

import os
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from gptlab.backends.eager import EagerBackend
from gptlab.config.schema import ResolvedConfig
from gptlab.data.batches import Batch
from gptlab.store.disk_cache import COMPILER, get_size_limit, hold_compiler_cache, trim_cache
from gptlab.store.files import get_cache_directory
from gptlab.training.loss import Losses

# Precompiled headers would go to $TMPDIR, at over 100 MB each.
NO_HEADERS = {"cpp_cache_precompile_headers": False, "aot_inductor.precompile_headers": False}
# Left to PyTorch, which raises for an index out of range where a parallel kernel would abort.
INDEXING_OPERATORS = (
    "index.Tensor",
    "gather.default",
    "embedding.default",
    "index_put.default",
    "scatter.src",
    "scatter.value",
    "scatter_add.default",
)


class CompileBackend(EagerBackend):
    def __init__(self, eager: EagerBackend, examples: list[Batch]) -> None:
        """Compile for the shapes of `examples`, under the caller's autocast."""
        super().__init__(**vars(eager))
        # With a C++ wrapper, no Python runs between kernels. On a GPU the graph does that.
        is_cpu = examples[0].inputs.is_cpu
        falls_back = is_cpu and self.has_custom_code and torch.get_num_threads() > 1
        options: Any = NO_HEADERS | {"cpp_wrapper": is_cpu and not falls_back}
        self.loss_function = torch.compile(eager.loss_function.__call__, options=options)  # type: ignore[assignment]
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        with ExitStack() as stack:
            if falls_back:
                from torch._inductor.lowering import force_fallback

                for name in INDEXING_OPERATORS:
                    stack.enter_context(force_fallback(attrgetter(name)(torch.ops.aten)))
            for batch in examples:
                objective_sum = self.loss_function(self.model, batch).objective_sum
                torch.autograd.grad(objective_sum, parameters, allow_unused=True)

    def forward(self, batch: Batch) -> Losses:
        try:
            with torch.compiler.set_stance("eager_on_recompile"):  # a rare shape does not repay it
                return super().forward(batch)
        except (IndexError, RuntimeError):
            with torch.compiler.set_stance("force_eager"):
                super().forward(batch)  # raises it again, with the line of custom code
            raise


@contextmanager
def use_deterministic_kernels(config: ResolvedConfig) -> Iterator[None]:
    """By default, compiled code sums an embedding's gradient in the order of its threads."""
    trainer, previous_mode = config.trainer, torch.get_deterministic_debug_mode()
    if config.compile and trainer.accelerator == "cpu" and trainer.threads > 1:
        torch.set_deterministic_debug_mode("warn")
        # That mode would also fill each new tensor, which takes time and changes no result.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


@contextmanager
def use_compiler_cache() -> Iterator[Path]:
    """Point Inductor at its cache, and yield the directory for compiled steps."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    cache = os.environ.get(variable) or str(get_cache_directory() / COMPILER)
    hold_compiler_cache()
    with ExitStack() as stack:
        stack.callback(trim_cache, get_size_limit())

        def make_shell_safe(directory: Path) -> Path:
            """Inductor does not quote paths in its commands, so link to one that needs quoting."""
            directory.mkdir(parents=True, exist_ok=True)
            if shlex.quote(str(directory)) == str(directory):
                return directory
            link = Path(stack.enter_context(TemporaryDirectory(prefix="gptlab-")), "link")
            link.symlink_to(directory)
            return link

        os.environ[variable] = str(make_shell_safe(Path(cache)))
        stack.callback(os.environ.__setitem__, variable, cache)
        yield make_shell_safe(get_cache_directory() / "steps")
