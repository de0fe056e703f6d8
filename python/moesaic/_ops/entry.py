"""Writes the function through which Python calls an op, as dataclasses write `__init__`.

A small call takes a few microseconds, and a loop over the schema would add half as much again. For `swiglu`,
with the checks of its other arguments left out, the result is:

    def swiglu(*, x, limit, weights, counts):
        observed = is_observed()
        if type(x) not in ready_x: x = convert_x("x", x)
        if observed: return op.overload(x, limit, weights, counts)
        if <the rule's test>: return op.rule([x, limit, weights, counts])
        try: result = direct(x, limit, weights, counts)
        except (RuntimeError, ValueError) as error: op.explain([x, limit, weights, counts], error); raise
        return result
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling

from moesaic._ops import checks as check

if TYPE_CHECKING:
    from moesaic._ops.op import Op

Convert = Callable[[str, Any], Any]

# For each type of a schema: the Python types that need no check, and what checks and converts the others.
_TYPES: dict[str, tuple[tuple[type, ...], Convert]] = {
    "Tensor": ((Tensor, torch.nn.Parameter), check.tensor),
    "List[Tensor]": ((), check.tensors),
    "int": ((int,), check.integer),
    "float": ((float,), check.number),
    "bool": ((bool,), check.flag),
    "str": ((str,), lambda name, value: value),
    "List[int]": ((), lambda name, value: value),
}


def is_observed() -> bool:
    """Whether a compiler, tracer, mode or transform is watching. Those must see an op's default overload."""
    return (
        is_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or (
            _is_torch_function_mode_enabled()
            and _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        )
    )


def _conversion(schema_type: str) -> tuple[tuple[type, ...], Convert]:
    if not schema_type.startswith("Optional["):
        return _TYPES[schema_type]
    ready, convert = _TYPES[schema_type.removeprefix("Optional[").removesuffix("]")]
    return (type(None), *ready), lambda name, value: None if value is None else convert(name, value)


def make_entry(op: "Op", needs_rule: str = "False", epilogue: str = "") -> Callable[..., Any]:
    """`needs_rule` is an expression of the arguments, and `epilogue` a statement after the direct call."""
    scope = {
        "op": op,
        "direct": op.direct,
        "is_observed": is_observed,
        "per_token": check.per_token,
        "forward_ad": torch.autograd.forward_ad,
        "is_grad_enabled": torch.is_grad_enabled,
        "is_inference_mode_enabled": torch.is_inference_mode_enabled,
        "increment_version": torch._C._increment_version,
        "spellings": (str, torch.dtype),
    }
    arguments = ", ".join(op.names)
    body = [
        "observed = is_observed()",
        *(_check_of(op, name, scope) for name in op.parameters),
        f"if observed: return op.overload({arguments})",
        f"if {needs_rule}: return op.rule([{arguments}])",
        f"try: result = direct({arguments})",
        f"except (RuntimeError, ValueError) as error: op.explain([{arguments}], error); raise",
        epilogue,
        "return result",
    ]
    source = "\n    ".join([f"def {op.name}(*, {', '.join(op.parameters)}):", *body])
    exec(compile(source, f"<entry of {op.name}>", "exec"), scope)
    return scope[op.name]  # type: ignore[return-value]


def _check_of(op: "Op", name: str, scope: dict[str, Any]) -> str:
    """The statement that checks one argument. What it refers to is added to `scope`."""
    if name in op.neutral:
        split = f"per_token({name!r}, {name}, {op.neutral[name]!r}, {op.names[0]})"
        ready = type(op.neutral[name]).__name__
        return (
            f"{name}, {name}_tensor = ({name}, None) if type({name}) is {ready} and not observed else {split}"
        )
    converted = f"convert_{name}({name!r}, {name})"
    if name in op.choices:
        scope[f"ready_{name}"], scope[f"convert_{name}"] = (
            op.choices[name],
            partial(check.choice, op.choices[name]),
        )
        known = f"type({name}) in spellings and {name} in ready_{name}"
        guard = f"if {name} is not None: " if op.types[name].startswith("Optional[") else ""
        return f"{guard}{name} = ready_{name}[{name}] if {known} else {converted}"
    scope[f"ready_{name}"], scope[f"convert_{name}"] = _conversion(op.types[name])
    return f"if type({name}) not in ready_{name}: {name} = {converted}"
