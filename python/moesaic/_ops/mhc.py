"""Manifold-constrained hyper-connections. A residual is [..., n, H]: n streams of the hidden size."""

from typing import Any

import torch
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op


def _layouts(residual: Tensor, fn: Tensor | None = None, **_: Any) -> dict[str, Tensor]:
    """The results of all the forward ops, of which each takes its own."""
    *tokens, n, hidden = residual.shape
    floats = {"post": (n, 1), "comb": (n, n), "pre": (n,), "saved": (0 if fn is None else fn.shape[0] + 1,)}
    return {
        "out_residual": residual.new_empty(residual.shape),
        "out_layer_input": residual.new_empty((*tokens, hidden)),
        **{
            f"out_{name}": residual.new_empty((*tokens, *shape), dtype=torch.float32)
            for name, shape in floats.items()
        },
    }


def _backward_layouts(**arguments: Any) -> dict[str, Tensor]:
    return {
        f"grad_{name}": value.new_empty(
            value.shape, dtype=None if name in ("residual", "x") else torch.float32
        )
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }


_pre = native_op("mhc_pre", _layouts)
_post = native_op("mhc_post", _layouts)
_post_pre = native_op("mhc_post_pre", _layouts)
_head = native_op("mhc_head", _layouts)
_post_collapse = native_op("mhc_post_collapse", _layouts)
_coefficients = native_op("mhc_coefficients", _layouts)
_pre_backward = native_op("mhc_pre_backward", _backward_layouts)
Gradient(_pre, _pre_backward, fixed={"grad_out_residual": None})
Gradient(_post, native_op("mhc_post_backward", _backward_layouts))
Gradient(_post_pre, native_op("mhc_post_pre_backward", _backward_layouts))
Gradient(
    _head, _pre_backward, fixed={f"grad_out_{name}": None for name in ("post", "comb", "pre", "residual")}
)
Gradient(_post_collapse, native_op("mhc_post_collapse_backward", _backward_layouts))
Gradient(_coefficients, _pre_backward, fixed={"grad_out_layer_input": None, "grad_out_residual": None})


@_pre.serves(own=["return_pre"])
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
    return_pre = check.flag("return_pre", return_pre)
    layer_input, post, comb, own_pre, _ = _pre.call(
        residual=residual,
        fn=fn,
        scale=scale,
        base=base,
        norm_weight=norm_weight,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        sinkhorn_iters=sinkhorn_iters,
        pre=pre,
        with_out_pre=return_pre,
        with_out_saved=False,
    )
    return (layer_input, post, comb, own_pre) if return_pre else (layer_input, post, comb)


@_post.serves()
def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """The next residual: stream j is `post[j] * x + sum over i of comb[i, j] * residual[i]`."""
    result: Tensor = _post.call(x=_widened(x, residual), post=post, comb=comb, residual=residual)
    return result


@_post_pre.serves(own=["return_pre"])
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
    return_pre = check.flag("return_pre", return_pre)
    *results, own_pre, _ = _post_pre.call(
        x=_widened(x, residual),
        post=post,
        comb=comb,
        residual=residual,
        fn=fn,
        scale=scale,
        base=base,
        norm_weight=norm_weight,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        sinkhorn_iters=sinkhorn_iters,
        pre=pre,
        with_out_pre=return_pre,
        with_out_saved=False,
    )
    return (*results, own_pre) if return_pre else tuple(results)


@_post_collapse.serves()
def mhc_post_collapse(
    x: Tensor,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    pre: Tensor,
    *,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """`mhc_post`, and its result collapsed with the weights `pre` [..., n]. Returns (residual, layer_input).

    In the shifted form this is all that the next sublayer waits for; `mhc_coefficients` can run beside it.
    """
    results: tuple[Tensor, Tensor] = _post_collapse.call(
        x=_widened(x, residual),
        post=post,
        comb=comb,
        residual=residual,
        pre=pre,
        norm_weight=norm_weight,
        norm_eps=norm_eps,
    )
    return results


@_coefficients.serves(fixed=["norm_weight", "norm_eps", "pre"])
def mhc_coefficients(
    residual: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    rms_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    sinkhorn_iters: int = 20,
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of `mhc_pre`, bit for bit, without its layer input. Returns (pre, post, comb)."""
    pre, post, comb, _ = _coefficients.call(
        residual=residual,
        fn=fn,
        scale=scale,
        base=base,
        norm_weight=None,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=0.0,
        sinkhorn_iters=sinkhorn_iters,
        pre=None,
        with_out_saved=False,
    )
    return pre, post, comb


@_head.serves(fixed=["sinkhorn_iters", "pre"])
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
    hidden: Tensor = _head.call(
        residual=residual,
        fn=fn,
        scale=scale,
        base=base,
        norm_weight=norm_weight,
        rms_eps=rms_eps,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        sinkhorn_iters=1,
        pre=None,
        with_out_saved=False,
    )[0]
    return hidden


def _widened(x: Tensor, residual: Tensor) -> Tensor:
    """Under autocast a sublayer returns 16 bits to a float32 residual. Widening loses nothing."""
    if getattr(residual, "dtype", None) is torch.float32 and check.tensor("x", x).dtype in (
        torch.bfloat16,
        torch.float16,
    ):
        return x.float()
    return x
