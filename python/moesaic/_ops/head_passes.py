"""The two passes of `linear_log_probs`, neither of which holds all the logits.

The forward pass takes a chunk of tokens at a time, since a token's filter needs its whole row. The backward
pass knows each token's threshold and normaliser. It takes a slice of the vocabulary at a time, as if that
were a shard, so each slice of the weight's gradient is written once. `linear` gives a logit the same bits
either way. With few tokens a slice is too little work, so it takes a span of several.

Both take the arguments of the op, by name.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import groups, vocab, vocab_stages
from moesaic._ops.gemm import PLAIN_WEIGHT, grouped_backward_op, linear_backward_op, linear_op
from moesaic._ops.op import native_op

Transform = Callable[[Tensor], Tensor]
_Item = TypeVar("_Item")

_TILE_TOKENS = 128
_FLOAT32 = linear_op.choices["out_dtype"][torch.float32]
_LOWEST = vocab.log_probs_op.choices["ties"]["lowest"]

_slice_backward = native_op("log_probs_slice_backward", None)


class _Limits(NamedTuple):
    chunk_logits: int
    # It must not depend on the batch, since it sets the order in which a token's gradient is summed.
    slice_columns: int

    def slices_in_span(self, tokens: int) -> int:
        """From about 800 tokens, one slice fills a GPU, and a span would only add a copy."""
        return max(self.chunk_logits // (12 * self.slice_columns * max(tokens, 1)), 1)


def _limits(arguments: dict[str, Any], transform: Transform | None) -> _Limits:
    """A GPU needs large products. It gets 448 MiB for a chunk, and 48 KiB a token for a slice."""
    hidden = arguments["hidden"]
    if not hidden.is_cuda:
        return _Limits(1 << 24, 4096)
    is_wide = arguments["out_dtype"] == _FLOAT32 or _operand_dtype(arguments) == torch.float32
    # A transform makes copies of the logits, and a slice has their gradient beside them.
    logit_bytes = (4 if is_wide else 2) * (1 if transform is None else 3)
    return _Limits((448 << 20) // logit_bytes, (48 << 10) // (2 * logit_bytes))


def _operand_dtype(arguments: dict[str, Any]) -> torch.dtype:
    return torch.promote_types(arguments["hidden"].dtype, arguments["weight"].dtype)


def forward(arguments: dict[str, Any], transform: Transform | None) -> tuple[Tensor | None, ...]:
    hidden, weight, targets = arguments["hidden"], arguments["weight"], arguments["targets"]
    per_token = _per_token(arguments) | {"hidden": hidden.reshape(targets.numel(), hidden.shape[-1])}
    # Every rank must cut the same chunks, and uneven shards come with a vocab_size.
    columns = (
        (arguments["vocab_size"] or 0) // arguments["ranks"] if arguments["vocab_start"] is not None else 0
    )
    step = max(_limits(arguments, transform).chunk_logits // max(columns or len(weight), 1), 1)
    step -= step % _TILE_TOKENS if step > _TILE_TOKENS else 0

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
    slices = _Slices(arguments, transform)
    # Ignored tokens and rows past the vocabulary have a gradient of zero, which a NaN in them would survive.
    hidden = hidden.masked_fill((arguments["targets"] == arguments["ignore_index"])[..., None], 0)

    def add_span(columns: slice) -> None:
        rows = slices.without_padding(weight, columns)
        own_bias = None if bias is None else bias[columns]
        grad = slices.gradient(_linear(hidden, rows, own_bias, arguments["out_dtype"]), columns)
        if grad.is_cuda:  # In fp32 it would keep the products of 16-bit operands off the tensor cores.
            grad = grad.to(_operand_dtype(arguments))
        if grad_hidden is not None:
            for term in slices.in_order_of_preference(_product_of_each_slice(grad, rows, slices.step)):
                grad_hidden.add_(term)
        own_grads = (None if whole is None else whole[columns] for whole in (grad_weight, grad_bias))
        _sum_over_tokens(grad, hidden, rows, *own_grads)

    for columns in slices.in_order_of_preference(slices.spans()):
        add_span(columns)
    if grad_hidden is not None and arguments["group"]:
        dist.all_reduce(grad_hidden, group=groups.resolve(arguments["group"]))
    return grad_hidden, grad_weight, grad_bias


def _product_of_each_slice(grad: Tensor, rows: Tensor, step: int) -> Sequence[Tensor]:
    """The terms of `grad @ rows`, in fp32. A span's slices are the groups of one grouped product."""
    if len(rows) <= step:
        return [_linear(grad, rows.T, None, _FLOAT32)]
    count, tokens, width = len(rows) // step, grad.shape[:-1].numel(), rows.shape[1]
    given = {
        "grad_out_y": grad.reshape(tokens, count, step).transpose(0, 1).flatten(0, 1),
        # They are not read, but their gradient gets their dtype.
        "rows": grad.new_empty((), dtype=torch.float32).expand(count * tokens, width),
        "weight": rows.unflatten(0, (count, step)),
        "offsets": torch.arange(count + 1, device=grad.device) * tokens,
        "counts": None,
    }
    wanted = {"with_grad_rows": True, "with_grad_weight": False, "with_grad_bias": False}
    terms: Tensor = grouped_backward_op.run_with(given | wanted | PLAIN_WEIGHT)[0]
    return terms.view(count, *grad.shape[:-1], width).unbind()


