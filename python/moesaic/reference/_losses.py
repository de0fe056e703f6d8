"""Reference router losses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moesaic.reference._common import best_first, expert_scores, widen


def balance_loss(
    logits: Tensor | Sequence[Tensor],
    top_k: int,
    *,
    mask: Tensor | None = None,
    score: str = "softmax",
    scope: str = "pooled",
    ids: Tensor | Sequence[Tensor] | None = None,
    share: bool = False,
) -> Tensor:
    """E * sum over experts of pick frequency times mean probability. One rank's `share` is the whole."""
    layers = _layers(logits)
    picked = [best_first(layer)[..., :top_k] for layer in layers] if ids is None else _layers(ids)
    per_layer = [_load_sums(*pair, mask, score, scope) for pair in zip(layers, picked, strict=True)]
    picks, probabilities, live = (torch.cat(sums) for sums in zip(*per_layer, strict=True))
    if scope == "pooled":
        picks, probabilities, live = (sums.sum(0, keepdim=True) for sums in (picks, probabilities, live))
    losses = picks.shape[-1] * (picks * probabilities).sum(-1) / _nonzero(live).square()
    return losses.sum() / (live != 0).sum().clamp(min=1)


def z_loss(logits: Tensor | Sequence[Tensor], *, mask: Tensor | None = None, share: bool = False) -> Tensor:
    """The mean of logsumexp squared over the live rows of all layers. One rank's `share` is the whole."""
    layers = [_weighted_rows(layer, mask) for layer in _layers(logits)]
    total = torch.stack([(weights * rows.logsumexp(-1).square()).sum() for rows, weights in layers]).sum()
    return total / _nonzero(torch.stack([weights.sum() for _, weights in layers]).sum())


def _load_sums(
    layer: Tensor, ids: Tensor, mask: Tensor | None, score: str, scope: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Picks [B, E], probabilities [B, E] and live rows [B], summed over each sequence or the whole layer."""
    rows, weights = _weighted_rows(layer, mask)
    ids = ids.reshape(rows.shape[0], ids.shape[-1]).long()
    picks = torch.zeros_like(rows).scatter_add(-1, ids.clamp(min=0), (ids >= 0).to(rows.dtype))
    probabilities = expert_scores(rows, score)
    if score != "softmax":
        probabilities = probabilities / probabilities.sum(-1, keepdim=True)

    blocks = (1, rows.shape[0])
    if scope == "sequence":
        token_shape = mask.shape if mask is not None and mask.dim() > 1 else layer.shape[:-1]
        blocks = (token_shape[:-1].numel(), token_shape[-1])
    weights = weights.reshape(*blocks, 1)
    return (
        (weights * picks.unflatten(0, blocks)).sum(1),
        (weights * probabilities.unflatten(0, blocks)).sum(1),
        weights.sum((1, 2)),
    )


def _weighted_rows(layer: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Logits [T, E], with masked rows cleared so that NaN padding stays out, and row weights [T]."""
    rows = widen(layer).reshape(-1, layer.shape[-1])
    if mask is None:
        return rows, rows.new_ones(rows.shape[0])
    weights = mask.flatten().to(rows.dtype)
    return torch.where(weights[:, None] != 0, rows, 0.0), weights


def _layers(logits: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [logits] if isinstance(logits, Tensor) else logits


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor != 0, divisor, 1.0)
