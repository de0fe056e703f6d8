"""The routers that return logits, weights and ids. Each is named after one of the models that have it."""

import functools
import types
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import _ops
from moesaic._ops.gate import gate_logits

from ._replacement import CannotSwap, Module, Random
from ._routing import TRIAL_TOKENS, Router, linear, linear_in_fp32, linear_without_autocast
from ._wrappers import ACCELERATE_SLOT

Options = dict[str, Any]

_SCORES = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}


def _score(activation: Module) -> str:
    name = activation._get_name()
    if name not in _SCORES:
        raise ValueError(f"config.scoring_func: expected 'sqrtsoftplus' or 'sigmoid', got {name}")
    return _SCORES[name]


def _optional_norm(router: Module) -> Options:
    return {"renormalize": bool(router.norm_topk_prob)}


def _groups(router: Module) -> Options:
    return {"num_groups": router.num_group, "top_groups": router.topk_group} if router.num_group > 1 else {}


def _biased_sigmoid(bias: Tensor | None, scale: float = 1.0) -> Options:
    return {"score": "sigmoid", "bias": bias, "scale": scale}


def _normalized(weights: Tensor, epsilon: float) -> Tensor:
    """For an epsilon that is larger than `route`'s."""
    return weights / (weights.sum(-1, keepdim=True) + epsilon)


def _made_up_bias(router: Module, random: Random) -> Options:
    return {"bias": random(router.num_experts)}


# Softmax over all experts, or over the winners, which is the same once it is renormalised.

MIXTRAL = Router(dtype="float32").replacement()
QWEN2 = Router(options=_optional_norm).replacement()
QWEN3_VL = Router().replacement()
LARA = Router(linear_in_fp32, _optional_norm, dtype="input").replacement()
ARIA = Router(flattens=False).replacement()
JAMBA = Router(options=lambda router: {"renormalize": False}, dtype="input", flattens=False).replacement()
HUNYUAN = Router(
    lambda router, x: router.wg(x.float() if router.wg.weight.dtype == torch.float32 else x)
).replacement()

GPT_OSS = Router(
    lambda router, x: functional.linear(x, router.weight, router.bias), flattens=False, made_up=_made_up_bias
).replacement()

PRIVACY_FILTER = Router(
    lambda router, x: functional.linear(x.float(), router.weight.float(), router.bias.float()),
    lambda router: {"scale": 1 / router.top_k},
    flattens=False,
    made_up=_made_up_bias,
).replacement()

_granite = Router(lambda router, x: linear(router, x).float(), dtype="input", flattens=False)
GRANITE = (_granite.replacement(), replace(_granite, returns=("ids", "weights", "logits")).replacement())


# Softmax, with groups or a bias in the choice.


def _deepseek_v2_options(router: Module) -> Options:
    groups = _groups(router) if router.topk_method == "group_limited_greedy" else {}
    return {"renormalize": False, "scale": router.routed_scaling_factor, "group_score": "max", **groups}


def _ernie_options(router: Module) -> Options:
    statics = router.moe_statics
    if ACCELERATE_SLOT not in statics.__dict__:
        return {"renormalize": False, "bias": statics.e_score_correction_bias[0]}
    # The bias may be offloaded, and is then only present during a call of this module, which adds it.
    zeros = torch.zeros(router.num_experts, dtype=torch.float32, device=router.weight.device)
    return {"renormalize": False, "bias": statics(zeros)}


def _ernie_rescale(router: Module, weights: Tensor) -> Tensor:
    """The divisor has a floor, which matters when the bias picks experts of tiny probability."""
    # The order in which `sum` adds may depend on the number of tokens.
    is_exact = router._moesaic_swap.is_exact
    total = functools.reduce(torch.add, weights.split(1, -1)) if is_exact else weights.sum(-1, keepdim=True)
    return weights / total.clamp_min(router.norm_min)


def _scaled_groups(router: Module) -> Options:
    return {"scale": router.routed_scaling_factor, **_groups(router)}


DEEPSEEK_V2 = Router(linear_in_fp32, _deepseek_v2_options, dtype="float32").replacement()
MISTRAL4 = Router(options=lambda router: _scaled_groups(router) | _optional_norm(router)).replacement()
MISTRAL_LARGE4 = Router(linear_in_fp32, _scaled_groups).replacement()

ERNIE = Router(
    linear_without_autocast,
    _ernie_options,
    rescale=_ernie_rescale,
    dtype="input",
    flattens=False,
).replacement(inlined_children=("moe_statics",))

_longcat = Router(
    lambda router, x: linear_in_fp32(router.classifier, x),
    lambda router: {
        "bias": router.e_score_correction_bias,
        "renormalize": False,
        "scale": router.routed_scaling_factor,
    },
    experts=lambda router: router.n_routed_experts,
    # Bound to the real module, this method would read the real bias.
    made_up=lambda router, random: {
        "get_topk_indices": types.MethodType(router.get_topk_indices.__func__, router)
    },
)
LONGCAT = tuple(
    router.replacement(inlined_methods=("get_topk_indices",))
    for router in (_longcat, replace(_longcat, returns=("weights", "ids")))
)


# Sigmoid, or a score that the config names.


def _scaled_sigmoid(router: Module) -> Options:
    return _biased_sigmoid(router.e_score_correction_bias, router.routed_scaling_factor)


def _beam_options(router: Module) -> Options:
    return _biased_sigmoid(router.e_score_correction_bias) | _groups(router) | _optional_norm(router)


