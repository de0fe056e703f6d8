"""transformers' FP8 modules: which schemes the kernels compute, their weights, and the linear layers.

Their own FP8 products run only on a GPU. With wider weights they take PyTorch's, so a trial run checks all
that lies around the products, and `check_scheme` checks what the codes and scales mean.
"""

from typing import Any

import torch
from torch import Tensor

from moesaic import _ops
from moesaic._ops.weights import BLOCK

from ._replacement import CannotSwap, Forward, Module, Random, Replacement, StandIn

FILE = "transformers.integrations.finegrained_fp8"
KIND = "linear"
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)


def check_scheme(module: Module, *names: str) -> None:
    """Raises `CannotSwap` for the other schemes that transformers keeps in the same classes."""
    for name in names:
        codes, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        if codes.dtype != torch.float8_e4m3fn:
            stored = "packed into 4 bits" if codes.dtype in (torch.int8, torch.uint8) else codes.dtype
            raise CannotSwap(f"its weights are {stored}, not e4m3")
        if tuple(module.block_size or ()) != (BLOCK, BLOCK):
            extent = " x ".join(map(str, module.block_size)) if module.block_size else "a whole matrix"
            raise CannotSwap(f"each of its scales covers {extent}, not {BLOCK} x {BLOCK}")
        if scales.dtype not in _SCALE_DTYPES:
            raise CannotSwap(f"its scales are {scales.dtype}")
        if codes.shape[-1] % BLOCK != 0:
            raise CannotSwap(f"its {name} has {codes.shape[-1]} inputs, which is not a multiple of {BLOCK}")
    if module.activation_scheme != "dynamic":
        raise CannotSwap(f"the scales of its inputs are {module.activation_scheme}, not dynamic")


def weight_of(module: Module, name: str) -> Any:
    """A `QuantizedWeight`, which is frozen although transformers' codes and scales require grad.

    A weight without scales, or a trial's, is returned as it is.
    """
    weight = getattr(module, name)
    if not hasattr(module, f"{name}_scale_inv") or type(module) is StandIn:
        return weight
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"the FP8 codes of {name} have been cast to {weight.dtype}; load the model again")
    if name in module._modules.get("parametrizations", ()):
        raise ValueError(
            f"the FP8 codes of {name} are under a parametrization, which ignores their scales. "
            "PEFT adds one for a LoRA adapter that `patch` has not swapped"
        )
    scales = getattr(module, f"{name}_scale_inv")
    return _ops.QuantizedWeight(
        weight.detach(), scales.detach().float(), pow2=scales.dtype == torch.float8_e8m0fnu
    )


def is_rewrapped(function: Any, original: Any) -> bool:
    """Whether `function` is `original` inside more layers of the decorator that made `original`.

    transformers decorates the one class of FP8 experts again for each such module that it builds, so loading
    a second model changes the `forward` of the first.
    """
    while function is not original and hasattr(function, "__wrapped__"):
        if getattr(function, "__code__", None) is not original.__code__:
            return False
        function = function.__wrapped__
    return function is original


def _linear(layer: Module, input: Tensor) -> Tensor:
    return _ops.linear(input, weight_of(layer, "weight"), layer.bias)


def _linear_trial(forward: Forward, layer: Module, random: Random) -> dict[str, Tensor]:
    check_scheme(layer, "weight")
    return {"outputs": forward(StandIn(layer, weight=random(3, 4), bias=random(3)), random(2, 4))}


def _grouped_linear(layer: Module, x: Tensor) -> Any:
    """Each slice of x [..., groups, K] has a share of the weight's rows to itself."""

    def split(whole: Tensor) -> Any:
        return whole.unflatten(0, (layer.n_groups, -1))

    weight, rows = weight_of(layer, "weight"), x.movedim(-2, 0)
    if isinstance(weight, Tensor):
        weight = split(weight)
    else:
        weight = _ops.QuantizedWeight(split(weight.codes), split(weight.scales), pow2=weight.pow2)
    offsets = torch.arange(layer.n_groups + 1, device=x.device) * rows.shape[1:-1].numel()
    bias = split(layer.bias) if layer.has_bias else None
    y = _ops.grouped_linear(rows.flatten(0, -2), weight, offsets, bias=bias)
    return y.unflatten(0, rows.shape[:-1]).movedim(0, -2)


def _grouped_linear_trial(forward: Forward, layer: Module, random: Random) -> dict[str, Tensor]:
    check_scheme(layer, "weight")
    if layer.out_features % (layer.n_groups * BLOCK) != 0:
        raise CannotSwap("its groups share blocks of the weight")
    stand_in = StandIn(layer, weight=random(6, 4), bias=random(6), n_groups=2)
    return {"outputs": forward(stand_in, random(3, 5, 2, 4))}


LINEAR_LAYERS = {
    "FP8Linear": Replacement(KIND, _linear, _linear_trial),
    "FP8GroupedLinear": Replacement(KIND, _grouped_linear, _grouped_linear_trial),
}
