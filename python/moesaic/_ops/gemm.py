"""Matrix products whose rows have the same bits in any batch, and the expert layer that is made of them."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op
from moesaic._ops.weights import QuantizedWeight, parts_of, quantized_parts

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_Operand = TypeVar("_Operand")


def autocast(value: _Operand) -> _Operand:
    """What autocast does to the operands of `F.linear`. Other values go on to the checks."""
    if isinstance(value, Tensor) and value.dtype in FLOATS:
        device = "cuda" if value.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            return value.to(torch.get_autocast_dtype(device))  # type: ignore[return-value]
    return value


def _parts(name: str, weight: Any) -> tuple[Tensor | None, Tensor | None, Tensor | None, bool]:
    """The tensor that gets the gradient, the codes, the scales and `pow2`. Autocast leaves a master alone."""
    if isinstance(weight, Tensor):
        return autocast(weight), None, None, False
    if isinstance(weight, QuantizedWeight):
        return quantized_parts(name, weight)
    raise check.wrong_type(name, "a tensor or a QuantizedWeight", weight)


def _frozen_parts(*weights: str) -> list[str]:
    return [name for name in parts_of(*weights) if not name.endswith("pow2")]


def _shape(weight: Any, codes: Tensor | None) -> torch.Size:
    return (weight if codes is None else codes).shape


def _product_dtype(x: Tensor, weight: Any, codes: Tensor | None) -> torch.dtype:
    return torch.promote_types(x.dtype, weight.dtype) if codes is None else x.dtype


def _product_layouts(
    x: Tensor, dtype: torch.dtype | None, weight: Tensor | None, weight_codes: Tensor | None, **_: Any
) -> dict[str, Tensor]:
    shape = (*x.shape[:-1], _shape(weight, weight_codes)[-2])
    return {"out_y": x.new_empty(shape, dtype=dtype or _product_dtype(x, weight, weight_codes))}


def _weight_gradient_layouts(**weights: Tensor | None) -> dict[str, Tensor]:
    return {f"grad_{name}": each.new_empty(each.shape) for name, each in weights.items() if each is not None}


def _gradient_layouts(
    name: str, grad_out_y: Tensor, weight: Tensor | None, weight_codes: Tensor | None, **others: Any
) -> dict[str, Tensor]:
    x, shape = others[name], _shape(weight, weight_codes)
    return {
        f"grad_{name}": (grad_out_y if x is None else x).new_empty((*grad_out_y.shape[:-1], shape[-1])),
        "grad_bias": grad_out_y.new_empty(shape[:-1], dtype=torch.float32),
        **_weight_gradient_layouts(weight=weight),
    }


def _linear_layouts(x: Tensor, out_dtype: int | None, **others: Any) -> dict[str, Tensor]:
    return _product_layouts(x, None if out_dtype is None else FLOATS[out_dtype], **others)


PLAIN_WEIGHT = {"weight_codes": None, "weight_scales": None, "weight_pow2": False}
"""The further arguments of `linear_op` and its backward, for a weight that is not quantized."""

linear_op = native_op("linear", _linear_layouts, dtypes=FLOATS)
linear_backward_op = native_op("linear_backward", partial(_gradient_layouts, "x"))
Gradient(linear_op, linear_backward_op, only_for={"x": "weight"}, refused=_frozen_parts("weight"))


@linear_op.serves(fixed=parts_of("weight"))
def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.linear` for `weight` [N, K], in which a row has the same bits in any batch.

    Sums are fp32, with one rounding after the bias, which `out_dtype=torch.float32` skips. With a
    `QuantizedWeight`, x goes through `quantize` first, and gradients pass straight through the roundings.
    """
    trained, codes, scales, pow2 = _parts("weight", weight)
    y: Tensor = linear_op.call(
        x=autocast(x),
        weight=trained,
        weight_codes=codes,
        weight_scales=scales,
        weight_pow2=pow2,
        bias=autocast(bias),
        out_dtype=out_dtype,
    )
    return y


