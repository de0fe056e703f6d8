"""Reference hyper-connections."""

import torch
from torch import Tensor

from moesaic.reference._common import widen


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    pre: Tensor | None = None,
    return_pre: bool = False,
) -> tuple[Tensor, ...]:
    """(layer_input, post, comb), and this call's own pre if `return_pre`."""
    own_pre, post, comb = mhc_coefficients(residual, fn, scale, base, rms_eps, hc_eps, sinkhorn_iters)
    layer_input = _collapse(residual, own_pre if pre is None else pre, norm_weight, norm_eps)
    return (layer_input, post, comb, own_pre) if return_pre else (layer_input, post, comb)


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """out[j] = post[j] * x + sum over i of comb[i, j] * residual[i]."""
    streams = widen(residual)
    written = post.reshape(*residual.shape[:-1], 1) * widen(x)[..., None, :]
    return (written + comb.mT.to(streams.dtype) @ streams).to(residual.dtype)


def mhc_post_pre(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    pre: Tensor | None = None,
    return_pre: bool = False,
) -> tuple[Tensor, ...]:
    """The result of `mhc_post`, followed by `mhc_pre` of it."""
    residual = mhc_post(x, residual, post, comb)
    return residual, *mhc_pre(
        residual,
        fn,
        scale,
        base,
        rms_eps,
        hc_eps,
        sinkhorn_iters,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
        pre=pre,
        return_pre=return_pre,
    )


def mhc_post_collapse(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    pre: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """The result of `mhc_post`, and its collapse with the weights `pre`."""
    residual = mhc_post(x, residual, post, comb)
    return residual, _collapse(residual, pre, norm_weight, norm_eps)


def mhc_coefficients(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of `mhc_pre`, as (pre, post, comb)."""
    n = residual.shape[-2]
    mixes, biases = _project(residual, fn, rms_eps).split([n, n, n * n], -1), base.split([n, n, n * n])
    pre_logits, post_logits, comb_logits = (mixes[part] * scale[part] + biases[part] for part in range(3))
    pre = pre_logits.sigmoid() + hc_eps
    post = 2 * post_logits.sigmoid()[..., None]
    comb = _sinkhorn(comb_logits.unflatten(-1, (n, n)), sinkhorn_iters, hc_eps)
    return pre, post, comb


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """The streams collapsed into one hidden state."""
    pre = (_project(residual, fn, rms_eps) * scale + base).sigmoid() + hc_eps
    return _collapse(residual, pre, norm_weight, norm_eps)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _project(residual: Tensor, fn: Tensor, rms_eps: float) -> Tensor:
    flat = widen(residual).flatten(-2)
    return (flat @ fn.to(flat.dtype).T) * _inverse_rms(flat, rms_eps)


def _sinkhorn(logits: Tensor, iterations: int, eps: float) -> Tensor:
    comb = logits.softmax(-1) + eps
    comb = comb / (comb.sum(-2, keepdim=True) + eps)
    for _ in range(iterations - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return comb


def _collapse(residual: Tensor, pre: Tensor, norm_weight: Tensor | None, norm_eps: float) -> Tensor:
    collapsed = (pre[..., None] * widen(residual)).sum(-2).to(residual.dtype)
    if norm_weight is None:
        return collapsed
    rounded = widen(collapsed)
    return (rounded * _inverse_rms(rounded, norm_eps) * norm_weight).to(residual.dtype)