def _deepseek_v3_options(router: Module) -> Options:
    return _scaled_sigmoid(router) | _groups(router) | _optional_norm(router)


def _axk2_options(router: Module) -> Options:
    if router.num_group is not None and router.topk_group < router.num_group:
        raise CannotSwap("an expert outside its best groups can win, with a score of 0")
    return _scaled_sigmoid(router) | _optional_norm(router)


def _deepseek_v4_options(router: Module, **selection: Tensor) -> Options:
    return {"score": _score(router.score_fn), "scale": router.routed_scaling_factor, **selection}


def _cohere2_options(router: Module) -> Options:
    score = router.expert_selection_fn
    return {"score": score, "renormalize": score == "softmax" or bool(router.norm_topk_prob)}


def _laguna_gate(router: Module, x: Tensor) -> Tensor:
    logits, cap = linear(router, x).float(), router.router_logit_softcapping
    return cap * (logits / cap).tanh() if cap > 0 else logits


def _kolibri_gate(router: Module, x: Tensor) -> Tensor:
    """Like the original, it has tensor cores give fp32 logits when no gradient is needed."""
    if x.is_cuda and x.dtype == router.weight.dtype and not torch.is_grad_enabled():
        return gate_logits(x, router.weight)
    return linear_in_fp32(router, x)


def _kolibri_choice(router: Module, logits: Tensor) -> Tensor:
    """Its bias shifts the logits, where `route`'s shifts the scores."""
    return _ops.route((logits + router.e_score_correction_bias).detach(), router.top_k)[1]


def _linear_in_weight_dtype(router: Module, x: Tensor) -> Tensor:
    return linear(router, x.to(router.weight.dtype))


def _lfm2_rescale(router: Module, weights: Tensor) -> Tensor:
    scale: float = router.routed_scaling_factor
    return scale * (_normalized(weights, 1e-6) if router.norm_topk_prob else weights)


DEEPSEEK_V3 = Router(linear_in_fp32, _deepseek_v3_options).replacement()
MINICPM5 = Router(linear_without_autocast, _deepseek_v3_options).replacement()
BEAM = Router(linear_in_fp32, _beam_options).replacement()
AXK2 = Router(linear_in_fp32, _axk2_options).replacement(inlined_methods=("apply_group_scoring",))
COHERE2 = Router(options=_cohere2_options, dtype="input", flattens=False).replacement()
FLINT = Router(
    linear_without_autocast, lambda router: {"score": "sigmoid"} | _optional_norm(router)
).replacement()

_deepseek_v4 = Router(
    options=lambda router: _deepseek_v4_options(router, bias=router.e_score_correction_bias)
)
DEEPSEEK_V4 = _deepseek_v4.replacement(inlined_children=("score_fn",))

DEEPSEEK_V4_HASH = Router(
    options=lambda router, input_ids: _deepseek_v4_options(router, ids=router.tid2eid[input_ids.flatten()]),
    made_up=lambda router, random: {
        "tid2eid": random(TRIAL_TOKENS, router.num_experts).topk(router.top_k).indices
    },
).replacement(inlined_children=("score_fn",))

INKLING2 = replace(
    _deepseek_v4, gate=linear_in_fp32, made_up=lambda router, random: {"weight": router.weight.float()}
).replacement(inlined_children=("score_fn",))

AFMOE = Router(
    lambda router, x: router.gate(x).float(),
    lambda router, expert_bias: _biased_sigmoid(expert_bias, router.route_scale),
).replacement()

_hy_v3 = Router(
    linear_in_fp32,
    lambda router, e_score_correction_bias: _biased_sigmoid(
        e_score_correction_bias, router.router_scaling_factor
    ),
)
HY_V3 = _hy_v3.replacement()
DOTS3_VISION = _hy_v3.replacement(routes_tokens=False)

MINIMAX_M2 = Router(
    _linear_in_weight_dtype,
    lambda router, e_score_correction_bias: _biased_sigmoid(e_score_correction_bias),
    dtype="float32",
).replacement()

MINIMAX_M3 = Router(
    _linear_in_weight_dtype, lambda router: _biased_sigmoid(router.e_score_correction_bias), dtype="float32"
).replacement()

LAGUNA = Router(
    _laguna_gate, lambda router: _biased_sigmoid(router.e_score_correction_bias), dtype="input"
).replacement()

ERGO = Router(
    lambda router, x: router.linear(x),
    _scaled_sigmoid,
    dtype="float32",
    experts=lambda router: router.linear.out_features,
).replacement()

LFM2 = Router(
    options=lambda router, expert_bias=None: (
        _biased_sigmoid(expert_bias if router.use_expert_bias else None) | {"renormalize": False}
    ),
    rescale=_lfm2_rescale,
    flattens=False,
).replacement()

MUSE_SPARK = Router(
    lambda router, x: linear_in_fp32(router, x) * router.output_multiplier,
    lambda router: {
        "score": _score(router.scoring_function),
        "bias": router.e_score_correction_bias,
        "renormalize": False,
    },
    rescale=lambda router, weights: (
        _normalized(weights, router.norm_topk_prob_eps) * router.routed_scaling_factor
    ),
).replacement(inlined_children=("scoring_function",))

KOLIBRI = Router(
    _kolibri_gate,
    lambda router: {"score": "sigmoid"} | _optional_norm(router),
    choose=_kolibri_choice,
).replacement()
