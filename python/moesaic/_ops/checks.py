"""Checks of Python types. Shapes, dtypes and values are checked in C++, for every caller alike."""

from numbers import Integral, Real
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import forward_ad

_Option = TypeVar("_Option")

SCORES = ("softmax", "sigmoid", "sqrt_softplus")


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, "a tensor", value)
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a strided tensor, got {value.layout}")
    return value


def optional_tensor(name: str, value: Any) -> Tensor | None:
    return None if value is None else tensor(name, value)


def constant(name: str, value: Any) -> Tensor | None:
    """An optional tensor that affects the result, but that we have no gradient for."""
    if value is not None and needs_grad(tensor(name, value)) and value.requires_grad:
        raise ValueError(f"{name} must not require grad, since it would get none; detach it")
    return optional_tensor(name, value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise wrong_type(name, "an int", value)
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return int(value)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise wrong_type(name, "a number", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong_type(name, "True or False", value)
    return value


def choice(name: str, value: Any, options: tuple[_Option, ...]) -> int:
    """The option's position, which is its number in the C++ enum."""
    if not isinstance(value, type(options[0])) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return options.index(value)


def process_group(name: str, value: Any) -> dist.ProcessGroup:
    if not isinstance(value, dist.ProcessGroup):
        raise wrong_type(name, "a torch.distributed process group", value)
    return value


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its autograd function, which costs a few microseconds.

    Forward-mode derivatives go there too, to be refused instead of silently dropped.
    """
    if forward_ad._current_level >= 0:
        return True
    if torch.is_grad_enabled():
        for value in tensors:
            if value is not None and value.requires_grad:
                return True
    return False


def refuse_double_backward(operation: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"moesaic.{operation} has no double backward; call backward without create_graph")


def mark_written(*tensors: Tensor) -> None:
    """Lets autograd notice that an op changed tensors which it may have saved."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensors)
