"""`patch`, `unpatch` and the report."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from . import (
    _dense,
    _exact,
    _experts,
    _interface,
    _language_model,
    _lm_loss,
    _lora,
    _norms,
    _replay,
    _scoring,
    _subclass,
)
from ._check import candidates_for, checked_swap
from ._classes import is_from_transformers
from ._lm_loss import LossFunction, loss_of
from ._models import check_version
from ._replacement import CannotSwap, Module, check_is_module
from ._swap import CARRIER, Swap, base_class, carrier_swap, swap_of
from ._wrappers import is_parallelized, reaches_class_forward

_ROUTING_KINDS = {"router", "balance loss", "hyper-connection", "stream mixing"}
_FAST_KINDS = _ROUTING_KINDS | {_experts.KIND, _norms.KIND, _lm_loss.KIND, _dense.KIND}
_KINDS = {
    "routing": _ROUTING_KINDS,
    "fast": _FAST_KINDS,
    "exact": _FAST_KINDS | {"activation", "attention", CARRIER},
}


@dataclass
class PatchReport:
    """What `patch` did. Modules are named as in `model.named_modules()`. It does not keep them alive."""

    swapped: dict[str, list[str]] = field(default_factory=dict)
    """By kind, such as "router", "experts" or "norm"."""
    skipped: list[str] = field(default_factory=list)
    """Modules that were left alone, because they are not known to compute what their replacement does."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why, for each name in `skipped`."""
    _swaps: set[Swap | LossFunction] = field(default_factory=set, repr=False, compare=False)
    _roots: list[weakref.ref[nn.Module]] = field(default_factory=list, repr=False, compare=False)

    def undo(self) -> None:
        """Restores the modules that this call swapped, and the copies of them that the model now holds."""
        for reference in self._roots:
            if (root := reference()) is not None:
                _restore_all(root, self._swaps.__contains__)

    @contextlib.contextmanager
    def _skipping(self, name: str) -> Iterator[None]:
        """Enters a module that turns out not to be swappable. A model's two losses share its name."""
        try:
            yield
        except CannotSwap as reason:
            if name in self.reasons:
                self.reasons[name] += f", and {reason}"
            else:
                self.skipped.append(name)
                self.reasons[name] = str(reason)

    def __str__(self) -> str:
        counts = ", ".join(f"{kind} x {len(names)}" for kind, names in self.swapped.items())
        return "; ".join([f"moesaic swapped {counts}", *_describe_skipped(self.reasons)])


def patch(model: nn.Module, mode: str = "routing") -> PatchReport:
    """Makes this one transformers model use moesaic's kernels.

    `mode="routing"` swaps the routers, the balance loss and hyper-connections. `mode="fast"` also swaps the
    experts, with any LoRA adapters that they have or get, RMSNorm and the language-model loss.

    `mode="exact"` also swaps the linear layers and attention, so that a token's logits have the same bits
    whether it is decoded, prefilled or trained on, in any batch. Whatever would break that raises
    `ValueError`, here or in a call.

    The model may be inside a wrapper. Its `forward` then takes `routing`: expert ids of shape
    [batch, length, MoE layers, k], which the routers weigh instead of choosing, except at -1.

    Each module is first run beside its replacement, and skipped if they differ. Raises `ValueError`, and
    changes nothing, if no module can be swapped, if the model is already patched, if transformers is too old,
    or if `mode` is unknown.
    """
    check_is_module(model)
    if mode not in tuple(_KINDS):
        raise ValueError(f"mode: expected 'routing', 'fast' or 'exact', got {mode!r}")
    if mode != "routing" and any(parameter.dtype == torch.float64 for parameter in model.parameters()):
        raise ValueError(f"mode: {mode!r} has no float64 kernels, and this model has float64 weights")
    check_version()
    if any(swap_of(module) or loss_of(module) for module in model.modules()):
        raise ValueError(
            "model: expected an unpatched model, got one that is already patched; call moesaic.unpatch first"
        )

    if mode == "exact":
        _exact.check_architecture(model)

    # Every module is checked before any is changed, so that an error leaves the model as it was.
    report = PatchReport(_roots=[weakref.ref(model)])
    swaps, losses = _checked_swaps(model, mode, report), _checked_losses(model, mode, report)
    if not report.swapped:
        raise _nothing_to_swap(model, report)
    experts = {module for module, swap in swaps.items() if swap.replacement.kind == _experts.KIND}
    carriers = {module: carrier_swap() for module in _replay.carriers(model)}
    watchers = (
        [] if mode == "routing" else [module for module in model.modules() if _holds_linear_layers(module)]
    )
    carriers |= {module: carrier_swap() for module in watchers}
    swaps = carriers | _swaps_for_lora(model, experts, watchers, report) | swaps
    if mode == "exact":
        _exact.check_plan(model, swaps, report.reasons)
    classes = {module: _subclass.class_for(module) for module in swaps}

    for module, swap in swaps.items():
        _subclass.install(module, swap, classes[module])
    for module in watchers:
        setattr(module, _lora.WATCHES, True)
    for module in filter(is_parallelized, experts):
        _interface.select(module)
    for language_model, loss in losses.items():
        language_model.loss_function = loss
    if mode == "exact":
        _language_model.watch_wrapped_heads(model)
    report._swaps.update(swaps.values(), losses.values())
    # `model` may be a wrapper that is dropped before the undo.
    report._roots += map(weakref.ref, [*swaps, *losses])
    return report


