"""Drop-in replacements, with the signatures, defaults and return order of the functions they stand in for."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic import _ops

__all__ = [
    "load_balancing_loss_func",
    "mhc_fused_hc",
    "mhc_post",
    "mhc_pre",
    "moe_topk_select",
    "per_token_group_quant_8bit",
    "vocab_parallel_log_probs",
]


def moe_topk_select(
    gating_logits: Tensor, bias: Tensor | None, moe_topk: int, apply_norm_weight: bool
) -> tuple[Tensor, Tensor]:
    """FastDeploy's softmax router. Returns (ids, weights); the highest index wins a tie."""
    weights, ids = _ops.route(
        gating_logits, moe_topk, bias=bias, renormalize=apply_norm_weight, ties="highest"
    )
    return ids, weights


def load_balancing_loss_func(
    gate_logits: Tensor | Sequence[Tensor] | None,
    num_experts: int | None = None,
    top_k: int = 2,
    attention_mask: Tensor | None = None,
    context_parallel_group: dist.ProcessGroup | None = None,
) -> Tensor | int:
    """The pooled balance loss, or 0 without logits. With a group, this rank's additive share of it."""
    if gate_logits is None or (isinstance(gate_logits, (tuple, list)) and len(gate_logits) == 0):
        return 0
    first = gate_logits[0] if isinstance(gate_logits, (tuple, list)) else gate_logits
    if isinstance(first, Tensor):
        if num_experts is not None and first.shape[-1:] != (num_experts,):
            raise ValueError(
                f"num_experts must be the last size of gate_logits {list(first.shape)}, got {num_experts}"
            )
        if isinstance(attention_mask, Tensor):
            attention_mask = attention_mask.to(first.device)
    return _ops.balance_loss(
        gate_logits, top_k, mask=attention_mask, group=context_parallel_group, share=True
    )


def per_token_group_quant_8bit(
    x: Tensor,
    group_size: int,
    dst_dtype: torch.dtype,
    eps: float = 1e-10,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """SGLang's quantizer. int8 codes are truncated, and column-major UE8M0 scales are packed."""
    if column_major_scales:
        layout = "packed" if scale_ue8m0 else "tma" if scale_tma_aligned else "column"
    elif scale_tma_aligned:
        raise ValueError("scale_tma_aligned needs column_major_scales, got False")
    else:
        layout = "row"
    quantize = _ops.swiglu_quantize if fuse_silu_and_mul else _ops.quantize
    rounding = "toward_zero" if dst_dtype == torch.int8 else "nearest"
    # The original pads the scales of each batch, as we do those of each expert.
    if layout in ("tma", "packed") and masked_m is None and isinstance(x, Tensor) and x.dim() > 2:
        batches = x.flatten(0, -3)
        counts = torch.full(batches.shape[:1], x.shape[-2], dtype=torch.int32, device=x.device)
        q, scales = per_token_group_quant_8bit(
            batches,
            group_size,
            dst_dtype,
            eps,
            True,
            scale_tma_aligned,
            scale_ue8m0,
            fuse_silu_and_mul,
            counts,
        )
        return q.unflatten(0, x.shape[:-2]), scales.unflatten(0, x.shape[:-2])
    return quantize(
        x,
        group_size,
        dtype=dst_dtype,
        scale_layout=layout,
        pow2=scale_ue8m0,
        counts=masked_m,
        eps=eps,
        rounding=rounding,
    )


def vocab_parallel_log_probs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    tp_group: dist.ProcessGroup | None = None,
    top_k: int | None = None,
    top_p: float | None = 1.0,
    chunk_size: int = 1,
) -> Tensor:
    """Filtered log-probs over equal shards, on the world group by default. `chunk_size` changes nothing."""
    group = dist.group.WORLD if tp_group is None else tp_group
    if group is None:
        raise ValueError(
            "tp_group must be given, or torch.distributed initialised; for one rank use moesaic.log_probs"
        )
    return _ops.log_probs(
        vocab_parallel_logits, target, top_k=top_k, top_p=1.0 if top_p is None else top_p, group=group
    )


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_eps: float,
    sinkhorn_iters: int,
) -> tuple[Tensor, ...]:
    """Returns (layer_input, post, comb)."""
    return _ops.mhc_pre(residual, fn, hc_scale, hc_base, rms_eps, hc_eps, sinkhorn_iters)


def mhc_post(hidden_states: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Returns the next residual."""
    return _ops.mhc_post(hidden_states, residual, post, comb)


def mhc_fused_hc(
    x_prev: Tensor,
    residual_prev: Tensor,
    post_prev: Tensor,
    comb_prev: Tensor,
    fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    rms_eps: float,
    hc_eps: float,
    sinkhorn_iters: int,
) -> tuple[Tensor, ...]:
    """Returns (residual, layer_input, post, comb)."""
    return _ops.mhc_post_pre(
        x_prev, residual_prev, post_prev, comb_prev, fn, hc_scale, hc_base, rms_eps, hc_eps, sinkhorn_iters
    )
