"""Exact mode's attention and RoPE. Only the forward pass needs equal bits, so backward may be PyTorch's."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic._ops import flash
from moesaic._ops.autograd import Gradient
from moesaic._ops.gemm import autocast
from moesaic._ops.op import native_op, python_op
from moesaic._ops.spans import Spans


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


def attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """Attention in which a query's bits depend only on the keys and values that it sees.

    The inputs are [B, heads, tokens, width], and the result is [B, queries, heads, width]. An empty span
    gives zeros.
    """
    q, k, v = autocast(q), autocast(k), autocast(v)
    if spans.bounds.shape != (len(q), q.shape[2], 2) or spans.keys > k.shape[2]:
        raise ValueError(
            f"attention: spans must have shape {[len(q), q.shape[2], 2]} and at most {k.shape[2]} keys, "
            f"got {list(spans.bounds.shape)} and {spans.keys}"
        )
    if q.is_cuda:
        return flash.attention(q, k, v, spans, scale)
    y: Tensor = _attention.call(q=q, k=k, v=v, spans=spans.bounds.cpu(), scale=scale, with_out_saved=False)[0]
    return y


_rope = native_op("rope", lambda q, k, **_: {"out_q": q.new_empty(q.shape), "out_k": k.new_empty(k.shape)})
Gradient(
    _rope,
    native_op(
        "rope_backward",
        lambda grad_out_q, grad_out_k, **_: {
            "grad_q": grad_out_q.new_empty(grad_out_q.shape),
            "grad_k": grad_out_k.new_empty(grad_out_k.shape),
        },
    ),
    refused=["cos", "sin"],
)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q and k [B, tokens, heads, width], with one rounding.

    `cos` and `sin` broadcast to [B, tokens, width].
    """
    dtype = q.dtype if cos.dtype == q.dtype else torch.float32
    cos, sin = (each.to(dtype).expand(*q.shape[:2], -1) for each in (cos, sin))
    rotated: tuple[Tensor, Tensor] = _rope.call(q=q, k=k.to(q.dtype), cos=cos, sin=sin)
    return rotated
