"""Runs the ranks of a sharded `log_probs` in one process, so that one rank's kernels can be timed alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moesaic._ops.vocab import _run_stages


class _NewCollective(Exception):
    """Carries (kind, message) out of a rank that has reached a collective with no recorded result."""


def replay_rank(
    logits: Tensor, targets: Tensor, rank: int, ranks: int, received: Sequence[Tensor], **options: Any
) -> Tensor:
    """One rank's forward pass, with the results of its collectives taken from `received`."""
    results = list(received)

    def exchange(kind: str, message: Tensor) -> Tensor:
        if not results:
            raise _NewCollective(kind, message)
        return results.pop(0)

    return _run_stages(logits, targets, exchange, rank, ranks, **options)


def record_collectives(shards: Sequence[Tensor], targets: Tensor, **options: Any) -> list[Tensor]:
    """The result of every collective, found by taking all ranks one collective further at a time."""
    received: list[Tensor] = []
    while True:
        messages = []
        for rank, shard in enumerate(shards):
            try:
                replay_rank(shard, targets, rank, len(shards), received, **options)
                return received
            except _NewCollective as reached:
                kind, message = reached.args
                messages.append(message)
        stacked = torch.stack(messages)
        received.append(
            {"gather": stacked.flatten(0, 1), "max": stacked.amax(0), "sum": stacked.sum(0)}[kind]
        )
