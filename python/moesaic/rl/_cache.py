"""The key-value cache of a rollout. Its tensors never move, so that a CUDA graph can hold them."""

from typing import Any

import torch
from torch import Tensor

from moesaic._ops.gemm import autocast


class Cache:
    """Has as much of the interface of transformers' caches as an exact model calls."""

    def __init__(self, capacity: int, slot: Tensor) -> None:
        self.capacity = capacity
        self.slot = slot
        """[1], where a step writes. The caller advances it."""
        self.visible = capacity
        """How many slots a step gets."""
        self._layers: dict[int, list[Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *unused: Any, **ignored: Any) -> list[Tensor]:
        """A layer's first call is the prompt's. Under autocast, attention would cast a wider cache anew."""
        new = [autocast(keys), autocast(values)]
        if layer not in self._layers:
            self._layers[layer] = [self._with_room(each) for each in new]
            return new
        pairs = zip(self._layers[layer], new, strict=True)
        return [
            old.index_copy_(2, self.slot.to(old.device), each)[:, :, : self.visible] for old, each in pairs
        ]

    def get_seq_length(self) -> int:
        """Only the prompt's pass asks. A step brings its own spans."""
        return 0

    def keep_rows(self, rows: Tensor) -> None:
        for layer, tensors in self._layers.items():
            self._layers[layer] = [self._with_room(each[rows, :, : self.visible]) for each in tensors]

    def _with_room(self, filled: Tensor) -> Tensor:
        batch, heads, length, width = filled.shape
        whole = torch.empty(batch, heads, self.capacity, width, dtype=filled.dtype, device=filled.device)
        whole[:, :, :length] = filled
        return whole
