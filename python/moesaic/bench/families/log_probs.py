"""Filtered log-probabilities."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ..case import Case
from ..workload import Backward, Function, Inputs, Outputs, Workload, bytes_in
from ._shards import record_collectives, replay_rank

_LOGIT_SPREAD = 3.0
_ALLOWED_BY_GRAMMAR = 20

Rows = Literal["", "masked", "max 0", "max 300", "equal"]


@dataclass(frozen=True)
class LogProbs(Workload):
    tokens: int
    vocabulary: int = 151936
    top_k: int | None = None
    top_p: float = 1.0
    dtype: torch.dtype = torch.bfloat16
    entropy: bool = False
    rows: Rows = ""
    checked_rows = 16
    differentiable = ("logits",)

    @property
    def op(self) -> str:
        return "log_probs_and_entropy" if self.entropy else "log_probs"

    @property
    def shape(self) -> str:
        details = (
            f"{self.tokens}x{self.vocabulary}",
            {torch.float32: "fp32", torch.float16: "fp16"}.get(self.dtype),
            f"k{self.top_k}" if self.top_k else "",
            f"p{self.top_p}" if self.top_p < 1 else "",
            self.rows,
        )
        return " ".join(filter(None, details))

    def inputs(self) -> Inputs:
        logits = torch.empty(self.tokens, self.vocabulary, dtype=self.dtype).normal_(std=_LOGIT_SPREAD)
        # The best of a 32nd of the row ranks about 32nd: mostly inside the kept set, sometimes outside.
        targets = logits[:, : self.vocabulary // 32].argmax(-1)
        if self.rows == "equal":  # the highest ids are kept
            targets = self.vocabulary - 1 - targets
        logits = _as_kind(logits, targets, self.rows)
        return {"logits": logits, "targets": targets, "top_k": self.top_k, "top_p": self.top_p}

    def pytorch(self) -> Function:
        return log_probs_and_entropy_by_sort if self.entropy else log_probs_by_sort


@dataclass(frozen=True)
class OneRank(Workload):
    """The kernels of one of the ranks that share the vocabulary of `whole`, without the collectives."""

    whole: LogProbs
    ranks: int = 8
    op = "log_probs"
    has_peers = False

    @property
    def shape(self) -> str:
        return f"{replace(self.whole, vocabulary=self.whole.vocabulary // self.ranks).shape} shard"

    def inputs(self) -> Inputs:
        whole = self.whole.inputs()
        options: Inputs = whole | {"top_k": self.whole.top_k or 0}  # as the raw op spells no limit
        shards = options.pop("logits").chunk(self.ranks, -1)
        received = record_collectives(shards, **options)
        return options | {"logits": shards[0].contiguous(), "received": received, "whole": whole}

    def kernel(self) -> Function:
        return lambda whole, **inputs: replay_rank(rank=0, ranks=self.ranks, **inputs)

    def pytorch(self) -> None:
        return None

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        return bytes_in(inputs["logits"], inputs["targets"], outputs)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        self.whole.check(inputs["whole"], outputs)


def _as_kind(logits: Tensor, targets: Tensor, rows: Rows) -> Tensor:
    """Normal logits, made into another kind of row."""
    if rows == "masked":
        allowed = torch.randint(logits.shape[-1], (len(logits), _ALLOWED_BY_GRAMMAR))
        allowed[:, 0] = targets
        return torch.full_like(logits, -torch.inf).scatter_(-1, allowed, logits.gather(-1, allowed))
    if rows == "max 0":
        return logits.sub_(logits.amax(-1, keepdim=True))
    if rows == "max 300":
        # With a rival, the right answer is not a plain 0.
        return logits.scatter_(-1, torch.stack([targets, targets + 1], -1), 300.0)
    return logits.zero_() if rows == "equal" else logits


def log_probs_by_sort(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """As trainers compute it: top-k by a threshold, top-p by sorting the row."""
    return _at_targets(filtered_log_softmax(logits, top_k, top_p), targets)


def log_probs_and_entropy_by_sort(
    logits: Tensor, targets: Tensor, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    rows = filtered_log_softmax(logits, top_k, top_p)
    finite = rows.clamp(min=torch.finfo(rows.dtype).min)
    return _at_targets(rows, targets), -(finite.exp() * finite).sum(-1)


def _at_targets(rows: Tensor, targets: Tensor) -> Tensor:
    picked = rows.gather(-1, targets[:, None]).squeeze(-1)
    return picked.masked_fill(picked.isinf(), -torch.inf)  # so that a filtered target has no gradient


def filtered_log_softmax(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    if top_k:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        rising, order = logits.detach().sort(stable=True)
        in_tail = rising.softmax(-1, dtype=torch.float32).cumsum(-1) <= 1 - top_p
        logits = logits.masked_fill(torch.empty_like(in_tail).scatter(-1, order, in_tail), -torch.inf)
    return logits.log_softmax(-1, dtype=torch.float32)


def _filters(plain: LogProbs) -> tuple[LogProbs, LogProbs, LogProbs, LogProbs]:
    """No filter, top-k, top-p and both."""
    top_k = replace(plain, top_k=50)
    return plain, top_k, replace(plain, top_p=0.9), replace(top_k, top_p=0.9)


def _hard_rows() -> Iterator[LogProbs]:
    """Inputs that are hard on a search for the kept set, each after an ordinary one to compare it with."""
    sampled = LogProbs(2048, top_k=50, top_p=0.95)
    for dtype in (torch.float32, torch.float16):
        yield from (replace(sampled, dtype=dtype), replace(sampled, dtype=dtype, rows="masked"))
    for top_k in (6000, 7000):
        yield LogProbs(2048, top_k=top_k, dtype=torch.float32)
    kinds: tuple[Rows, ...] = ("", "max 0", "max 300", "equal")
    yield from (replace(sampled, rows=rows) for rows in kinds)


def cuda_cases() -> Iterator[Case]:
    plain, top_k, top_p, both = _filters(LogProbs(4096))
    yield from map(Case, (plain, top_k, top_p, both))
    for workload in (plain, top_k, top_p):
        yield Case(replace(workload, tokens=16), quick=workload == top_p)
    yield from (Case(replace(workload, tokens=16, dtype=torch.float32)) for workload in (top_k, top_p))
    yield Case(replace(top_p, tokens=512), quick=True)
    for workload in (plain, top_p):
        with_entropy = replace(workload, entropy=True)
        yield from map(Case, (with_entropy, Backward(workload), Backward(with_entropy)))
    yield from map(Case, _filters(LogProbs(4096, dtype=torch.float32)))
    for workload in (plain, top_k, top_p, both):
        yield Case(OneRank(workload))
    for vocabulary in (32000, 50257, 129280, 262144):
        for workload in (plain, top_p):
            yield Case(replace(workload, vocabulary=vocabulary))
    yield from map(Case, _hard_rows())


def cpu_cases() -> Iterator[Case]:
    plain, top_k, top_p, _ = _filters(LogProbs(64))
    yield Case(plain)
    yield Case(top_k)
    yield Case(top_p, quick=True)
    yield Case(replace(top_p, entropy=True))
    yield Case(Backward(top_p))
