"""A workload amid other work on the GPU, as it is in a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from . import timing
from .holder import multiprocessors_held
from .timing import Call
from .workload import Function, Inputs, Outputs, Workload, tensors_in


@dataclass(frozen=True)
class Setting(Workload):
    alone: Workload
    has_peers = False

    @property
    def op(self) -> str:
        return self.alone.op

    def inputs(self) -> Inputs:
        return self.alone.inputs()

    def pytorch(self) -> Function | None:
        return None

    def bind(self, function: Function, inputs: Inputs) -> Call:
        return self.alone.bind(function, inputs)

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        return self.alone.moved_bytes(inputs, outputs)

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        self.alone.check(inputs, outputs)


@dataclass(frozen=True)
class Chained(Setting):
    """As in a decoder: the activations are in L2, and a small kernel follows that no call can overlap."""

    activations: tuple[str, ...]
    has_peers = True

    @property
    def shape(self) -> str:
        return f"{self.alone.shape} chained"

    def input_sets(self, count: int) -> list[Inputs]:
        sets = super().input_sets(count)
        return [inputs | {name: sets[0][name] for name in self.activations} for inputs in sets]

    def time_us(self, calls: Sequence[Call], device: torch.device) -> float:
        def with_follower(call: Call) -> None:  # nothing is kept, so that the outputs stay in L2 too
            tensors_in(call())[1].neg()

        return timing.graph_us([partial(with_follower, call) for call in calls])


@dataclass(frozen=True)
class BesideCollective(Setting):
    held: int

    @property
    def shape(self) -> str:
        return f"{self.alone.shape} {self.held} SMs held"

    def time_us(self, calls: Sequence[Call], device: torch.device) -> float:
        return timing.graph_us(calls, during=partial(multiprocessors_held, self.held))


class OnTwoStreams(Setting):
    """The time is that of both streams, over the calls of both."""

    _CALLS_EACH = 4

    @property
    def shape(self) -> str:
        return f"{self.alone.shape} on 2 CUDA streams"

    def time_us(self, calls: Sequence[Call], device: torch.device) -> float:
        own, other = torch.cuda.current_stream(), torch.cuda.Stream()

        def both() -> list[object]:
            other.wait_stream(own)
            outputs = [calls[0]() for _ in range(self._CALLS_EACH)]
            with torch.cuda.stream(other):
                outputs += [calls[1]() for _ in range(self._CALLS_EACH)]
            own.wait_stream(other)
            return outputs

        return timing.graph_us([both]) / (2 * self._CALLS_EACH)
