"""LoRA on experts, without forming the weight delta, and on linear layers.

PEFT wraps the experts once for each projection that it adapts, and each wrapper adds B A to the weights of
all experts on every call. A swapped wrapper instead hands A and B to the module inside it, as a keyword.

Around a linear layer, PEFT widens the input and the result to its fp32 factors. A swapped wrapper narrows the
factors instead, as autocast would.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moesaic._ops.gemm import autocast
from moesaic._ops.lora import Adapter, with_adapters

from ._experts import PROJECTIONS, Adapters, project
from ._replacement import CannotSwap, Forward, Module, Random, Replacement
from ._swap import SWAP_ATTRIBUTE, base_class, carrier_swap, swap_of
from ._wrappers import is_intercepted, reaches_class_forward

_TRIAL_EXPERTS, _TRIAL_RANK, _TRIAL_INPUTS, _TRIAL_OUTPUTS = 3, 2, 4, 5
_TRIAL_SCALES = {"first": 0.5, "second": 3.0}
WATCHES = "_moesaic_watches_linear_layers"
"""Marks a module that swaps the wrappers which PEFT puts around its linear layers."""
_KEPT = "_moesaic_kept_factors"


def is_wrapper_class(cls: type) -> bool:
    return any(
        (base.__module__, base.__name__) == ("peft.tuners.lora.layer", "ParamWrapper") for base in cls.__mro__
    )


def is_linear_wrapper_class(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("peft.tuners.lora.layer", "Linear")


def unwrapped(module: Module) -> Module:
    """The module inside any of PEFT's wrappers of parameters."""
    return module.get_base_layer() if is_wrapper_class(type(module)) else module


