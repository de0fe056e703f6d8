"""Exact attention on CUDA, from PyTorch's variable-length FlashAttention.

That kernel counts its tiles of keys from the start of a sequence. Unless it splits the keys between blocks, a
query's bits therefore depend on its own keys alone. Tensors here are [B, heads, tokens, width].
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic._ops.spans import Sequences, Spans

_MAX_WIDTH = 256
_MAX_CUDNN_WIDTH = 128
_MAX_SEQUENCES = 65535  # They are the second dimension of the kernel's grid.

_aten = torch.ops.aten
_TAKES_SPLITS = any(
    each.name == "num_splits" for each in _aten._flash_attention_forward.default._schema.arguments
)


def attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    value_width = v.shape[-1]
    width = -(-max(q.shape[-1], value_width) // 8) * 8  # The kernel takes one width, in whole vectors.
    _check_supported(q, width)
    y = _attend(_widened(q, width), _widened(k, width), _widened(v, width), spans, scale)
    return y if width == value_width else y[..., :value_width]


def _widened(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else functional.pad(x, (0, width - x.shape[-1]))


def _attend(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in (q, k, v))
    is_step = q.shape[2] == 1 and not needs_grad
    count = len(k) * k.shape[1] if is_step else spans.sequences(q.device).count
    if count > _MAX_SEQUENCES and len(q) > 1:
        halves = zip(q.chunk(2), k.chunk(2), v.chunk(2), spans.bounds.chunk(2), strict=True)
        return torch.cat([_attend(q, k, v, Spans(bounds, spans.keys), scale) for q, k, v, bounds in halves])
    if is_step:
        return _decode(q, k, v, spans, scale)
    k, v = (each[:, :, : spans.keys] for each in (k, v))
    y: Tensor = _Prefill.apply(*map(_by_token, (q, k, v)), spans.sequences(q.device), len(q), scale)
    return y.view(len(q), -1, *y.shape[1:])


def _by_token(x: Tensor) -> Tensor:
    """[B * tokens, heads, width], which is how a projection's result lies in memory."""
    return x.transpose(1, 2).flatten(0, 1).contiguous()


def _unsplit(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. Before it had `num_splits`, PyTorch split for single queries only."""
    y, log_sums, *_ = _aten._flash_attention_forward.default(
        q,
        k,
        v,
        sequences.query_offsets,
        sequences.key_offsets,
        max(sequences.max_queries, 2),
        sequences.max_keys,
        dropout_p=0.0,
        is_causal=is_causal,
        return_debug_mask=False,
        scale=scale,
        seqused_k=sequences.key_counts,
        **({"num_splits": 1} if _TAKES_SPLITS else {}),
    )
    return y, log_sums


def _decode(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """A key head is a sequence, whose queries are the heads of its group. The cache is read in place."""
    batch, key_heads, capacity, width = k.shape
    sequences = spans.key_heads(key_heads, q.shape[1] // key_heads, capacity, q.device)
    q, k, v = (each.contiguous().view(-1, 1, width) for each in (q, k, v))
    y, _ = _unsplit(q, k, v, sequences, False, scale)
    return y.view(batch, 1, -1, width)


class _Prefill(torch.autograd.Function):
    """On tensors that are `_by_token`. Only the forward pass needs equal bits."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, batch: int, scale: float
    ) -> Tensor:
        y, log_sums = _unsplit(q, k, v, sequences, True, scale)
        ctx.save_for_backward(q, k, v, y, log_sums)
        ctx.sequences, ctx.batch, ctx.scale = sequences, batch, scale
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        *saved, log_sums = ctx.saved_tensors
        heads, sequences = [grad_y.contiguous(), *saved], ctx.sequences
        rows = [each.unflatten(0, (ctx.batch, -1)).transpose(1, 2) for each in heads]
        if sequences.are_whole_rows and _suits_cudnn(*rows[1:4]):
            grads = _cudnn_gradients(rows, log_sums, ctx.scale)
        else:
            grads = _flash_gradients(heads, log_sums, sequences, ctx.scale)
        return *grads, None, None, None


