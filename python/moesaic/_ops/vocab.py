"""Log-probabilities of targets under a filtered distribution, on one rank or over a sharded vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._native import fake, ops, registry, run
from moesaic._ops import checks as check

# As in moesaic/log_probs.h.
_SAVED_WORDS = 9
_STATE_WORDS = 56
_COLLECTIVES = (None, "max", "sum", "gather")
# Bounds the state and the messages; fewer tokens a chunk would mean more collectives.
_CHUNK_TOKENS = 8192

# Runs the collective "max", "sum" or "gather" on a message and returns its result.
_Exchange = Callable[[str, Tensor], Tensor]


def log_probs(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    temperature: float | Tensor = 1.0,
    ties: str = "highest",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
) -> Tensor:
    """The fp32 log-probability of each target under the distribution that a sampler would draw from.

    Logits [..., V] are divided by `temperature` and filtered by `top_k`, `top_p` and `min_p`, in that order;
    each may be a tensor shaped like `targets`. `kept` [..., K] replays a sampler's set instead. A target
    outside the set gives -inf, unless `keep_target`. With `group`, each rank holds a run of the vocabulary
    and gets the same bits as one rank would. Differentiable in logits, with the kept set held constant.
    """
    options = _options(
        top_k, top_p, min_p, temperature, ties, kept, keep_target, ignore_index, vocab_size, None
    )
    return _call(logits, targets, options, group, vocab_start)[0]


def log_probs_and_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    temperature: float | Tensor = 1.0,
    ties: str = "highest",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    entropy: str = "filtered",
) -> tuple[Tensor, Tensor]:
    """`log_probs`, and the entropy of the "filtered" distribution or of the "full" tempered row."""
    mode = check.choice("entropy", entropy, ("filtered", "full"))
    options = _options(
        top_k, top_p, min_p, temperature, ties, kept, keep_target, ignore_index, vocab_size, mode
    )
    result, entropies = _call(logits, targets, options, group, vocab_start)
    return result, entropies


def _options(
    top_k: Any = None,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    temperature: Any = 1.0,
    ties: str = "highest",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    entropy: int | None = None,
) -> tuple[Any, ...]:
    """The raw ops' arguments after the targets. The backward pass takes the first four."""
    if isinstance(temperature, Tensor):
        check.constant("temperature", temperature)
    if not isinstance(top_k, Tensor):
        top_k = check.optional_integer("top_k", top_k) or 0
    return (
        check.optional_tensor("kept", kept),
        check.choice("ties", ties, ("highest", "lowest", "all")),
        check.optional_integer("vocab_size", vocab_size),
        entropy,
        *_per_token("top_k", top_k),
        *_per_token("top_p", top_p),
        *_per_token("min_p", min_p),
        *_per_token("temperature", temperature),
        check.flag("keep_target", keep_target),
        check.integer("ignore_index", ignore_index),
    )


def _per_token(name: str, value: Any) -> tuple[float, Tensor | None]:
    return (
        (0.0, check.tensor(name, value)) if isinstance(value, Tensor) else (check.number(name, value), None)
    )


def _call(
    logits: Tensor, targets: Tensor, options: tuple[Any, ...], group: Any, vocab_start: int | None
) -> tuple[Tensor, ...]:
    arguments = (check.tensor("logits", logits), check.tensor("targets", targets), *options)
    vocab_start = check.optional_integer("vocab_start", vocab_start)
    shard: tuple[str | None, int, int, int | None]
    if group is not None:
        name = check.process_group("group", group).group_name
        shard = (name, dist.get_rank(group), dist.get_world_size(group), vocab_start)
    elif vocab_start is not None:
        raise ValueError(f"vocab_start needs a group, got {vocab_start} without one")
    else:
        shard = (None, 0, 1, None)
    return tuple(
        _LogProbs.apply(*shard, *arguments) if check.needs_grad(logits) else _forward(shard, arguments, False)
    )


