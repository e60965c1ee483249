"""Classes that a config names with `_target_`."""

import inspect
from functools import partial
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException

from gptlab.config.schema import Target
from gptlab.errors import GptlabError

_CALLING_MODULES = (__name__, "hydra.", "torch.nn.modules.module")


def instantiate_target(target: Target, *args: Any, **kwargs: Any) -> Any:
    """Call the named class with gptlab's arguments and the config's own."""
    factory = bind_arguments(target)
    try:
        return factory(*args, **kwargs)
    except TypeError as error:
        modules = (frame.frame.f_globals["__name__"] for frame in inspect.trace(0))
        if not all(name.startswith(_CALLING_MODULES) for name in modules):
            raise  # from inside the user's code, so the signature is right
        given = [*(type(value).__name__ for value in args), *kwargs, *factory.keywords]
        raise GptlabError(
            f"cannot call {target['_target_']}({', '.join(given)}): {error}.\n"
            "docs/own-models.md has each slot's signature, and docs/loop.md adapts a nanoGPT model."
        ) from None


def to_callable(target: Target) -> Any:
    """Return the function of `target` with its arguments bound, or an instance of its class."""
    factory = bind_arguments(target)
    return instantiate_target(target) if inspect.isclass(factory.func) else factory


def bind_arguments(target: Target) -> partial[Any]:
    path = target["_target_"]
    try:
        return hydra.utils.instantiate(target, _partial_=True, _convert_="all")
    except InstantiationException as error:
        cause = error.__cause__
        if not isinstance(cause, ImportError):
            raise GptlabError(f"cannot build {path}: {' '.join(str(error).split())}") from None
        cause = cause.__cause__ or cause
        if not isinstance(cause, ImportError | AttributeError):
            raise cause from None  # a bug in the user's file, which its traceback shows
        message = f"cannot import {path}: {cause}. Run from its file's directory."
        raise GptlabError(message) from None
