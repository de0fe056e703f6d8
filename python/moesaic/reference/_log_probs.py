"""Reference filtered log-probabilities and sampling, by a stable sort of each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moesaic.reference._common import best_first, widen
from moesaic.reference._experts import linear


def log_probs(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
) -> Tensor:
    """Each target's log-probability under the filtered distribution of its row."""
    rows = _Rows(logits[..., :vocab_size], targets, temperature, ignore_index)
    keep = rows.filtered(top_k, top_p, min_p, ties, order) if kept is None else rows.listed(kept)
    return rows.at_targets(rows.log_softmax(keep, keep_target))


def log_probs_and_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    entropy: str = "filtered",
) -> tuple[Tensor, Tensor]:
    """`log_probs`, and the entropy of the filtered row or, for "full", of the tempered, unfiltered row."""
    rows = _Rows(logits[..., :vocab_size], targets, temperature, ignore_index)
    keep = rows.filtered(top_k, top_p, min_p, ties, order) if kept is None else rows.listed(kept)
    filtered = rows.log_softmax(keep, keep_target)
    return rows.at_targets(filtered), rows.entropy(rows.log_softmax() if entropy == "full" else filtered)


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    transform: Callable[[Tensor], Tensor] | None = None,
    entropy: str | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_probs`, or with `entropy` the pair, of the transformed logits of a linear head."""
    logits = linear(hidden, weight, bias, out_dtype=out_dtype)
    logits = logits if transform is None else transform(logits)
    options: dict[str, Any] = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    options |= {"ties": ties, "order": order, "kept": kept, "keep_target": keep_target}
    options |= {"ignore_index": ignore_index, "vocab_size": vocab_size}
    if entropy is None:
        return log_probs(logits, targets, **options)
    return log_probs_and_entropy(logits, targets, **options, entropy=entropy)


def sample(
    logits: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    uniform: Tensor | None = None,
    generator: torch.Generator | None = None,
    max_kept: int | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, ...]:
    """The first token, in the order of ids, at which the filtered distribution adds up to over `uniform`."""
    first = logits.new_zeros(logits.shape[:-1], dtype=torch.int64)
    if uniform is None:
        uniform = torch.rand(first.shape, generator=generator, dtype=torch.float64, device=logits.device)
    rows = _Rows(logits[..., :vocab_size], first, temperature, -100)
    keep = rows.filtered(top_k, top_p, min_p, ties, order) & (rows.logits > -torch.inf) & ~rows.faulty
    if max_kept is not None:
        keep &= best_first(rows.logits, "lowest" if ties == "lowest" else "highest").argsort(-1) < max_kept
    log_probabilities = rows.log_softmax(keep | rows.faulty)
    running = log_probabilities.detach().double().exp().cumsum(-1)
    below_one = uniform.clamp(max=1 - torch.finfo(uniform.dtype).eps / 2).double()
    tokens = torch.searchsorted(running, below_one[..., None] * running[..., -1:], right=True)
    results = tokens.masked_fill(rows.faulty, -1)[..., 0], rows.finish(log_probabilities.gather(-1, tokens))
    if max_kept is None:
        return results
    padded = torch.nn.functional.pad(keep, (0, max_kept))
    ids = (~padded).byte().argsort(dim=-1, stable=True)[..., :max_kept]
    return *results, ids.where(padded.gather(-1, ids), -1).int()


class _Rows:
    """Tempered logits [..., V] with their targets. Per-token values are held as [..., 1]."""

    def __init__(
        self, logits: Tensor, targets: Tensor, temperature: float | Tensor | None, ignore_index: int
    ) -> None:
        temperature = 1.0 if temperature is None else temperature
        self.vocab = logits.shape[-1]
        targets = targets.long()[..., None]
        self.targets = targets.clamp(0, self.vocab - 1)
        self.ignored = targets == ignore_index
        self.faulty = ~logits.amax(-1, keepdim=True).isfinite() | (self.targets != targets)
        self.logits = torch.where(self.ignored | self.faulty, 0.0, widen(logits))

        self.may_be_greedy = isinstance(temperature, Tensor) or temperature == 0
        temperature = self._per_token(temperature).to(self.logits.dtype)
        self.greedy = temperature == 0
        # Subtracting first keeps huge logits finite under a small temperature.
        below_best = self.logits - self.logits.detach().amax(-1, keepdim=True)
        self.tempered = below_best / torch.where(self.greedy, 1.0, temperature)

    def filtered(
        self,
        top_k: int | Tensor | None,
        top_p: float | Tensor | None,
        min_p: float | Tensor | None,
        ties: str,
        filter_order: str,
    ) -> Tensor:
        """Which tokens survive top-k, top-p and min-p."""
        top_p, min_p = 1.0 if top_p is None else top_p, 0.0 if min_p is None else min_p
        keep = self.tempered.detach() >= self._per_token(min_p).clamp(max=1).log().to(self.tempered.dtype)
        uses_top_k = self.may_be_greedy or isinstance(top_k, Tensor) or (top_k is not None and top_k > 0)
        if not (uses_top_k or isinstance(top_p, Tensor) or top_p < 1):
            return keep

        order = best_first(self.logits, "highest" if ties == "highest" else "lowest")
        ranked = self.logits.detach().gather(-1, order)
        rank = torch.arange(self.vocab, device=order.device)

        k = torch.where(self.greedy, 1, self._per_token(0 if top_k is None else top_k).long())
        k = torch.where(k > 0, k.clamp(max=self.vocab), self.vocab)
        in_top_k = rank < k if ties == "lowest" else ranked >= ranked.gather(-1, k - 1)

        p = self._per_token(top_p)
        mass = self.tempered.detach().gather(-1, order).exp()
        if filter_order == "top_k_first":
            mass = torch.where(in_top_k, mass, 0.0)
        running = mass.cumsum(-1, dtype=torch.float64)
        in_top_p = (running - mass < p * running[..., -1:]) | (rank == 0) | (p >= 1)
        if ties == "all":
            in_top_p = ranked >= torch.where(in_top_p, ranked, torch.inf).amin(-1, keepdim=True)
        return keep & torch.zeros_like(keep).scatter(-1, order, in_top_k & in_top_p)

    def listed(self, kept: Tensor) -> Tensor:
        """Which tokens `kept` names. Its padding lands in an extra column."""
        columns = torch.where(kept >= 0, kept.long(), self.vocab)
        return self.ignored.new_zeros(*kept.shape[:-1], self.vocab + 1).scatter(-1, columns, True)[..., :-1]

    def log_softmax(self, keep: Tensor | None = None, keep_target: bool = False) -> Tensor:
        """Log-probabilities over `keep`; -inf, with no gradient, for every other token."""
        inside = self.logits > -torch.inf
        if keep is not None:
            inside = inside & (keep.scatter(-1, self.targets, True) if keep_target else keep)
        return torch.where(inside, torch.where(inside, self.tempered, -torch.inf).log_softmax(-1), -torch.inf)

    def at_targets(self, log_probabilities: Tensor) -> Tensor:
        return self.finish(log_probabilities.gather(-1, self.targets))

    def entropy(self, log_probabilities: Tensor) -> Tensor:
        finite = torch.where(log_probabilities > -torch.inf, log_probabilities, 0.0)
        return self.finish(-(finite.exp() * finite).sum(-1, keepdim=True))

    def finish(self, values: Tensor) -> Tensor:
        return torch.where(self.ignored, 0.0, torch.where(self.faulty, torch.nan, values)).squeeze(-1)

    def _per_token(self, option: float | Tensor) -> Tensor:
        if isinstance(option, Tensor):
            is_column = option.dim() == self.targets.dim() and option.shape[-1] == 1
            return (
                option.detach()
                .double()
                .to(self.targets.device)
                .reshape(option.shape if is_column else (*option.shape, 1))
            )
        return torch.full_like(self.targets, option, dtype=torch.float64)