def _suits_cudnn(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """From Hopper on, cuDNN's backward takes half the time."""
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, True, q.shape[1] != k.shape[1])
    return (
        q.shape[-1] <= _MAX_CUDNN_WIDTH
        and torch.cuda.get_device_capability(q.device) >= (9, 0)
        and torch.backends.cuda.can_use_cudnn_attention(call)
    )


def _cudnn_gradients(rows: list[Tensor], log_sums: Tensor, scale: float) -> list[Tensor]:
    """`rows` are grad_y, q, k, v and y."""
    batch, heads, length, _ = rows[0].shape
    log_sums = log_sums.view(heads, batch, length, 1).transpose(0, 1).contiguous()
    no_seed = log_sums.new_empty((), dtype=torch.int64)
    grads = _aten._scaled_dot_product_cudnn_attention_backward(
        *rows, log_sums, no_seed, no_seed, None, None, None, length, length, 0.0, True, scale=scale
    )
    return [_by_token(each) for each in grads]


def _flash_gradients(
    heads: list[Tensor], log_sums: Tensor, sequences: Sequences, scale: float
) -> list[Tensor]:
    """`heads` are grad_y, q, k, v and y. The kernel takes no counts of keys, so padding is left out first."""
    grads = [torch.zeros_like(each) for each in heads[1:4]]
    queries, keys, packed = sequences.without_padding
    if packed.count == 0:
        return grads
    tokens = (queries, queries, keys, keys, queries)
    no_seed = log_sums.new_empty(2, dtype=torch.uint64)
    parts = _aten._flash_attention_backward(
        *(each.index_select(0, index) for each, index in zip(heads, tokens, strict=True)),
        log_sums.index_select(1, queries),
        packed.query_offsets,
        packed.key_offsets,
        packed.max_queries,
        packed.max_keys,
        0.0,
        True,
        no_seed,
        no_seed,
        scale=scale,
    )
    grads[0].index_copy_(0, queries, parts[0])
    for grad, part in zip(grads[1:], parts[1:], strict=True):
        grad.index_add_(0, keys, part)
    return grads


def _check_supported(q: Tensor, width: int) -> None:
    if q.dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"exact attention on CUDA needs 16-bit weights or autocast, got {q.dtype}")
    if width > _MAX_WIDTH:
        raise ValueError(f"exact attention on CUDA takes head sizes up to {_MAX_WIDTH}, got {width}")
    if other := torch.nn.attention.current_flash_attention_impl():
        raise ValueError(f"exact attention needs PyTorch's own FlashAttention, but {other} is activated")
    if not _decodes_as_it_prefills(q.device, q.dtype, width):
        raise ValueError(
            f"exact attention cannot run on the {torch.cuda.get_device_name(q.device)} at a head size of "
            f"{width}: there, PyTorch's FlashAttention gives other bits in decoding than in a prefill"
        )


@functools.cache
@torch.no_grad()
def _decodes_as_it_prefills(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """On some cards, such as sm_86 and sm_89, causal calls have other tiles than the rest."""
    length, generator = 700, torch.Generator(device).manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, length, width, generator=generator, device=device, dtype=dtype)
        for heads in (4, 1, 1)
    )
    bounds = functional.pad(torch.arange(1, length + 1, device=device)[:, None], (1, 0))
    whole = _attend(q, k, v, Spans(bounds[None], length), width**-0.5)
    some = slice(None, None, 99)
    queries = q[:, :, some].transpose(0, 2)
    k, v = (each.expand(len(queries), -1, -1, -1) for each in (k, v))
    steps = _attend(queries, k, v, Spans(bounds[some, None], length), width**-0.5)
    return torch.equal(steps[:, 0], whole[0, some])
