"""Group quantization to fp8 or int8, and SwiGLU."""

import math
from typing import Any

import torch
from torch import Tensor

from moesaic._native import fake, ops, run
from moesaic._ops import checks as check

# In the order of the C++ DType.
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CODES = (torch.float8_e4m3fn, torch.int8)
_FIRST_CODE = 4
_LAYOUTS = ("row", "column", "tma", "packed")


def quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: str = "row",
    pow2: bool = False,
    counts: Tensor | None = None,
    eps: float = 1e-10,
    rounding: str = "nearest",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantizes each run of `group_size` values in a row. Returns codes shaped like `x`, and scales.

    `scale_layout` is "row", "column", "tma" or "packed". `pow2` rounds scales up to a power of two. With
    `counts` [E] and x of shape [E, T, width], only each expert's first rows are read and written. A group
    with NaN or infinity gets a NaN scale and zero codes. Not differentiable: the results never require grad.
    """
    inputs = _swiglu_inputs(x, None, None, counts)
    return _quantize(inputs, False, group_size, dtype, scale_layout, pow2, eps, rounding, out)


def swiglu_quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    limit: float | None = None,
    weights: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: str = "row",
    pow2: bool = False,
    counts: Tensor | None = None,
    eps: float = 1e-10,
    rounding: str = "nearest",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize(swiglu(x))`, bit for bit, in one pass. Not differentiable: the results never require grad."""
    inputs = _swiglu_inputs(x, limit, weights, counts)
    return _quantize(inputs, True, group_size, dtype, scale_layout, pow2, eps, rounding, out)


def swiglu(
    x: Tensor, *, limit: float | None = None, weights: Tensor | None = None, counts: Tensor | None = None
) -> Tensor:
    """`silu(gate) * up` for rows [gate | up], times one of `weights` a row. Differentiable in x and weights.

    `limit` first caps gate from above and up on both sides. Rows past `counts` are not read, and give zeros.
    """
    inputs = _swiglu_inputs(x, limit, weights, counts)
    y: Tensor = _Swiglu.apply(*inputs) if check.needs_grad(x, weights) else run(ops.swiglu, *inputs)[0]
    return y


def dequantize(
    q: Tensor,
    scales: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    counts: Tensor | None = None,
) -> Tensor:
    """Codes times scales, in any scale layout. Rows past `counts` give zeros. Not differentiable."""
    x: Tensor = run(
        ops.dequantize,
        check.tensor("q", q),
        check.tensor("scales", scales),
        check.integer("group_size", group_size),
        check.choice("dtype", dtype, _FLOATS),
        check.optional_tensor("counts", counts),
    )[0]
    return x


def _swiglu_inputs(
    x: Tensor, limit: float | None, weights: Tensor | None, counts: Tensor | None
) -> tuple[Any, ...]:
    return (
        check.tensor("x", x),
        None if limit is None else check.number("limit", limit),
        check.optional_tensor("weights", weights),
        check.optional_tensor("counts", counts),
    )


def _quantize(
    inputs: tuple[Any, ...],
    fused: bool,
    group_size: int,
    dtype: torch.dtype,
    scale_layout: str,
    pow2: bool,
    eps: float,
    rounding: str,
    out: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    options = (
        fused,
        check.integer("group_size", group_size),
        _FIRST_CODE + check.choice("dtype", dtype, _CODES),
        check.choice("scale_layout", scale_layout, _LAYOUTS),
        check.flag("pow2", pow2),
        check.number("eps", eps),
        check.choice("rounding", rounding, ("nearest", "toward_zero")),
    )
    if out is None:
        q, scales = run(ops.quantize, *inputs, *options)
        return q, scales
    if not isinstance(out, (tuple, list)) or len(out) != 2:
        raise check.wrong_type("out", "a pair (q, scales)", out)
    q, scales = check.tensor("out[0]", out[0]), check.tensor("out[1]", out[1])
    if q.requires_grad or scales.requires_grad:
        raise ValueError("out must not require grad, since quantization is not differentiable")
    run(ops.quantize_into, *inputs, *options, q, scales)
    check.mark_written(q, scales)
    return q, scales


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, limit: float | None, weights: Tensor | None, counts: Tensor | None
    ) -> Any:
        ctx.save_for_backward(x, weights, counts)
        ctx.limit = limit
        return run(ops.swiglu, x, limit, weights, counts)[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        check.refuse_double_backward("swiglu")
        x, weights, counts = ctx.saved_tensors
        grads = run(ops.swiglu_backward, x, ctx.limit, weights, counts, grad_y)
        return grads[0], None, None if weights is None else grads[1], None


def _empty_scales(q: Tensor, group_size: int, layout: str, masked: bool) -> Tensor:
    *leading, width = q.shape
    columns = (width // group_size + 3) // 4 if layout == "packed" else width // group_size
    rows = leading[1] if masked else math.prod(leading)
    padded = (rows + 3) // 4 * 4 if layout in ("tma", "packed") else rows
    row_stride, column_stride = (columns, 1) if layout == "row" else (1, padded)
    strides = [stride * row_stride for stride in q.new_empty(leading).stride()]
    if masked:
        strides[0] = padded * columns
    dtype = torch.int32 if layout == "packed" else torch.float32
    return q.new_empty_strided((*leading, columns), (*strides, column_stride), dtype=dtype)


@fake("quantize")
def _(
    x: Tensor,
    limit: Any,
    weights: Any,
    counts: Tensor | None,
    fused: bool,
    group_size: int,
    dtype: int,
    layout: int,
    *_: Any,
) -> list[Tensor]:
    q = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + fused)), dtype=_CODES[dtype - _FIRST_CODE])
    return [q, _empty_scales(q, group_size, _LAYOUTS[layout], counts is not None)]


@fake("quantize_into")
def _(*_: Any) -> None:
    return None


@fake("swiglu")
def _(x: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty((*x.shape[:-1], x.shape[-1] // 2))]


@fake("swiglu_backward")
def _(x: Tensor, limit: Any, weights: Tensor | None, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape)] + [x.new_empty(x.shape[:-1], dtype=torch.float32)] * (weights is not None)


@fake("dequantize")
def _(q: Tensor, scales: Tensor, group_size: int, dtype: int, counts: Any) -> list[Tensor]:
    return [q.new_empty(q.shape, dtype=_FLOATS[dtype])]
