"""One timing method for every contender."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

Call = Callable[[], object]

_ROTATED_BYTES = 200_000_000  # four times an H100's L2
_MAX_SETS = 32
_WARM_REPLAYS = 3
_SETTLED_BYTES_PER_SECOND = 200e9
_SUSTAINED_US = 400_000
_MIN_EAGER_CALLS = 3
_MAX_EAGER_CALLS = 200
_COPY_BYTES = {"cpu": 256 << 20, "cuda": 512 << 20}


def set_count(moved_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that a call does not find its own in the cache."""
    return max(2, min(_MAX_SETS, -(-_ROTATED_BYTES // max(moved_bytes, 1))))


def graph_us(
    calls: Sequence[Call], replays: int = 15, during: Callable[[], AbstractContextManager[None]] = nullcontext
) -> float:
    """Median microseconds per call when all are replayed as one CUDA graph, on the current side stream."""
    graph, outputs = _capture(calls)
    for _ in range(_WARM_REPLAYS):
        _cuda_us(graph.replay)
    with during():
        times = [_cuda_us(graph.replay) for _ in range(replays)]
    del outputs
    return statistics.median(times) / len(calls)


def sustained_us(calls: Sequence[Call]) -> float:
    """As `graph_us` for work that is limited by power: the mean over 0.4 s, after as long to settle."""
    graph, outputs = _capture(calls)
    replays = math.ceil(_SUSTAINED_US / _cuda_us(graph.replay))

    def burst() -> None:
        for _ in range(replays):
            graph.replay()

    burst()
    total = _cuda_us(burst)
    del outputs
    return total / (replays * len(calls))


def _capture(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[object]]:
    """The graph and its outputs. While those are held, they rotate as the inputs do."""
    for call in calls[:2]:
        call()
    _release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        return graph, [call() for call in calls]


def _release_cached_memory() -> None:
    """A capture does this anyway, but then memory is up to 16% slower for a while, so this waits it out."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _SETTLED_BYTES_PER_SECOND)


def eager_us(calls: Sequence[Call], device: torch.device, seconds: float = 0.3) -> float:
    """Median microseconds per call, host time included, over about `seconds`."""
    calls[-1]()
    times: list[float] = []
    while len(times) < _MIN_EAGER_CALLS or (len(times) < _MAX_EAGER_CALLS and sum(times) < seconds * 1e6):
        times.append(_once_us(calls[len(times) % len(calls)], device))
    return statistics.median(times)


def in_turns_us(
    contenders: Sequence[Sequence[Call]], device: torch.device, seconds: float = 3
) -> list[float]:
    """Each one's median as in `eager_us`. They take turns call by call, so a busy spell slows all alike."""
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_EAGER_CALLS or sum(map(sum, rounds)) < seconds * 1e6:
        # Each call gets the next set of inputs, or the second contender would find the first's in the cache.
        first = len(rounds) * len(contenders)
        rounds.append([_once_us(calls[i % len(calls)], device) for i, calls in enumerate(contenders, first)])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _once_us(call: Call, device: torch.device) -> float:
    if device.type == "cuda":
        return _cuda_us(call)
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def typical_us(calls: Sequence[Call], device: torch.device) -> float:
    return graph_us(calls) if device.type == "cuda" else eager_us(calls, device)


def copy_bytes_per_us(device: torch.device) -> float:
    """The bandwidth of a large copy, reads and writes together: what the memory floor is measured by."""
    source, destination = torch.ones(2, _COPY_BYTES[device.type] // 4, device=device)
    copy = functools.partial(torch.neg, source, out=destination)  # a kernel, where copy_ may use a DMA engine
    return 2 * _COPY_BYTES[device.type] / typical_us([copy] * 4, device)


@functools.cache
def enter_device(device: torch.device) -> None:
    """Moves this process to a side stream for good.

    The default stream cannot be captured, and a backward pass runs on the stream of its forward pass, so
    inputs, forward passes and captures all share this one.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream())


def _cuda_us(call: Call) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3
