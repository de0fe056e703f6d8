"""The modules behind transformers' experts interface.

Plain SwiGLU experts are one call of `experts`. Any others, and those with LoRA adapters, are composed from
`grouped_linear` and the module's own activation and norm.
"""

import functools
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moesaic import _ops
from moesaic._ops.gemm import autocast
from moesaic._ops.lora import Adapter, with_adapters

from . import _fp8
from ._replacement import CannotSwap, Forward, Module, Random, Replacement, StandIn, refused

KIND = "experts"
PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")

Adapters = Mapping[str, Sequence[Adapter]]
"""For each projection that has any."""

_QUANTIZED = "its weights are quantized"
_NO_INTERFACE = "it does not use transformers' experts interface"
_TRIAL_EXPERTS, _TRIAL_HIDDEN, _TRIAL_INTERMEDIATE = 4, 8, 6


def _weight(experts: Module, name: str) -> Any:
    """A projection as [E, N, K]. FP8 experts are never transposed."""
    weight = _fp8.weight_of(experts, name)
    return weight.mT if experts.is_transposed else weight


def _local_ids(experts: Module, ids: Tensor) -> Tensor:
    """Expert parallelism marks other ranks' experts with ids past the last, where the kernels take -1."""
    # transformers 5.17 has no such flag. There the sign is the wrapper that exchanges the results.
    if getattr(experts, "_is_expert_parallel", False) or "forward" in experts.__dict__:
        return ids.masked_fill(ids >= experts.num_experts, -1)
    return ids


def project(experts: Module, name: str, rows: Tensor, offsets: Tensor, adapters: Adapters) -> Tensor:
    """One of the module's projections, with its bias and its adapters, of rows that are sorted by expert."""
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    product = functools.partial(
        _ops.grouped_linear, weight=_weight(experts, name), offsets=offsets, bias=bias
    )
    return with_adapters(product, rows, adapters.get(name, ()), offsets)


@dataclass(frozen=True)
class _Experts:
    is_swiglu: bool
    """Whether the kernels' activation takes the place of the module's."""
    limit: str | None = None
    """The attribute that holds the value at which that activation clamps."""

    def forward(
        self,
        experts: Module,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Adapters | None = None,
    ) -> Tensor:
        ids = _local_ids(experts, top_k_index)
        if self.is_swiglu and not adapters:
            gate_up, down = _weight(experts, "gate_up_proj"), _weight(experts, "down_proj")
            y = _ops.experts(hidden_states, ids, top_k_weights, gate_up, down, limit=self._limit(experts))
        else:
            y = self._composed(experts, hidden_states, ids, top_k_weights, adapters or {})
        return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)

    def _limit(self, experts: Module) -> float | None:
        return None if self.limit is None else getattr(experts, self.limit)

    def _composed(
        self, experts: Module, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters
    ) -> Tensor:
        plan = _ops.plan_dispatch(ids, experts.num_experts)
        first = "gate_up_proj" if experts.has_gate else "up_proj"
        rows = project(experts, first, _ops.dispatch(autocast(x), plan), plan.offsets, adapters)
        rows = project(experts, "down_proj", self._activate(experts, rows), plan.offsets, adapters)
        if _has_norm(experts):
            # An unused row gets some valid id. Its result is never read.
            rows = experts._apply_post_expert_norm(rows, ids.flatten()[plan.picks].clamp_min(0))
        return _ops.combine(rows, weights, plan)

    def _activate(self, experts: Module, rows: Tensor) -> Any:
        if self.is_swiglu:
            return _ops.swiglu(rows, limit=self._limit(experts))
        return experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)

    def _check(self, experts: Module) -> None:
        _check_supported(experts)

    def trial(self, forward: Forward, experts: Module, random: Random) -> dict[str, Tensor]:
        self._check(experts)
        # No trial can rule out a clamp at some large value, so a model's own activation must be listed.
        if self.is_swiglu and not (_has_plain_products(experts) if self.limit else is_plain_swiglu(experts)):
            raise CannotSwap("it is not a plain SwiGLU")
        x = torch.cat(
            [scale * random(4, _TRIAL_HIDDEN) for scale in (0.5, 2, 8, 64)]
        )  # Some reach any limit.
        weights, ids = random(len(x), _TRIAL_EXPERTS).topk(2)
        y = forward(_trial_experts(experts, random), x, ids, weights)
        return {"hidden states": y / y.abs().amax(-1, keepdim=True).clamp_min(1)}

    def replacement(self, **inlined: Any) -> Replacement:
        return Replacement(KIND, self.forward, self.trial, is_special_case=self.is_swiglu, **inlined)


