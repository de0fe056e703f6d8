"""Reads which of a call's tokens are padding from any attention mask that transformers' models take."""

from typing import Any

import torch
from torch import Tensor

# Additive masks use -1e4, -1e9, the dtype's minimum or -inf. A position bias stays far above this.
MASKED_BELOW = -1000.0

CACHE_KEYWORDS = ("cache", "past_key_values")
"""The newer name, and the older."""


def cache_of(arguments: dict[str, Any]) -> Any:
    """The cache among a call's keywords or an output's fields, or None."""
    return next((arguments[name] for name in CACHE_KEYWORDS if arguments.get(name) is not None), None)


def cached_length(arguments: dict[str, Any]) -> int | Tensor:
    cache = cache_of(arguments)
    length = 0 if cache is None else cache.get_seq_length()
    return length.clone() if isinstance(length, Tensor) else length  # A static cache updates it in place.


def live_tokens(mask: Any, batch: int, length: int, past: int | Tensor) -> Tensor | None:
    """[batch, length], zero for padding, or None if there is no mask. `past` tokens were cached before.

    In a mask of queries by keys, a token is live if it attends to itself.
    """
    if isinstance(mask, dict):  # One for each type of layer, beside entries that are no attention masks.
        mask = next((entry for name, entry in mask.items() if name.endswith("attention")), None)
    if mask is None or tuple(mask.shape) == (batch, length):
        return mask  # type: ignore[no-any-return]

    device = mask.device if isinstance(mask, Tensor) else mask.kv_indices.device
    queries = torch.arange(length, device=device)
    keys = queries + _first_key(mask.shape[-1], length, past, device)
    live: Tensor
    if not isinstance(mask, Tensor):  # FlexAttention's BlockMask
        rows = torch.arange(mask.shape[0], device=device)[:, None]
        live = mask.mask_mod(rows, torch.zeros_like(rows), queries[None], keys[None])
    elif mask.dim() == 2:
        live = mask[:, keys]
    else:
        diagonal = mask.expand(-1, -1, length, -1)[:, :, queries, keys]
        live = (diagonal > MASKED_BELOW if mask.is_floating_point() else diagonal != 0).any(1)
    return live.expand(batch, length)


def _first_key(columns: int, length: int, past: int | Tensor, device: torch.device) -> int | Tensor:
    """New tokens follow the cached ones, of which a sliding window has dropped the oldest.

    They need not be the last columns, since a static cache's mask spans its whole capacity.
    """
    if columns < length:
        raise ValueError(f"attention_mask must cover all {length} tokens, got {columns}")
    room = columns - length
    return past.to(device).clamp(max=room) if isinstance(past, Tensor) else min(past, room)
