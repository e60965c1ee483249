"""A step as a list of calls on fixed buffers: on the CPU, what a CUDA graph is on a GPU.

Replaying it allocates nothing and makes no views, which would take as long as a small model's
arithmetic. It is plain data, so a later job needs no compiler to load it.
"""

from collections.abc import Callable, Sequence
from ctypes import CDLL, c_void_p
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gptlab.backends.matmul import MATMULS, bind_matmul

_get_storage = torch.UntypedStorage._new_with_weak_ptr


@dataclass(frozen=True)
class View:
    """A tensor, as an offset and a layout in a numbered buffer."""

    buffer: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Call(NamedTuple):
    name: str
    """A compiled kernel's name or, if it contains dots, a PyTorch operator's."""
    args: Any
    kwargs: dict[str, Any]
    returned: list[View | None]
    """The destination of each newly allocated output."""

    @property
    def operator(self) -> Any:
        return attrgetter(self.name)(torch.ops) if "." in self.name else None


class Trace(NamedTuple):
    calls: list[Call]
    inputs: list[View]
    results: list[View]
    sizes: list[int]
    """Each buffer's size in bytes."""
    constants: dict[int, Tensor]
    """The initial bytes of each constant buffer."""

    def count_calls_for(self, result: int) -> int:
        """Return the number of calls after which the result at index `result` is final."""
        buffer = self.results[result].buffer
        return max(n for n, call in enumerate(self.calls, 1) if buffer in _list_buffers(call))

    @property
    def is_random(self) -> bool:
        return any(is_random_operator(call.operator) for call in self.calls)


def is_random_operator(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


class Recorder(TorchDispatchMode):
    """Records PyTorch's operators. A compiled kernel must call `record_call` itself."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.buffers: dict[StorageWeakRef, int] = {}
        self.sizes: list[int] = []

    def record(self, step: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]) -> Trace:
        inputs = self._create_views(list(tensors))
        with self:
            results = self._create_views(list(step(*tensors)))
        # The step has ended, so a buffer that is still alive was there before it.
        input_buffers = {view.buffer for view in inputs}
        constants = {
            buffer: _wrap_storage(_get_storage(reference.cdata), torch.uint8).clone()
            for reference, buffer in self.buffers.items()
            if buffer not in input_buffers and not reference.expired()
        }
        return _share_buffers(Trace(self.calls, inputs, results, self.sizes, constants))

    def record_call(
        self, name: str, args: Any, kwargs: Any = None, returned: Sequence[Any] = ()
    ) -> None:
        self.calls.append(Call(name, *self._create_views([args, kwargs or {}, list(returned)])))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        returned = tree_leaves(result)
        if not all(isinstance(each, Tensor | None) for each in returned):
            raise RuntimeError(f"its Python depends on the result of {op}")
        given = _list_buffers(self._create_views([args, kwargs]))
        new = [None if x is None or self._create_views(x).buffer in given else x for x in returned]
        if any(x is not None for x in new):
            self.record_call(str(op), args, kwargs, new)
        elif op._schema.is_mutable:
            self.record_call(str(op), args, kwargs)
        return result

    def _create_views(self, tree: Any) -> Any:
        def create_view(x: Tensor) -> View:
            storage = x.untyped_storage()
            buffer = self.buffers.setdefault(StorageWeakRef(storage), len(self.sizes))
            if buffer == len(self.sizes):
                self.sizes.append(storage.nbytes())
            return _create_view(buffer, x)

        return tree_map_only(Tensor, create_view, tree)


def _share_buffers(trace: Trace) -> Trace:
    """Use a buffer again after its last call, so that a step stays in the processor's cache."""
    uses = [_list_buffers(call) for call in trace.calls]
    last = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    given = [*_list_buffers(trace.inputs), *trace.constants]
    kept = {*given, *_list_buffers(trace.results)}
    assignments, free, sizes = {buffer: buffer for buffer in given}, list[int](), trace.sizes
    for index, buffers in enumerate(uses):
        for buffer in (buffer for buffer in buffers if buffer not in assignments):
            fitting = (b for b in reversed(free) if sizes[buffer] <= sizes[b] <= 4 * sizes[buffer])
            assignments[buffer] = next(fitting, buffer)
            free = [other for other in free if other != assignments[buffer]]
        free += [assignments[b] for b in buffers if last[b] == index and b not in kept]

    def reassign_view(view: View) -> View:
        return replace(view, buffer=assignments[view.buffer])

    calls, results = tree_map_only(View, reassign_view, (trace.calls, trace.results))
    sizes = [size * (assignments.get(buffer) == buffer) for buffer, size in enumerate(sizes)]
    return trace._replace(calls=calls, results=results, sizes=sizes)


def _list_buffers(tree: Any) -> list[int]:
    return list(dict.fromkeys(leaf.buffer for leaf in tree_leaves(tree) if isinstance(leaf, View)))


class BoundTrace:
    """A trace bound to the memory of `inputs`. Each call overwrites `results`."""

    def __init__(self, trace: Trace, kernels: CDLL, inputs: Sequence[Tensor]) -> None:
        given = dict(trace.constants)
        for view, x in zip(trace.inputs, inputs, strict=True):
            if _create_view(view.buffer, x) != view:
                raise RuntimeError("a tensor is not laid out as it was when the step was compiled")
            given[view.buffer] = x
        self.buffers = [
            (given[n] if n in given else torch.empty(size, dtype=torch.uint8)).untyped_storage()
            for n, size in enumerate(trace.sizes)
        ]
        self.results: list[Tensor] = list(map(self._get_tensor, trace.results))
        self.trace, self.calls = trace, [self._bind_call(call, kernels) for call in trace.calls]

    def __call__(self, calls: int | None = None) -> list[Tensor]:
        for call in self.calls[:calls]:
            call()
        return self.results

    def _bind_call(self, call: Call, kernels: CDLL) -> Callable[[], Any]:
        if (op := call.operator) is None:
            return bind_kernel(kernels, call.name, list(map(self._get_tensor, call.args)))
        args, kwargs, returned = tree_map_only(View, self._get_tensor, call[1:])
        if op in MATMULS:
            return bind_matmul(*args, *returned)
        bound = partial(op, *args, **kwargs)
        return partial(_call_and_copy, bound, returned) if returned else bound

    def _get_tensor(self, view: View) -> Tensor:
        layout = view.offset, view.shape, view.stride
        return _wrap_storage(self.buffers[view.buffer], view.dtype, *layout)


def bind_kernel(kernels: CDLL, name: str, tensors: Sequence[Tensor]) -> Callable[[], Any]:
    return partial(kernels[name], *(c_void_p(tensor.data_ptr()) for tensor in tensors))


def _call_and_copy(op: Callable[[], Any], destinations: list[Tensor | None]) -> None:
    outputs = [result] if isinstance(result := op(), Tensor) else result
    for destination, output in zip(destinations, outputs, strict=True):
        if destination is not None:
            destination.copy_(output)


def _create_view(buffer: int, x: Tensor) -> View:
    return View(buffer, x.dtype, int(x.storage_offset()), tuple(x.shape), x.stride())


def _wrap_storage(storage: torch.UntypedStorage, dtype: torch.dtype, *layout: Any) -> Tensor:
    return torch.empty(0, dtype=dtype).set_(storage, *layout)
