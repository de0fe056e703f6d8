"""Hyper-connections with four bf16 streams."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from moesaic import reference

from ..agreement import require_close
from ..case import Case, Microseconds, SpeedUp, TimesFloor, TimesNeighbour, no_cliff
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


_TUNED_HIDDEN = (4096, 7168)
_LARGEST = 8192
_TARGET_US: dict[type[_Mhc], dict[int, tuple[float, float]]] = {
    PostPre: {1: (7, 8), 16: (9.5, 11.5), 128: (13, 17), 1024: (42, 68), _LARGEST: (280, 470)},
    Pre: {16: (8.5, 9.5), _LARGEST: (150, 250)},
    Post: {16: (2.2, 2.7), _LARGEST: (205, 355)},
}


def _memory_limit(workload: _Mhc) -> int | None:
    residual_bytes = workload.tokens * STREAMS * workload.hidden * 2
    return residual_bytes // 20 if workload.tokens == _LARGEST else None


def cuda_cases() -> Iterator[Case]:
    workload: _Mhc
    for kind, by_tokens in _TARGET_US.items():
        for tokens, targets in by_tokens.items():
            for hidden, target in zip(_TUNED_HIDDEN, targets, strict=True):
                workload = kind(tokens, hidden)
                quick = workload in (PostPre(16, 4096), PostPre(1024, 4096))
                yield Case(workload, Microseconds(target), _memory_limit(workload), quick)
    for hidden in _TUNED_HIDDEN:
        workload = Head(_LARGEST, hidden)
        yield Case(workload, TimesFloor(1.3), _memory_limit(workload))
        for workload in (PostPre(_LARGEST, hidden), Pre(_LARGEST, hidden), Head(_LARGEST, hidden)):
            yield Case(replace(workload, norm=True), TimesNeighbour(1.1, workload), _memory_limit(workload))
        for kind in (PostPre, Pre, Post, Head):
            yield Case(Backward(kind(_LARGEST, hidden)), TimesFloor(1.8))
    yield no_cliff(PostPre(16, 5120), PostPre(16, 4096))
    for kind in (PostPre, Pre, Post, Head):
        yield no_cliff(kind(_LARGEST, 5120), kind(_LARGEST, 4096))


def cpu_cases() -> Iterator[Case]:
    yield Case(PostPre(512, 4096), SpeedUp(4), quick=True)
    for kind in (Pre, Post, Head):
        yield Case(kind(512, 4096))
    yield Case(Backward(PostPre(512, 4096)))
