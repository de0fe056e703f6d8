"""Matrix products, the expert layer and RMSNorm."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from moesaic._ops import QuantizedWeight
from moesaic.reference._common import widen
from moesaic.reference._quantize import dequantize, dequantize_weight, quantize, swiglu
from moesaic.reference._routing import combine, dispatch, plan_dispatch


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x weight^T + bias, rounded once. For a quantized weight, x is rounded to e4m3 first."""
    if isinstance(weight, QuantizedWeight):
        dtype, wide = x.dtype, widen(x)
        rounded = dequantize(*quantize(wide, pow2=weight.pow2), dtype=wide.dtype)
        values = _values(weight, wide.dtype)
        y = _with_gradient_of(wide @ values.T, rounded @ values.T)
    else:
        dtype = torch.promote_types(x.dtype, weight.dtype)
        y = widen(x.to(dtype)) @ widen(weight.to(dtype)).T
    return (y if bias is None else y + bias).to(dtype if dtype == torch.float64 else out_dtype or dtype)


def grouped_linear(
    rows: Tensor,
    weight: Tensor | QuantizedWeight,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`linear` of the rows that each expert owns. All other rows give zeros."""
    if scales is not None and isinstance(weight, QuantizedWeight):
        rows = dequantize(rows, scales, dtype=scales.dtype)
        y = grouped_linear(rows, _values(weight, rows.dtype), offsets, counts=counts, bias=bias)
        return y if y.dtype == torch.float64 else y.bfloat16()
    flat, matrices = rows.flatten(0, -2), _unbind(weight)
    starts = [e * rows.shape[1] for e in range(len(matrices) + 1)] if offsets is None else offsets.tolist()
    sizes = [end - start for start, end in pairwise(starts)] if counts is None else counts.tolist()
    biases = [None] * len(matrices) if bias is None else bias.unbind()
    parts, done = [], 0
    for start, size, own_weight, own_bias in zip(starts[:-1], sizes, matrices, biases, strict=True):
        y = linear(flat[start : start + size], own_weight, own_bias)
        parts += [y.new_zeros(start - done, y.shape[1]), y]
        done = start + size
    y = torch.cat([*parts, y.new_zeros(len(flat) - done, y.shape[1])])
    return y.view(*rows.shape[:-1], y.shape[1])


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    limit: float | None = None,
) -> Tensor:
    """The weighted sum of each token's SwiGLU experts."""
    plan = plan_dispatch(ids, len(down.codes if isinstance(down, QuantizedWeight) else down))
    activation = swiglu(grouped_linear(dispatch(x, plan), gate_up, plan.offsets), limit=limit)
    y = combine(grouped_linear(activation, down, plan.offsets), weights, plan)
    if not isinstance(down, QuantizedWeight) or not y.requires_grad:
        return y
    # The gradient of the routing weights, too, is that of the activation before its rounding.
    unrounded = grouped_linear(activation, _values(down, widen(y).dtype), plan.offsets).to(y.dtype)
    return _with_gradient_of(combine(unrounded, weights, plan), y)


def _with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    return value.detach() + (surrogate - surrogate.detach()) if surrogate.requires_grad else value


def _values(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The dequantized weight, whose gradient goes to its master."""
    values = dequantize_weight(weight, dtype)
    return values if weight.master is None else _with_gradient_of(weight.master.to(dtype), values)


def _unbind(weight: Tensor | QuantizedWeight) -> Sequence[Tensor | QuantizedWeight]:
    if not isinstance(weight, QuantizedWeight):
        return weight.unbind()
    masters = [None] * len(weight.codes) if weight.master is None else weight.master.unbind()
    return [
        QuantizedWeight(*parts, weight.pow2)
        for parts in zip(weight.codes, weight.scales, masters, strict=True)
    ]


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