class _FP8Experts(_Experts):
    """transformers puts this one class in the place of any model's experts."""

    def _check(self, experts: Module) -> None:
        check_fp8_scheme(experts)
        other_gates = ("swiglu_alpha", "gate_softcap", "limit_after_act")
        if self.is_swiglu and any(getattr(experts, name, None) for name in other_gates):
            raise CannotSwap("it is not a plain SwiGLU")


def check_fp8_scheme(experts: Module) -> None:
    _fp8.check_scheme(experts, "gate_up_proj" if experts.has_gate else "up_proj", "down_proj")


def _has_norm(experts: Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def _has_plain_products(experts: Module) -> bool:
    return experts.has_gate and not experts.has_bias and not _has_norm(experts)


def is_silu(activation: Module) -> bool:
    from transformers.activations import SiLUActivation

    return type(activation) in (SiLUActivation, torch.nn.SiLU)


def is_plain_swiglu(experts: Module) -> bool:
    """Whether the module has the interface's default gate with SiLU, and nothing else around its products."""
    from transformers.integrations.moe import _default_apply_gate

    return (
        experts.__class__._apply_gate is _default_apply_gate
        and "_apply_gate" not in experts.__dict__
        and _has_plain_products(experts)
        and is_silu(experts.act_fn)
    )


def _check_supported(experts: Module) -> None:
    if not hasattr(experts, "has_gate"):
        raise CannotSwap(_NO_INTERFACE)
    check_plain_weights(experts)


def check_plain_weights(module: Module) -> None:
    for weight in module.parameters(recurse=False):
        # Some libraries keep the module and its dtype, and hide the codes in a subclass of Tensor.
        is_plain = type(weight).__name__ in ("Parameter", "Tensor", "DTensor", "FakeTensor")
        if not (is_plain and weight.is_floating_point() and weight.element_size() > 1):
            raise CannotSwap(_QUANTIZED)


def _trial_experts(experts: Module, random: Random) -> StandIn:
    """One set of made-up tensors serves all modules. The original runs the loop that its class defines."""
    sizes = {
        "gate_up_proj": (2 * _TRIAL_INTERMEDIATE, _TRIAL_HIDDEN),
        "up_proj": (_TRIAL_INTERMEDIATE, _TRIAL_HIDDEN),
        "down_proj": (_TRIAL_HIDDEN, _TRIAL_INTERMEDIATE),
    }
    tensors = {}
    for name, (outputs, inputs) in sizes.items():
        weight = 0.5 * random(_TRIAL_EXPERTS, outputs, inputs)
        tensors[name] = weight.mT if experts.is_transposed else weight
        tensors[f"{name}_bias"] = random(_TRIAL_EXPERTS, outputs)
        tensors[f"{name}_scale_inv"] = torch.ones(_TRIAL_EXPERTS)  # FP8 experts index them, even if unused.
    stand_in = StandIn(
        experts,
        config=StandIn(experts.config, _experts_implementation="eager"),
        num_experts=_TRIAL_EXPERTS,
        _apply_post_expert_norm=lambda rows, ids: (rows + ids[..., None]).asinh(),
        **tensors,
        **{name: StandIn(child) for name, child in experts.named_children()},
    )
    return StandIn(stand_in, _apply_gate=types.MethodType(experts.__class__._apply_gate, stand_in))


_GATE = {"inlined_methods": ("_apply_gate",)}
_GATE_AND_ACTIVATION = _GATE | {"inlined_children": ("act_fn",)}

SWIGLU = _Experts(is_swiglu=True).replacement(**_GATE_AND_ACTIVATION)
COMPOSED = _Experts(is_swiglu=False).replacement()
DEEPSEEK_V4 = (_Experts(is_swiglu=True, limit="limit").replacement(**_GATE_AND_ACTIVATION), COMPOSED)
GLM5 = (_Experts(is_swiglu=True, limit="swiglu_limit").replacement(**_GATE), COMPOSED)
FP8_SWIGLU = _FP8Experts(is_swiglu=True, limit="limit").replacement(
    inlined_methods=("_apply_gate", "linear"), inlined_children=("act_fn",)
)
FP8_COMPOSED = _FP8Experts(is_swiglu=False).replacement(inlined_methods=("linear",))
QUANTIZED = refused(KIND, _QUANTIZED)
WITHOUT_INTERFACE = refused(KIND, _NO_INTERFACE)
