"""Group quantization to fp8 or int8, and SwiGLU."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops.autograd import Gradient, InPlace, NoGradient
from moesaic._ops.op import Op, native_op, no_results

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_CODES = (torch.float8_e4m3fn, torch.int8)


def _option(op: Op, argument: str, number: int) -> Any:
    return next(option for option, each in op.choices[argument].items() if each == number)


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


class _Quantizer:
    """A quantizer's two ops: one makes its results, and one writes them into `out`."""

    def __init__(self, name: str, inputs: list[str], columns_a_code: int) -> None:
        self._columns_a_code = columns_a_code
        self.making = native_op(name, self._layouts, dtypes=_CODES)
        self.writing = native_op(f"{name}_into", no_results, dtypes=_CODES)
        NoGradient(self.making, inputs)
        shown = {"out_q": "out[0]", "out_scales": "out[1]"}
        InPlace(self.writing, name, shown=shown, refused=[*inputs, *shown])

    def entry(self, out: Any) -> Callable[..., tuple[Tensor, Tensor] | None]:
        if out is None:
            return self.making.call
        if not isinstance(out, (tuple, list)) or len(out) != 2:
            raise check.wrong_type("out", "a pair (q, scales)", out)
        q, scales = out
        if type(q) is not Tensor or type(scales) is not Tensor:
            q, scales = check.tensor("out[0]", q), check.tensor("out[1]", scales)
        return partial(self.writing.call, out_q=q, out_scales=scales)

    def _layouts(
        self, x: Tensor, group_size: int, dtype: int, scale_layout: int, counts: Tensor | None, **_: Any
    ) -> dict[str, Tensor]:
        shape = (*x.shape[:-1], x.shape[-1] // self._columns_a_code)
        q = x.new_empty(shape, dtype=_option(self.making, "dtype", dtype))
        layout = _option(self.making, "scale_layout", scale_layout)
        return {"out_q": q, "out_scales": _empty_scales(q, group_size, layout, counts is not None)}


_quantize = _Quantizer("quantize", ["x"], 1)
_swiglu_quantize = _Quantizer("swiglu_quantize", ["x", "weights"], 2)


@_quantize.making.serves(own=["out"])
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
    with NaN or infinity gets a NaN scale and zero codes. It has no gradient, so backward through it raises.
    """
    results = _quantize.entry(out)(
        x=x,
        group_size=group_size,
        dtype=dtype,
        scale_layout=scale_layout,
        pow2=pow2,
        counts=counts,
        eps=eps,
        rounding=rounding,
    )
    return results or tuple(out)  # type: ignore[arg-type, return-value]


@_swiglu_quantize.making.serves(own=["out"])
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
    """`quantize(swiglu(x))`, bit for bit, in one pass. Backward through it raises."""
    results = _swiglu_quantize.entry(out)(
        x=x,
        limit=limit,
        weights=weights,
        group_size=group_size,
        dtype=dtype,
        scale_layout=scale_layout,
        pow2=pow2,
        counts=counts,
        eps=eps,
        rounding=rounding,
    )
    return results or tuple(out)  # type: ignore[arg-type, return-value]


def _swiglu_backward_layouts(x: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"grad_x": x.new_empty(x.shape), "grad_weights": x.new_empty(x.shape[:-1], dtype=torch.float32)}


_swiglu = native_op("swiglu", lambda x, **_: {"out_y": x.new_empty((*x.shape[:-1], x.shape[-1] // 2))})
Gradient(_swiglu, native_op("swiglu_backward", _swiglu_backward_layouts))


@_swiglu.serves()
def swiglu(
    x: Tensor, *, limit: float | None = None, weights: Tensor | None = None, counts: Tensor | None = None
) -> Tensor:
    """`silu(gate) * up` for rows [gate | up], times one of `weights` a row. Differentiable in x and weights.

    `limit` first caps gate from above and up on both sides. Rows past `counts` are not read, and give zeros.
    """
    y: Tensor = _swiglu.call(x=x, limit=limit, weights=weights, counts=counts)
    return y


def _dequantize_layouts(q: Tensor, dtype: int, **_: Any) -> dict[str, Tensor]:
    return {"out_x": q.new_empty(q.shape, dtype=_option(_dequantize, "dtype", dtype))}


_dequantize = native_op("dequantize", _dequantize_layouts, dtypes=_FLOATS)
NoGradient(_dequantize, ["q", "scales"])


@_dequantize.serves()
def dequantize(
    q: Tensor,
    scales: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    counts: Tensor | None = None,
) -> Tensor:
    """Codes times scales, in any scale layout. Rows past `counts` give zeros. Backward through it raises."""
    x: Tensor = _dequantize.call(q=q, scales=scales, group_size=group_size, dtype=dtype, counts=counts)
    return x
