"""What custom code computes and reads, as hashes for a run's identity and for cache keys."""

import hashlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gptlab.config.command_line import shorten_path
from gptlab.models.checks import is_user_file
from gptlab.seeds import use_seed
from gptlab.store.external_inputs import hash_external_input

# These differ between the ranks and attempts of one run.
LAUNCHER_VARIABLES = re.compile(r"(SLURM|SUBMITIT|CUDA|MASTER|TORCHELASTIC)_|\w*(RANK|WORLD_SIZE)$")


def hash_tensor(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()[:16]


def hash_operators(model: nn.Module, forward: Callable[[], Any]) -> str:
    """Return a hash of the operators and constants of `forward`, in training and in evaluation."""
    with use_seed(0), _OperatorRecorder([*model.parameters(), *model.buffers()]) as recorder:
        for is_training in (False, True):
            model.train(is_training)
            forward()
    return recorder.hash.hexdigest()[:16]


class _OperatorRecorder(TorchFunctionMode):
    """An input or a result is hashed by its index, and any other tensor by its values."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.hash = hashlib.sha256()
        self.tensors = {id(tensor): (index, tensor) for index, tensor in enumerate(inputs)}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = [self._describe_value(leaf) for leaf in tree_leaves([args, kwargs])]
        result = function(*args, **kwargs or {})
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if outputs or function is Tensor.__setitem__:  # reading a shape or a device does not count
            self.hash.update(f"{getattr(function, '__name__', '')}{arguments}".encode())
        for tensor in outputs:
            self.tensors.setdefault(id(tensor), (len(self.tensors), tensor))
        return result

    def _describe_value(self, value: Any) -> Any:
        if id(value) in self.tensors:
            return self.tensors[id(value)][0], tuple(value.shape)
        if isinstance(value, Tensor | np.ndarray):
            return hash_tensor(value if isinstance(value, Tensor) else torch.tensor(value))
        return re.sub(r" at 0x\w+", "", repr(value))


def record_external_inputs() -> dict[str, str]:
    """Return a dict that gains each environment variable and file that custom code reads.

    The hooks cannot be removed, so call this in a forked process.
    """
    inputs: dict[str, str] = {}
    get_variable = type(os.environ).__getitem__

    def record_variable(environment: Any, name: str) -> str:
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
            caller = caller.f_back
        if is_user_file(caller.f_code.co_filename) and not LAUNCHER_VARIABLES.match(name):
            inputs[f"env:{name}"] = hash_external_input(f"env:{name}")
        return get_variable(environment, name)

    def record_file(event: str, args: tuple[Any, ...]) -> None:
        is_read = event == "open" and not isinstance(args[0], int) and not args[2] & os.O_ACCMODE
        if is_read and _is_called_by_user(sys._getframe(1)):
            path = Path(os.fsdecode(args[0])).absolute()
            is_system_file = path.parts[1:2] in (("proc",), ("sys",), ("dev",), ("etc",))
            if is_user_file(str(path)) and not is_system_file and path.suffix != ".py":
                name = f"file:{shorten_path(path)}"
                inputs[name] = hash_external_input(name)

    type(os.environ).__getitem__ = record_variable  # type: ignore[method-assign]
    sys.addaudithook(record_file)
    return inputs


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Return whether custom code is on the stack, with no import or gptlab code above it."""
    if frame and frame.f_globals.get("__name__") == "gptlab.store.snapshot":  # it wraps `open`
        frame = frame.f_back
    while frame and not frame.f_globals.get("__name__", "").startswith(("gptlab.", "importlib")):
        if is_user_file(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
