"""FP8 weights, and how a weight of either kind is handed to an op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops.autograd import NoGradient
from moesaic._ops.op import native_op

BLOCK = 128


class QuantizedWeight(NamedTuple):
    """A weight that is its codes times their blocks' scales, as FP8 checkpoints store it."""

    codes: Tensor
    """e4m3 [..., N, K]."""
    scales: Tensor
    """fp32 [..., ceil(N / 128), ceil(K / 128)], which checkpoints call `weight_scale_inv`."""
    master: Tensor | None = None
    """Gets the weight's gradient. Its values are not read."""
    pow2: bool = False
    """Whether a product rounds the scales of its input up to powers of two."""


def _layouts(weight: Tensor, **_: Any) -> dict[str, Tensor]:
    blocks = [(size + BLOCK - 1) // BLOCK for size in weight.shape[-2:]]
    return {
        "out_codes": weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn),
        "out_scales": weight.new_empty((*weight.shape[:-2], *blocks), dtype=torch.float32),
    }


_quantize_weight = native_op("quantize_weight", _layouts)
NoGradient(_quantize_weight, ["weight"])


@_quantize_weight.serves()
def quantize_weight(weight: Tensor, *, pow2: bool = False) -> QuantizedWeight:
    """Quantizes each 128 x 128 block of `weight` [..., N, K] to e4m3, by the rule of `quantize`.

    A weight that requires grad becomes the result's `master`, and so gets a straight-through gradient.
    """
    master = weight if check.tensor("weight", weight).requires_grad else None
    pow2 = check.flag("pow2", pow2)
    codes, scales = _quantize_weight.call(weight=weight if master is None else weight.detach(), pow2=pow2)
    return QuantizedWeight(codes, scales, master, pow2)


def parts_of(*weights: str) -> list[str]:
    """The arguments that an op has for these weights, besides their own."""
    return [f"{name}_{part}" for name in weights for part in ("codes", "scales", "pow2")]


def quantized_parts(name: str, weight: QuantizedWeight) -> tuple[Tensor | None, Tensor, Tensor, bool]:
    """The values of an op's argument `name`, and of its `parts_of`."""
    return (
        None if weight.master is None else check.tensor(f"{name}.master", weight.master),
        check.tensor(f"{name}.codes", weight.codes),
        check.tensor(f"{name}.scales", weight.scales),
        check.flag(f"{name}.pow2", weight.pow2),
    )
