"""Manifold-constrained hyper-connections. A residual is [..., n, H]: n streams of the hidden size."""

from typing import Any

import torch
from torch import Tensor

from moesaic._native import fake, ops, run
from moesaic._ops import checks as check

# The raw ops start with these: residual, fn, scale, base, norm_weight, pre, then four numbers.
_TENSORS = 6
_INPUTS = 10
# The backward ops take the gradients of layer_input, post, comb, pre and the residual.
_INCOMING = 5


def mhc_pre(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    pre: Tensor | None = None,
    return_pre: bool = False,
) -> tuple[Tensor, ...]:
    """Collapses the streams into a sublayer's input. Returns (layer_input, post, comb), for `mhc_post`.

    `fn` is [2n + n*n, n*H], `scale` [3] and `base` [2n + n*n]. `norm_weight` adds an RMSNorm on the layer
    input. In the shifted form, `pre` [..., n] does the collapsing, and `return_pre` appends this call's own
    weights.
    """
    inputs = _inputs(residual, fn, scale, base, norm_weight, pre, rms_eps, hc_eps, sinkhorn_iters, norm_eps)
    check.flag("return_pre", return_pre)
    if check.needs_grad(*inputs[:_TENSORS]):
        return tuple(_Pre.apply(*inputs, return_pre))
    return tuple(run(ops.mhc_pre, *inputs, return_pre, False))


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next residual: stream j is `post[j] * x + sum over i of comb[i, j] * residual[i]`."""
    inputs = (check.tensor("residual", residual), *_update(x, residual, post, comb))
    result: Tensor = _Post.apply(*inputs) if check.needs_grad(*inputs) else run(ops.mhc_post, *inputs)[0]
    return result


def mhc_post_pre(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    pre: Tensor | None = None,
    return_pre: bool = False,
) -> tuple[Tensor, ...]:
    """`mhc_post` then `mhc_pre`, bit for bit, in one pass. Returns (residual, layer_input, post, comb)."""
    inputs = _inputs(residual, fn, scale, base, norm_weight, pre, rms_eps, hc_eps, sinkhorn_iters, norm_eps)
    update = _update(x, residual, post, comb)
    check.flag("return_pre", return_pre)
    if check.needs_grad(*inputs[:_TENSORS], *update):
        return tuple(_PostPre.apply(*inputs, return_pre, *update))
    return tuple(run(ops.mhc_post_pre, *inputs, return_pre, False, *update))


def mhc_head(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """Collapses the streams after the last layer. `fn` is [n, n*H], `scale` [1] and `base` [n]."""
    inputs = _inputs(residual, fn, scale, base, norm_weight, None, rms_eps, hc_eps, 1, norm_eps)
    hidden: Tensor = (
        _Head.apply(*inputs) if check.needs_grad(*inputs[:_TENSORS]) else run(ops.mhc_head, *inputs, False)[0]
    )
    return hidden


def _inputs(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    norm_weight: Tensor | None,
    pre: Tensor | None,
    rms_eps: float,
    hc_eps: float,
    sinkhorn_iters: int,
    norm_eps: float,
) -> tuple[Any, ...]:
    return (
        check.tensor("residual", residual),
        check.tensor("fn", fn),
        check.tensor("scale", scale),
        check.tensor("base", base),
        check.optional_tensor("norm_weight", norm_weight),
        check.optional_tensor("pre", pre),
        check.number("rms_eps", rms_eps),
        check.number("hc_eps", hc_eps),
        check.integer("sinkhorn_iters", sinkhorn_iters),
        check.number("norm_eps", norm_eps),
    )


def _update(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Under autocast a sublayer returns 16 bits to a float32 residual. Widening loses nothing.
    if check.tensor("x", x).dtype in (torch.bfloat16, torch.float16) and residual.dtype == torch.float32:
        x = x.float()
    return x, check.tensor("post", post), check.tensor("comb", comb)


def _spread(ctx: Any, tensors: Any, grads: list[Tensor]) -> list[Tensor | None]:
    """Takes from `grads` one entry for each of the raw ops' common inputs."""
    return [None if tensor is None else grads.pop(0) for tensor in tensors] + [None] * len(ctx.numbers)


