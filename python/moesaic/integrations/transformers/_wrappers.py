"""Sees what users and other libraries have put around a module's `forward`."""

import functools
import inspect
import types
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from ._replacement import Module

ACCELERATE_SLOT = "_old_forward"
"""accelerate moves a module's `forward` here, and calls it from a wrapper that fetches the weights."""

_STOCK_MODULES = ("transformers.", "torch.nn.", f"{__package__}.")


def is_stock(function: Any, libraries: tuple[str, ...] = ()) -> bool:
    """Whether the function and its decorators are from transformers, `torch.nn`, here or `libraries`."""

    def is_foreign(layer: Any) -> bool:
        # `functools.wraps` copies `__module__`, so only the globals tell where a function was written.
        return type(layer) is not types.FunctionType or not (
            layer.__globals__.get("__name__", "").startswith(_STOCK_MODULES + libraries)
        )

    return not is_foreign(inspect.unwrap(function, stop=is_foreign))


def without_grad_mode(function: Any) -> Any:
    """The function inside a decorator such as `torch.no_grad()`, or else the function itself."""
    written_in = getattr(function, "__globals__", {}).get("__name__")
    return function.__wrapped__ if written_in == "torch.utils._contextlib" else function


def without_hub_layer(function: Any) -> Any:
    """If Hugging Face's `kernels` is installed, it turns some functions into modules that call them."""
    if isinstance(function, nn.Module) and reaches_class_forward(function):
        forward = type(function).forward
        if forward.__globals__["__name__"].startswith("kernels."):
            return inspect.getclosurevars(forward).nonlocals.get("func")
    return function


def holds_class_forward(module: Module, slot: str) -> bool:
    """Whether this attribute of the instance is just its class's `forward`, bound to it."""
    method: Any = vars(module).get(slot)
    return getattr(method, "__func__", None) is type(module).forward and method.__self__ is module


def reaches_class_forward(module: Module) -> bool:
    """Whether the instance leaves the computation to its class, apart from accelerate's wrapper."""
    slot = ACCELERATE_SLOT if ACCELERATE_SLOT in module.__dict__ else "forward"
    return slot not in module.__dict__ or holds_class_forward(module, slot)


def is_parallelized(module: Module) -> bool:
    """Whether the instance's `forward` is the wrapper of transformers' tensor or expert parallelism."""
    written_in: str = getattr(vars(module).get("forward"), "__globals__", {}).get("__name__", "")
    return written_in.startswith("transformers.distributed.")


def is_intercepted(module: Module) -> bool:
    """Whether a hook or a wrapper on the instance could see or change a call. accelerate's does not count."""
    if (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    ):
        return True
    if "forward" not in module.__dict__:
        return False
    forward = module.forward
    by_accelerate = isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"
    return not holds_class_forward(module, ACCELERATE_SLOT if by_accelerate else "forward")


def has_global_hooks() -> bool:
    """Whether some hook sees the calls of all modules."""
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )
