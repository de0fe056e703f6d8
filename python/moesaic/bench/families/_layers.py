"""The expert layer, alone and after its router."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import moesaic

from ..agreement import require_close_rows
from ..timing import Call
from ..workload import (
    Adapter,
    Backward,
    Function,
    Inputs,
    Outputs,
    Workload,
    bytes_in,
    in_float64,
    tensors_in,
)
from ._products import DTYPE_NAMES, grouped_mm, random_weight

_HOT_EXPERTS = 4
_HOT_ODDS = 1000


def _random_ids(tokens: int, experts: int, top_k: int, skewed: bool = False) -> Tensor:
    """With `skewed`, the experts' popularity follows Zipf's law."""
    popularity = torch.arange(1.0, experts + 1) ** -float(skewed)
    return popularity.expand(tokens, experts).multinomial(top_k).int()


@dataclass(frozen=True)
class Experts(Workload):
    """By default, the layer of GraniteMoE 1B."""

    tokens: int
    hidden: int = 1024
    intermediate: int = 512
    experts: int = 32
    top_k: int = 8
    dtype: torch.dtype = torch.bfloat16
    skewed: bool = False
    op = "experts"
    checks_whole_rows = True
    differentiable: ClassVar[tuple[str, ...]] = ("x", "weights", "gate_up", "down")
    shared = ("gate_up", "down")

    @property
    def shape(self) -> str:
        sizes = f"{self.tokens}x{self.hidden} I{self.intermediate} E{self.experts} k{self.top_k}"
        return f"{sizes}{DTYPE_NAMES[self.dtype]}{' skewed' * self.skewed}"

    @property
    def flops(self) -> float:
        return 6 * self.tokens * self.top_k * self.hidden * self.intermediate

    def inputs(self) -> Inputs:
        return self.input_sets(1)[0]

    def input_sets(self, count: int) -> list[Inputs]:
        """The weights are drawn once and copied, which is much quicker."""
        drawn = self._parameters()
        return [self._tokens() | {name: self._copy(drawn[name]) for name in drawn} for _ in range(count)]

    def _copy(self, weight: Any) -> Any:
        return weight.clone()

    def _parameters(self) -> Inputs:
        return {
            "gate_up": random_weight(self.experts, 2 * self.intermediate, self.hidden, dtype=self.dtype),
            "down": random_weight(self.experts, self.hidden, self.intermediate, dtype=self.dtype),
        }

    def pytorch(self) -> Function | None:
        return _experts_by_grouped_mm

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        picked = bytes_in(inputs["gate_up"], inputs["down"]) * len(inputs["ids"].unique()) // self.experts
        return picked + bytes_in(inputs["x"], inputs["ids"], inputs["weights"], outputs)

    def _tokens(self) -> Inputs:
        return {
            "x": torch.randn(self.tokens, self.hidden, dtype=self.dtype),
            "ids": _random_ids(self.tokens, self.experts, self.top_k, self.skewed),
            "weights": torch.randn(self.tokens, self.top_k).softmax(-1),
        }


def _experts_by_grouped_mm(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, order = ids.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(down) + 1, device=x.device), out_int32=True)
    gate, up = grouped_mm(x[order // ids.shape[-1]], gate_up, offsets).chunk(2, dim=-1)
    rows = grouped_mm(functional.silu(gate) * up, down, offsets)[order.argsort()]
    return (rows.view(*ids.shape, -1) * weights[..., None]).sum(-2).to(x.dtype)


@dataclass(frozen=True)
class Fp8Experts(Experts):
    """As `Fp8Linear`. The weights are frozen, as they are under LoRA."""

    has_peers = False
    differentiable: ClassVar[tuple[str, ...]] = ("x", "weights")

    @property
    def shape(self) -> str:
        return f"{super().shape} fp8"

    def _parameters(self) -> Inputs:
        return {name: moesaic.quantize_weight(weight) for name, weight in super()._parameters().items()}

    def _copy(self, weight: Any) -> Any:
        return moesaic.QuantizedWeight(weight.codes.clone(), weight.scales.clone())

    def pytorch(self) -> Function | None:
        return None

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """The activation's codes depend on roundings to bf16, which float64 would skip."""
        inputs, outputs = self._checked_part(inputs, outputs)
        [expected] = tensors_in(self.bind(self.reference(), inputs)())
        require_close_rows(outputs, [expected.double()], self.tolerance)


