"""Reference routing: expert choice, dispatch and combine."""

import torch
from torch import Tensor

from moesaic._ops import DispatchPlan
from moesaic.reference._common import best_first, expert_scores, round_up, widen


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
    """Each token's `top_k` experts, best first, as (weights, ids)."""
    logits = widen(logits)
    live = None if mask is None else mask.reshape(*logits.shape[:-1], 1) != 0
    if live is not None:
        logits = torch.where(live, logits, 0.0)
    scores = expert_scores(logits, score)

    if ids is None:
        keys = scores if bias is None else scores + bias
        if bias is None and num_groups == 1:
            keys = logits
        spoiled = keys.isnan().any(-1, keepdim=True)
        if num_groups > 1:
            candidates = _experts_of_best_groups(keys, num_groups, top_groups, group_score, ties)
            ids = candidates.gather(-1, best_first(keys.gather(-1, candidates), ties)[..., :top_k])
        else:
            ids = best_first(keys, ties)[..., :top_k]
    else:
        spoiled = torch.zeros_like(ids, dtype=torch.bool)
    if live is not None:
        ids = torch.where(live, ids, -1)

    picked, index = ids >= 0, ids.long().clamp(min=0)
    if renormalize and score == "softmax":
        winners = torch.where(picked, logits.gather(-1, index), torch.finfo(logits.dtype).min)
        weights = torch.where(picked, winners.softmax(-1), 0.0)
    else:
        weights = torch.where(picked, scores.gather(-1, index), 0.0)
        if renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return torch.where(spoiled & picked, torch.nan, weights * scale), ids.int()


def _experts_of_best_groups(
    keys: Tensor, num_groups: int, top_groups: int | None, group_score: str, ties: str
) -> Tensor:
    """The experts that may win, in index order."""
    grouped = torch.unflatten(keys, -1, (num_groups, keys.shape[-1] // num_groups))
    leaders = best_first(grouped)[..., : 2 if group_score == "top2" else 1]
    groups = best_first(grouped.gather(-1, leaders).sum(-1), ties)[..., :top_groups].sort(-1).values
    size = grouped.shape[-1]
    return (groups[..., None] * size + torch.arange(size, device=keys.device)).flatten(-2)


def plan_dispatch(ids: Tensor, num_experts: int, *, align: int = 1) -> DispatchPlan:
    """The row of every pick once picks are sorted by expert, then token."""
    flat = ids.flatten().long()
    num_rows = round_up(flat.numel() + num_experts * (align - 1), align)
    # Dropped picks go to one extra expert and one extra row, both cut off at the end.
    experts = torch.where((flat >= 0) & (flat < num_experts), flat, num_experts)
    counts = flat.new_zeros(num_experts + 1).scatter_add(0, experts, torch.ones_like(flat))
    padded = round_up(counts, align)
    offsets, unpadded_offsets = padded.cumsum(0) - padded, counts.cumsum(0) - counts

    pick_index = torch.arange(flat.numel(), device=ids.device)
    sorted_position = torch.empty_like(flat).scatter(0, experts.argsort(stable=True), pick_index)
    rows = torch.where(
        experts < num_experts, sorted_position + (offsets - unpadded_offsets)[experts], num_rows
    )
    picks = flat.new_full((num_rows + 1,), -1).scatter(0, rows, pick_index)[:num_rows]
    slots = torch.where(rows < num_rows, rows, -1).view(ids.shape)
    return DispatchPlan(counts[:num_experts].int(), offsets.int(), slots.int(), picks.int())


def dispatch(x: Tensor, plan: DispatchPlan) -> Tensor:
    """One copy of a token's row for each of its picks; unused rows are zero."""
    tokens = torch.atleast_2d(x).flatten(0, -2)
    with_zero_row = torch.cat([tokens, tokens.new_zeros(1, x.shape[-1])])
    return with_zero_row[plan.picks.long() // plan.slots.shape[-1]]  # -1 floors to -1, the zero row


def dispatch_weights(weights: Tensor, plan: DispatchPlan) -> Tensor:
    """The weight of each row's pick; unused rows get zero."""
    return torch.cat([weights.flatten(), weights.new_zeros(1)])[plan.picks.long()]


def combine(rows: Tensor, weights: Tensor | None, plan: DispatchPlan) -> Tensor:
    """The weighted sum of each token's rows."""
    used = plan.slots >= 0
    terms = torch.where(used[..., None], widen(rows[plan.slots.long()]), 0.0)
    if weights is not None:
        terms = terms * torch.where(used, weights, 0.0)[..., None]
    return terms.sum(-2).to(rows.dtype)


@torch.no_grad()
def update_bias(bias: Tensor, counts: Tensor, rate: float | Tensor) -> None:
    """Moves each expert's bias by `rate` towards an even load, in place."""
    shortfall = counts.sum() - counts.long() * counts.numel()  # E * (mean - count), exact in integers
    bias += rate * shortfall.sign().to(bias.dtype)
