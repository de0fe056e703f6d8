"""RMSNorm. Each modeling file has its own class, so a trial finds out which of the usual forms it is."""

import functools
from typing import Any

import torch
from torch import Tensor

from moesaic import _ops

from ._replacement import CannotSwap, Forward, Module, Random, Replacement, StandIn

KIND = "norm"


def epsilon(norm: Module) -> Any:
    """Its name differs between models, and between releases."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def _forward(rounding: str, offset: float, norm: Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (x,) = *args, *kwargs.values()  # The classes have different names for it.
    return _ops.rms_norm(x, norm.weight, epsilon(norm), rounding=rounding, weight_offset=offset)


def _trial(forward: Forward, norm: Module, random: Random) -> dict[str, Tensor]:
    """Small rows show the epsilon. In bf16, the result's dtype beside an fp32 factor shows the rounding."""
    size = _plain_size(norm)
    x, weight = torch.stack([scale * random(2, size) for scale in (1, 1e-2, 1e-3, 1e-4)]), random(size)
    return {
        "hidden states": forward(StandIn(norm, weight=weight), x),
        "hidden states for an fp32 weight": forward(StandIn(norm, weight=weight.float()), x),
        "hidden states for an fp32 input": forward(StandIn(norm, weight=weight), x.float()),
    }


def _plain_size(norm: Module) -> int:
    """The real size, which a norm over groups of columns needs in order to show them."""
    if len(norm._moesaic_swap.parameters) != 1:
        raise CannotSwap("it takes a second input, such as a gate")
    tensors = dict(norm.named_parameters()) | dict(norm.named_buffers())
    if not tensors:
        raise CannotSwap("it has no weight")
    if list(tensors) != ["weight"] or tensors["weight"].dim() != 1:
        raise CannotSwap("it has more than one vector of weights")
    return len(tensors["weight"])


def _forms(**inlined: Any) -> tuple[Replacement, ...]:
    return tuple(
        Replacement(KIND, functools.partial(_forward, *form), _trial, **inlined)
        for form in (("before_weight", 0.0), ("after_weight", 0.0), ("after_weight", 1.0))
    )


FORMS = _forms()
FORMS_WITH_HELPER = _forms(inlined_methods=("_norm",))
