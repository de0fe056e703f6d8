"""What the reference families share: working precision, ranking and expert scores."""

from typing import TypeVar

import torch
from torch import Tensor

_Count = TypeVar("_Count", int, Tensor)


def widen(x: Tensor) -> Tensor:
    """`x` in working precision: float64 stays, anything else becomes fp32."""
    return x if x.dtype == torch.float64 else x.float()


def round_up(count: _Count, multiple: int) -> _Count:
    return (count + multiple - 1) // multiple * multiple


def best_first(keys: Tensor, ties: str = "lowest") -> Tensor:
    """Indices along the last dimension by falling key, NaN first, the `ties` index first among equals."""
    if ties == "highest":
        return keys.shape[-1] - 1 - best_first(keys.flip(-1))
    # A radix sort looks at bits, so every NaN and both zeros are given one representation.
    canonical = torch.where(keys.isnan(), torch.nan, keys.detach() + 0.0)
    return canonical.argsort(dim=-1, descending=True, stable=True)


def expert_scores(logits: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return logits.softmax(-1)
    if score == "sigmoid":
        return logits.sigmoid()
    if score == "sqrt_softplus":
        softplus = torch.logaddexp(logits, logits.new_zeros(()))
        return torch.where(softplus == 0, 0.0, softplus).sqrt()  # `where` stops sqrt's infinite slope at 0
    raise ValueError(f"score: expected 'softmax', 'sigmoid' or 'sqrt_softplus', got {score!r}")
