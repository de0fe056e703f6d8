"""Matrix products, the expert layer and RMSNorm."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

import moesaic

from ..agreement import Mismatch, require_close_rows
from ..case import Case
from ..workload import Backward, Function, Inputs, Outputs, Workload, bytes_in

_DTYPE_NAMES = {torch.bfloat16: "", torch.float16: " fp16", torch.float32: " fp32"}


def _weight(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype).uniform_(-1, 1).mul_((3 / shape[-1]) ** 0.5)


def _random_ids(tokens: int, experts: int, top_k: int, skewed: bool = False) -> Tensor:
    """With `skewed`, the experts' popularity follows Zipf's law."""
    popularity = torch.arange(1.0, experts + 1) ** -float(skewed)
    return popularity.expand(tokens, experts).multinomial(top_k).int()


@dataclass(frozen=True)
class Linear(Workload):
    tokens: int
    outputs: int
    hidden: int
    dtype: torch.dtype = torch.bfloat16
    op = "linear"
    differentiable = ("x", "weight")

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden} to {self.outputs}{_DTYPE_NAMES[self.dtype]}"

    def inputs(self) -> Inputs:
        x = torch.randn(self.tokens, self.hidden, dtype=self.dtype)
        return {"x": x, "weight": _weight(self.outputs, self.hidden, dtype=self.dtype)}

    def pytorch(self) -> Function | None:
        return lambda x, weight: functional.linear(x, weight)


@dataclass(frozen=True)
class GroupedLinear(Workload):
    """`tokens` rows, in one of the layouts "offsets", "padded" (offsets and counts) and "masked" (counts)."""

    tokens: int
    outputs: int
    hidden: int
    experts: int
    layout: str = "offsets"
    op = "grouped_linear"
    differentiable = ("rows", "weight")

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden} to {self.outputs} E{self.experts} {self.layout}"

    def inputs(self) -> Inputs:
        counts = torch.randint(self.experts, (self.tokens,)).bincount(minlength=self.experts).int()
        room = counts if self.layout == "offsets" else (counts + 127) // 128 * 128
        offsets = functional.pad(room.cumsum(0), (1, 0)).int()
        leading = (self.experts, int(room.max())) if self.layout == "masked" else (int(offsets[-1]),)
        return {
            "rows": torch.randn(*leading, self.hidden, dtype=torch.bfloat16),
            "weight": _weight(self.experts, self.outputs, self.hidden, dtype=torch.bfloat16),
            "offsets": None if self.layout == "masked" else offsets,
            "counts": None if self.layout == "offsets" else counts,
        }

    def pytorch(self) -> Function | None:
        """PyTorch's grouped matmul takes no counts."""
        return _grouped_mm if self.layout == "offsets" else None

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        return bytes_in(inputs["weight"]) + 2 * self.tokens * (self.hidden + self.outputs)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        if self.layout == "masked":
            live = torch.arange(inputs["rows"].shape[1], device=outputs[0].device) < inputs["counts"][:, None]
            outputs = [outputs[0].where(live[..., None], 0)]
        super().check(inputs, outputs)


def _grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, counts: None = None) -> Tensor:
    return functional.grouped_mm(rows, weight.mT, offs=offsets[1:])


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

    @property
    def shape(self) -> str:
        sizes = f"{self.tokens}x{self.hidden} I{self.intermediate} E{self.experts} k{self.top_k}"
        return f"{sizes}{_DTYPE_NAMES[self.dtype]}{' skewed' * self.skewed}"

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
            "gate_up": _weight(self.experts, 2 * self.intermediate, self.hidden, dtype=self.dtype),
            "down": _weight(self.experts, self.hidden, self.intermediate, dtype=self.dtype),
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
    gate, up = _grouped_mm(x[order // ids.shape[-1]], gate_up, offsets).chunk(2, dim=-1)
    rows = _grouped_mm(functional.silu(gate) * up, down, offsets)[order.argsort()]
    return (rows.view(*ids.shape, -1) * weights[..., None]).sum(-2).to(x.dtype)


@dataclass(frozen=True)
class QuantizeWeight(Workload):
    outputs: int
    hidden: int
    op = "quantize_weight"

    @property
    def shape(self) -> str:
        return f"{self.outputs}x{self.hidden}"

    def inputs(self) -> Inputs:
        return {"weight": _weight(self.outputs, self.hidden, dtype=torch.bfloat16)}

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        for name, got, want in zip(("codes", "scales"), outputs, self.reference()(**inputs), strict=False):
            if not torch.equal(got.float(), want.float()):
                raise Mismatch(f"the {name} are not the reference's")


@dataclass(frozen=True)
class Fp8Linear(Linear):
    """On the CPU, PyTorch has no product of block-scaled weights. Compare it with the bf16 case."""

    has_peers = False

    @property
    def shape(self) -> str:
        return f"{super().shape} fp8"

    def inputs(self) -> Inputs:
        inputs = super().inputs()
        return inputs | {"weight": moesaic.quantize_weight(inputs["weight"])}

    def pytorch(self) -> Function | None:
        return None


@dataclass(frozen=True)
class Fp8Experts(Experts):
    """As `Fp8Linear`. The weights are frozen, as they are under LoRA."""

    has_peers = False
    differentiable = ("x", "weights")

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
        require_close_rows(outputs, [self.reference()(**inputs).double()], self.tolerance)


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


def cuda_cases() -> Iterator[Case]:
    """These operations run only on the CPU."""
    yield from ()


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
    for layout in ("offsets", "padded", "masked"):
        yield Case(GroupedLinear(1024, 1024, 1024, 32, layout))
    for norm in (RmsNorm(2048, 4096), RmsNorm(65536, 128)):
        yield Case(norm)
        yield Case(Backward(norm))
