"""Independent work as parallel branches of a CUDA graph. A small kernel leaves most of a card idle."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def side_by_side(*calls: Callable[[], Any]) -> list[Any]:
    """The results of `calls`, which run in turn unless a graph is being recorded without gradients.

    A branch has a stream of its own, and always starts after all earlier work of its parent. So the allocator
    cannot hand it memory that the parent still reads.
    """
    if torch.is_grad_enabled() or not _is_capturing():
        return [call() for call in calls]
    parent, results = torch.cuda.current_stream(), []
    streams = [_branch_stream(parent, index) for index in range(len(calls) - 1)]
    for stream, call in zip(streams, calls[1:], strict=True):
        stream.wait_stream(parent)
        with torch.cuda.stream(stream):
            results.append(call())
    first = calls[0]()
    for stream in streams:
        parent.wait_stream(stream)
    return [first, *results]


def _is_capturing() -> bool:
    is_possible = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
    return is_possible and torch.cuda.is_current_stream_capturing()


@functools.cache
def _branch_stream(parent: torch.cuda.Stream, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(parent.device)
