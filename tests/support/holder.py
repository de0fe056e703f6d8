"""A kernel that stays on most of the GPU until the work beside it is done, as a collective may."""

import contextlib

import pytest
import torch

MOST_POLLS = 20_000_000  # several seconds, after which it lets go and the test fails


@contextlib.contextmanager
def multiprocessors_held(leaving):
    pytest.importorskip("triton")
    from ._holding_kernel import hold

    blocks = torch.cuda.get_device_properties(0).multi_processor_count - leaving
    released, started, polls = (torch.ones(size, dtype=torch.int32, device="cuda") for size in (1, 1, blocks))
    holder, worker = torch.cuda.Stream(), torch.cuda.Stream()
    # Loading a kernel may wait for the device, so each one runs once beforehand.
    hold[(blocks,)](released, started, polls, MOST_POLLS, num_warps=4)
    released.fill_(0), started.fill_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(holder):
        hold[(blocks,)](released, started, polls, MOST_POLLS, num_warps=4)
    with torch.cuda.stream(worker):
        while started.item() < blocks:
            pass
        yield
        released.fill_(1)
    torch.cuda.synchronize()
    assert polls.max() < MOST_POLLS, "the work did not finish until the multiprocessors were free"
