"""Routers, each as one call of `route`. All return (logits, weights, int64 ids) in the original's dtypes."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import _ops

from ._replacement import Forward, Module, Random, Replacement, StandIn
from ._wrappers import ACCELERATE_SLOT

Routed = tuple[Tensor, Tensor, Tensor]

_SCORES = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}
_TRIAL_TOKENS, _TRIAL_HIDDEN = 16, 4


def _gate(router: Module, hidden_states: Tensor) -> Tensor:
    return functional.linear(_as_rows(hidden_states), router.weight)


def _gate_in_fp32(router: Module, hidden_states: Tensor) -> Tensor:
    return functional.linear(_as_rows(hidden_states).float(), router.weight.float())


def _as_rows(hidden_states: Tensor) -> Tensor:
    return hidden_states if hidden_states.dim() == 2 else hidden_states.reshape(-1, hidden_states.shape[-1])


def _mixtral(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate(self, hidden_states)
    weights, ids = _ops.route(logits, self.top_k)
    return logits, weights, ids.long()


def _qwen3(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate(self, hidden_states)
    weights, ids = _ops.route(logits, self.top_k, renormalize=bool(self.norm_topk_prob))
    return logits, weights.to(logits.dtype), ids.long()


def _ernie(self: Module, hidden_states: Tensor) -> Routed:
    device_type = hidden_states.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        with torch.autocast(device_type, enabled=False):
            return _ernie(self, hidden_states)
    logits = _gate_in_fp32(self, hidden_states)
    weights, ids = _ops.route(
        logits, self.top_k, bias=_ernie_bias(self.moe_statics, logits), renormalize=False
    )
    # The divisor has a floor, which matters when the bias picks experts of tiny probability.
    weights = weights / weights.sum(-1, keepdim=True).clamp_min(self.norm_min)
    return logits, weights.to(hidden_states.dtype), ids.long()


def _ernie_bias(statics: Module, logits: Tensor) -> Tensor:
    if ACCELERATE_SLOT in statics.__dict__:
        # The bias may be offloaded, and is then only present during a call of this module, which adds it.
        bias: Tensor = statics(logits.new_zeros(logits.shape[-1]))
        return bias
    return statics.e_score_correction_bias[0]  # type: ignore[no-any-return]


def _deepseek_v3(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate_in_fp32(self, hidden_states)
    weights, ids = _ops.route(
        logits,
        self.top_k,
        score="sigmoid",
        bias=self.e_score_correction_bias,
        renormalize=bool(self.norm_topk_prob),
        scale=self.routed_scaling_factor,
        num_groups=self.num_group,
        top_groups=self.topk_group if self.num_group > 1 else None,
    )
    return logits, weights.to(logits.dtype), ids.long()


def _deepseek_v4_route(router: Module, hidden_states: Tensor, **selection: Any) -> Routed:
    activation = router.score_fn._get_name()
    if activation not in _SCORES:
        raise ValueError(f"config.scoring_func: expected 'sqrtsoftplus' or 'sigmoid', got {activation}")
    logits = _gate(router, hidden_states)
    weights, ids = _ops.route(
        logits, router.top_k, score=_SCORES[activation], scale=router.routed_scaling_factor, **selection
    )
    return logits, weights.to(logits.dtype), ids.long()


def _deepseek_v4(self: Module, hidden_states: Tensor) -> Routed:
    return _deepseek_v4_route(self, hidden_states, bias=self.e_score_correction_bias)


def _deepseek_v4_hash(self: Module, hidden_states: Tensor, input_ids: Tensor) -> Routed:
    return _deepseek_v4_route(self, hidden_states, ids=self.tid2eid[input_ids.flatten()])


def _trial(forward: Forward, router: Module, random: Random, *, hashed: bool) -> dict[str, Tensor]:
    """One set of made-up tensors serves all routers, each of which reads those that it has."""
    experts, bias = router.num_experts, 0.1 * random(router.num_experts).float()
    stand_in = StandIn(
        router,
        hidden_dim=_TRIAL_HIDDEN,
        weight=random(experts, _TRIAL_HIDDEN),
        e_score_correction_bias=bias,
        tid2eid=random(_TRIAL_TOKENS, experts).topk(router.top_k).indices,
    )
    for name, child in router.named_children():
        setattr(stand_in, name, StandIn(child, e_score_correction_bias=bias[None]))
    input_ids = [random(_TRIAL_TOKENS).argsort()] if hashed else []
    logits, weights, ids = forward(stand_in, random(_TRIAL_TOKENS, _TRIAL_HIDDEN), *input_ids)
    ids, order = ids.sort()  # The order of a token's picks has no meaning.
    return {"logits": logits, "ids": ids, "weights": weights.gather(-1, order)}


def _router(forward: Forward, *inlined_children: str, hashed: bool = False) -> Replacement:
    return Replacement("router", forward, functools.partial(_trial, hashed=hashed), inlined_children)


MIXTRAL = _router(_mixtral)
QWEN3 = _router(_qwen3)
ERNIE = _router(_ernie, "moe_statics")
DEEPSEEK_V3 = _router(_deepseek_v3)
DEEPSEEK_V4 = _router(_deepseek_v4, "score_fn")
DEEPSEEK_V4_HASH = _router(_deepseek_v4_hash, "score_fn", hashed=True)
