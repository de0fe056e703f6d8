"""The two passes of `linear_log_probs`, neither of which holds all the logits.

The forward pass takes a chunk of tokens at a time, since a token's filter needs its whole row. The backward
pass knows each token's threshold and normaliser. It takes a slice of the vocabulary at a time, as if that
were a shard, so each slice of the weight's gradient is written once. `linear` gives a logit the same bits
either way.

Both take the arguments of the op, by name.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import groups, vocab, vocab_stages
from moesaic._ops.gemm import PLAIN_WEIGHT, linear_backward_op, linear_op

Transform = Callable[[Tensor], Tensor]

_CHUNK_LOGITS = 1 << 24
# Fixed, so that the order in which a token's gradient is summed does not depend on the batch.
_SLICE_COLUMNS = 4096
_THRESHOLD_WORD, _TIES_KEPT_WORD = 6, 7  # of struct Saved
_FLOAT32 = linear_op.choices["out_dtype"][torch.float32]
_LOWEST = vocab.log_probs_op.choices["ties"]["lowest"]


def forward(arguments: dict[str, Any], transform: Transform | None) -> tuple[Tensor | None, ...]:
    hidden, weight, targets = arguments["hidden"], arguments["weight"], arguments["targets"]
    per_token = _per_token(arguments) | {"hidden": hidden.reshape(targets.numel(), hidden.shape[-1])}
    # Every rank must cut the same chunks, and uneven shards come with a vocab_size.
    columns = (
        (arguments["vocab_size"] or 0) // arguments["ranks"] if arguments["vocab_start"] is not None else 0
    )
    step = max(_CHUNK_LOGITS // max(columns or len(weight), 1), 1)

    def score(first: int) -> vocab_stages.Results:
        chunk = dict(arguments)
        chunk.update({name: value[first : first + step] for name, value in per_token.items()})
        logits = _linear(chunk["hidden"], weight, chunk["bias"], chunk["out_dtype"])
        chunk["logits"] = logits if transform is None else transform(logits)
        return vocab.over_ranks(**chunk) if chunk["group"] else vocab.log_probs_op.run_with(chunk)

    return vocab_stages.in_chunks(score, targets.shape, step, alone=not arguments["group"])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: int | None) -> Any:
    return linear_op.run_with({"x": x, "weight": weight, "bias": bias, "out_dtype": out_dtype} | PLAIN_WEIGHT)


def _per_token(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments that have an entry for each token, with the tokens flattened."""
    targets, kept = arguments["targets"], arguments["kept"]
    flat = {"targets": targets.reshape(-1)}
    if kept is not None:
        if kept.dim() == 0 or kept.shape[:-1] != targets.shape:
            raise _misfit("kept", kept, targets)
        flat["kept"] = kept.reshape(targets.numel(), kept.shape[-1])
    for name in vocab.NO_FILTER:
        if (value := arguments[f"{name}_tensor"]) is not None:
            flat[f"{name}_tensor"] = _broadcast(name, value, targets).reshape(-1)
    return flat


def _broadcast(name: str, value: Tensor, targets: Tensor) -> Tensor:
    """By the rule of `log_probs`, which adds no dimensions at the front."""
    if value.numel() == 1:
        return value.reshape(()).expand_as(targets)
    own = value.squeeze(-1) if value.dim() == targets.dim() + 1 else value
    if own.dim() != targets.dim() or any(
        a not in (1, b) for a, b in zip(own.shape, targets.shape, strict=True)
    ):
        raise _misfit(name, value, targets)
    return own.expand_as(targets)


def _misfit(name: str, value: Tensor, targets: Tensor) -> ValueError:
    return ValueError(
        f"linear_log_probs: {name} must fit targets of shape {list(targets.shape)}, got {list(value.shape)}"
    )


