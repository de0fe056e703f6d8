"""The points of `--sweep`: each operation along one axis at a time, around a usual call."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import catalog
from .families import experts, log_probs, losses, mhc, quantization, routing, sampling
from .workload import Function, Inputs, Outputs, Workload, map_tensors

_CAST = ("logits", "x", "rows", "residual", "weight", "norm_weight", "gate_up", "down")
# The inputs of a usual call: enough to leave a GPU's latency behind, and few enough for a CPU.
_USUAL_BYTES = {"cuda": 64 << 20, "cpu": 2 << 20}


@dataclass(frozen=True)
class Series:
    """Sizes are numbers, and neighbour the next and the last. Names neighbour the first point."""

    op: str
    axis: str
    points: dict[int | str, Workload]

    @property
    def title(self) -> str:
        return f"{self.op} by {self.axis}"


@dataclass(frozen=True)
class Variant(Workload):
    """A workload with its activations and matrices in another dtype, or with more options."""

    usual: Workload
    name: str
    dtype: torch.dtype | None = None
    options: tuple[tuple[str, Any], ...] = ()
    has_peers = False

    @property
    def op(self) -> str:
        return self.usual.op

    @property
    def shape(self) -> str:
        return f"{self.usual.shape} {self.name}"

    def inputs(self) -> Inputs:
        inputs = self.usual.inputs()
        chosen = {name: value for name, value in inputs.items() if name in _CAST}
        cast: Inputs = map_tensors(lambda x: x.to(self.dtype or x.dtype), chosen)
        return inputs | cast | dict(self.options)

    def pytorch(self) -> Function | None:
        return self.reference() if self.options else self.usual.pytorch()

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        self.usual.check(inputs, outputs)


@dataclass(frozen=True)
class _Subject:
    """An operation's usual call, by its tokens and its width, and the ways in which to vary it."""

    make: Callable[[int, int], Workload]
    width_name: str
    usual_width: int
    widths: tuple[int, int, int]
    """The least, the most, and the distance from a power of two to its neighbours."""
    bytes_per_column: int
    options: Sequence[dict[str, Any]] = ()


_Options = list[dict[str, Any]]
_SCORES: _Options = [{"score": "sigmoid"}, {"score": "sqrt_softplus"}]
_ROUTE_OPTIONS: _Options = [
    *_SCORES,
    {"renormalize": False},
    {"ties": "highest"},
    {"num_groups": 8, "top_groups": 4},
]
_QUANTIZE_OPTIONS: _Options = [
    *({"scale_layout": layout} for layout in ("row", "tma")),
    *({"group_size": size} for size in (16, 32, 256)),
    {"dtype": torch.int8},
]
_FILTERS: _Options = [
    *({"top_k": top_k} for top_k in (1, 50, 1000, 20000)),
    *({"top_p": top_p} for top_p in (0.5, 0.99)),
    {"min_p": 0.05},
    {"temperature": 0.7},
    {"top_k": 50, "top_p": 0.9, "order": "joint"},
]
_NORM_OPTIONS: _Options = [{"rounding": "after_weight", "weight_offset": 1.0}]
_EXPERTS, _HIDDEN, _GROUPS, _VOCABULARY = (8, 4096, 1), (256, 16384, 8), (256, 16384, 128), (1024, 1 << 21, 1)
_MHC = (mhc.Pre, mhc.Post, mhc.PostPre, mhc.Head, partial(mhc.PostCollapse, norm=True), mhc.Coefficients)
_VOCABULARY_WIDE = (log_probs.LogProbs, partial(log_probs.LogProbs, entropy=True), sampling.Sample)
_SUBJECTS = (
    _Subject(
        lambda n, e: routing.Route("softmax", e, 8, tokens=n), "experts", 256, _EXPERTS, 4, _ROUTE_OPTIONS
    ),
    _Subject(
        lambda n, e: routing.PlanDispatch(min(n, 16384), 0, experts=e),
        "experts",
        256,
        _EXPERTS,
        1,
        [{"align": 128}],
    ),
    _Subject(routing.Dispatch, "width", 4096, _HIDDEN, 16),
    _Subject(routing.Combine, "width", 4096, _HIDDEN, 16),
    _Subject(
        lambda n, e: losses.BalanceLoss(4, n, e), "experts", 128, _EXPERTS, 16, [*_SCORES, {"scope": "layer"}]
    ),
    _Subject(lambda n, e: losses.ZLoss(4, n, e), "experts", 128, _EXPERTS, 16),
    _Subject(quantization.Quantize, "width", 4096, _GROUPS, 2, _QUANTIZE_OPTIONS),
    _Subject(quantization.SwigluQuantize, "width", 2048, _GROUPS, 4, [*_QUANTIZE_OPTIONS, {"limit": 7.0}]),
    _Subject(quantization.Swiglu, "width", 2048, _HIDDEN, 4, [{"limit": 7.0}]),
    *(_Subject(each, "width", 4096, _HIDDEN, 8) for each in _MHC),
    *(_Subject(each, "vocabulary", 131072, _VOCABULARY, 1, _FILTERS) for each in _VOCABULARY_WIDE),
    _Subject(experts.RmsNorm, "width", 4096, _HIDDEN, 2, _NORM_OPTIONS),
)
# On a GPU the products have cases of their own, at real models' shapes.
_CPU_SUBJECTS = (
    _Subject(
        lambda n, k: experts.Linear(n, 1024, k), "width", 1024, _HIDDEN, 8, [{"out_dtype": torch.float32}]
    ),
    _Subject(lambda n, h: experts.Experts(n, h, 256, 16, 4), "width", 1024, _HIDDEN, 16, [{"limit": 7.0}]),
)