def _forward(wrapper: Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # PEFT forms no delta in these cases either.
    if wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs:
        return NotImplemented
    if not _takes_adapters(wrapper.get_base_layer()):
        return NotImplemented
    factors = _adapters(wrapper, autocast(x).dtype)
    if factors:
        outer, name = kwargs.get("adapters", {}), wrapper.parameter_name
        kwargs["adapters"] = {**outer, name: [*outer.get(name, ()), *factors]}
    return wrapper.base_layer(x, *args, **kwargs)


def _takes_adapters(experts: Module) -> bool:
    """False while a call would run, or pass through, code that is not ours."""
    swap = swap_of(experts)
    return swap is not None and swap.holds(experts) and reaches_class_forward(experts)


def _linear_forward(wrapper: Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if wrapper.disable_adapters or wrapper.merged or wrapper.lora_variant or args or kwargs:
        return NotImplemented
    dtype = autocast(x).dtype
    if all(_is_plain(wrapper, name, x.device, dtype) for name in _active(wrapper)):
        return with_adapters(wrapper.base_layer, x, _adapters(wrapper, dtype))
    # This has the same bits, so a hook that only watches cannot make an exact model differ.
    with torch.autocast(x.device.type, dtype) if dtype.itemsize == 2 else contextlib.nullcontext():
        return wrapper._moesaic_swap.original(wrapper, x)


def _is_plain(wrapper: Module, adapter: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the adapter is no more than its two factors, which nothing hooks, shards or offloads."""
    dropout, first, second = wrapper.lora_dropout[adapter], wrapper.lora_A[adapter], wrapper.lora_B[adapter]
    drops = type(dropout) is not nn.Identity and (
        type(dropout) is not nn.Dropout or (dropout.training and dropout.p)
    )
    if drops or is_intercepted(dropout):
        return False
    return _is_plain_factor(first, device, dtype) and _is_plain_factor(second, device, dtype)


def _is_plain_factor(layer: Module, device: torch.device, dtype: torch.dtype) -> bool:
    if base_class(layer) is not nn.Linear or is_intercepted(layer) or layer.bias is not None:
        return False
    weight: Tensor = layer.weight
    return weight.device == device and weight.element_size() >= dtype.itemsize


def _active(wrapper: Module) -> list[str]:
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


@contextlib.contextmanager
def keeping_factors(wrapper: Module) -> Iterator[None]:
    """For a time in which the adapters do not change. They are then cast and rearranged only once."""
    setattr(wrapper, _KEPT, {})
    try:
        yield
    finally:
        delattr(wrapper, _KEPT)


@contextlib.contextmanager
def keeping_adapted_weight(wrapper: Module) -> Iterator[None]:
    """The same for a wrapper that is left to PEFT, such as a router's. The original weight is not written."""
    layer, name = wrapper.base_layer, wrapper.parameter_name
    with contextlib.ExitStack() as undo:
        if not (wrapper.disable_adapters or wrapper.merged or getattr(layer, name).is_meta):
            with wrapper._activate_lora(wrapper.active_adapters):
                adapted = getattr(layer, name)
            undo.callback(layer._parameters.update, dict(layer._parameters))
            undo.callback(setattr, wrapper, "_disable_adapters", False)
            layer._parameters[name], wrapper._disable_adapters = adapted, True
        yield


def _adapters(wrapper: Module, dtype: torch.dtype) -> list[Adapter]:
    kept: dict[torch.dtype, list[Adapter]] = wrapper.__dict__.get(_KEPT, {})
    if dtype not in kept:
        kept[dtype] = [_adapter(wrapper, name, dtype) for name in _active(wrapper)]
    return kept[dtype]


def _adapter(wrapper: Module, adapter: str, dtype: torch.dtype) -> Adapter:
    """For experts, PEFT stores A as [E * r, K], and B as [N, r * E]."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    if a.element_size() == 1:
        raise ValueError(
            f"PEFT has rounded the LoRA adapter {adapter!r} to the FP8 of its experts; "
            "add it with peft.get_peft_model or peft.PeftModel, and leave autocast_adapter_dtype on"
        )
    a, b = a.to(dtype), b.to(dtype)
    if experts := wrapper.__dict__.get("num_experts"):
        a, b = (
            a.reshape(experts, -1, a.shape[1]),
            b.reshape(len(b), -1, experts).permute(2, 0, 1).contiguous(),
        )
    return Adapter(a, b, wrapper.scaling[adapter])


class _TrialProjection(nn.Module):
    """Experts that have one projection, and one row each. PEFT needs a real module to parametrize."""

    has_bias = False

    def __init__(self, name: str, is_transposed: bool, random: Random) -> None:
        super().__init__()
        self.name, self.is_transposed = name, is_transposed
        weight = random(_TRIAL_EXPERTS, _TRIAL_OUTPUTS, _TRIAL_INPUTS)
        self.register_parameter(name, nn.Parameter(weight.mT if is_transposed else weight))
        setattr(self, SWAP_ATTRIBUTE, carrier_swap())

    def forward(self, rows: Tensor, adapters: Adapters | None = None) -> Tensor:
        return project(self, self.name, rows, torch.arange(_TRIAL_EXPERTS + 1), adapters or {})


def _trial(forward: Forward, wrapper: Module, random: Random) -> dict[str, Tensor]:
    experts, stacked = wrapper.get_base_layer(), _TRIAL_EXPERTS * _TRIAL_RANK
    if wrapper.parameter_name not in PROJECTIONS:
        raise CannotSwap(f"it adapts {wrapper.parameter_name}, which is not a projection")
    if not reaches_class_forward(experts):
        raise CannotSwap("the forward of its experts has been wrapped, as by tensor or expert parallelism")
    return _run_twin(
        forward,
        wrapper,
        random,
        base_layer=_TrialProjection(wrapper.parameter_name, experts.is_transposed, random),
        lora_A={name: _trial_layer(random(stacked, _TRIAL_INPUTS)) for name in _TRIAL_SCALES},
        lora_B={name: _trial_layer(random(_TRIAL_OUTPUTS, stacked)) for name in _TRIAL_SCALES},
        num_experts=_TRIAL_EXPERTS,
    )


def _linear_trial(forward: Forward, wrapper: Module, random: Random) -> dict[str, Tensor]:
    return _run_twin(
        forward,
        wrapper,
        random,
        base_layer=_trial_layer(random(_TRIAL_OUTPUTS, _TRIAL_INPUTS)),
        lora_A={name: _trial_layer(random(_TRIAL_RANK, _TRIAL_INPUTS)) for name in _TRIAL_SCALES},
        lora_B={name: _trial_layer(random(_TRIAL_OUTPUTS, _TRIAL_RANK)) for name in _TRIAL_SCALES},
        lora_dropout={name: nn.Identity() for name in _TRIAL_SCALES},
        lora_variant={},
    )


def _trial_layer(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def _run_twin(forward: Forward, wrapper: Module, random: Random, **attributes: Any) -> dict[str, Tensor]:
    """PEFT's methods call each other, which a `StandIn` would not see."""
    twin = object.__new__(wrapper.__class__)
    vars(twin).update(vars(wrapper._original), **attributes)
    vars(twin).update(scaling=_TRIAL_SCALES, merged_adapters=[], _disable_adapters=False)
    results = {}
    for active in (["second"], ["first", "second"]):
        vars(twin)["_active_adapter"] = active
        results[f"rows for {len(active)} adapters"] = forward(twin, random(_TRIAL_EXPERTS, _TRIAL_INPUTS))
    return results


WRAPPER = Replacement("adapter", _forward, _trial, libraries=("peft.",))
LINEAR_WRAPPER = Replacement("adapter", _linear_forward, _linear_trial, libraries=("peft.",))
