"""A kernel that stays on part of the GPU until the work beside it is done, as a collective may."""

import contextlib
from collections.abc import Iterator

import torch

_MAX_POLLS = 20_000_000  # several seconds, after which it lets go


@contextlib.contextmanager
def multiprocessors_held(count: int) -> Iterator[None]:
    """Runs the body on a stream of its own, while a small block sits on each of `count` multiprocessors."""
    from ._holding_kernel import hold

    released, started, polls = (torch.ones(size, dtype=torch.int32, device="cuda") for size in (1, 1, count))
    holder, worker = torch.cuda.Stream(), torch.cuda.Stream()
    # Loading a kernel may wait for the device, so each one runs once beforehand.
    hold[(count,)](released, started, polls, _MAX_POLLS, num_warps=4)
    released.fill_(0)
    started.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(holder):
        hold[(count,)](released, started, polls, _MAX_POLLS, num_warps=4)
    with torch.cuda.stream(worker):
        while started.item() < count:
            pass
        try:
            yield
        finally:
            released.fill_(1)
    torch.cuda.synchronize()
    if polls.max() >= _MAX_POLLS:
        raise RuntimeError("the work did not finish until the multiprocessors were free")