_grouped_linear = native_op("grouped_linear", lambda rows, **others: _product_layouts(rows, None, **others))
grouped_backward_op = native_op("grouped_linear_backward", partial(_gradient_layouts, "rows"))
Gradient(_grouped_linear, grouped_backward_op, only_for={"rows": "weight"}, refused=_frozen_parts("weight"))
_grouped_quantized = native_op(
    "grouped_linear_quantized", lambda rows, **others: _product_layouts(rows, torch.bfloat16, **others)
)
Gradient(
    _grouped_quantized,
    native_op("grouped_linear_quantized_backward", partial(_gradient_layouts, "rows")),
    refused=_frozen_parts("weight"),
    missing=["rows", "scales"],
    public_name="grouped_linear",
)


@_grouped_quantized.serves(fixed=parts_of("weight"))
@_grouped_linear.serves(own=["scales"], fixed=parts_of("weight"))
def grouped_linear(
    rows: Tensor,
    weight: Tensor | QuantizedWeight,
    offsets: Tensor | None = None,
    *,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`linear` of each expert's rows with its `weight` [E, N, K] and its `bias` [E, N].

    With `offsets` [E + 1], `rows` are [R, K], and expert e owns those from `offsets[e]` to the next offset,
    or only `counts[e]` of them. Other rows give zeros. With `counts` alone, `rows` are [E, T, K], those past
    an expert's count are neither read nor written, and there is no gradient.

    With `scales`, `rows` are the codes that `quantize` gives, the weight is quantized too, and the result is
    bf16. Backward raises if it reaches such rows.
    """
    trained, codes, block_scales, pow2 = _parts("weight", weight)
    call = _grouped_linear.call if scales is None else partial(_grouped_quantized.call, scales=scales)
    y: Tensor = call(
        rows=autocast(rows),
        weight=trained,
        weight_codes=codes,
        weight_scales=block_scales,
        weight_pow2=pow2,
        offsets=offsets,
        counts=counts,
        bias=autocast(bias),
    )
    return y


def _experts_layouts(
    x: Tensor, ids: Tensor, gate_up: Tensor | None, gate_up_codes: Tensor | None, **_: Any
) -> dict[str, Tensor]:
    y = x.new_empty(x.shape, dtype=_product_dtype(x, gate_up, gate_up_codes))
    return {"out_y": y, "out_saved": y.new_empty((ids.numel(), _shape(gate_up, gate_up_codes)[1]))}


def _experts_backward_layouts(
    grad_out_y: Tensor, ids: Tensor, gate_up: Tensor | None, down: Tensor | None, **_: Any
) -> dict[str, Tensor]:
    return {
        "grad_x": grad_out_y.new_empty(grad_out_y.shape),
        "grad_weights": ids.new_empty(ids.shape, dtype=torch.float32),
        **_weight_gradient_layouts(gate_up=gate_up, down=down),
    }


_experts = native_op("experts", _experts_layouts)
Gradient(
    _experts,
    native_op("experts_backward", _experts_backward_layouts),
    only_for={"x": "gate_up"},
    refused=_frozen_parts("gate_up", "down"),
)


@_experts.serves(fixed=parts_of("gate_up", "down"))
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    limit: float | None = None,
) -> Tensor:
    """Sends each token of `x` [..., H] through the SwiGLU experts `ids` [..., k], and adds them by `weights`.

    `gate_up` is [E, 2I, H] and `down` is [E, H, I]. An id of -1 is dropped. The result has the bits of
    `dispatch`, `grouped_linear`, `swiglu`, `grouped_linear` and `combine` in turn.
    """
    gate_up_trained, gate_up_codes, gate_up_scales, gate_up_pow2 = _parts("gate_up", gate_up)
    down_trained, down_codes, down_scales, down_pow2 = _parts("down", down)
    y: Tensor = _experts.call(
        x=autocast(x),
        ids=ids,
        weights=weights,
        gate_up=gate_up_trained,
        gate_up_codes=gate_up_codes,
        gate_up_scales=gate_up_scales,
        gate_up_pow2=gate_up_pow2,
        down=down_trained,
        down_codes=down_codes,
        down_scales=down_scales,
        down_pow2=down_pow2,
        limit=limit,
        with_out_saved=False,
    )[0]
    return y