def backward(arguments: dict[str, Any], transform: Transform | None) -> tuple[Tensor | None, ...]:
    """The gradients of hidden and the bias, in fp32, and of the weight."""
    hidden, weight, bias = arguments["hidden"], arguments["weight"], arguments["bias"]
    grad_hidden = (
        hidden.new_zeros(hidden.shape, dtype=torch.float32) if arguments["with_grad_hidden"] else None
    )
    grad_weight = weight.new_empty(weight.shape) if arguments["with_grad_weight"] else None
    grad_bias = weight.new_empty(len(weight), dtype=torch.float32) if arguments["with_grad_bias"] else None
    slices = _Slices(arguments)
    # Ignored tokens and rows past the vocabulary have a gradient of zero, which a NaN in them would survive.
    hidden = hidden.masked_fill((arguments["targets"] == arguments["ignore_index"])[..., None], 0)
    for columns in slices.in_order_of_preference():
        own_bias = None if bias is None else bias[columns]
        rows = slices.without_padding(weight, columns)
        logits = _linear(hidden, rows, own_bias, arguments["out_dtype"])
        grad = (
            slices.gradient(logits, columns)
            if transform is None
            else slices.through(transform, logits, columns)
        )
        if grad_hidden is not None:
            grad_hidden += _linear(grad, rows.T, None, _FLOAT32)
        wanted = {"with_grad_x": False, "grad_out_y": grad, "x": hidden, "weight": rows}
        for whole, part in zip(
            (grad_weight, grad_bias),
            linear_backward_op.run_with(arguments | wanted | PLAIN_WEIGHT)[1:],
            strict=True,
        ):
            if whole is not None:
                whole[columns] = part
    if grad_hidden is not None and arguments["group"]:
        dist.all_reduce(grad_hidden, group=groups.resolve(arguments["group"]))
    return grad_hidden, grad_weight, grad_bias


class _Slices:
    """The gradient of this rank's logits, slice by slice."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.width, given_start = len(arguments["weight"]), arguments["vocab_start"]
        self.start = arguments["rank"] * self.width if given_start is None else given_start
        self.size = arguments["vocab_size"] or arguments["ranks"] * self.width
        self.saved = arguments["out_saved"].clone()
        self.arguments = arguments | {"out_saved": self.saved, "vocab_size": self.size}
        per_token = arguments["top_k_tensor"], arguments["top_p_tensor"], arguments["temperature_tensor"]
        self.may_split_ties = (
            arguments["top_k"] > 0
            or arguments["top_p"] < 1
            or arguments["temperature"] == 0
            or any(each is not None for each in per_token)
        )

    def in_order_of_preference(self) -> list[slice]:
        """Where only some of a token's logits on its threshold are kept, the earlier slices take them."""
        slices = [slice(first, first + _SLICE_COLUMNS) for first in range(0, self.width, _SLICE_COLUMNS)]
        return slices if self.arguments["ties"] == _LOWEST else slices[::-1]

    def without_padding(self, weight: Tensor, columns: slice) -> Tensor:
        rows, real = weight[columns], max(self.size - self.start - columns.start, 0)
        return rows if real >= len(rows) else torch.cat([rows[:real], torch.zeros_like(rows[real:])])

    def gradient(self, logits: Tensor, columns: slice) -> Tensor:
        start = self.start + columns.start
        grad: Tensor = vocab.backward_op.run_with(self.arguments | {"logits": logits, "vocab_start": start})
        if self.may_split_ties:
            threshold = self.saved[..., _THRESHOLD_WORD, None].view(torch.float32).to(logits.dtype)
            ties = (logits[..., : max(self.size - start, 0)] == threshold).sum(-1, dtype=torch.int16)
            left = self.saved[..., _TIES_KEPT_WORD]
            left -= left.clamp(min=0).minimum(ties)  # -1, which keeps them all, stays
        return grad

    def through(self, transform: Transform, logits: Tensor, columns: slice) -> Tensor:
        # An op runs below autograd, and leaving inference mode is what turns all of it on again.
        with torch.inference_mode(False), torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            transformed = transform(leaf.clone())  # it may work in place
        grad = self.gradient(transformed.detach(), columns)
        return torch.autograd.grad(transformed, leaf, grad)[0]
