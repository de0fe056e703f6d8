"""Exact mode's attention. Only its forward pass needs equal bits, so backward is PyTorch's."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic._ops.autograd import Gradient
from moesaic._ops.gemm import autocast
from moesaic._ops.op import native_op, python_op


def _layouts(q: Tensor, v: Tensor, **_: Any) -> dict[str, Tensor]:
    rows = q.transpose(1, 2).shape[:-1]
    return {"out_y": q.new_empty((*rows, v.shape[-1])), "out_saved": q.new_empty(rows, dtype=torch.float32)}


def _sequences(spans: Tensor) -> Iterator[tuple[int, slice, slice]]:
    """The row, the queries and the keys of each sequence. Padding is left out."""
    for row, queries in enumerate(spans.tolist()):
        first = 0
        for begin, run in itertools.groupby(queries, lambda span: span[0] if span[1] > span[0] else None):
            ends = [end for _, end in run]
            if begin is not None:
                yield row, slice(first, first + len(ends)), slice(begin, max(ends))
            first += len(ends)


def _sequence_gradients(heads: list[Tensor], log_sums: Tensor, lengths: Tensor, scale: float) -> list[Tensor]:
    """`heads` are grad_y, q, k, v and y as [heads, tokens, width]. Each query sees `lengths` keys."""
    # PyTorch wants one width. In 16 bits it would also round the scores' gradients.
    width = max(each.shape[-1] for each in heads)
    padded = [functional.pad(each.float(), (0, width - each.shape[-1]))[None].contiguous() for each in heads]
    keys = torch.arange(heads[2].shape[1])
    is_square = torch.equal(lengths, keys + 1)
    mask = None if is_square else torch.where(keys < lengths[:, None], 0, -torch.inf).float()
    grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *padded, log_sums[None], 0.0, is_square, attn_mask=mask, scale=scale
    )
    return [grad[0, :, :, : each.shape[-1]] for grad, each in zip(grads, heads[1:4], strict=True)]


def _backward(
    grad_out_y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spans: Tensor,
    scale: float,
    out_y: Tensor,
    out_saved: Tensor,
) -> tuple[Tensor, ...]:
    grads = tuple(each.new_zeros(each.shape) for each in (q, k, v))
    for row, queries, keys in _sequences(spans):
        grad_y, y, log_sums = (each[row, queries].transpose(0, 1) for each in (grad_out_y, out_y, out_saved))
        heads = [grad_y, q[row, :, queries], k[row, :, keys], v[row, :, keys], y]
        parts = _sequence_gradients(heads, log_sums, spans[row, queries, 1] - keys.start, scale)
        for grad, tokens, part in zip(grads, (queries, keys, keys), parts, strict=True):
            grad[row, :, tokens] += part
    return grads


_attention = native_op("attention", _layouts)
Gradient(
    _attention,
    python_op(
        "attention_backward",
        "(Tensor grad_out_y, Tensor q, Tensor k, Tensor v, Tensor spans, float scale, Tensor out_y, "
        "Tensor out_saved) -> (Tensor grad_q, Tensor grad_k, Tensor grad_v)",
        _backward,
        lambda **given: {f"grad_{name}": given[name].new_empty(given[name].shape) for name in "qkv"},
    ),
)


def attention(q: Tensor, k: Tensor, v: Tensor, spans: Tensor, scale: float) -> Tensor:
    """Attention in which a query's bits depend only on the keys and values that it sees.

    The inputs are [B, heads, tokens, width], and the result is [B, queries, heads, width]. `spans`,
    [B, queries, 2], has each query's first key and the one after its last. An empty span gives zeros.
    """
    y: Tensor = _attention.call(
        q=autocast(q), k=autocast(k), v=autocast(v), spans=spans, scale=scale, with_out_saved=False
    )[0]
    return y
