"""Which keys the queries of a call attend to, and the same in the terms of variable-length attention."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Sequences:
    """Runs of queries, each with a run of keys. Offsets count the tokens of all rows, and are int32."""

    query_offsets: Tensor
    key_offsets: Tensor
    key_counts: Tensor
    """Padding is a sequence without keys."""
    max_queries: int
    max_keys: int
    are_whole_rows: bool = False
    """Whether each row is one sequence, with as many keys as queries."""

    @property
    def count(self) -> int:
        return len(self.key_counts)

    def to(self, device: torch.device) -> "Sequences":
        tensors = {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}
        moved: dict[str, Any] = {name: each.to(device, torch.int32) for name, each in tensors.items()}
        return replace(self, **moved)

    @functools.cached_property
    def without_padding(self) -> tuple[Tensor, Tensor, "Sequences"]:
        """The indices of the queries and of the keys that are used, and the sequences among those."""
        live = self.key_counts > 0
        query_counts, key_counts = self.query_offsets.diff()[live], self.key_counts[live]
        queries, query_offsets = _packed(self.query_offsets[:-1][live], query_counts)
        keys, key_offsets = _packed(self.key_offsets[:-1][live], key_counts)
        packed = Sequences(query_offsets, key_offsets, key_counts, self.max_queries, self.max_keys)
        return queries, keys, packed.to(live.device)


def _packed(firsts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of these runs, one after another, and the runs' offsets among them."""
    offsets = functional.pad(counts.cumsum(0), (1, 0))
    shifts = (firsts - offsets[:-1]).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts), device=shifts.device), offsets


class Spans:
    """`bounds`, [B, queries, 2], has each query's first key and the one after its last, at most `keys`.

    The layers of a model share one of these, and so whatever is derived from it.
    """

    def __init__(self, bounds: Tensor, keys: int) -> None:
        self.bounds, self.keys = bounds, keys
        self._derived: dict[tuple[Any, ...], Sequences] = {}

    def sequences(self, device: torch.device) -> Sequences:
        """The longest runs of queries that each see one key more than the last. It waits for the device."""
        if (device,) not in self._derived:
            self._derived[device,] = _causal_runs(self.bounds.cpu(), self.keys).to(device)
        return self._derived[device,]

    def key_heads(self, heads: int, group: int, capacity: int, device: torch.device) -> Sequences:
        """For one query in a row: each head of a cache [B, heads, capacity] with its `group` query heads."""
        key = (device, heads, group, capacity)
        if key not in self._derived:
            begin, end = self.bounds.expand(-1, heads, -1).flatten(0, 1).to(device).unbind(1)
            index = torch.arange(len(begin) + 1, device=device)
            key_offsets = index * capacity + functional.pad(begin, (0, 1))
            self._derived[key] = Sequences(index * group, key_offsets, end - begin, group, capacity).to(
                device
            )
        return self._derived[key]


def _causal_runs(bounds: Tensor, keys: int) -> Sequences:
    batch, queries, _ = bounds.shape
    begin, end = bounds.unbind(-1)
    if begin.min() < 0 or end.max() > keys:
        raise ValueError(f"attention: spans must lie between 0 and {keys}")
    live = end > begin
    goes_on = (live.diff() == 0) & (~live[:, 1:] | ((begin.diff() == 0) & (end.diff() == 1)))
    firsts = (~functional.pad(goes_on, (1, 0))).flatten().nonzero()[:, 0]
    query_offsets = functional.pad(firsts, (0, 1), value=batch * queries)
    key_firsts = firsts // queries * keys + begin.flatten()[firsts]
    key_counts = (end - begin).flatten()[query_offsets[1:] - 1].clamp_min(0)
    return Sequences(
        query_offsets,
        functional.pad(key_firsts, (0, 1), value=batch * keys),
        key_counts,
        max_queries=int(query_offsets.diff().max()),
        max_keys=max(int(key_counts.max()), 1),
        are_whole_rows=len(firsts) == batch and queries == keys and bool((key_counts == keys).all()),
    )
