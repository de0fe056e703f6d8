"""Choosing experts, and moving tokens to them and back."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops import groups
from moesaic._ops.autograd import Gradient, InPlace
from moesaic._ops.op import native_op, no_results, python_op

# Far enough below zero that no other rank's count lifts a sum with it above zero.
_BAD_COUNT = -(2**48)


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


def _route_layouts(logits: Tensor, top_k: int, **_: Any) -> dict[str, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return {
        "out_weights": logits.new_empty(shape, dtype=torch.float32),
        "out_ids": logits.new_empty(shape, dtype=torch.int32),
    }


_route = native_op("route", _route_layouts)
Gradient(
    _route,
    native_op("route_backward", lambda logits, **_: {"grad_logits": logits.new_empty(logits.shape)}),
    fixed={"bias": None, "ids": None, "mask": None},
    refused=["mask"],
)


@_route.serves()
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
    return _route.call(  # type: ignore[no-any-return]
        logits=logits,
        top_k=top_k,
        score=score,
        bias=bias,
        renormalize=renormalize,
        scale=scale,
        num_groups=num_groups,
        top_groups=top_groups,
        group_score=group_score,
        ids=ids,
        mask=mask,
        ties=ties,
    )


def _plan_layouts(ids: Tensor, num_experts: int, align: int) -> dict[str, Tensor]:
    rows = (ids.numel() + (num_experts + 1) * (align - 1)) // align * align
    shapes = {"counts": (num_experts,), "offsets": (num_experts + 1,), "slots": ids.shape, "picks": (rows,)}
    return {f"out_{name}": ids.new_empty(shape, dtype=torch.int32) for name, shape in shapes.items()}


_plan_dispatch = native_op("plan_dispatch", _plan_layouts)


@_plan_dispatch.serves()
def plan_dispatch(ids: Tensor, num_experts: int, *, align: int = 1) -> DispatchPlan:
    """Sorts the picks in `ids` [..., k] by expert, then token. Experts start at multiples of `align`."""
    return DispatchPlan(*_plan_dispatch.call(ids=ids, num_experts=num_experts, align=align))


def _per_row(like: Tensor, picks: Tensor) -> Tensor:
    return like.new_empty((picks.shape[0], like.shape[-1]))


def _per_token(like: Tensor, slots: Tensor) -> Tensor:
    return like.new_empty((*slots.shape[:-1], like.shape[-1]))


def _checked(plan: DispatchPlan) -> DispatchPlan:
    if not isinstance(plan, DispatchPlan):
        raise check.wrong_type("plan", "a DispatchPlan", plan)
    return plan


_dispatch = native_op("dispatch", lambda x, slots, picks: {"out_rows": _per_row(x, picks)})
Gradient(
    _dispatch,
    native_op(
        "dispatch_backward", lambda grad_out_rows, slots, picks: {"grad_x": _per_token(grad_out_rows, slots)}
    ),
)


@_dispatch.serves(own=["plan"], fixed=["slots", "picks"])
def dispatch(x: Tensor, plan: DispatchPlan) -> Tensor:
    """Copies each token of `x` [..., H], of any dtype, to its rows of [R, H]. Unused rows are zero."""
    rows: Tensor = _dispatch.call(x=x, slots=_checked(plan).slots, picks=plan.picks)
    return rows


_dispatch_weights = native_op(
    "dispatch_weights", lambda weights, slots, picks: {"out_weights": weights.new_empty(picks.shape)}
)
Gradient(
    _dispatch_weights,
    native_op(
        "dispatch_weights_backward",
        lambda grad_out_weights, slots, picks: {"grad_weights": grad_out_weights.new_empty(slots.shape)},
    ),
)


@_dispatch_weights.serves(own=["plan"], fixed=["slots", "picks"])
def dispatch_weights(weights: Tensor, plan: DispatchPlan) -> Tensor:
    """From `weights` [..., k], the weight of each row [R], as `swiglu` takes it. Unused rows get 0."""
    row_weights: Tensor = _dispatch_weights.call(
        weights=weights, slots=_checked(plan).slots, picks=plan.picks
    )
    return row_weights


def _combine_backward_layouts(
    grad_out_y: Tensor, slots: Tensor, picks: Tensor, **_: Any
) -> dict[str, Tensor]:
    return {
        "grad_rows": _per_row(grad_out_y, picks),
        "grad_weights": slots.new_empty(slots.shape, dtype=torch.float32),
    }


_combine = native_op("combine", lambda rows, slots, **_: {"out_y": _per_token(rows, slots)})
Gradient(_combine, native_op("combine_backward", _combine_backward_layouts), only_for={"rows": "weights"})


@_combine.serves(own=["plan"], fixed=["slots", "picks"])
def combine(rows: Tensor, weights: Tensor | None, plan: DispatchPlan) -> Tensor:
    """Adds up each token's `rows`, times its `weights` if given. Unused rows are never read."""
    y: Tensor = _combine.call(rows=rows, weights=weights, slots=_checked(plan).slots, picks=plan.picks)
    return y


def _update_bias_over_ranks(counts: Tensor, group: str, **arguments: Any) -> None:
    if counts.is_floating_point() or counts.is_complex() or counts.dtype == torch.bool:
        raise ValueError(f"update_bias: counts must be integers, got {counts.dtype}")
    counts, rate = counts.long(), arguments["rate_tensor"]
    if rate is None:
        rate = counts.new_full((), arguments["rate"], dtype=torch.float64)
    elif rate.numel() != 1:
        raise ValueError(f"update_bias: rate must have one element, got shape {list(rate.shape)}")
    total = groups.agreed_sum(
        counts.where(counts >= 0, _BAD_COUNT),
        rate.detach().float().view(torch.int32),
        groups.resolve(group),
        "update_bias: all ranks of group must pass the same rate",
        _BAD_COUNT,
    )
    _update_bias.run_with(arguments | {"counts": total})


_update_bias = native_op("update_bias", no_results, neutral={"rate": 0.0})
_grouped_update_bias = python_op(
    "grouped_update_bias", "({arguments}, str group) -> ()", _update_bias_over_ranks, no_results, _update_bias
)
InPlace(_update_bias, "update_bias")
InPlace(_grouped_update_bias, "update_bias")


@_grouped_update_bias.serves()
def update_bias(
    bias: Tensor, counts: Tensor, rate: float | Tensor, *, group: dist.ProcessGroup | None = None
) -> None:
    """In place, in fp32: `bias += rate * sign(mean count - count)`, on `counts` summed over `group`."""
    if rate is None:
        raise check.wrong_type("rate", "a number", rate)
    if group is None:
        _update_bias.call(bias=bias, counts=counts, rate=rate)
    else:
        _grouped_update_bias.call(bias=bias, counts=counts, rate=rate, group=groups.name_of(group))
