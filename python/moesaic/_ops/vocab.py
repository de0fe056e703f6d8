"""Log-probabilities of targets under a filtered distribution, on one rank or over a sharded vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import groups, vocab_stages
from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op, python_op

SAVED_WORDS = 9  # kLogProbsSavedWords
NO_FILTER = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}


def result_layouts(logits: Tensor, targets: Tensor, **_: Any) -> dict[str, Tensor]:
    return {
        "out_log_probs": logits.new_empty(targets.shape, dtype=torch.float32),
        "out_entropy": logits.new_empty(targets.shape, dtype=torch.float32),
        "out_saved": logits.new_empty((*targets.shape, SAVED_WORDS), dtype=torch.int32),
    }


def over_ranks(group: str, **arguments: Any) -> tuple[Tensor | None, ...]:
    if arguments["logits"].is_meta:
        return tuple(log_probs_op.run_with(arguments))
    return vocab_stages.run_stages(arguments, partial(vocab_stages.collective, groups.resolve(group)))


log_probs_op = native_op("log_probs", result_layouts, neutral=NO_FILTER)
# The loop over stages is an op of its own, so that a compiler sees one call whatever the token count.
_sharded = python_op(
    "sharded_log_probs",
    "({arguments}, str group, int rank, int ranks, int? vocab_start) -> {results}",
    over_ranks,
    result_layouts,
    log_probs_op,
)
backward_op = native_op(
    "log_probs_backward", lambda logits, **_: {"grad_logits": logits.new_empty(logits.shape)}
)
# What backward needs of the filters and the temperature is in out_saved.
_UNREAD = {name: None for name in backward_op.names if name.endswith("_tensor")}
_gradient = partial(Gradient, refused=["temperature_tensor"], public_name="log_probs")
_gradient(log_probs_op, backward_op, fixed=_UNREAD | {"rank": 0, "ranks": 1, "vocab_start": None})
_gradient(_sharded, backward_op, fixed=_UNREAD)


@_sharded.serves(fixed=["rank", "ranks", "entropy"])
def log_probs(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The fp32 log-probability of each target under the distribution that a sampler would draw from.

    Logits [..., V] are divided by `temperature` and filtered by `top_k`, `top_p` and `min_p`, in that order;
    each may be a tensor that broadcasts to `targets`. With `order="joint"`, top-p is measured on the whole
    row instead of within the top k. `kept` [..., K] replays a sampler's set instead. A target outside the set
    gives -inf, unless `keep_target`. With `group`, each rank holds a run of the vocabulary and gets the same
    bits as one rank would. Differentiable in logits, with the kept set held constant.
    """
    return _entry(group, vocab_start)(
        logits=logits,
        targets=targets,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        temperature=temperature,
        ties=ties,
        order=order,
        kept=kept,
        keep_target=keep_target,
        ignore_index=ignore_index,
        vocab_size=vocab_size,
        entropy="filtered",
        with_out_entropy=False,
        with_out_saved=False,
    )[0]


@_sharded.serves(fixed=["rank", "ranks"])
def log_probs_and_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    entropy: str = "filtered",
) -> tuple[Tensor, Tensor]:
    """`log_probs`, and the entropy of the "filtered" distribution or of the "full" tempered row."""
    return _entry(group, vocab_start)(
        logits=logits,
        targets=targets,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        temperature=temperature,
        ties=ties,
        order=order,
        kept=kept,
        keep_target=keep_target,
        ignore_index=ignore_index,
        vocab_size=vocab_size,
        entropy=entropy,
        with_out_entropy=True,
        with_out_saved=False,
    )[:2]


def shard_of(group: Any, vocab_start: int | None) -> dict[str, Any]:
    """The arguments by which an op knows this rank's part of the vocabulary."""
    if group is not None:
        name = groups.name_of(group)
        return {"group": name, "rank": group.rank(), "ranks": group.size(), "vocab_start": vocab_start}
    if vocab_start is not None:
        raise ValueError(f"vocab_start needs a group, got {vocab_start} without one")
    return {"group": None, "rank": 0, "ranks": 1, "vocab_start": None}


def _entry(group: Any, vocab_start: int | None) -> Callable[..., tuple[Tensor, Tensor, None]]:
    if group is None and vocab_start is None:
        return log_probs_op.call
    return partial(_sharded.call, **shard_of(group, vocab_start))
