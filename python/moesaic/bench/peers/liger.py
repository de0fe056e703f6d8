"""Liger: hyper-connections, unfiltered log-probabilities and the head without its logits."""

import os
from importlib import import_module

import torch
from torch import Tensor

from ..timing import Call
from . import _head, _mhc
from .peer import Form, Peer


def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
    """Straight into bf16, where Liger's autograd function writes fp32 and casts it in a second pass."""
    mix = import_module("liger_kernel.ops.mhc").mhc_post_res_fwd
    by_destination = comb.mT.contiguous()
    return lambda: mix(residual, x, post.squeeze(-1), by_destination, out=torch.empty_like(residual))


def _pre(fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None = None) -> _mhc.Pre:
    """Also straight into bf16, and on weights rounded to bf16, which Liger needs to use the tensor cores."""
    liger, weights = import_module("liger_kernel.ops.mhc"), fn.T.bfloat16().contiguous()
    scales = [part.clone() for part in scale]
    constants = {"pre_eps": _mhc.EPS, "sinkhorn_eps": _mhc.EPS, "post_mult": _mhc.POST_FACTOR}

    def pre(residual: Tensor) -> tuple[Tensor, ...]:
        mixes, _ = liger.mhc_mm_norm_fwd(residual.flatten(1), weights, eps=_mhc.EPS)
        own_pre, post, comb = liger.mhc_split_sinkhorn_fwd(
            mixes, base, *scales, tmax=_mhc.SINKHORN_ITERS, **constants
        )
        empty = residual.new_empty(len(residual), residual.shape[-1])
        layer_input = liger.mhc_pre_fwd(residual, own_pre, out=empty)
        return _mhc.normalized(layer_input, norm_weight), post[..., None], comb

    return pre


def _log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call | None:
    if top_k or top_p < 1:
        return None
    select = import_module("liger_kernel.ops.grpo_loss").fused_selective_log_softmax
    with_last_position = torch.cat([logits, logits[:1]])[None]  # it expects one, and does not read it
    return lambda: select(with_last_position, targets[None], temperature=1.0)[0]


def _head_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """On Hopper these are its CuTe kernels. Its check of the targets would wait for the device."""
    os.environ.setdefault("LIGER_SCALED_CE_SM90_VALIDATE_TARGETS", "0")
    head = import_module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
    losses: Tensor = head.LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets)
    return losses


PEER = Peer(
    "Liger",
    "liger-kernel",
    (Form("log_probs", _log_probs), _head.form(_head_losses), *_mhc.separate_forms(_post, _pre)),
    {_head.OP: _head.as_log_probs(_head_losses)},
)
