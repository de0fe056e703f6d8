"""The sampler, and log-probabilities from the head's weight."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import reference

from ..agreement import Mismatch
from ..case import Case
from ..workload import Backward, Function, Inputs, Outputs, Workload
from .log_probs import LogProbs, filtered_log_softmax, log_probs_by_sort

_SHARE_ERROR = 1e-5


@dataclass(frozen=True)
class _Filtered(Workload):
    tokens: int
    vocabulary: int = 151936
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def scored(self) -> LogProbs:
        return LogProbs(self.tokens, self.vocabulary, self.top_k, self.top_p)


class Sample(_Filtered):
    op = "sample"

    @property
    def shape(self) -> str:
        return self.scored.shape

    def inputs(self) -> Inputs:
        inputs = self.scored.inputs()
        del inputs["targets"]
        return inputs | {"uniform": torch.rand(self.tokens)}

    def pytorch(self) -> Function:
        return _sample_by_sort

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """A uniform that lies on the border between two tokens may draw either."""
        tokens, log_probs = (output[:16] for output in outputs)
        logits, uniform = inputs["logits"][:16].double(), inputs["uniform"][:16].double()
        options = {name: value for name, value in inputs.items() if name not in ("logits", "uniform")}
        first, last = (
            reference.sample(logits, uniform=(uniform + error).clamp(0, 1), **options)[0]
            for error in (-_SHARE_ERROR, _SHARE_ERROR)
        )
        if wrong := int(((tokens < first) | (tokens > last)).sum()):
            raise Mismatch(f"{wrong} of {len(tokens)} tokens are not those of their uniforms")
        self.scored.check({"logits": logits, "targets": tokens, **options}, [log_probs])


def _sample_by_sort(
    logits: Tensor, uniform: Tensor, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    rows = filtered_log_softmax(logits, top_k, top_p)
    running = rows.exp().cumsum(-1)
    tokens = torch.searchsorted(running, uniform[:, None] * running[:, -1:])
    return tokens[:, 0], rows.gather(-1, tokens)[:, 0]


@dataclass(frozen=True)
class Head(_Filtered):
    """With fp32 logits, which the float64 reference filters alike."""

    hidden: int = 1024
    op = "linear_log_probs"
    differentiable = ("hidden", "weight")
    checks_whole_rows = True

    @property
    def shape(self) -> str:
        return f"{self.scored.shape} H{self.hidden}"

    def inputs(self) -> Inputs:
        weight = torch.randn(self.vocabulary, self.hidden).mul_(2 * self.hidden**-0.5).bfloat16()
        hidden = torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16)
        targets = (hidden @ weight[: self.vocabulary // 32].T).argmax(-1)
        options = {"top_k": self.top_k, "top_p": self.top_p, "out_dtype": torch.float32}
        return {"hidden": hidden, "weight": weight, "targets": targets, **options}

    def pytorch(self) -> Function:
        return _head_unfused


def _head_unfused(
    hidden: Tensor, weight: Tensor, targets: Tensor, top_k: int | None, top_p: float, out_dtype: torch.dtype
) -> Tensor:
    return log_probs_by_sort(
        functional.linear(hidden.to(out_dtype), weight.to(out_dtype)), targets, top_k, top_p
    )


def cuda_cases() -> Iterator[Case]:
    for tokens in (1, 64, 1024):
        yield Case(Sample(tokens, top_p=0.95), quick=tokens == 64, also_eager=tokens == 1)
        yield Case(Sample(tokens, top_k=50, top_p=0.95))
    yield Case(Sample(64))
    plain = Head(1024, hidden=2048)
    yield from map(Case, (plain, Backward(plain, with_forward=True), replace(plain, top_p=0.95)))


def cpu_cases() -> Iterator[Case]:
    for tokens in (1, 64):
        yield Case(Sample(tokens))
        yield Case(Sample(tokens, top_p=0.95), quick=tokens == 1)
        yield Case(Sample(tokens, top_k=50, top_p=0.95))
    plain = Head(512, 49152)
    yield from map(Case, (plain, Backward(plain, with_forward=True), Head(512, 49152, top_p=0.95)))
