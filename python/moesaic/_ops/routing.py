"""Choosing experts, and moving tokens to them and back."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._native import fake, ops, run
from moesaic._ops import checks as check


class DispatchPlan(NamedTuple):
    """Where each pick goes, as int32 tensors."""

    counts: Tensor
    """[E]: the picks of each expert."""
    offsets: Tensor
    """[E + 1]: each expert's first row. `offsets[1:]` feeds a grouped matmul."""
    slots: Tensor
    """Like ids: each pick's row, or -1."""
    picks: Tensor
    """[R]: each row's flat index into ids, or -1."""


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    num_groups: int = 1,
    top_groups: int | None = None,
    group_score: str = "top2",
    ids: Tensor | None = None,
    mask: Tensor | None = None,
    ties: str = "lowest",
) -> tuple[Tensor, Tensor]:
    """Picks each token's experts. Returns fp32 weights and int32 ids, both [..., top_k], best first.

    Experts rank by `score` plus `bias`, within the `top_groups` best of `num_groups` groups. The weights are
    the winners' scores without the bias, divided by their sum if `renormalize`, times `scale`. Given `ids`
    are weighed instead of selected. A token whose `mask` is zero gets ids -1 and weights 0. Differentiable in
    logits.
    """
    arguments = (
        check.tensor("logits", logits),
        check.integer("top_k", top_k),
        check.choice("score", score, check.SCORES),
        check.flag("renormalize", renormalize),
        check.number("scale", scale),
        check.optional_tensor("bias", bias),
        check.integer("num_groups", num_groups),
        check.optional_integer("top_groups", top_groups),
        check.choice("group_score", group_score, ("top2", "max")),
        check.optional_tensor("ids", ids),
        check.constant("mask", mask),
        check.choice("ties", ties, ("lowest", "highest")),
    )
    weights, picked = _Route.apply(*arguments) if check.needs_grad(logits) else run(ops.route, *arguments)
    return weights, picked


def plan_dispatch(ids: Tensor, num_experts: int, *, align: int = 1) -> DispatchPlan:
    """Sorts the picks in `ids` [..., k] by expert, then token. Experts start at multiples of `align`."""
    return DispatchPlan(
        *run(
            ops.plan_dispatch,
            check.tensor("ids", ids),
            check.integer("num_experts", num_experts),
            check.integer("align", align),
        )
    )


def dispatch(x: Tensor, plan: DispatchPlan) -> Tensor:
    """Copies each token of `x` [..., H], of any dtype, to its rows of [R, H]. Unused rows are zero."""
    arguments = (check.tensor("x", x), *_placement(plan))
    rows: Tensor = _Dispatch.apply(*arguments) if check.needs_grad(x) else run(ops.dispatch, *arguments)[0]
    return rows


def combine(rows: Tensor, weights: Tensor | None, plan: DispatchPlan) -> Tensor:
    """Adds up each token's `rows`, times its `weights` if given. Unused rows are never read."""
    arguments = (check.tensor("rows", rows), check.optional_tensor("weights", weights), *_placement(plan))
    y: Tensor = (
        _Combine.apply(*arguments) if check.needs_grad(rows, weights) else run(ops.combine, *arguments)[0]
    )
    return y


def update_bias(bias: Tensor, counts: Tensor, rate: float, *, group: dist.ProcessGroup | None = None) -> None:
    """In place: `bias += rate * sign(mean count - count)`, on integer `counts` summed over `group`."""
    check.tensor("bias", bias)
    check.tensor("counts", counts)
    rate = check.number("rate", rate)
    if group is not None:
        check.process_group("group", group)
        if counts.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"update_bias: counts must be int32 or int64, got {counts.dtype}")
        counts = counts.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(counts, group=group)
    run(ops.update_bias, bias, counts, rate)
    check.mark_written(bias)


def _placement(plan: DispatchPlan) -> tuple[Tensor, Tensor]:
    if not isinstance(plan, DispatchPlan):
        raise check.wrong_type("plan", "a DispatchPlan", plan)
    return check.tensor("plan.slots", plan.slots), check.tensor("plan.picks", plan.picks)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        weights, ids = run(ops.route, *arguments)
        ctx.save_for_backward(arguments[0], ids)
        ctx.weighing = arguments[2:5]
        ctx.mark_non_differentiable(ids)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor, _: Tensor) -> Any:
        check.refuse_double_backward("route")
        return run(ops.route_backward, grad_weights, *ctx.saved_tensors, *ctx.weighing)[0], *[None] * 11


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slots: Tensor, picks: Tensor) -> Any:
        ctx.save_for_backward(slots, picks)
        return run(ops.dispatch, x, slots, picks)[0]

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor) -> Any:
        check.refuse_double_backward("dispatch")
        return run(ops.combine, grad_rows, None, *ctx.saved_tensors)[0], None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, slots: Tensor, picks: Tensor) -> Any:
        # The rows are large, and only the weights' gradient needs them.
        ctx.for_weights = weights is not None and weights.requires_grad
        ctx.save_for_backward(rows if ctx.for_weights else None, weights, slots, picks)
        return run(ops.combine, rows, weights, slots, picks)[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        check.refuse_double_backward("combine")
        rows, weights, slots, picks = ctx.saved_tensors
        if rows is None:
            rows = grad_y.new_empty(grad_y.shape[-1]).expand(picks.shape[0], -1)
        grads = run(ops.combine_backward, grad_y, rows, weights, slots, picks, ctx.for_weights)
        return grads[0], grads[1] if ctx.for_weights else None, None, None


@fake("route")
def _(logits: Tensor, top_k: int, *_: Any) -> list[Tensor]:
    return [
        logits.new_empty((*logits.shape[:-1], top_k), dtype=dtype) for dtype in (torch.float32, torch.int32)
    ]


@fake("route_backward")
def _(grad_weights: Tensor, logits: Tensor, *_: Any) -> list[Tensor]:
    return [logits.new_empty(logits.shape)]


@fake("plan_dispatch")
def _(ids: Tensor, num_experts: int, align: int) -> list[Tensor]:
    rows = (ids.numel() + (num_experts + 1) * (align - 1)) // align * align
    return [
        ids.new_empty(shape, dtype=torch.int32)
        for shape in ((num_experts,), (num_experts + 1,), ids.shape, (rows,))
    ]


@fake("dispatch")
def _(x: Tensor, slots: Tensor, picks: Tensor) -> list[Tensor]:
    return [x.new_empty((picks.shape[0], x.shape[-1]))]


@fake("combine")
def _(rows: Tensor, weights: Tensor | None, slots: Tensor, picks: Tensor) -> list[Tensor]:
    return [rows.new_empty((*slots.shape[:-1], rows.shape[-1]))]


@fake("combine_backward")
def _(
    grad_y: Tensor, rows: Tensor, weights: Tensor | None, slots: Tensor, picks: Tensor, for_weights: bool
) -> list[Tensor]:
    return [rows.new_empty(rows.shape)] + [rows.new_empty(slots.shape, dtype=torch.float32)] * for_weights


@fake("update_bias")
def _(*_: Any) -> None:
    return None
