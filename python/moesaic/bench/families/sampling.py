"""The sampler, and log-probabilities from the head's weight."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

import moesaic
from moesaic import reference

from ..agreement import Mismatch, require_close_rows
from ..case import Case
from ..workload import Backward, Function, Inputs, Outputs, Workload, in_float64, tensors_in
from .log_probs import LogProbs, filtered_log_softmax, log_probs_by_sort

_SHARE_ERROR = 1e-5
_CHECKED_TOKENS = 16
_CHUNK_TOKENS = 512


@dataclass(frozen=True)
class _Filtered(Workload):
    tokens: int
    vocabulary: int = 151936
    top_k: int | None = None
    top_p: float = 1.0
    dtype: torch.dtype = torch.bfloat16

    @property
    def scored(self) -> LogProbs:
        return LogProbs(self.tokens, self.vocabulary, self.top_k, self.top_p, self.dtype)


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
        tokens, log_probs = (output[:_CHECKED_TOKENS] for output in outputs)
        logits, uniform = (inputs[name][:_CHECKED_TOKENS].double() for name in ("logits", "uniform"))
        options = {name: value for name, value in inputs.items() if name not in ("logits", "uniform")}
        first, last = (
            reference.sample(logits, uniform=(uniform + error).clamp(0, 1), **options)[0]
            for error in (-_SHARE_ERROR, _SHARE_ERROR)
        )
        if wrong := int(((tokens < first) | (tokens > last)).sum()):
            raise Mismatch(f"{wrong} of {len(tokens)} tokens are not those of their uniforms")
        self.scored.check({"logits": logits, "targets": tokens, **options}, [log_probs])


class SampleFromGenerator(Sample):
    """The call without `uniform`, which draws that from PyTorch's generator first."""

    @property
    def shape(self) -> str:
        return f"{super().shape} generator"

    def kernel(self) -> Function:
        return lambda uniform, **arguments: moesaic.sample(**arguments)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """The uniforms are unknown, so any token of the kept set will do."""
        tokens, log_probs = outputs
        if outside := int((~log_probs.isfinite()).sum()):
            raise Mismatch(f"{outside} of {len(tokens)} tokens are outside the kept set")
        arguments = {name: value for name, value in inputs.items() if name != "uniform"}
        self.scored.check(arguments | {"targets": tokens}, [log_probs])


def _sample_by_sort(
    logits: Tensor, uniform: Tensor, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    rows = filtered_log_softmax(logits, top_k, top_p)
    running = rows.exp().cumsum(-1)
    tokens = torch.searchsorted(running, uniform[:, None] * running[:, -1:])
    return tokens[:, 0], rows.gather(-1, tokens)[:, 0]


@dataclass(frozen=True)
class Head(_Filtered):
    hidden: int = 1024
    op = "linear_log_probs"
    differentiable = ("hidden", "weight")

    @property
    def shape(self) -> str:
        return f"{self.scored.shape} H{self.hidden}"

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.vocabulary * self.hidden

    def inputs(self) -> Inputs:
        weight = torch.randn(self.vocabulary, self.hidden).mul_(2 * self.hidden**-0.5).bfloat16()
        hidden = torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16)
        targets = (hidden @ weight[: self.vocabulary // 32].T).argmax(-1)
        return {
            "hidden": hidden,
            "weight": weight,
            "targets": targets,
            "top_k": self.top_k,
            "top_p": self.top_p,
        }

    def pytorch(self) -> Function:
        return _head_unfused

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """On the logits of `linear`, since their rounding decides the kept set."""
        arguments = _of_tokens(inputs, slice(_CHECKED_TOKENS))
        logits = moesaic.linear(arguments.pop("hidden"), arguments.pop("weight"))
        self.scored.check({"logits": logits, **arguments}, [outputs[0][:_CHECKED_TOKENS]])


class HeadBackward(Backward):
    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """In chunks of tokens, since the reference holds their logits in float64."""
        exact = in_float64(inputs)
        of_tokens, of_weight = [], torch.zeros_like(exact["arguments"]["weight"])
        for first in range(0, len(outputs[0]), _CHUNK_TOKENS):
            tokens = slice(first, first + _CHUNK_TOKENS)
            upstream = [each[tokens] for each in exact["grad_outputs"]]
            chunk = {"arguments": _of_tokens(exact["arguments"], tokens), "grad_outputs": upstream}
            hidden, weight = tensors_in(self.bind(self.reference(), chunk)())
            of_tokens.append(hidden)
            of_weight += weight
        require_close_rows(outputs, [torch.cat(of_tokens), of_weight], self.tolerance)


def _of_tokens(arguments: Inputs, tokens: slice) -> Inputs:
    return arguments | {name: arguments[name][tokens] for name in ("hidden", "targets")}


def _head_unfused(hidden: Tensor, weight: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Tensor:
    return log_probs_by_sort(functional.linear(hidden, weight), targets, top_k, top_p)


def cuda_cases() -> Iterator[Case]:
    for tokens in (1, 64, 1024):
        yield Case(Sample(tokens, top_p=0.95), quick=tokens == 64, also_eager=tokens == 1)
        yield Case(SampleFromGenerator(tokens, top_p=0.95))
        yield Case(Sample(tokens, top_k=50, top_p=0.95))
        yield Case(SampleFromGenerator(tokens, top_k=50, top_p=0.95))
        yield Case(Sample(tokens))
    for tokens, top_k in itertools.product((1, 64), (None, 50)):
        yield Case(Sample(tokens, top_k=top_k, top_p=0.95, dtype=torch.float32))
    plain = Head(8192, hidden=2048)
    yield from map(Case, (plain, HeadBackward(plain, with_forward=True), replace(plain, top_p=0.95)))


def cpu_cases() -> Iterator[Case]:
    for tokens in (1, 64):
        yield Case(Sample(tokens))
        yield Case(Sample(tokens, top_p=0.95), quick=tokens == 1)
        yield Case(Sample(tokens, top_k=50, top_p=0.95))
    plain = Head(512, 49152)
    yield from map(Case, (plain, HeadBackward(plain, with_forward=True), Head(512, 49152, top_p=0.95)))