@dataclass(frozen=True)
class Layer(Experts):
    """`route`, then `experts`. Every contender has moesaic's router."""

    model: str = ""
    load: str = "random"
    """Or "Zipf", or "hot", where nearly every token picks the same few experts."""
    checked_rows = 1024
    differentiable: ClassVar[tuple[str, ...]] = ("x", "logits", "gate_up", "down")

    def __post_init__(self) -> None:
        object.__setattr__(self, "has_peers", self.load == "random")

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden} {self.model}{'' if self.load == 'random' else f' {self.load}'}"

    def bind(self, function: Function, inputs: Inputs) -> Call:
        return lambda: function(**self.routed(inputs))

    def adapt(self, adapter: Adapter) -> Adapter:
        """The adapter runs within the timed call, after the router. It must therefore convert nothing."""

        def call(**arguments: Any) -> object:
            return (bound := adapter(**arguments)) and bound()

        return lambda **inputs: adapter(**self.routed(inputs)) and self.bind(call, inputs)

    def routed(self, inputs: Inputs) -> Inputs:
        """The arguments of `experts`."""
        weights, ids = moesaic.route(inputs["logits"].float(), self.top_k)
        return {name: inputs[name] for name in ("x", *self.shared)} | {"ids": ids, "weights": weights}

    def even_products(self, inputs: Inputs, backward: bool = False) -> Call | None:
        if self.load != "random" or not isinstance(inputs["down"], Tensor):
            return None
        picked = len(self.routed(inputs)["ids"].unique())
        load = -(-self.tokens * self.top_k // picked)
        weights = [inputs[name][:picked] for name in self.shared]
        rows = [weight.new_empty(picked, load, weight.shape[-1]).normal_() for weight in weights]
        return partial(_batched_products, rows, weights, backward)

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        return super().moved_bytes(self.routed(inputs), outputs) + bytes_in(inputs["logits"])

    def _tokens(self) -> Inputs:
        """With Gumbel noise, the top-k is a draw in proportion to the odds."""
        ranks = torch.arange(1.0, self.experts + 1)
        odds = {
            "random": ranks**0,
            "Zipf": 1 / ranks,
            "hot": torch.where(ranks <= _HOT_EXPERTS, _HOT_ODDS, 1),
        }
        logits = (odds[self.load] / torch.empty(self.tokens, self.experts).exponential_()).log()
        return {"x": torch.randn(self.tokens, self.hidden, dtype=self.dtype), "logits": logits}


def _batched_products(rows: list[Tensor], weights: list[Tensor], backward: bool) -> None:
    for x, weight in zip(rows, weights, strict=True):
        y = torch.bmm(x, weight.mT)
        if backward:
            torch.bmm(y, weight)
            torch.bmm(y.mT, x)


@dataclass(frozen=True)
class Fp8Layer(Fp8Experts, Layer):
    differentiable = ("x", "logits")


@dataclass(frozen=True)
class Training(Backward):
    """A layer's forward and backward passes."""

    forward: Layer
    with_forward: bool = True

    def even_products(self, inputs: Inputs) -> Call | None:
        return self.forward.even_products(inputs["arguments"], backward=True)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """For one expert and all its tokens, since the whole reference does not fit in memory."""
        arguments, ids = inputs["arguments"], self.forward.routed(inputs["arguments"])["ids"]
        expert = int(ids[0, 0])
        rows = (ids == expert).any(-1)
        part = {
            "arguments": arguments | {name: arguments[name][rows] for name in ("x", "logits")},
            "grad_outputs": [gradient[rows] for gradient in inputs["grad_outputs"]],
        }
        expected = tensors_in(self.bind(self.reference(), in_float64(part))())
        require_close_rows(
            [*(each[rows] for each in outputs[:2]), *(each[expert] for each in outputs[2:])],
            [*expected[:2], *(each[expert] for each in expected[2:])],
            self.tolerance,
        )
