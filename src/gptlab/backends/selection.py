"""The callback that replaces a module's eager backend with the quickest one that is correct."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback

from gptlab.backends.attention import use_explicit_attention
from gptlab.backends.compile import CompileBackend, use_compiler_cache, use_deterministic_kernels
from gptlab.backends.cpu_trace.backend import CpuTraceBackend
from gptlab.backends.cuda_graph import CudaGraphBackend
from gptlab.backends.eager import EagerBackend
from gptlab.backends.eligibility import is_eligible
from gptlab.backends.kernels import use_custom_gradients
from gptlab.backends.matmul import can_use_openblas, use_onednn
from gptlab.backends.replay import ReplayBackend, copy_padded
from gptlab.backends.replayability import compute_step_key, find_replay_obstacle
from gptlab.config.schema import CustomOptimConfig, ResolvedConfig
from gptlab.data.batches import Batch
from gptlab.data.sampler import WindowSampler
from gptlab.errors import GptlabError
from gptlab.signals import StopRequest

SAMPLED_STEPS = 50


@dataclass(eq=False)
class BackendSelector(Callback):
    """Compiles and captures before the run's clock starts."""

    config: ResolvedConfig
    code: dict[str, str]
    requested_compile: bool | str
    """The value of `compile` before `auto` was resolved."""
    step_flops: float
    uses_onednn: bool
    stop: StopRequest
    on_declined: Callable[[str, str], None]
    """Called with the name of a backend that cannot be used, and the reason."""

    def __post_init__(self) -> None:
        self.kernel_settings, self.matmul_settings = ExitStack(), ExitStack()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        config, data, eager = self.config, trainer.datamodule, module.backend
        names = ["compile"] if config.compile else []
        can_capture = is_eligible("cuda_graph", config, data.dataset.longest, self.step_flops)
        names += ["cuda_graph"] if can_capture and self.requested_compile else []
        if names and (obstacle := find_replay_obstacle(config, self.code, module.vocab_size)):
            while names:
                self.on_declined(names.pop(0), obstacle)
        self.logged_names = []
        if names and eager.has_custom_code:
            # Outside `_decline_on_error`, so that a fault in custom code is reported with its line.
            with torch.no_grad():
                self.logged_names = list(eager.forward(self._create_widest_batch(data)).logged)
        can_pad = not (config.data.lines and self.logged_names)  # a logged mean counts the padding
        is_captured = "cuda_graph" in names and can_pad
        data.pack = getattr(module.model, "takes_positions", False) and not is_captured

        self.kernel_settings.enter_context(use_deterministic_kernels(config))
        self._select_matmul()
        if "compile" in names:
            with self._decline_on_error("compile"), self.stop.abort_on_signal("any"):
                module.backend = self._compile(trainer, module, can_pad)
        if module.backend is eager:
            use_custom_gradients(module.model)
        if is_captured:
            with self._decline_on_error("cuda_graph"):
                backend = CudaGraphBackend(module.backend, module.use_precision, self.logged_names)
                shape = config.data.batch_size, config.data.block_size
                backend.capture(shape, data.make_micro_batch(0, 0, 1))
                module.backend = backend
        if isinstance(module.backend, ReplayBackend):
            module.backend.copies_gradients = isinstance(config.optim, CustomOptimConfig)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.matmul_settings.close()  # so that an eager run's score equals `evaluate`'s exactly
        if isinstance(module.backend, CpuTraceBackend):
            module.backend.prepare_scoring(next(iter(trainer.val_dataloaders)))

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._select_matmul()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.matmul_settings.close()
        self.kernel_settings.close()

    on_exception = on_train_end

    def describe_matmul(self, backend: object) -> str:
        """Return the matmul libraries that replaced PyTorch's default, for `result.json`."""
        is_float32 = self.config.trainer.precision == "32-true"
        uses_openblas = isinstance(backend, CpuTraceBackend) and is_float32 and can_use_openblas()
        return (
            " and ".join(["oneDNN"] * self.uses_onednn + ["OpenBLAS"] * uses_openblas) or "default"
        )

    def _select_matmul(self) -> None:
        if self.uses_onednn:
            self.matmul_settings.enter_context(use_onednn())
            self.matmul_settings.enter_context(use_explicit_attention(self.config.data.block_size))

    def _compile(self, trainer: Any, module: Any, can_pad: bool) -> EagerBackend:
        config, data = self.config, trainer.datamodule
        with use_compiler_cache() as cache:
            if can_pad and is_eligible("cpu_trace", config):
                backend = CpuTraceBackend(module.backend, module.use_precision, self.logged_names)
                step_key = compute_step_key(config, self.code)
                backend.load(self._create_widest_batch(data), config, step_key, cache)
                return backend
            # Enough batches to show which sizes vary. They are the same wherever the run resumes.
            part_count = config.trainer.ranks * config.trainer.accumulate_grad_batches
            steps = range(8 if config.data.lines else 1)
            examples = [data.make_micro_batch(step, 0, part_count).batch for step in steps]
            buffers = [(buffer, buffer.clone()) for buffer in module.model.buffers()]
            with module.use_precision(), ExitStack() as stack:
                for buffer, copy in buffers:
                    stack.callback(buffer.data.copy_, copy)
                return CompileBackend(module.backend, examples)

    def _create_widest_batch(self, data: Any) -> Batch:
        """Return a batch that nearly any step's fits into, and that is the same for every seed."""
        settings = self.config.data
        order = WindowSampler(data.dataset.train, settings.block_size, settings.batch_size, seed=0)
        steps = range(SAMPLED_STEPS if settings.lines else 1)
        batches = [data.collate_windows(order.sample_step(step)[0]) for step in steps]
        shape = [max(sizes) for sizes in zip(*(b.inputs.shape for b in batches), strict=True)]
        widest = Batch(*(tensor.new_zeros(shape) for tensor in batches[0] if tensor is not None))
        copy_padded(widest, batches[0])
        return widest

    @contextmanager
    def _decline_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = summarize_error(error)
            if name == "compile" and self.requested_compile is True:
                raise GptlabError(f"compiling failed ({reason}): use compile=false.") from None
            self.on_declined(name, reason)


def summarize_error(error: Exception) -> str:
    """Return the compiler's error line, if there is one, or else the first line."""
    lines = [line.strip() for line in f"{type(error).__name__}: {error}".splitlines()]
    return next((line for line in lines if "error:" in line), lines[0])[:200]
