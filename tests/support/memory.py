"""What a call allocates, keeps and reads."""

import ctypes
import itertools
import mmap

import torch
from torch.profiler import ProfilerActivity, profile

_PROT_NONE = 0


def largest_allocation(device, call):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    return max(_allocations(call))


def peak_allocated(device, call):
    """The most memory that the call holds at once."""
    return (
        largest_allocation(device, call)
        if device == "cuda"
        else max(itertools.accumulate(_allocations(call)))
    )


def _allocations(call):
    """Bytes on the CPU, in order, and negative when freed. On one thread, since each has its own scratch."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            call()
    finally:
        torch.set_num_threads(threads)
    # The raw events, because an op's own figure is net of what it freed.
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events]


def saved_for_backward(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        call()
    return saved


def unreadable_except(weight, experts, expert_stride=None):
    """A copy of `weight` [E, ...] that faults on any access outside the pages of `experts`.

    A GPU cannot be made to fault, so there the other experts are NaN.
    """
    if weight.is_cuda:
        strides = (expert_stride or weight[0].numel(), *weight[0].stride())
        copy = torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=weight.device)
        for expert in range(len(weight)):
            copy[expert] = weight[expert] if expert in experts else torch.nan
        return copy
    size = weight.element_size()
    pages = -(-weight[0].nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    stride = expert_stride or pages // size
    memory = mmap.mmap(-1, (len(weight) - 1) * stride * size + pages, flags=mmap.MAP_PRIVATE)
    copy = torch.frombuffer(memory, dtype=weight.dtype).as_strided(
        weight.shape, (stride, *weight[0].stride())
    )
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    assert protect(copy.data_ptr(), len(memory), _PROT_NONE) == 0
    for expert in experts:
        assert protect(copy[expert].data_ptr(), pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        copy[expert] = weight[expert]
    return copy
