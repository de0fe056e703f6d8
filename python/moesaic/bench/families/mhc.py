"""Hyper-connections with four bf16 streams."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch

from moesaic import reference

from ..agreement import require_close
from ..case import Case
from ..workload import Backward, Inputs, Outputs, Workload, in_float64

STREAMS = 4


@dataclass(frozen=True)
class _Mhc(Workload):
    tokens: int
    hidden: int
    norm: bool = False

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden}{' norm' if self.norm else ''}"

    def _residual(self) -> Inputs:
        return {"residual": torch.randn(self.tokens, STREAMS, self.hidden, dtype=torch.bfloat16)}

    def _sublayer(self) -> Inputs:
        return {
            "x": torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16),
            "post": 2 * torch.rand(self.tokens, STREAMS, 1),
            "comb": torch.randn(self.tokens, STREAMS, STREAMS).softmax(-2),
        }

    def _weights(self, mixes: int = STREAMS * (STREAMS + 2), scales: int = 3) -> Inputs:
        width = STREAMS * self.hidden
        weights = {
            "fn": torch.randn(mixes, width) * width**-0.5,
            "scale": torch.rand(scales) + 0.5,
            "base": torch.randn(mixes),
        }
        if self.norm:
            weights["norm_weight"] = torch.rand(self.hidden, dtype=torch.bfloat16) + 0.5
        return weights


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


class Head(_Mhc):
    op = "mhc_head"
    differentiable = Pre.differentiable

    def inputs(self) -> Inputs:
        return self._residual() | self._weights(mixes=STREAMS, scales=1)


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


def cpu_cases() -> Iterator[Case]:
    yield Case(PostPre(512, 4096), quick=True)
    for kind in (Pre, Post, Head):
        yield Case(kind(512, 4096))
    yield Case(Backward(PostPre(512, 4096)))
