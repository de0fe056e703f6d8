"""Matrix products, the expert layer and RMSNorm."""

from itertools import pairwise

import torch
from torch import Tensor

from moesaic.reference._common import widen
from moesaic.reference._quantize import swiglu
from moesaic.reference._routing import combine, dispatch, plan_dispatch


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """x weight^T + bias, rounded once."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    y = widen(x.to(dtype)) @ widen(weight.to(dtype)).T
    return (y if bias is None else y + bias).to(dtype if dtype == torch.float64 else out_dtype or dtype)


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`linear` of the rows that each expert owns. All other rows give zeros."""
    flat = rows.flatten(0, -2)
    starts = [e * rows.shape[1] for e in range(len(weight) + 1)] if offsets is None else offsets.tolist()
    sizes = [end - start for start, end in pairwise(starts)] if counts is None else counts.tolist()
    biases = [None] * len(weight) if bias is None else bias.unbind()
    parts, done = [], 0
    for start, size, own_weight, own_bias in zip(starts[:-1], sizes, weight.unbind(), biases, strict=True):
        y = linear(flat[start : start + size], own_weight, own_bias)
        parts += [y.new_zeros(start - done, y.shape[1]), y]
        done = start + size
    y = torch.cat([*parts, y.new_zeros(len(flat) - done, y.shape[1])])
    return y.view(*rows.shape[:-1], y.shape[1])


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, limit: float | None = None
) -> Tensor:
    """The weighted sum of each token's SwiGLU experts."""
    plan = plan_dispatch(ids, len(gate_up))
    hidden = grouped_linear(dispatch(x, plan), gate_up, plan.offsets)
    return combine(grouped_linear(swiglu(hidden, limit=limit), down, plan.offsets), weights, plan)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    rounding: str = "before_weight",
    weight_offset: float = 0.0,
) -> Tensor:
    """x over its root mean square, times `weight + weight_offset`."""
    wide = widen(x)
    normalized = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    scale = widen(weight) + weight_offset
    if rounding == "after_weight":
        return (normalized * scale).to(x.dtype)
    return (normalized.to(x.dtype) * scale).to(torch.promote_types(x.dtype, weight.dtype))
