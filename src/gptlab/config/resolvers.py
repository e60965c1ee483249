"""OmegaConf resolvers: `${eval:...}` and `${absolute:...}`."""

import ast
import math
import operator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
}
_FUNCTIONS: dict[str, Any] = {"min": min, "max": max, "round": round, "sqrt": math.sqrt}


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("eval", _evaluate_arithmetic, replace=True)
    OmegaConf.register_new_resolver("absolute", _resolve_absolute_path, replace=True)


def _evaluate_arithmetic(expression: object) -> float:
    """Evaluate arithmetic such as `${eval:2/${model.n_embd}}`, without running any code."""
    return _evaluate_node(ast.parse(str(expression).strip(), mode="eval").body)


def _evaluate_node(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate_node(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(_evaluate_node, args))
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on numbers")


def _resolve_absolute_path(*paths: object) -> str:
    """Return the first of `paths` that is not null, as an absolute path."""
    return str(Path(str(next(path for path in paths if path is not None))).expanduser().absolute())
