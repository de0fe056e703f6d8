"""Router losses over one layer or many."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._native import fake, ops, run
from moesaic._ops import checks as check

_SCOPES = ("pooled", "layer", "sequence")


def balance_loss(
    logits: Tensor | Sequence[Tensor],
    top_k: int,
    *,
    mask: Tensor | None = None,
    score: str = "softmax",
    scope: str = "pooled",
    group: dist.ProcessGroup | None = None,
    share: bool = False,
) -> Tensor:
    """The balance loss, an fp32 scalar: E * sum over experts of (share of picks) * (mean probability).

    `logits` is one tensor [..., E] or one per layer. Perfect balance gives `top_k`. `scope` says over which
    rows the shares are taken: all layers' ("pooled"), each "layer", or each "sequence" of each layer. `mask`
    weighs the tokens. The ranks of `group` hold different tokens; each gets the whole loss, or with `share`
    its part.
    """
    top_k = check.integer("top_k", top_k)
    return _loss(
        logits,
        top_k,
        mask,
        check.choice("score", score, check.SCORES),
        check.choice("scope", scope, _SCOPES),
        group,
        share,
    )


def z_loss(
    logits: Tensor | Sequence[Tensor],
    *,
    mask: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    share: bool = False,
) -> Tensor:
    """The mean of logsumexp squared over all live rows. The arguments are those of `balance_loss`."""
    return _loss(logits, None, mask, 0, 0, group, share)


def _loss(
    logits: Any, top_k: int | None, mask: Tensor | None, score: int, scope: int, group: Any, share: bool
) -> Tensor:
    layers = [
        check.tensor("logits", layer) for layer in (logits if isinstance(logits, (list, tuple)) else [logits])
    ]
    if not layers:
        raise ValueError("logits must hold at least one layer, got none")
    group = None if group is None else check.process_group("group", group)
    arguments = (top_k, check.constant("mask", mask), score, scope, group, check.flag("share", share))
    loss: Tensor = (
        _Loss.apply(*arguments, *layers) if check.needs_grad(*layers) else _forward(layers, *arguments)[0]
    )
    return loss


def _forward(
    layers: list[Tensor],
    top_k: int | None,
    mask: Tensor | None,
    score: int,
    scope: int,
    group: Any,
    share: bool,
) -> Any:
    """Returns the loss, and the coefficients that its backward pass needs."""
    if group is None:
        return run(ops.loss, layers, top_k, mask, score, scope)
    (own,) = run(ops.loss_statistics, layers, top_k, mask, score, scope)
    total = own.clone() if share else own
    dist.all_reduce(total, group=group)
    return run(ops.finish_loss, total, own if share else None)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        top_k: int | None,
        mask: Tensor | None,
        score: int,
        scope: int,
        group: Any,
        share: bool,
        *layers: Tensor,
    ) -> Any:
        loss, coefficients = _forward(list(layers), top_k, mask, score, scope, group, share)
        ctx.save_for_backward(mask, coefficients, *layers)
        ctx.modes = top_k, score, scope
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Any:
        top_k, score, scope = ctx.modes
        check.refuse_double_backward("z_loss" if top_k is None else "balance_loss")
        mask, coefficients, *layers = ctx.saved_tensors
        (grads,) = run(ops.loss_backward, layers, top_k, mask, score, scope, grad_loss, coefficients)
        return *[None] * 6, *_split_like(grads, layers)


def _split_like(rows: Tensor, layers: list[Tensor]) -> Sequence[Tensor]:
    shape = layers[0].shape
    if all(layer.shape == shape for layer in layers):  # one call instead of one a layer
        return rows.view(len(layers), *shape).unbind()
    parts = rows.split([layer.numel() // shape[-1] for layer in layers])
    return [part.view(layer.shape) for part, layer in zip(parts, layers, strict=True)]


@fake("loss_statistics")
def _statistics(
    layers: list[Tensor], top_k: int | None, mask: Tensor | None, score: int, scope: int
) -> list[Tensor]:
    first = layers[0]
    segments = 1 if _SCOPES[scope] == "pooled" else len(layers)
    if _SCOPES[scope] == "sequence":
        by_mask = mask is not None and (mask.dim() >= 2 or first.dim() < 3)
        for size in mask.shape[:-1] if mask is not None and by_mask else first.shape[:-2]:
            segments *= size
    return [first.new_empty((segments, 2 if top_k is None else 2 * first.shape[-1] + 1), dtype=torch.float64)]


@fake("finish_loss")
def _finish(total: Tensor, own: Tensor | None) -> list[Tensor]:
    return [
        total.new_empty(shape, dtype=torch.float32) for shape in ((), (total.shape[0], total.shape[1] // 2))
    ]


@fake("loss")
def _(*arguments: Any) -> list[Tensor]:
    return _finish(_statistics(*arguments)[0], None)


@fake("loss_backward")
def _(layers: list[Tensor], *_: Any) -> list[Tensor]:
    rows = sum(layer.flatten(0, -2).shape[0] if layer.dim() > 1 else 1 for layer in layers)
    return [layers[0].new_empty((rows, layers[0].shape[-1]))]
