"""Matrix products and their weights."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

import moesaic

from ..agreement import Mismatch
from ..workload import Function, Inputs, Outputs, Workload, bytes_in

DTYPE_NAMES = {torch.bfloat16: "", torch.float16: " fp16", torch.float32: " fp32"}


def random_weight(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype).uniform_(-1, 1).mul_((3 / shape[-1]) ** 0.5)


@dataclass(frozen=True)
class Linear(Workload):
    tokens: int
    outputs: int
    hidden: int
    dtype: torch.dtype = torch.bfloat16
    op = "linear"
    differentiable = ("x", "weight")
    shared = ("weight",)
    checked_rows = 1024

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden} to {self.outputs}{DTYPE_NAMES[self.dtype]}"

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.outputs * self.hidden

    def inputs(self) -> Inputs:
        x = torch.randn(self.tokens, self.hidden, dtype=self.dtype)
        return {"x": x, "weight": random_weight(self.outputs, self.hidden, dtype=self.dtype)}

    def pytorch(self) -> Function | None:
        return lambda x, weight: functional.linear(x, weight)


@dataclass(frozen=True)
class Fp8Linear(Linear):
    """PyTorch has no such product on the CPU, and none that quantizes x. Compare it with the bf16 case."""

    @property
    def shape(self) -> str:
        return f"{super().shape} fp8"

    def inputs(self) -> Inputs:
        inputs = super().inputs()
        return inputs | {"weight": moesaic.quantize_weight(inputs["weight"])}

    def pytorch(self) -> Function | None:
        return None


@dataclass(frozen=True)
class Fp32Gate(Linear):
    """A 16-bit x and an fp32 weight, as in DeepSeek-V3's router."""

    @property
    def shape(self) -> str:
        return f"{super().shape} fp32 weight"

    def inputs(self) -> Inputs:
        return super().inputs() | {"weight": random_weight(self.outputs, self.hidden, dtype=torch.float32)}

    def pytorch(self) -> Function | None:
        return lambda x, weight: functional.linear(x.float(), weight)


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

    @property
    def flops(self) -> float:
        return 2 * self.tokens * self.outputs * self.hidden

    def inputs(self) -> Inputs:
        counts = torch.randint(self.experts, (self.tokens,)).bincount(minlength=self.experts).int()
        room = counts if self.layout == "offsets" else (counts + 127) // 128 * 128
        offsets = functional.pad(room.cumsum(0), (1, 0)).int()
        leading = (self.experts, int(room.max())) if self.layout == "masked" else (int(offsets[-1]),)
        return {
            "rows": torch.randn(*leading, self.hidden, dtype=torch.bfloat16),
            "weight": random_weight(self.experts, self.outputs, self.hidden, dtype=torch.bfloat16),
            "offsets": None if self.layout == "masked" else offsets,
            "counts": None if self.layout == "offsets" else counts,
        }

    def pytorch(self) -> Function | None:
        """PyTorch's grouped matmul takes no counts."""
        return grouped_mm if self.layout == "offsets" else None

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        row: int = self.hidden * inputs["rows"].element_size() + self.outputs * outputs[0].element_size()
        return bytes_in(inputs["weight"]) + self.tokens * row

    def comparable(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        """With zeros in the rows that no expert owns."""
        [y], counts, offsets = outputs, inputs["counts"], inputs["offsets"]
        if counts is None:
            return outputs
        places = torch.arange(y.shape[-2], device=y.device)
        if offsets is None:
            return [y.where((places < counts[:, None])[..., None], 0)]
        ends = (offsets[:-1] + counts).repeat_interleave(offsets.diff())
        return [y.where((places < ends)[:, None], 0)]

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        super().check(inputs, self.comparable(inputs, outputs) if self.layout == "masked" else outputs)


def grouped_mm(rows: Tensor, weight: Tensor, offsets: Tensor, counts: None = None) -> Tensor:
    return functional.grouped_mm(rows, weight.mT, offs=offsets[1:])


@dataclass(frozen=True)
class Fp8GroupedLinear(GroupedLinear):
    """The rows arrive quantized, with the scales that DeepGEMM reads."""

    @property
    def shape(self) -> str:
        return f"{super().shape} fp8"

    def inputs(self) -> Inputs:
        inputs = super().inputs()
        rows = inputs["rows"]
        full = torch.full_like(inputs["counts"], rows.shape[1]) if self.layout == "masked" else None
        codes, scales = moesaic.quantize(rows, scale_layout="tma", counts=full)
        return inputs | {"rows": codes, "scales": scales, "weight": moesaic.quantize_weight(inputs["weight"])}

    def pytorch(self) -> Function | None:
        return None


@dataclass(frozen=True)
class QuantizeWeight(Workload):
    outputs: int
    hidden: int
    op = "quantize_weight"

    @property
    def shape(self) -> str:
        return f"{self.outputs}x{self.hidden}"

    def inputs(self) -> Inputs:
        return {"weight": random_weight(self.outputs, self.hidden, dtype=torch.bfloat16)}

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        for name, got, want in zip(("codes", "scales"), outputs, self.reference()(**inputs), strict=False):
            if not torch.equal(got.float(), want.float()):
                raise Mismatch(f"the {name} are not the reference's")
