"""Checks of Python types. Shapes, dtypes and values are checked in C++, for every caller alike."""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor


def wrong_type(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, got {type(value).__name__}")


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise wrong_type(name, "a tensor", value)
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a strided tensor, got {value.layout}")
    return value


def tensors(name: str, value: Any) -> list[Tensor]:
    """One tensor, a sequence of them, or None for none."""
    if isinstance(value, (list, tuple)):
        return [each if type(each) is Tensor else tensor(name, each) for each in value]
    return [] if value is None else [tensor(name, value)]


def integer(name: str, value: Any) -> int:
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise wrong_type(name, "an int", value)
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {value}")
    return int(value)


def at_least(name: str, value: Any, least: int = 1) -> int:
    if (count := integer(name, value)) < least:
        raise ValueError(f"{name} must be {least} or more, got {count}")
    return count


def number(name: str, value: Any) -> float:
    value = _unwrapped(value)
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise wrong_type(name, "a number", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    value = _unwrapped(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise wrong_type(name, "True or False", value)
    return bool(value)


def choice(options: dict[Any, int], name: str, value: Any) -> int:
    """The option's number in the C++ enum."""
    if isinstance(value, (str, torch.dtype)) and value in options:
        return options[value]
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def per_token(name: str, value: Any, neutral: float, like: Tensor) -> tuple[float, Tensor | None]:
    """The (number, tensor) that C++ calls a PerToken. None stands for `neutral`, which has no effect."""
    compiling = torch.compiler.is_compiling()
    if value is None:
        return neutral, None
    if isinstance(value, Tensor):
        # PyTorch lets a 0-d tensor on the CPU go with tensors on any device.
        if not _is_host_scalar(value) or like.is_cpu:
            return neutral, value
        if compiling:
            return neutral, value.to(like.device)
    elif compiling and type(value) in (int, type(neutral)) and _varies(name, value, neutral):
        # A graph holds an op's numbers as constants, so this one goes in as a tensor.
        return neutral, like.new_ones(
            (), dtype=torch.int64 if type(neutral) is int else torch.float64
        ) * value
    return (integer if type(neutral) is int else number)(name, value), None


def _varies(name: str, value: float, neutral: float) -> bool:
    """Whether `value` is symbolic. A filter that is off takes a faster kernel, so it gets its own graph."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value) and (name not in ("top_k", "top_p", "min_p") or value != neutral)


def _is_host_scalar(value: Tensor) -> bool:
    """Whether reading it neither waits for a device nor loses a gradient."""
    return value.dim() == 0 and value.is_cpu and not (value.requires_grad and torch.is_grad_enabled())


def _unwrapped(value: Any) -> Any:
    """The Python number in a NumPy scalar or in a 0-d tensor on the CPU, and any other value as it is."""
    if isinstance(value, (bool, int, float)):
        return value
    is_scalar = _is_host_scalar(value) if isinstance(value, Tensor) else getattr(value, "ndim", None) == 0
    return value.item() if is_scalar else value
