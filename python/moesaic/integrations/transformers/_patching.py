"""`patch`, `unpatch` and the report."""

import weakref
from dataclasses import dataclass, field

from torch import nn

from . import _replay, _subclass
from ._check import checked_swap
from ._models import check_version, replacements_for
from ._replacement import CannotSwap
from ._swap import Swap, carrier_swap, swap_of
from ._wrappers import reaches_class_forward


@dataclass
class PatchReport:
    """What `patch` did. Modules are named as in `model.named_modules()`. It does not keep them alive."""

    swapped: dict[str, list[str]] = field(default_factory=dict)
    """By kind: "router", "balance loss", "hyper-connection" or "stream mixing"."""
    skipped: list[str] = field(default_factory=list)
    """Modules that were left alone, because they are not known to compute what their replacement does."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why, for each name in `skipped`."""
    _swaps: set[Swap] = field(default_factory=set, repr=False, compare=False)
    _roots: list[weakref.ref[nn.Module]] = field(default_factory=list, repr=False, compare=False)

    def undo(self) -> None:
        """Restores the modules that this call swapped, and the copies of them that the model now holds."""
        for reference in self._roots:
            if (root := reference()) is not None:
                for module in _swapped_modules(root):
                    if swap_of(module) in self._swaps:
                        _subclass.remove(module)

    def __str__(self) -> str:
        counts = ", ".join(f"{kind} x {len(names)}" for kind, names in self.swapped.items())
        return "; ".join([f"moesaic swapped {counts}", *_describe_skipped(self.reasons)])


def patch(model: nn.Module, mode: str = "routing") -> PatchReport:
    """Makes this one transformers model use moesaic's routers, balance loss and hyper-connections.

    The model may be inside a wrapper. Its `forward` then takes `routing`: expert ids of shape
    [batch, length, MoE layers, k], which the routers weigh instead of choosing, except at -1.

    Each module is first run beside its replacement, and skipped if they differ. Raises `ValueError`, and
    changes nothing, if no module can be swapped, if the model is already patched, if transformers is too old,
    or if `mode` is not "routing".
    """
    _check_type(model)
    if mode != "routing":
        raise ValueError(f"mode: expected 'routing', got {mode!r}")
    check_version()
    if _swapped_modules(model):
        raise ValueError(
            "model: expected an unpatched model, got one that is already patched; call moesaic.unpatch first"
        )

    # Every module is checked before any is changed, so that an error leaves the model as it was.
    report = PatchReport(_roots=[weakref.ref(model)])
    swaps = _checked_swaps(model, report)
    if not swaps:
        raise _nothing_to_swap(model, report)
    swaps = {module: carrier_swap() for module in _replay.carriers(model)} | swaps
    classes = {module: _subclass.class_for(module) for module in swaps}

    for module, swap in swaps.items():
        _subclass.install(module, swap, classes[module])
        report._swaps.add(swap)
        report._roots.append(weakref.ref(module))  # `model` may be a wrapper that is dropped before the undo
    return report


def unpatch(model: nn.Module) -> None:
    """Restores every swapped module in `model`, whether `patch`, a copy or a pickle put it there.

    Hooks and wrappers that were added since stay. A model that is not patched is left as it is.
    """
    _check_type(model)
    for module in _swapped_modules(model):
        _subclass.remove(module)


def _check_type(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def _swapped_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if swap_of(module) is not None]


def _checked_swaps(model: nn.Module, report: PatchReport) -> dict[nn.Module, Swap]:
    """Enters each module that has a replacement in the report, as swapped or as skipped."""
    swaps = {}
    for name, module in model.named_modules():
        if not replacements_for(type(module)):
            continue
        try:
            swaps[module] = _swap_for(module)
        except CannotSwap as reason:
            report.skipped.append(name)
            report.reasons[name] = str(reason)
        else:
            report.swapped.setdefault(swaps[module].replacement.kind, []).append(name)
    return swaps


def _swap_for(module: nn.Module) -> Swap:
    if not reaches_class_forward(module):
        raise CannotSwap("its forward has been replaced or wrapped on the instance")
    return checked_swap(module, _subclass.base_class(module))


def _nothing_to_swap(model: nn.Module, report: PatchReport) -> ValueError:
    name = type(model).__name__
    if report.skipped:
        causes = "; ".join(_describe_skipped(report.reasons))
        return ValueError(f"model: no module of this {name} can be swapped; {causes}")
    return ValueError(f"model: expected a transformers model with routers, such as Mixtral, got {name}")


def _describe_skipped(reasons: dict[str, str]) -> list[str]:
    """One phrase for each reason, which is often the same in every layer."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name or "the model itself")
    return [f"skipped {', '.join(names[reason])} ({reason})" for reason in names]
