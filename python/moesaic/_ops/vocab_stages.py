"""The loop of a sharded `log_probs`: local stages, with a collective between each and the next."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops.op import native_op

_STATE_WORDS = 56  # kLogProbsStateWords
_COLLECTIVES = (None, "max", "sum", "gather")  # enum Collective
# Bounds the state and the messages; fewer tokens a chunk would mean more collectives.
_CHUNK_TOKENS = 8192

# Runs the collective "max", "sum" or "gather" on a message and returns its result.
Exchange = Callable[[str, Tensor], Tensor]
Results = tuple[Tensor | None, ...]

_stage = native_op("log_probs_stage", None)


def collective(group: dist.ProcessGroup, kind: str, message: Tensor) -> Tensor:
    if kind == "gather":
        gathered = message.new_empty(group.size() * len(message))
        dist.all_gather_into_tensor(gathered, message, group=group)
        return gathered
    dist.all_reduce(message, dist.ReduceOp.MAX if kind == "max" else dist.ReduceOp.SUM, group=group)
    return message


def run_stages(arguments: dict[str, Any], exchange: Exchange) -> Results:
    """The results of the op `log_probs`, from its checked arguments and those of this rank's shard."""
    targets = arguments["targets"]

    def run_chunk(first: int) -> Results:
        shape = (min(_CHUNK_TOKENS, targets.numel() - first), _STATE_WORDS)
        stage: dict[str, Any] = arguments | {
            "index": 0,
            "first_token": first,
            "state": arguments["logits"].new_empty(shape, dtype=torch.int64),
            "received": None,
            "with_out_message": True,
            "with_out_log_probs": True,
        }
        message, *outputs, step = _stage.run_with(stage)
        while kind := _COLLECTIVES[step]:
            stage.update(index=stage["index"] + 1, received=exchange(kind, message))
            message, *outputs, step = _stage.run_with(stage)
        return tuple(outputs)

    return in_chunks(run_chunk, targets.shape, _CHUNK_TOKENS)


def in_chunks(
    run_chunk: Callable[[int], Results], tokens: torch.Size, step: int, alone: bool = False
) -> Results:
    """Joins the results of `run_chunk(first token)`. Unless this rank is `alone`, errors wait for the end."""
    chunks, failure = [], None
    for first in range(0, max(tokens.numel(), 1), step):
        try:
            chunks.append(run_chunk(first))
        except ValueError as error:
            if alone:
                raise
            # A bad value shows in a chunk's last stage. Ranks without it expect us for the other chunks.
            failure = failure or error
    if failure:
        raise failure
    return tuple(None if parts[0] is None else _joined(parts, tokens) for parts in zip(*chunks, strict=True))


def _joined(parts: tuple[Tensor, ...], tokens: torch.Size) -> Tensor:
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    # Autograd must not take the result for a view.
    return whole.view(tokens + whole.shape[1:]).data
