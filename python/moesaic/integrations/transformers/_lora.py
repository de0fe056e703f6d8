"""LoRA on experts, without forming the weight delta.

PEFT wraps the experts once for each projection that it adapts, and each wrapper adds B A to the weights of
all experts on every call. A swapped wrapper instead hands A and B to the module inside it, as a keyword.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ._experts import PROJECTIONS, Adapters, project
from ._replacement import CannotSwap, Forward, Module, Random, Replacement
from ._swap import SWAP_ATTRIBUTE, carrier_swap, swap_of
from ._wrappers import reaches_class_forward

_TRIAL_EXPERTS, _TRIAL_RANK, _TRIAL_INPUTS, _TRIAL_OUTPUTS = 3, 2, 4, 5


def is_wrapper_class(cls: type) -> bool:
    return any(
        (base.__module__, base.__name__) == ("peft.tuners.lora.layer", "ParamWrapper") for base in cls.__mro__
    )


def unwrapped(module: Module) -> Module:
    """The module inside any of PEFT's wrappers of parameters."""
    return module.get_base_layer() if is_wrapper_class(type(module)) else module


def _forward(wrapper: Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # PEFT forms no delta in these cases either.
    if wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs:
        return NotImplemented
    if not _takes_adapters(wrapper.get_base_layer()):
        return NotImplemented
    factors = [_factors(wrapper, name) for name in wrapper.active_adapters if name in wrapper.lora_A]
    if factors:
        outer, name = kwargs.get("adapters", {}), wrapper.parameter_name
        kwargs["adapters"] = {**outer, name: [*outer.get(name, ()), *factors]}
    return wrapper.base_layer(x, *args, **kwargs)


def _takes_adapters(experts: Module) -> bool:
    """False while a call would run, or pass through, code that is not ours."""
    swap = swap_of(experts)
    return swap is not None and swap.holds(experts) and reaches_class_forward(experts)


def _factors(wrapper: Module, adapter: str) -> tuple[Tensor, Tensor, float]:
    """PEFT stores A as [E * r, K], and B as [N, r * E]."""
    a, b, experts = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
    if a.element_size() == 1:
        raise ValueError(
            f"PEFT has rounded the LoRA adapter {adapter!r} to the FP8 of its experts; "
            "add it with peft.get_peft_model or peft.PeftModel, and leave autocast_adapter_dtype on"
        )
    return (
        a.unflatten(0, (experts, -1)),
        b.unflatten(1, (-1, experts)).permute(2, 0, 1),
        wrapper.scaling[adapter],
    )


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
    scales = {"first": 0.5, "second": 3.0}
    twin = object.__new__(
        wrapper.__class__
    )  # PEFT's methods call each other, which a `StandIn` would not see.
    vars(twin).update(
        vars(wrapper._original),
        base_layer=_TrialProjection(wrapper.parameter_name, experts.is_transposed, random),
        lora_A={name: SimpleNamespace(weight=random(stacked, _TRIAL_INPUTS)) for name in scales},
        lora_B={name: SimpleNamespace(weight=random(_TRIAL_OUTPUTS, stacked)) for name in scales},
        scaling=scales,
        num_experts=_TRIAL_EXPERTS,
        merged_adapters=[],
        _disable_adapters=False,
    )
    results = {}
    for active in (["second"], ["first", "second"]):
        vars(twin)["_active_adapter"] = active
        results[f"rows for {len(active)} adapters"] = forward(twin, random(_TRIAL_EXPERTS, _TRIAL_INPUTS))
    return results


WRAPPER = Replacement("adapter", _forward, _trial, libraries=("peft.",))
