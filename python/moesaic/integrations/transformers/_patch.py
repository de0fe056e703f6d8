"""Gives single modules another `forward`. Classes, parameters and hooks stay as they are."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ._forwards import REPLACEMENTS, SUPPORTED, causal_lm_forward


class _Patched(functools.partial[Any]):
    """A replacement bound to its module. Unlike a bound method, it survives pickling."""


@dataclass
class PatchReport:
    """What `patch` did. Modules are named as in `model.named_modules()`."""

    swapped: dict[str, list[str]] = field(default_factory=dict)
    """By kind: "router", "balance loss", "hyper-connection" or "stream mixing"."""
    skipped: list[str] = field(default_factory=list)
    """Modules left alone because a subclass or another library has already replaced their `forward`."""
    _undo_steps: list[Callable[[], None]] = field(default_factory=list, repr=False)

    def undo(self) -> None:
        """Gives every module its own `forward` back."""
        while self._undo_steps:
            self._undo_steps.pop()()

    def __str__(self) -> str:
        counts = ", ".join(f"{kind} x {len(names)}" for kind, names in self.swapped.items())
        skipped = ", ".join(name or "the model itself" for name in self.skipped)
        return f"moesaic swapped {counts}" + (f"; skipped {skipped}" if skipped else "")


def patch(model: nn.Module) -> PatchReport:
    """Makes this one model use moesaic's routers, balance loss and hyper-connections.

    Supports DeepSeek-V4, DeepSeek-V3, Qwen3-MoE, Mixtral and ERNIE-4.5-MoE, also inside a wrapper. Raises
    `ValueError` for any other model, and for one that is already patched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if any(isinstance(getattr(module, _slot(module)), _Patched) for module in model.modules()):
        raise ValueError("model: expected an unpatched model, got one that is already patched")

    report = PatchReport()
    for name, module in model.named_modules():
        known = _known_class(module)
        if known is None:
            continue
        # A decoder layer's replacement relies on that of its second hyper-connection, which comes later.
        if not (_is_untouched(module) and _is_untouched(getattr(module, "ffn_hc", module))):
            report.skipped.append(name)
            continue
        kind, forward = REPLACEMENTS[known.__name__]
        if kind == "balance loss":
            causal_lm_forward(module)  # made now, before a compiler can ask for it
        report._undo_steps.append(_swap(module, forward))
        report.swapped.setdefault(kind, []).append(name)
    if not report.swapped:
        raise ValueError(
            f"model: expected a transformers 5.17+ model of {', '.join(SUPPORTED)} with its own forward "
            f"methods, got {type(model).__name__}"
        )
    return report


def _known_class(module: nn.Module) -> Any:
    """Remote code reuses the class names with other contents, so the defining module counts too."""
    for cls in type(module).__mro__:
        if cls.__name__ in REPLACEMENTS and cls.__module__.startswith("transformers.models."):
            return cls
    return None


def _is_untouched(module: nn.Module) -> bool:
    """Whether the module still computes what transformers wrote."""
    known, current = _known_class(module), getattr(module, _slot(module))
    return known is not None and getattr(current, "__func__", None) is known.forward


def _slot(module: nn.Module) -> str:
    """Where the computation is kept: accelerate's `device_map` wraps `forward` and calls `_old_forward`."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _swap(module: nn.Module, forward: Callable[..., Any]) -> Callable[[], None]:
    """Returns the step that undoes the swap."""
    slot = _slot(module)
    original = getattr(module, slot)
    patched = _Patched(forward, module)
    vars(patched)["__signature__"] = inspect.signature(original)  # `generate` and `Trainer` read it
    setattr(module, slot, patched)

    def undo() -> None:
        if _slot(module) == "forward":
            del module.forward
        else:
            setattr(module, _slot(module), original)

    return undo