def _pre_gradients(ctx: Any, *incoming: Tensor) -> list[Tensor | None]:
    saved, *tensors = ctx.saved_tensors
    absent = [None] * (_INCOMING - len(incoming))
    grads = run(ops.mhc_pre_backward, *tensors, *ctx.numbers, saved, *incoming, *absent)
    return _spread(ctx, tensors, list(grads))


class _Pre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        *outputs, saved = run(ops.mhc_pre, *inputs, True)
        ctx.save_for_backward(saved, *inputs[:_TENSORS])
        ctx.numbers = inputs[_TENSORS:_INPUTS]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        check.refuse_double_backward("mhc_pre")
        return *_pre_gradients(ctx, *grads), None


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        hidden, saved = run(ops.mhc_head, *inputs, True)
        ctx.save_for_backward(saved, *inputs[:_TENSORS])
        ctx.numbers = inputs[_TENSORS:]
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check.refuse_double_backward("mhc_head")
        return tuple(_pre_gradients(ctx, grad))


class _Post(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Any:
        ctx.save_for_backward(*inputs)
        return run(ops.mhc_post, *inputs)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        check.refuse_double_backward("mhc_post")
        return tuple(run(ops.mhc_post_backward, *ctx.saved_tensors, grad))


class _PostPre(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        update = inputs[_INPUTS + 1 :]
        *outputs, saved = run(ops.mhc_post_pre, *inputs[: _INPUTS + 1], True, *update)
        ctx.save_for_backward(saved, outputs[0], *update, *inputs[:_TENSORS])
        ctx.numbers = inputs[_TENSORS:_INPUTS]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad_residual: Tensor, *grads: Tensor) -> Any:
        check.refuse_double_backward("mhc_post_pre")
        saved, new_residual, x, post, comb, *tensors = ctx.saved_tensors
        incoming = (*grads[:3], grads[3] if len(grads) > 3 else None, grad_residual)
        *common, grad_x, grad_post, grad_comb = run(
            ops.mhc_post_pre_backward, *tensors, *ctx.numbers, saved, *incoming, x, post, comb, new_residual
        )
        return *_spread(ctx, tensors, list(common)), None, grad_x, grad_post, grad_comb


def _floats(like: Tensor, *shapes: Any) -> list[Tensor]:
    return [like.new_empty(shape, dtype=torch.float32) for shape in shapes]


@fake("mhc_head")
def _head(residual: Tensor, fn: Tensor, *options: Any) -> list[Tensor]:
    *tokens, _, hidden = residual.shape
    return [
        residual.new_empty((*tokens, hidden)),
        *_floats(residual, (*tokens, fn.shape[0] + 1)) * options[-1],
    ]


@fake("mhc_pre")
def _pre(residual: Tensor, *options: Any) -> list[Tensor]:
    *tokens, n, _ = residual.shape
    layer_input, *saved = _head(residual, *options)
    pre = _floats(residual, (*tokens, n)) * options[-2]
    return [layer_input, *_floats(residual, (*tokens, n, 1), (*tokens, n, n)), *pre, *saved]


@fake("mhc_post_pre")
def _(residual: Tensor, *options: Any) -> list[Tensor]:
    return [residual.new_empty(residual.shape), *_pre(residual, *options[:-3])]


@fake("mhc_post")
def _(residual: Tensor, *_: Any) -> list[Tensor]:
    return [residual.new_empty(residual.shape)]


@fake("mhc_pre_backward")
def _pre_backward(residual: Tensor, *others: Any) -> list[Tensor]:
    shapes = [tensor.shape for tensor in others[: _TENSORS - 1] if tensor is not None]
    return [residual.new_empty(residual.shape), *_floats(residual, *shapes)]


@fake("mhc_post_backward")
def _post_backward(residual: Tensor, x: Tensor, post: Tensor, comb: Tensor, grad: Tensor) -> list[Tensor]:
    return [
        residual.new_empty(residual.shape),
        x.new_empty(x.shape),
        *_floats(residual, post.shape, comb.shape),
    ]


@fake("mhc_post_pre_backward")
def _(residual: Tensor, *others: Any) -> list[Tensor]:
    return _pre_backward(residual, *others) + _post_backward(residual, *others[-4:])[1:]
