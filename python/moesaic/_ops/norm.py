"""Root-mean-square normalisation."""

from typing import Any

import torch
from torch import Tensor

from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op


def _layouts(x: Tensor, weight: Tensor, rounding: int, **_: Any) -> dict[str, Tensor]:
    promotes = rounding == _rms_norm.choices["rounding"]["before_weight"]
    dtype = torch.promote_types(x.dtype, weight.dtype) if promotes else x.dtype
    return {"out_y": x.new_empty(x.shape, dtype=dtype)}


def _backward_layouts(x: Tensor, weight: Tensor, **_: Any) -> dict[str, Tensor]:
    return {"grad_x": x.new_empty(x.shape), "grad_weight": x.new_empty(weight.shape, dtype=torch.float32)}


_rms_norm = native_op("rms_norm", _layouts)
Gradient(_rms_norm, native_op("rms_norm_backward", _backward_layouts))


@_rms_norm.serves()
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    rounding: str = "before_weight",
    weight_offset: float = 0.0,
) -> Tensor:
    """Normalises the rows of `x` [..., H] in fp32, and multiplies them by `weight + weight_offset`.

    "before_weight" first rounds to x's dtype, and gives the promoted dtype, as Llama does. "after_weight"
    rounds once, to x's dtype, as gpt-oss does.
    """
    y: Tensor = _rms_norm.call(x=x, weight=weight, eps=eps, rounding=rounding, weight_offset=weight_offset)
    return y
