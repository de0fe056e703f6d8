"""TileKernels 1.0, whose successors lack these: dispatch, combine, and hyper-connections for training."""

import sys
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moesaic import DispatchPlan

from ..timing import Call
from . import _mhc
from .peer import Form, Peer


@cache
def _module(name: str) -> Any:
    """It imports a module that TileLang 0.1.12 has moved."""
    try:
        import_module("tilelang.utils.target")
    except ModuleNotFoundError:
        sys.modules["tilelang.utils.target"] = import_module("tilelang.backend.target")
    return import_module(f"tile_kernels.{name}")


def _plan_dispatch(ids: Tensor, num_experts: int) -> Call:
    plan, wide_ids = _module("moe").get_fused_mapping, ids.long()

    def call() -> tuple[Tensor, ...]:
        _, _, picks, slots, starts, _, counts, _ = plan(wide_ids, num_experts, ids.numel(), alignment=1)
        return counts, starts, slots, picks

    return call


def _dispatch(x: Tensor, plan: DispatchPlan) -> Call:
    """The picks stand in for each row's expert, of which it reads only the sign."""
    return partial(_module("moe").expand_to_fused, x, plan.slots, plan.picks)


def _combine(rows: Tensor, weights: Tensor, plan: DispatchPlan) -> Call:
    return partial(_module("moe").reduce_fused, rows, weights, plan.slots)


class _SharedGradient(torch.autograd.Function):
    """Passes on a residual and the layer input made from it.

    In a model, the next `mhc_post` leaves the residual's gradient on the residual's storage, and the other
    kernels add to it in place. This does the same, so that the peer pays for no extra pass.
    """

    @staticmethod
    def forward(context: Any, residual: Tensor, layer_input: Tensor) -> tuple[Tensor, Tensor]:
        context.storage = residual.untyped_storage()
        return residual, layer_input

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        context.storage.grad_from_mhc_post = gradients[0]
        return gradients


def _ops() -> Any:
    return _module("modeling.mhc.ops")


# Its tensors have a batch dimension. `squeeze` removes it, because the backward pass of an index copies.
def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    mixed: Tensor = _ops().mhc_post(x[None], residual[None], post[None], comb[None])
    return mixed.squeeze(0)


def _coefficients(
    residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, shares_gradient: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    ops, streams = _ops(), residual.shape[-2]
    mixes = ops.mhc_pre_norm_fn(residual[None], fn, None, _mhc.EPS, fuse_grad_acc=shares_gradient)
    pre, post, logits = ops.mhc_pre_split_mixes(mixes, scale, base, streams, _mhc.POST_FACTOR, _mhc.EPS)
    comb = ops.sinkhorn_normalize(logits, _mhc.SINKHORN_ITERS, _mhc.EPS)
    return pre.view(-1, streams), post.squeeze(0), comb.squeeze(0)


def _collapse(residual: Tensor, pre: Tensor, norm_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    residual, layer_input = _SharedGradient.apply(
        residual, _ops().mhc_pre_apply_mix(residual, pre[..., None])
    )
    return residual, _mhc.normalized(layer_input, norm_weight)


def _residual_and_pre(
    residual: Tensor, norm_weight: Tensor | None = None, **weights: Any
) -> tuple[Tensor, ...]:
    pre, post, comb = _coefficients(residual, **weights, shares_gradient=True)
    return *_collapse(residual, pre, norm_weight), post, comb


def _pre(**inputs: Tensor) -> tuple[Tensor, ...]:
    return _residual_and_pre(**inputs)[1:]


def _post_pre(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, **weights: Tensor
) -> tuple[Tensor, ...]:
    return _residual_and_pre(_post(x, residual, post, comb), **weights)


def _post_collapse(pre: Tensor, norm_weight: Tensor | None = None, **inputs: Tensor) -> tuple[Tensor, Tensor]:
    return _collapse(_post(**inputs), pre, norm_weight)


def _head(
    residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None = None
) -> Tensor:
    ops, streams = _ops(), len(fn)
    padded = torch.nn.functional.pad(fn, (0, 0, 0, streams * (streams + 1)))  # to the rows of `mhc_pre`
    mixes = ops.mhc_pre_norm_fn(residual[None], padded, None, _mhc.EPS)[..., :streams].contiguous()
    pre = ops.mhc_head_compute_mix(mixes, scale, base, _mhc.EPS).squeeze(0)
    return _collapse(residual, pre, norm_weight)[1]


PEER = Peer(
    "TileKernels",
    "tile-kernels",
    (Form("plan_dispatch", _plan_dispatch), Form("dispatch", _dispatch), Form("combine", _combine)),
    differentiable={
        "mhc_post": _post,
        "mhc_pre": _pre,
        "mhc_post_pre": _post_pre,
        "mhc_post_collapse": _post_collapse,
        "mhc_coefficients": _coefficients,
        "mhc_head": _head,
    },
)
