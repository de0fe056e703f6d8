"""Hyper-connections, with four bf16 streams and fp32 parameters unless a case says otherwise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from moesaic import reference

from ..agreement import Mismatch, require_close
from ..case import Case
from ..settings import BesideCollective, Chained, OnTwoStreams
from ..workload import Backward, Inputs, Outputs, Workload, in_float64, tensors_in

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class _Mhc(Workload):
    tokens: int
    hidden: int
    norm: bool = False
    dtype: torch.dtype = torch.bfloat16
    streams: int = 4
    parameters: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        usual = (self.dtype, self.streams, self.parameters) == (torch.bfloat16, 4, torch.float32)
        object.__setattr__(self, "has_peers", usual)  # their adapters are written for that alone

    @property
    def shape(self) -> str:
        marks = {
            f"{self.streams} streams": self.streams != 4,
            _DTYPE_NAMES[self.dtype]: self.dtype != torch.bfloat16,
            f"{_DTYPE_NAMES[self.parameters]} fn": self.parameters != torch.float32,
            "norm": self.norm,
        }
        return " ".join([f"{self.tokens}x{self.hidden}", *(mark for mark, shown in marks.items() if shown)])

    def _residual(self) -> Inputs:
        return {"residual": torch.randn(self.tokens, self.streams, self.hidden, dtype=self.dtype)}

    def _sublayer(self) -> Inputs:
        return {
            "x": torch.randn(self.tokens, self.hidden, dtype=self.dtype),
            "post": 2 * torch.rand(self.tokens, self.streams, 1),
            "comb": torch.randn(self.tokens, self.streams, self.streams).softmax(-2),
        }

    def _weights(self, head: bool = False) -> Inputs:
        rows, width = self.streams * (1 if head else self.streams + 2), self.streams * self.hidden
        weights = {
            "fn": torch.randn(rows, width) * width**-0.5,
            "scale": torch.rand(1 if head else 3) + 0.5,
            "base": torch.randn(rows),
        }
        return {name: weight.to(self.parameters) for name, weight in weights.items()} | self._norm()

    def _norm(self) -> Inputs:
        return {"norm_weight": torch.rand(self.hidden, dtype=self.dtype) + 0.5} if self.norm else {}


class Pre(_Mhc):
    op = "mhc_pre"
    differentiable = ("residual", "fn", "scale", "base")

    def inputs(self) -> Inputs:
        return self._residual() | self._weights()


class Post(_Mhc):
    op = "mhc_post"
    differentiable = ("x", "residual", "post", "comb")

    def inputs(self) -> Inputs:
        return self._residual() | self._sublayer()


class PostPre(_Mhc):
    op = "mhc_post_pre"
    differentiable = (*Post.differentiable, "fn", "scale", "base")

    def inputs(self) -> Inputs:
        return self._residual() | self._sublayer() | self._weights()

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """In two steps, because the second half projects the rounded residual."""
        weights = in_float64(inputs)
        residual = reference.mhc_post(*(weights.pop(name) for name in Post.differentiable))
        expected = [residual, *reference.mhc_pre(outputs[0].double(), **weights)]
        require_close(outputs, expected, self.tolerance)


class PostCollapse(_Mhc):
    op = "mhc_post_collapse"
    differentiable = (*Post.differentiable, "pre")

    def inputs(self) -> Inputs:
        return (
            self._residual()
            | self._sublayer()
            | self._norm()
            | {"pre": torch.rand(self.tokens, self.streams)}
        )

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """The layer input is made from the rounded residual, so its reference is given that, unmixed."""
        exact = in_float64(inputs)
        residual = reference.mhc_post(*(exact[name] for name in Post.differentiable))
        identity = torch.eye(self.streams, device=residual.device)
        unmixed = {"residual": outputs[0].double(), "post": 0 * exact["post"], "comb": identity}
        require_close(outputs, [residual, reference.mhc_post_collapse(**exact | unmixed)[1]], self.tolerance)


class Coefficients(_Mhc):
    op = "mhc_coefficients"
    differentiable = Pre.differentiable

    def inputs(self) -> Inputs:
        return self._residual() | self._weights()


class Head(_Mhc):
    op = "mhc_head"
    differentiable = Pre.differentiable

    def inputs(self) -> Inputs:
        return self._residual() | self._weights(head=True)


class RoundedBackward(Backward):
    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """A few rows of fn's gradient are far larger than the rest, and show the forward pass's roundings.

        That gradient is held to the bound of docs/guarantees.md: three times what they cost the reference.
        """
        exact, rounded = (tensors_in(self.bind(self.reference(), x)()) for x in (in_float64(inputs), inputs))
        fn = self.forward.differentiable.index("fn")
        error, noise = ((each[fn] - exact[fn]).abs().max() for each in (outputs, rounded))
        if not error <= 1e-4 * exact[fn].abs().max() + 3 * noise:
            raise Mismatch(
                f"the gradient of fn is off by {error:.3g}, and the rounded reference's by {noise:.3g}"
            )
        require_close(outputs[:fn] + outputs[fn + 1 :], exact[:fn] + exact[fn + 1 :], self.tolerance)


_HIDDEN = (4096, 7168)
_LARGEST = 8192
_TOKENS: dict[type[_Mhc], tuple[int, ...]] = {
    PostPre: (1, 16, 128, 1024, _LARGEST),
    Pre: (16, _LARGEST),
    Post: (16, _LARGEST),
}
_QUICK = (PostPre(16, 4096), PostPre(1024, 4096))


def cuda_cases() -> Iterator[Case]:
    for kind, token_counts in _TOKENS.items():
        for tokens, hidden in product(token_counts, _HIDDEN):
            workload = kind(tokens, hidden)
            yield Case(workload, quick=workload in _QUICK)
    for hidden in _HIDDEN:
        yield Case(Head(_LARGEST, hidden))
        for kind in (PostPre, Pre, Head):
            yield Case(kind(_LARGEST, hidden, norm=True))
        for kind in (PostPre, Pre, Post, Head):
            yield Case(Backward(kind(_LARGEST, hidden)))
    yield Case(PostPre(16, 5120))
    for kind in (PostPre, Pre, Post, Head):
        yield Case(kind(_LARGEST, 5120))
    yield from map(Case, [*_decoding(), *_shifted_form(), *_other_shapes(), *_busy_gpu()])


def _decoding() -> Iterator[Workload]:
    for tokens, hidden in product((1, 16, 128), _HIDDEN):
        yield PostPre(tokens, hidden, norm=True)
    for tokens in (1, 16, 128):
        yield Chained(PostPre(tokens, 4096, norm=True), Post.differentiable)
    yield PostPre(16, 4096, parameters=torch.bfloat16)


def _shifted_form() -> Iterator[Workload]:
    for tokens in (1, 16, 48, _LARGEST):
        yield PostCollapse(tokens, 5120, norm=True)
    for tokens in (16, _LARGEST):
        yield Coefficients(tokens, 5120)
    yield Backward(PostCollapse(_LARGEST, 5120, norm=True))
    yield Backward(Coefficients(_LARGEST, 5120))


def _other_shapes() -> Iterator[Workload]:
    yield RoundedBackward(PostPre(_LARGEST, 4096, norm=True))
    for large in (
        PostPre(_LARGEST, 4096, dtype=torch.float16),
        PostPre(_LARGEST, 4096, dtype=torch.float32),
        PostPre(_LARGEST, 4096, streams=2),
        PostPre(_LARGEST // 2, 4096, streams=8),
        PostPre(_LARGEST // 4, 16384),
    ):
        yield from (replace(large, tokens=16), large, RoundedBackward(large))


def _busy_gpu() -> Iterator[Workload]:
    for hidden in _HIDDEN:
        forward = PostPre(_LARGEST, hidden)
        yield from (BesideCollective(forward, held) for held in (8, 24, 32))
        yield OnTwoStreams(forward)
    yield from (BesideCollective(Backward(PostPre(_LARGEST, 4096)), held) for held in (8, 32))


def cpu_cases() -> Iterator[Case]:
    yield Case(PostPre(512, 4096), quick=True)
    for kind in (Pre, Post, Head, PostCollapse, Coefficients):
        yield Case(kind(512, 4096))
    yield Case(Backward(PostPre(512, 4096)))
