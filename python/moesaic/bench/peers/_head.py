"""What the peers' fused heads have in common. None of them takes a filter."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from ..timing import Call
from ..workload import Function
from .peer import Form

OP = "linear_log_probs"
Losses = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Each token's cross-entropy, from the hidden states, the weight and the targets."""


def as_log_probs(losses: Losses) -> Function:
    return lambda hidden, weight, targets, **_: -losses(hidden, weight, targets)


def form(losses: Losses) -> Form:
    def adapter(top_k: int | None, top_p: float, **inputs: Any) -> Call | None:
        return None if top_k or top_p < 1 else partial(as_log_probs(losses), **inputs)

    return Form(OP, adapter)
