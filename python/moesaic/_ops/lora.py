"""LoRA adapters beside a dense or a grouped product.

An adapter's arithmetic is negligible. Its cost is that of passing over the product's input and output.
On CUDA, one kernel multiplies by the second factor and adds the result. Backward, it does the same with the
first factor, for the input's gradient.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moesaic import _ops
from moesaic._ops.branches import side_by_side
from moesaic._ops.gemm import PLAIN_WEIGHT, autocast, grouped_backward_op
from moesaic._ops.op import native_op


class Adapter(NamedTuple):
    """The factors have the dtype of the product's input. With offsets, they have a leading [E]."""

    a: Tensor
    """[rank, K]"""
    b: Tensor
    """[N, rank]"""
    scale: float


def with_adapters(
    product: Callable[[Tensor], Tensor], x: Tensor, adapters: Sequence[Adapter], offsets: Tensor | None = None
) -> Tensor:
    """`product(x)`, to which each adapter in turn adds `linear(linear(x, a), b) * scale`, with those bits."""
    x = autocast(x)
    if not adapters:
        return product(x)
    if x.requires_grad:
        x, thins = _first_factors_with_gradient(x, adapters, offsets)
        y = product(x)
    else:
        firsts = (partial(_thin_product, x, each.a, offsets) for each in adapters)
        y, *thins = side_by_side(partial(product, x), *firsts)
    for thin, (_, b, scale) in zip(thins, adapters, strict=True):
        if _fuses(y, b):
            y = _SecondFactor.apply(y, thin, b, offsets, scale)
        else:
            y = y + _thin_product(thin, b, offsets) * scale
    return y


def _first_factors_with_gradient(
    x: Tensor, adapters: Sequence[Adapter], offsets: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    thins = []
    for a, _, _ in adapters:
        if _fuses(x, a.mT):
            x, thin = _FirstFactor.apply(x, a, offsets)
        else:
            thin = _thin_product(x, a, offsets)
        thins.append(thin)
    return x, thins


def _thin_product(x: Tensor, factor: Tensor, offsets: Tensor | None) -> Tensor:
    return _ops.linear(x, factor) if offsets is None else _ops.grouped_linear(x, factor, offsets)


def _fuses(base: Tensor, factor: Tensor) -> bool:
    """A compiler fuses the sums by itself."""
    is_narrow = base.is_cuda and base.dtype == factor.dtype != torch.float32
    return (
        is_narrow and factor.shape[-1] % 8 == factor.shape[-2] % 8 == 0 and not torch.compiler.is_compiling()
    )


_add_low_rank_op = native_op("add_low_rank", lambda base, **_: {"out_y": base.new_empty(base.shape)})


def _add_low_rank(base: Tensor, thin: Tensor, factor: Tensor, offsets: Tensor | None, scale: float) -> Tensor:
    factors = (factor[None] if offsets is None else factor).contiguous()
    y: Tensor = _add_low_rank_op.call(base=base, thin=thin, factor=factors, offsets=offsets, scale=scale)
    return y


def _product_gradients(
    grad_y: Tensor, x: Tensor, factor: Tensor, offsets: Tensor | None, needs_x: bool, needs_factor: bool
) -> tuple[Tensor | None, Tensor | None]:
    if offsets is None:
        grad_factor = grad_y.reshape(-1, len(factor)).T @ x.reshape(-1, x.shape[-1]) if needs_factor else None
        return grad_y @ factor if needs_x else None, grad_factor
    given = {"grad_out_y": grad_y, "rows": x, "weight": factor, "offsets": offsets, "counts": None}
    wanted = {"with_grad_rows": needs_x, "with_grad_weight": needs_factor, "with_grad_bias": False}
    grads = grouped_backward_op.run_with(given | wanted | PLAIN_WEIGHT)
    return grads[0], grads[1]


class _FirstFactor(torch.autograd.Function):
    """Also returns x, for the base product, so that x's two gradients meet here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a, offsets)
        return x, _thin_product(x, a, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor, grad_thin: Tensor) -> tuple[Tensor | None, ...]:
        x, a, offsets = ctx.saved_tensors
        _, grad_a = _product_gradients(grad_thin, x, a, offsets, False, ctx.needs_input_grad[1])
        return _add_low_rank(grad_x, grad_thin, a.mT, offsets, 1.0), grad_a, None


class _SecondFactor(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, base: Tensor, thin: Tensor, b: Tensor, offsets: Tensor | None, scale: float
    ) -> Tensor:
        ctx.save_for_backward(thin, b, offsets)
        ctx.scale = scale
        return _add_low_rank(base, thin, b, offsets, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        thin, b, offsets = ctx.saved_tensors
        _, needs_thin, needs_b, *_ = ctx.needs_input_grad
        grads = _product_gradients(grad_y, thin, b, offsets, needs_thin, needs_b)
        return grad_y, *(None if each is None else each.mul_(ctx.scale) for each in grads), None, None
