"""Works out which keys each of a call's tokens attends to, from its mask, its positions and its cache.

A slot is a token's index among the keys: the number of cached tokens plus its place in the call.
"""

from typing import Any

import torch
from torch import Tensor

from ._masks import MASKED_BELOW
from ._replacement import inexact

_CUSTOM_MASK = (
    "it has a custom attention mask: a token must see all of its sequence up to itself, and no more"
)


def spans_and_positions(mask: Any, positions: Tensor | None, slots: Tensor) -> tuple[Tensor, Tensor]:
    """For `slots` [B, length]: each token's first slot and the one after its last, and its position.

    Padding gets an empty span.
    """
    if isinstance(mask, dict):  # One for each type of layer. They differ only past a sliding window.
        mask = mask.get("full_attention", next(iter(mask.values())))
    live, begin, run_begin = _read_mask(mask, slots)
    if positions is None:
        positions = (slots - begin).clamp_min(0)
    else:
        given = positions.to(slots).expand_as(slots)
        _check_positions(given, live)
        begin = begin.maximum(slots - given)
    if (live & (begin < run_begin)).any():
        raise inexact("its attention mask has padding inside a sequence; pad prompts on the left")
    return torch.stack([begin, slots + 1], -1) * live[..., None], positions


def _check_positions(positions: Tensor, live: Tensor) -> None:
    """A decoding step finds the start of its sequence by counting back to position 0, so a pass must too."""
    jumps = (positions.diff() != 1) & (positions[:, 1:] != 0) & live[:, 1:] & live[:, :-1]
    if jumps.any() or (positions[live] < 0).any():
        raise inexact("its position_ids must not be negative, and must rise by 1 or restart at 0")


def _read_mask(mask: Any, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each token is live, the first slot that it sees, and the first after the last padding."""
    if mask is None:
        return torch.ones_like(slots, dtype=torch.bool), torch.zeros_like(slots), torch.zeros_like(slots)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        raise inexact(_CUSTOM_MASK)
    if mask.shape[-1] <= slots[0, -1]:
        raise ValueError(f"attention_mask must cover all {slots[0, -1] + 1} tokens, got {mask.shape[-1]}")
    mask = mask.to(slots.device)
    keys = torch.arange(mask.shape[-1], device=slots.device)
    if mask.dim() == 4:
        return _read_square_mask(mask, keys, slots)
    live = (mask != 0).expand(len(slots), -1)
    run_begins = torch.where(live, 0, keys + 1).cummax(1).values
    return live.gather(1, slots), _first(live)[:, None].expand_as(slots), run_begins.gather(1, slots)


def _read_square_mask(mask: Tensor, keys: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`generate` makes one of these for a static cache."""
    sees = mask == 0 if mask.is_floating_point() else mask != 0
    if mask.is_floating_point() and not (sees | (mask <= MASKED_BELOW)).all():
        raise inexact(_CUSTOM_MASK)
    sees = sees.expand(len(slots), -1, slots.shape[1], -1)
    live, begin = sees[:, 0].gather(2, slots[..., None]), _first(sees[:, 0])
    causal = (begin[..., None] <= keys) & (keys <= slots[..., None])
    if ((sees != causal[:, None]) & live[:, None]).any():
        raise inexact(_CUSTOM_MASK)
    return live[..., 0], begin, begin


def _first(flags: Tensor) -> Tensor:
    return flags.byte().argmax(-1)
