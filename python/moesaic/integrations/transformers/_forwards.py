"""A `forward` for each class that is patched, with the original's outputs and dtypes."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import _ops

Module = Any  # a transformers module, whose attributes a type checker cannot know
Routed = tuple[Tensor, Tensor, Tensor]
"""(logits, weights, int64 ids). A hook on the router collects the first as `router_logits`."""

_SCORES = {"SqrtSoftplusActivation": "sqrt_softplus", "Sigmoid": "sigmoid"}
_CAUSAL_LM_FORWARDS: dict[type, Callable[..., Any]] = {}


def _gate(router: Module, hidden_states: Tensor) -> Tensor:
    return functional.linear(hidden_states.flatten(0, -2), router.weight)


def _gate_in_fp32(router: Module, hidden_states: Tensor) -> Tensor:
    return functional.linear(hidden_states.flatten(0, -2).float(), router.weight.float())


def _mixtral_router(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate(self, hidden_states)
    weights, ids = _ops.route(logits, self.top_k)
    return logits, weights, ids.long()


def _qwen3_router(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate(self, hidden_states)
    weights, ids = _ops.route(logits, self.top_k, renormalize=self.norm_topk_prob)
    return logits, weights.to(logits.dtype), ids.long()


def _ernie_router(self: Module, hidden_states: Tensor) -> Routed:
    with torch.autocast(hidden_states.device.type, enabled=False):
        logits = _gate_in_fp32(self, hidden_states)
    weights, ids = _ops.route(logits, self.top_k, bias=self.moe_statics.e_score_correction_bias[0])
    return logits, weights.to(hidden_states.dtype), ids.long()


def _deepseek_v3_router(self: Module, hidden_states: Tensor) -> Routed:
    logits = _gate_in_fp32(self, hidden_states)
    weights, ids = _ops.route(
        logits,
        self.top_k,
        score="sigmoid",
        bias=self.e_score_correction_bias,
        renormalize=self.norm_topk_prob,
        scale=self.routed_scaling_factor,
        num_groups=self.num_group,
        top_groups=self.topk_group if self.num_group > 1 else None,
    )
    return logits, weights.to(logits.dtype), ids.long()


def _deepseek_v4_route(router: Module, hidden_states: Tensor, **selection: Any) -> Routed:
    activation = type(router.score_fn).__name__
    if activation not in _SCORES:
        raise ValueError(f"config.scoring_func: expected 'sqrtsoftplus' or 'sigmoid', got {activation}")
    logits = _gate(router, hidden_states)
    weights, ids = _ops.route(
        logits, router.top_k, score=_SCORES[activation], scale=router.routed_scaling_factor, **selection
    )
    return logits, weights.to(logits.dtype), ids.long()


def _deepseek_v4_router(self: Module, hidden_states: Tensor) -> Routed:
    return _deepseek_v4_route(self, hidden_states, bias=self.e_score_correction_bias)


def _deepseek_v4_hash_router(self: Module, hidden_states: Tensor, input_ids: Tensor) -> Routed:
    return _deepseek_v4_route(self, hidden_states, ids=self.tid2eid[input_ids.flatten()])


def _rms_eps(norm: Module) -> float:
    """The attribute was renamed after transformers 5.17."""
    return float(norm.eps if hasattr(norm, "eps") else norm.variance_epsilon)


def _mhc_weights(connection: Module) -> tuple[Tensor, Tensor, Tensor, float, float, int]:
    numbers = (_rms_eps(connection.input_norm), connection.hc_eps, connection.hc_sinkhorn_iters)
    return connection.fn, connection.scale, connection.base, *numbers


def _hyper_connection(
    self: Module, hidden_streams: Tensor, pending: tuple[Tensor, Tensor, Tensor] | None = None
) -> tuple[Tensor, ...]:
    """With `pending` (output, post, comb), first mixes that into the streams, and appends the new streams."""
    if pending is None:
        collapsed, post, comb = _ops.mhc_pre(hidden_streams, *_mhc_weights(self))
        return post.squeeze(-1), comb, collapsed
    output, post, comb = pending
    streams, collapsed, post, comb = _ops.mhc_post_pre(
        output, hidden_streams, post, comb, *_mhc_weights(self)
    )
    return post.squeeze(-1), comb, collapsed, streams


def _hyper_head(self: Module, x: Tensor) -> Tensor:
    return _ops.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, _rms_eps(self.input_norm), self.eps)


def _deepseek_v4_layer(
    self: Module, hidden_states: Tensor, input_ids: Tensor | None = None, **kwargs: Any
) -> Tensor:
    """Every submodule is still called, so that hooks which fetch sharded or offloaded weights run."""
    dtype = hidden_states.dtype
    post, comb, collapsed = self.attn_hc(hidden_states)
    attended, _ = self.self_attn(self.input_layernorm(collapsed), **kwargs)
    post, comb, collapsed, streams = self.ffn_hc(hidden_states, (attended.to(dtype), post, comb))
    mixed = self.mlp(self.post_attention_layernorm(collapsed), input_ids=input_ids)
    return _ops.mhc_post(mixed.to(dtype), streams, post, comb)


def _balance_loss(
    gate_logits: Sequence[Tensor], num_experts: int, top_k: int, attention_mask: Tensor | None
) -> Tensor:
    device = gate_logits[0].device
    mask = None if attention_mask is None else attention_mask.flatten().to(device)
    return _ops.balance_loss([layer.to(device) for layer in gate_logits], top_k, mask=mask)


def _with_our_loss(forward: Any) -> Callable[..., Any]:
    """A copy of a causal LM's `forward`, decorators included, whose `load_balancing_loss_func` is ours.

    That name is a global of the modeling file: assigning it would change every other model in the process.
    """
    names, cells = forward.__globals__, forward.__closure__ or ()
    if inner := getattr(forward, "__wrapped__", None):
        cells = tuple(types.CellType(_with_our_loss(inner)) if c.cell_contents is inner else c for c in cells)
    else:
        names = names | {"load_balancing_loss_func": _balance_loss}
        del names["__name__"]  # or torch.compile would look the names up in the modeling file
    copy = types.FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def causal_lm_forward(model: Module) -> Callable[..., Any]:
    """Cached by hand, since torch.compile looks through `functools.cache` and cannot trace the copying."""
    if type(model) not in _CAUSAL_LM_FORWARDS:
        _CAUSAL_LM_FORWARDS[type(model)] = _with_our_loss(type(model).forward)
    return _CAUSAL_LM_FORWARDS[type(model)]


def _causal_lm(self: Module, *args: Any, **kwargs: Any) -> Any:
    return causal_lm_forward(self)(self, *args, **kwargs)


SUPPORTED = ("DeepSeek-V4", "DeepSeek-V3", "Qwen3-MoE", "Mixtral", "ERNIE-4.5-MoE")
REPLACEMENTS: dict[str, tuple[str, Callable[..., Any]]] = {
    "DeepseekV4TopKRouter": ("router", _deepseek_v4_router),
    "DeepseekV4HashRouter": ("router", _deepseek_v4_hash_router),
    "DeepseekV4HyperConnection": ("hyper-connection", _hyper_connection),
    "DeepseekV4HyperHead": ("hyper-connection", _hyper_head),
    "DeepseekV4DecoderLayer": ("stream mixing", _deepseek_v4_layer),
    "DeepseekV4ForCausalLM": ("balance loss", _causal_lm),
    "DeepseekV3TopkRouter": ("router", _deepseek_v3_router),
    "Qwen3MoeTopKRouter": ("router", _qwen3_router),
    "Qwen3MoeForCausalLM": ("balance loss", _causal_lm),
    "MixtralTopKRouter": ("router", _mixtral_router),
    "MixtralForCausalLM": ("balance loss", _causal_lm),
    "Ernie4_5_MoeTopKRouter": ("router", _ernie_router),
    "Ernie4_5_MoeForCausalLM": ("balance loss", _causal_lm),
}
