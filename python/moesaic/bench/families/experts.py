"""Matrix products, the expert layer and RMSNorm."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch.nn import functional

from ..case import Case
from ..workload import Backward, Function, Inputs, Workload
from ._layers import Experts, Fp8Experts, Fp8Layer, Layer, Training
from ._products import Fp8GroupedLinear, Fp8Linear, Fp32Gate, GroupedLinear, Linear, QuantizeWeight

__all__ = ["Experts", "Linear", "RmsNorm", "cpu_cases", "cuda_cases"]

_TRAINING_TOKENS = 8192
_LAYOUTS = ("offsets", "padded", "masked")
_MODELS = {"Qwen": (2048, 768, 128), "DeepSeek": (7168, 2048, 32)}
"""H, I and the experts: Qwen3-30B-A3B's layer, and what one of eight ranks holds of DeepSeek-V3's."""
_DENSE = ((4096, 2048), (2048, 4096), (4096, 7168), (151936, 2048))
_GATES = ((128, 2048), (256, 7168))


@dataclass(frozen=True)
class RmsNorm(Workload):
    tokens: int
    hidden: int
    op = "rms_norm"
    differentiable = ("x", "weight")

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden}"

    def inputs(self) -> Inputs:
        x = torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16)
        return {"x": x, "weight": torch.rand(self.hidden, dtype=torch.bfloat16) + 0.5}

    def pytorch(self) -> Function | None:
        return lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6)


def _qwen(kind: type[Layer], tokens: int) -> Layer:
    return kind(tokens, *_MODELS["Qwen"], model="Qwen")


_QUICK = (_qwen(Layer, 1), _qwen(Layer, 128))
_DEFAULT = (
    *_QUICK,
    _qwen(Layer, _TRAINING_TOKENS),
    Training(_qwen(Layer, _TRAINING_TOKENS)),
    _qwen(Fp8Layer, 1),
    _qwen(Fp8Layer, _TRAINING_TOKENS),
    Linear(1, *_DENSE[0]),
    Linear(8192, *_DENSE[0]),
)


def cuda_cases() -> Iterator[Case]:
    for workload in (*_layers(), *_dense_products(), *_grouped_products()):
        yield Case(workload, quick=workload in _QUICK, on_request=workload not in _DEFAULT)
    for norm in (RmsNorm(8192, 4096), RmsNorm(262144, 128)):
        yield from map(Case, (norm, Backward(norm)))
    hidden, intermediate, experts = _MODELS["Qwen"]
    yield Case(QuantizeWeight(experts * 2 * intermediate, hidden))


def _layers() -> Iterator[Workload]:
    for kind, (model, sizes) in product((Layer, Fp8Layer), _MODELS.items()):
        layer = kind(_TRAINING_TOKENS, *sizes, model=model)
        yield from (replace(layer, tokens=tokens) for tokens in (1, 8, 128, 1024, 8192, 32768))
        yield Training(layer)
        if kind is Layer:
            yield from (replace(layer, load=load) for load in ("Zipf", "hot"))


def _dense_products() -> Iterator[Workload]:
    token_counts = (1, 128, 1024, 8192)
    yield from (Linear(tokens, *shape) for shape in _DENSE + _GATES for tokens in token_counts)
    yield from (Fp32Gate(tokens, *shape) for shape in _GATES for tokens in token_counts)
    yield from (Fp8Linear(tokens, *_DENSE[2]) for tokens in (1, 8192))


def _grouped_products() -> Iterator[Workload]:
    """Each model's first product, in training."""
    for kind, (hidden, intermediate, experts) in product((GroupedLinear, Fp8GroupedLinear), _MODELS.values()):
        for layout in _LAYOUTS:
            yield kind(8 * _TRAINING_TOKENS, 2 * intermediate, hidden, experts, layout)


def cpu_cases() -> Iterator[Case]:
    for dtype in (torch.bfloat16, torch.float32):
        for tokens in (1, 8, 512):
            yield Case(Experts(tokens, dtype=dtype))
    yield Case(Experts(512, skewed=True))
    yield Case(Backward(Experts(512), with_forward=True))
    for tokens in (1, 8, 512):
        yield Case(Fp8Experts(tokens))
    yield Case(Backward(Fp8Experts(512), with_forward=True))
    yield Case(QuantizeWeight(4096, 2048))
    for tokens in (1, 8, 512):
        yield Case(Linear(tokens, 4096, 2048), quick=tokens == 8)
        yield Case(Fp8Linear(tokens, 4096, 2048))
    for tokens in (1, 512):
        yield Case(Linear(tokens, 4096, 2048, torch.float32))
    yield Case(Linear(512, 128, 2048))
    yield Case(Backward(Linear(512, 4096, 2048)))
    for layout in _LAYOUTS:
        yield Case(GroupedLinear(1024, 1024, 1024, 32, layout))
    for norm in (RmsNorm(2048, 4096), RmsNorm(65536, 128)):
        yield Case(norm)
        yield Case(Backward(norm))
