"""Matrix products whose rows have the same bits in any batch, and the expert layer that is made of them."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_Operand = TypeVar("_Operand")


def autocast(value: _Operand) -> _Operand:
    """What autocast does to the operands of `F.linear`. Other values go on to the checks."""
    if isinstance(value, Tensor) and value.dtype in FLOATS:
        device = "cuda" if value.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            return value.to(torch.get_autocast_dtype(device))  # type: ignore[return-value]
    return value


def _product_layout(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or torch.promote_types(x.dtype, weight.dtype)
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype)


def _gradient_layouts(name: str, x: Tensor | None, weight: Tensor, grad_y: Tensor) -> dict[str, Tensor]:
    return {
        f"grad_{name}": (grad_y if x is None else x).new_empty((*grad_y.shape[:-1], weight.shape[-1])),
        "grad_weight": weight.new_empty(weight.shape),
        "grad_bias": weight.new_empty(weight.shape[:-1], dtype=torch.float32),
    }


def _linear_layouts(x: Tensor, weight: Tensor, out_dtype: int | None, **_: Any) -> dict[str, Tensor]:
    return {"out_y": _product_layout(x, weight, None if out_dtype is None else FLOATS[out_dtype])}


linear_op = native_op("linear", _linear_layouts, dtypes=FLOATS)
linear_backward_op = native_op(
    "linear_backward", lambda grad_out_y, x, weight, **_: _gradient_layouts("x", x, weight, grad_out_y)
)
Gradient(linear_op, linear_backward_op, only_for={"x": "weight"})


@linear_op.serves()
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None
) -> Tensor:
    """`F.linear` for `weight` [N, K], in which a row has the same bits in any batch.

    Sums are fp32, with one rounding after the bias, which `out_dtype=torch.float32` skips.
    """
    y: Tensor = linear_op.call(
        x=autocast(x), weight=autocast(weight), bias=autocast(bias), out_dtype=out_dtype
    )
    return y


_grouped_linear = native_op(
    "grouped_linear", lambda rows, weight, **_: {"out_y": _product_layout(rows, weight)}
)
Gradient(
    _grouped_linear,
    native_op(
        "grouped_linear_backward",
        lambda grad_out_y, rows, weight, **_: _gradient_layouts("rows", rows, weight, grad_out_y),
    ),
    only_for={"rows": "weight"},
)


@_grouped_linear.serves()
def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`linear` of each expert's rows with its `weight` [E, N, K] and its `bias` [E, N].

    With `offsets` [E + 1], `rows` are [R, K], and expert e owns those from `offsets[e]` to the next offset,
    or only `counts[e]` of them. Other rows give zeros. With `counts` alone, `rows` are [E, T, K], those past
    an expert's count are neither read nor written, and there is no gradient.
    """
    y: Tensor = _grouped_linear.call(
        rows=autocast(rows), weight=autocast(weight), offsets=offsets, counts=counts, bias=autocast(bias)
    )
    return y


def _experts_layouts(x: Tensor, ids: Tensor, gate_up: Tensor, **_: Any) -> dict[str, Tensor]:
    y = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, gate_up.dtype))
    return {"out_y": y, "out_saved": y.new_empty((ids.numel(), gate_up.shape[1]))}


def _experts_backward_layouts(
    grad_out_y: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor, **_: Any
) -> dict[str, Tensor]:
    return {
        "grad_x": grad_out_y.new_empty(grad_out_y.shape),
        "grad_weights": ids.new_empty(ids.shape, dtype=torch.float32),
        "grad_gate_up": gate_up.new_empty(gate_up.shape),
        "grad_down": down.new_empty(down.shape),
    }


_experts = native_op("experts", _experts_layouts)
Gradient(_experts, native_op("experts_backward", _experts_backward_layouts), only_for={"x": "gate_up"})


@_experts.serves()
def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *, limit: float | None = None
) -> Tensor:
    """Sends each token of `x` [..., H] through the SwiGLU experts `ids` [..., k], and adds them by `weights`.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]. An id of -1 is dropped. The result has the bits of
    `dispatch`, `grouped_linear`, `swiglu`, `grouped_linear` and `combine` in turn.
    """
    y: Tensor = _experts.call(
        x=autocast(x),
        ids=ids,
        weights=weights,
        gate_up=autocast(gate_up),
        down=autocast(down),
        limit=limit,
        with_out_saved=False,
    )[0]
    return y
