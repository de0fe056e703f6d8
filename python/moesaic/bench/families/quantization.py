"""bf16 to fp8 in groups of 128 with column-major scales, and SwiGLU."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..agreement import require_close, require_near_codes
from ..case import Case
from ..workload import Backward, Inputs, Outputs, Workload, bytes_in

_OPTIONS = {"group_size": 128, "scale_layout": "column"}


@dataclass(frozen=True)
class _Rows(Workload):
    tokens: int
    hidden: int
    """The width of the output."""

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden}"


class Quantize(_Rows):
    op = "quantize"

    def inputs(self) -> Inputs:
        return {"x": torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16), **_OPTIONS}

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        codes, scales = self.reference()(**inputs)
        require_near_codes(outputs[0], codes, share=0)
        require_close(outputs[1:], [scales], tolerance=0)


class TransposedQuantize(Quantize):
    """As a weight gradient needs its operands."""

    has_peers = False

    @property
    def shape(self) -> str:
        return f"{super().shape} transposed"

    def inputs(self) -> Inputs:
        return {"x": torch.randn(self.hidden, self.tokens, dtype=torch.bfloat16).T, **_OPTIONS}


class Swiglu(_Rows):
    op = "swiglu"
    differentiable = ("x",)

    def inputs(self) -> Inputs:
        return {"x": torch.randn(self.tokens, 2 * self.hidden, dtype=torch.bfloat16)}


class SwigluQuantize(_Rows):
    op = "swiglu_quantize"

    def inputs(self) -> Inputs:
        return {"x": torch.randn(self.tokens, 2 * self.hidden, dtype=torch.bfloat16), **_OPTIONS}

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        # Another exponential can move an activation, and so a scale, by one bf16 step.
        codes, scales = self.reference()(**inputs)
        require_near_codes(outputs[0], codes, share=0.005)
        require_close(outputs[1:], [scales], tolerance=2.0**-7)


@dataclass(frozen=True)
class MaskedSwigluQuantize(SwigluQuantize):
    """`tokens` live rows, spread over experts of a fixed capacity."""

    load: str
    experts: int = 36
    capacity: int = 6144

    @property
    def shape(self) -> str:
        return f"{super().shape} masked {self.load}"

    def inputs(self) -> Inputs:
        return self.input_sets(1)[0]

    def input_sets(self, count: int) -> list[Inputs]:
        """Windows into one buffer, each with its own live rows: whole copies would not fit on the device."""
        counts = self._counts()
        rows, shift = self.experts * self.capacity, int(counts.max())
        buffer = torch.randn(rows + count * shift, 2 * self.hidden, dtype=torch.bfloat16)
        windows = (buffer[index * shift :][:rows] for index in range(count))
        return [{"x": x.view(self.experts, self.capacity, -1), "counts": counts, **_OPTIONS} for x in windows]

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        return bytes_in(inputs["x"], outputs) * self.tokens // (self.experts * self.capacity)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        super().check({"x": inputs["x"][self._live(inputs)], **_OPTIONS}, self.comparable(inputs, outputs))

    def comparable(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        live, (codes, scales) = self._live(inputs), outputs
        return [codes.view(torch.uint8)[live].view(codes.dtype), scales[live]]

    def _live(self, inputs: Inputs) -> Tensor:
        counts: Tensor = inputs["counts"]
        return torch.arange(self.capacity, device=counts.device) < counts[:, None]

    def _counts(self) -> Tensor:
        place = torch.arange(1, self.experts + 1, dtype=torch.float64)
        shares = {"even": place**0, "uneven": place**3, "one": (place == 1).double()}[self.load]
        ends = (shares.cumsum(0) / shares.sum() * self.tokens).round().int()
        return ends.diff(prepend=ends.new_zeros(1))


def cuda_cases() -> Iterator[Case]:
    for tokens in (16, 1024, 8192):
        yield Case(Quantize(tokens, 7168), quick=tokens == 1024)
    yield Case(TransposedQuantize(8192, 7168))
    for tokens in (16, 1024, 8192):
        yield Case(SwigluQuantize(tokens, 2048), quick=tokens == 8192)
    for tokens in (256, 4096):
        for load in ("even", "uneven", "one"):
            yield Case(MaskedSwigluQuantize(tokens, 2048, load))
    yield Case(Swiglu(8192, 2048))
    yield Case(Backward(Swiglu(8192, 2048)))


def cpu_cases() -> Iterator[Case]:
    yield Case(Quantize(2048, 4096), quick=True)
    yield Case(SwigluQuantize(2048, 2048), quick=True)
    yield Case(MaskedSwigluQuantize(256, 2048, "uneven", experts=8, capacity=256))
    yield Case(Swiglu(2048, 2048))
    yield Case(Backward(Swiglu(2048, 2048)))
