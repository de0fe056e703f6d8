"""Runs the ranks of a sharded `log_probs` in one process, so that one rank's kernels can be timed alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moesaic._ops import vocab_stages
from moesaic._ops.vocab import log_probs_op

# The op's arguments for `log_probs` with no options. Each enum's default is its first value.
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["top_k_tensor", "top_p_tensor", "min_p_tensor", "temperature_tensor"]),
    **dict.fromkeys(["kept", "vocab_size", "vocab_start"]),
    **dict.fromkeys(["top_k", "min_p", "ties", "entropy"], 0),
    **dict.fromkeys(["keep_target", "with_out_entropy", "with_out_saved"], False),
    "top_p": 1.0,
    "temperature": 1.0,
    "ignore_index": -100,
}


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

    arguments = _DEFAULTS | {"logits": logits, "targets": targets, "rank": rank, "ranks": ranks} | options
    arguments["order"] = log_probs_op.choices["order"][options.get("order", "top_k_first")]
    result = vocab_stages.run_stages(arguments, exchange)[0]
    assert result is not None
    return result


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