def _forward(shard: tuple[Any, ...], arguments: tuple[Any, ...], save: bool) -> Any:
    if shard[0] is None:
        return run(ops.log_probs, *arguments, save)
    return run(ops.sharded_log_probs, *arguments, save, *shard)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        shard, arguments = inputs[:4], inputs[4:]
        *outputs, saved = _forward(shard, arguments, True)
        ctx.save_for_backward(saved, *arguments[:3])
        ctx.modes = (*arguments[3:6], *shard[1:])
        ctx.options = len(arguments) - 1
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_entropy: Tensor | None = None) -> Any:
        check.refuse_double_backward("log_probs")
        saved, *tensors = ctx.saved_tensors
        (grad_logits,) = run(ops.log_probs_backward, *tensors, *ctx.modes, saved, grad, grad_entropy)
        return *[None] * 4, grad_logits, *[None] * ctx.options


def _collective(group: dist.ProcessGroup, kind: str, message: Tensor) -> Tensor:
    if kind == "gather":
        gathered = message.new_empty(group.size() * len(message))
        dist.all_gather_into_tensor(gathered, message, group=group)
        return gathered
    dist.all_reduce(message, dist.ReduceOp.MAX if kind == "max" else dist.ReduceOp.SUM, group=group)
    return message


def _run_chunks(arguments: tuple[Any, ...], exchange: _Exchange) -> list[Tensor]:
    """Takes each chunk of tokens through its stages. `arguments` are the stage op's, up to the shard."""
    logits, targets = arguments[:2]
    chunks, failure = [], None
    for first in range(0, max(targets.numel(), 1), _CHUNK_TOKENS):
        state = logits.new_empty(
            (min(_CHUNK_TOKENS, targets.numel() - first), _STATE_WORDS), dtype=torch.int64
        )
        outputs, step = run(ops.log_probs_stage, *arguments, 0, first, state, None)
        try:
            index = 0
            while kind := _COLLECTIVES[step]:
                index += 1
                outputs, step = run(
                    ops.log_probs_stage, *arguments, index, first, state, exchange(kind, outputs[0])
                )
            chunks.append(outputs)
        except ValueError as error:
            # A bad value shows in a chunk's last stage. Ranks without it expect us for the other chunks.
            failure = failure or error
    if failure:
        raise failure
    joined = chunks[0] if len(chunks) == 1 else [torch.cat(parts) for parts in zip(*chunks, strict=True)]
    # Autograd must not take the results for views.
    return [output.view(targets.shape + output.shape[1:]).data for output in joined]


def _run_stages(
    logits: Tensor, targets: Tensor, exchange: _Exchange, rank: int, ranks: int, **options: Any
) -> Tensor:
    """One rank's forward pass with the caller's collectives, to time its kernels and count its bytes."""
    return _run_chunks((logits, targets, *_options(**options), False, rank, ranks, None), exchange)[0]


def _sharded(*arguments: Any) -> list[Tensor]:
    *common, name, rank, ranks, vocab_start = arguments
    group = dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined]
    return _run_chunks((*common, rank, ranks, vocab_start), partial(_collective, group))


# The loop over stages is an op of its own, so that the compiler sees one call whatever the token count.
_PARAMETERS = str(ops.log_probs.default._schema).partition("(")[2].partition(")")[0]
registry.define(
    f"sharded_log_probs({_PARAMETERS}, str group, int rank, int ranks, int? vocab_start) -> Tensor[]"
)
registry.impl("sharded_log_probs", _sharded, "CompositeExplicitAutograd")


@fake("log_probs")
def _outputs(
    logits: Tensor, targets: Tensor, kept: Any, ties: int, vocab_size: Any, entropy: int | None, *filters: Any
) -> list[Tensor]:
    floats = [
        logits.new_empty(targets.shape, dtype=torch.float32) for _ in range(1 if entropy is None else 2)
    ]
    return floats + [logits.new_empty((*targets.shape, _SAVED_WORDS), dtype=torch.int32)] * filters[-1]


@fake("sharded_log_probs")
def _(*arguments: Any) -> list[Tensor]:
    return _outputs(*arguments[:-4])


@fake("log_probs_backward")
def _(logits: Tensor, *_: Any) -> list[Tensor]:
    return [logits.new_empty(logits.shape)]