def select(device_type: str, ops: Sequence[str], quick: bool) -> list[Series]:
    """The series of the families or operations in `ops`, or of all."""
    chosen = catalog.operations(ops)
    subjects = _SUBJECTS + _CPU_SUBJECTS if device_type == "cpu" else _SUBJECTS
    every = [
        series for subject in subjects for series in _series_of(subject, _USUAL_BYTES[device_type], quick)
    ]
    covered = {series.op for series in every} | set(catalog.FAMILIES)
    if missing := [op for op in ops if op not in covered]:
        raise ValueError(f"--sweep: has no {device_type} series for {', '.join(missing)}")
    return [series for series in every if series.op in chosen]


def _series_of(subject: _Subject, usual_bytes: int, quick: bool) -> Iterator[Series]:
    def tokens_at(width: int) -> int:
        return max(usual_bytes // (width * subject.bytes_per_column), 1)

    usual = subject.make(tokens_at(subject.usual_width), subject.usual_width)
    token_counts = _around_powers(1, tokens_at(subject.usual_width), 1, quick)
    yield Series(
        usual.op, "tokens", {count: subject.make(count, subject.usual_width) for count in token_counts}
    )
    widths = _around_powers(*subject.widths, quick)
    yield Series(
        usual.op, subject.width_name, {width: subject.make(tokens_at(width), width) for width in widths}
    )
    variants = [
        Variant(usual, _spelled(options), options=tuple(options.items())) for options in subject.options
    ]
    if usual.op != "plan_dispatch":
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        variants = [Variant(usual, str(dtype).removeprefix("torch."), dtype) for dtype in dtypes] + variants
    named: dict[int | str, Workload] = {each.name: each for each in variants}
    yield Series(usual.op, "dtype and option", {"usual": usual, **named})


def _around_powers(least: int, most: int, step: int, quick: bool) -> list[int]:
    """Powers of two and their neighbours. `quick` takes every other power, and only the neighbour above."""
    powers = [1 << exponent for exponent in range(least.bit_length() - 1, most.bit_length(), 1 + quick)]
    sizes = {power + offset for power in powers for offset in ((0, step) if quick else (-step, 0, step))}
    return sorted(size for size in sizes if least <= size <= most)


def _spelled(options: dict[str, Any]) -> str:
    return " ".join(f"{name}={str(value).removeprefix('torch.')}" for name, value in options.items())