def unpatch(model: nn.Module) -> None:
    """Restores every swapped module in `model`, whether `patch`, a copy or a pickle put it there.

    Hooks and wrappers that were added since stay. A model that is not patched is left as it is.
    """
    check_is_module(model)
    _restore_all(model, lambda change: True)


def mode_of(model: nn.Module) -> str | None:
    """The least mode that makes the swaps that this model has."""
    swaps = list(filter(None, map(swap_of, model.modules())))
    if any(swap.is_exact for swap in swaps):
        return "exact"
    kinds = {swap.replacement.kind for swap in swaps} - {CARRIER}
    if kinds - _ROUTING_KINDS or any(map(loss_of, model.modules())):
        return "fast"
    return "routing" if kinds else None


def _restore_all(model: nn.Module, is_chosen: Callable[[Swap | LossFunction], bool]) -> None:
    for module in list(model.modules()):
        if (loss := loss_of(module)) and is_chosen(loss):
            _lm_loss.remove(module)
        # PEFT's wrapper may have been swapped after `patch`, so it goes with the experts inside it.
        if (swap := swap_of(module)) and is_chosen(swap_of(_lora.unwrapped(module)) or swap):
            for wrapper in filter(swap_of, _linear_wrappers(module)):
                _subclass.remove(wrapper)
            _subclass.remove(module)
            _interface.deselect(module)
    for module in model.modules():
        _language_model.stop_watching_head(module)
        _scoring.remove_unless_exact(module)


def _checked_swaps(model: nn.Module, mode: str, report: PatchReport) -> dict[nn.Module, Swap]:
    """Enters each module that has a replacement in this mode in the report, as swapped or as skipped."""
    swaps = {}
    inlined: set[Module] = set()  # Their parents never call them.
    for name, module in model.named_modules():
        candidates = candidates_for(type(module), mode == "exact")
        if not candidates or candidates[0].kind not in _KINDS[mode] or module in inlined:
            continue
        with report._skipping(name):
            swaps[module] = swap = _swap_for(module, candidates[0].kind, mode == "exact")
            if swap.replacement.kind != CARRIER:
                report.swapped.setdefault(swap.replacement.kind, []).append(name)
            inlined.update(module._modules[child] for child in swap.replacement.inlined_children)
    return swaps


def _swap_for(module: nn.Module, kind: str, is_exact: bool = False) -> Swap:
    if not (reaches_class_forward(module) or (kind == _experts.KIND and is_parallelized(module))):
        raise CannotSwap("its forward has been replaced or wrapped on the instance")
    return checked_swap(module, base_class(module), is_exact)


def _checked_losses(model: nn.Module, mode: str, report: PatchReport) -> dict[Module, LossFunction]:
    losses = {}
    for name, module in model.named_modules():
        if _lm_loss.KIND in _KINDS[mode] and _lm_loss.is_language_model(module):
            with report._skipping(name):
                losses[module] = _lm_loss.checked_loss(module)
                report.swapped.setdefault(_lm_loss.KIND, []).append(name)
    return losses


def _holds_linear_layers(module: nn.Module) -> bool:
    """Of transformers' modules, those in which PEFT has wrapped a linear layer, or could."""
    has_any = _linear_wrappers(module) or any(isinstance(child, nn.Linear) for child in module.children())
    return bool(has_any) and is_from_transformers(module) and reaches_class_forward(module)


def _linear_wrappers(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if _lora.is_linear_wrapper_class(base_class(child))]


def _swaps_for_lora(
    model: nn.Module, experts: set[nn.Module], watchers: list[nn.Module], report: PatchReport
) -> dict[nn.Module, Swap]:
    """PEFT's wrappers of these experts and in these watchers, and the blocks that notice later wrappers."""
    swaps, linear = {}, {wrapper for module in watchers for wrapper in _linear_wrappers(module)}
    for name, module in model.named_modules():
        if module in linear or (module not in experts and _lora.unwrapped(module) in experts):
            with report._skipping(name):
                swaps[module] = _swap_for(module, _lora.WRAPPER.kind)
        elif any(_lora.unwrapped(child) in experts for child in module.children()):
            swaps[module] = carrier_swap()
    return swaps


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
