"""Filtered log-probabilities from a top-k kernel, so that the rest works on k values a row."""

from functools import partial

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Function


def bind(select: Function, logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call | None:
    """`select` has the signature of `torch.topk`."""
    return partial(_log_probs, select, logits, targets, top_k, top_p) if top_k else None


def _log_probs(select: Function, logits: Tensor, targets: Tensor, top_k: int, top_p: float) -> Tensor:
    kept: Tensor = select(logits, top_k, sorted=False)[0].float()
    if top_p < 1:
        kept = kept.sort(descending=True).values
        probabilities = kept.softmax(-1)
        in_tail = probabilities.cumsum(-1) - probabilities >= top_p
        least, kept = kept.masked_fill(in_tail, torch.inf).amin(-1), kept.masked_fill(in_tail, -torch.inf)
    else:
        least = kept.amin(-1)
    picked = logits.gather(-1, targets[:, None]).squeeze(-1)
    return (picked - kept.logsumexp(-1)).masked_fill(picked < least, -torch.inf)
