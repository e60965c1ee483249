"""A traced step, cut at its matmuls, random draws and indexing operators.

No kernel is fused across a matmul, so the segments between them can be compiled apart. Those of
one layer then serve every layer, and the compiler's cache gives them to arms that have them too.

A draw is left to PyTorch, so that it equals the eager step's and can be checked. Inductor may also
use a dropout mask before it is drawn. Indexing is left to PyTorch, which raises an exception for an
index out of range where a compiled kernel would abort the process.
"""

import re
from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from gptlab.backends.cpu_trace.trace import is_random_operator
from gptlab.backends.matmul import MATMULS

# PyTorch raises for an index out of range, where a compiled kernel would abort. A backward
# operator has the indices that its forward operator has accepted.
INDEXING_OPERATORS = re.compile(r"aten\.(index|gather|scatter|take|put|nll_loss_f)")


def compile_segments(step: GraphModule, has_custom_code: bool) -> GraphModule:
    """Embeddings are compiled only without custom code, since their indices are then in range."""
    step.graph.eliminate_dead_code()
    is_cut = partial(_is_cut, has_custom_code=has_custom_code)
    cut = split_module(
        step,
        step,
        _number_segments(step, is_cut).__getitem__,
        keep_original_order=True,
        keep_original_node_name=False,  # so that segments that do the same have the same code
        keep_original_input_name=False,
    )
    compiled: dict[str, Any] = {}
    for name, segment in list(cut.named_children()):
        assert isinstance(segment, GraphModule)
        if not all(is_cut(node) or _is_view(node) for node in segment.graph.nodes):
            inputs = [node.meta["val"] for node in segment.graph.find_nodes(op="placeholder")]
            layouts = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in inputs]
            if (key := f"{segment.code}{layouts}") not in compiled:
                compiled[key] = torch._inductor.compile(segment, inputs)
            delattr(cut, name)
            setattr(cut, name, compiled[key])
    return cut


def _number_segments(step: GraphModule, is_cut: Callable[[Node], bool]) -> dict[Node, int]:
    """Return each node's segment index. Each cut is a segment of its own, with an odd index."""
    numbers, cuts = dict[Node, int](), 0
    for node in step.graph.nodes:
        if node.target is getitem:  # it stays with the call whose results it unpacks
            numbers[node] = numbers[node.args[0]]
        else:
            numbers[node] = 2 * cuts + is_cut(node)
            cuts += is_cut(node)
    return numbers


def _is_cut(node: Node, has_custom_code: bool) -> bool:
    if node.target is torch.ops.aten.embedding.default:
        return has_custom_code
    is_indexing = INDEXING_OPERATORS.match(str(node.target)) is not None
    return node.target in MATMULS or is_random_operator(node.target) or is_indexing


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", True)