def _suits_cublas(hidden: Tensor, weight: Tensor) -> bool:
    return hidden.is_cuda and hidden.dtype == weight.dtype != torch.float32


def _sum_over_tokens(
    grad: Tensor, hidden: Tensor, rows: Tensor, grad_rows: Tensor | None, grad_bias: Tensor | None
) -> None:
    """Writes the gradients of some rows of the weight and of their bias, from that of their logits."""
    if grad_rows is not None and _suits_cublas(hidden, rows):
        # cuBLAS writes in place, and a sum over tokens has no bits to keep from one batch to another.
        torch.mm(grad.reshape(-1, len(rows)).T, torch.atleast_2d(hidden).flatten(0, -2), out=grad_rows)
        grad_rows = None
    if grad_rows is None and grad_bias is None:
        return
    wanted = {"with_grad_weight": grad_rows is not None, "with_grad_bias": grad_bias is not None}
    given = {"with_grad_x": False, "grad_out_y": grad, "x": hidden, "weight": rows}
    parts = linear_backward_op.run_with(given | wanted | PLAIN_WEIGHT)[1:]
    for to, part in zip((grad_rows, grad_bias), parts, strict=True):
        if to is not None:
            to.copy_(part)


class _Slices:
    """The gradient of this rank's logits, span by span."""

    def __init__(self, arguments: dict[str, Any], transform: Transform | None) -> None:
        self.width, given_start = len(arguments["weight"]), arguments["vocab_start"]
        self.start = arguments["rank"] * self.width if given_start is None else given_start
        size = arguments["vocab_size"] or arguments["ranks"] * self.width
        self.real_rows = min(max(size - self.start, 0), self.width)
        self.arguments = arguments | {"vocab_size": size}
        self.transform, self.limits = transform, _limits(arguments, transform)
        self.step = self.limits.slice_columns

    def spans(self) -> list[slice]:
        """Runs of whole slices. What is copied goes a slice at a time: padded rows, and some gradients."""
        arguments = self.arguments
        in_place = not arguments["with_grad_weight"] or _suits_cublas(
            arguments["hidden"], arguments["weight"]
        )
        span = self.step * (self.limits.slices_in_span(arguments["targets"].numel()) if in_place else 1)
        whole = self.real_rows // self.step * self.step
        starts = [*range(0, whole, span), *range(whole, self.width, self.step)]
        return [slice(first, end) for first, end in itertools.pairwise([*starts, self.width])]

    def in_order_of_preference(self, parts: Sequence[_Item]) -> Sequence[_Item]:
        """Where only some of a token's logits on its threshold are kept, the earlier parts take them."""
        return parts if self.arguments["ties"] == _LOWEST else parts[::-1]

    def without_padding(self, weight: Tensor, columns: slice) -> Tensor:
        rows, real = weight[columns], max(self.real_rows - columns.start, 0)
        return rows if real >= len(rows) else torch.cat([rows[:real], torch.zeros_like(rows[real:])])

    def gradient(self, logits: Tensor, columns: slice) -> Tensor:
        if self.transform is None:
            return self._gradient_of_scored(logits, columns)
        # An op runs below autograd, and leaving inference mode is what turns all of it on again.
        with torch.inference_mode(False), torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            transformed = self.transform(leaf.clone())  # it may work in place
        grad = self._gradient_of_scored(transformed.detach(), columns)
        return torch.autograd.grad(transformed, leaf, grad)[0]

    def _gradient_of_scored(self, logits: Tensor, columns: slice) -> Tensor:
        own = {"logits": logits, "vocab_start": self.start + columns.start}
        results: tuple[Tensor, Tensor] = _slice_backward.run_with(self.arguments | own)
        grad, self.arguments["out_saved"] = results
        return grad
