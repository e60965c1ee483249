"""Compiles a step into a trace, and a shared library of the kernels that the trace calls.

PyTorch's compiler, Inductor, writes the kernels. It would then compile each on its own, or all
with a C++ wrapper, and either takes longer than all the rest.
"""

import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppCodeCache, PyCodeCache
from torch._inductor.cpu_vec_isa import VecISA

from gptlab.backends.attention import expand_tiny_bmm, use_explicit_attention
from gptlab.backends.compile import NO_HEADERS
from gptlab.backends.cpu_trace.segments import compile_segments
from gptlab.backends.cpu_trace.trace import Recorder, Trace, bind_kernel
from gptlab.backends.replay import trace_step

OPTIONS = NO_HEADERS | {
    "pattern_matcher": False,  # it would put attention's kernel back
    "cpp.enable_floating_point_contract_flag": "fast",
    "compile_threads": 1,
    "use_joint_graph_passes": False,
}
REWRITES: Any = {
    torch.ops.aten.bmm.default: expand_tiny_bmm,
    torch.ops.aten.addmm.default: lambda bias, x, weight, beta=1, alpha=1: (
        (x @ weight + bias) if beta == alpha == 1 else NotImplemented
    ),  # the next kernel adds the bias as part of its loop
}


def compile_step(
    step: Callable[..., Any], tensors: Sequence[Tensor], library_path: Path, has_custom_code: bool
) -> Trace:
    """Write the kernels to `library_path`. The last of `tensors` has the shape of a batch."""
    with use_explicit_attention(tensors[-1].size(1), is_compiling=True):
        graph = trace_step(step, tensors, REWRITES)
    recorder, names = Recorder(), dict[str, str]()

    def call_kernel(name: str, *args: Tensor) -> None:
        recorder.record_call(name, args)
        bind_kernel(kernels, name, args)()

    def defer_kernel(_: AsyncCompile, types: list[str], source: str) -> Callable[..., None]:
        return partial(call_kernel, names.setdefault(source, f"kernel_{len(names)}"))

    with _configure_inductor(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        PyCodeCache.cache_clear()  # so that it asks for each kernel
        with patch.object(AsyncCompile, "cpp_pybinding", defer_kernel):
            compiled = compile_segments(graph, has_custom_code)
        sources = (re.sub(r"\bkernel\(", f"{name}(", code, count=1) for code, name in names.items())
        kernels: Any = CppCodeCache.load("\n".join(sources))
        shutil.copyfile(kernels._name, library_path)
        return recorder.record(compiled, tensors)


@contextmanager
def _configure_inductor() -> Iterator[None]:
    known = torch._inductor.list_options()
    with ExitStack() as stack:
        stack.enter_context(config.patch({k: v for k, v in OPTIONS.items() if k in known}))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))
        # It simplifies only sums of indices, for which this is enough and much quicker.
        stack.enter_context(patch.object(sympy, "simplify", sympy.expand))
        # Where PyTorch itself runs on AVX, that needs no trial build. Nor do the extensions for
        # matmuls, which these kernels never use.
        if "AVX" in torch.backends.cpu.get_cpu_capability() and "cpp.vec_isa_ok" in known:
            stack.enter_context(config.patch({"cpp.vec_isa_ok": True}))
            stack.enter_context(patch.object(VecISA, "check_build", return_value=False))
        yield
