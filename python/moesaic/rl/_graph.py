"""What keeps a GPU busy through many small steps: a graph for the step, and results that are read late."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

_Result = TypeVar("_Result")


def can_capture(model: nn.Module, device: torch.device) -> bool:
    """Not if the weights are offloaded, or spread over several devices."""
    return device.type == "cuda" and all(each.device == device for each in model.parameters())


def captured(step: Callable[[], _Result], device: torch.device) -> Callable[[], _Result]:
    """Records `step` without running it. Each call of the result replays it, and copies its tensors out."""
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as a data loader's, may go on calling CUDA.
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=_stream(device), capture_error_mode="thread_local"),
    ):
        result = step()

    def replay() -> _Result:
        graph.replay()
        copy: _Result = tree_map_only(Tensor, Tensor.clone, result)
        return copy

    return replay


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class LateReader:
    """Gives the host each step's values. On a GPU they are those of the step before, which need no wait."""

    def __init__(self) -> None:
        self._pending: tuple[Tensor, torch.cuda.Event] | None = None

    def exchange(self, values: Tensor) -> Tensor | None:
        if not values.is_cuda:
            return values
        copy = values.to("cpu", non_blocking=True)
        earlier, self._pending = (
            self._pending,
            (copy, torch.cuda.current_stream(values.device).record_event()),
        )
        if earlier is None:
            return None
        earlier[1].synchronize()
        return earlier[0]
