"""Every operation: graphs, streams, threads, and memory that does not grow."""

import contextlib
import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.calls import capture, evaluate, gpu_only, map_tensors
from support.compare import assert_same_bits
from support.operations import OPERATIONS, each_operation
from torch.utils._pytree import tree_leaves

import moesaic

BF16 = torch.bfloat16
SLEEP_CYCLES = 20_000_000  # About 10 ms: time enough for the host to queue everything behind it.


def tensors(arguments):
    return [value for value in tree_leaves(arguments) if isinstance(value, torch.Tensor)]


def overwrite(arguments, fresh):
    for old, new in zip(tensors(arguments), tensors(fresh), strict=True):
        old.copy_(new)


@gpu_only
@each_operation()
@pytest.mark.parametrize("tokens", [5, 1500])
def test_forward_and_backward_replay_in_a_graph(device, operation, tokens):
    """Capture also fails on any wait for the device and on any launch outside the caller's stream."""
    arguments = operation.make(tokens, BF16, device)
    graph, result = capture(lambda: operation.run(arguments))
    for _ in range(2):
        fresh = operation.make(tokens, BF16, device)
        overwrite(arguments, fresh)
        graph.replay()
        assert_same_bits(result, operation.run(fresh))


@gpu_only
@each_operation()
def test_work_is_queued_on_the_callers_stream(device, operation):
    arguments, fresh = (operation.make(33, BF16, device) for _ in range(2))
    expected = operation.run(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLEEP_CYCLES)
        overwrite(arguments, fresh)
        assert_same_bits(operation.run(arguments), expected)


def written_by_pytorch(x):
    bits = x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x
    return torch.maximum(bits, bits).view(x.dtype)  # A kernel, as in an optimizer; `clone` would be a memcpy.


def written_by_moesaic(x):
    """Unlike PyTorch's kernels, ours let the next one start before they finish."""
    plan = moesaic.plan_dispatch(torch.zeros(1, 1, dtype=torch.int32, device=x.device), 1)
    return moesaic.dispatch(x.view(1, -1), plan).view(x.shape)


@gpu_only
@each_operation()
@pytest.mark.parametrize("write", [written_by_pytorch, written_by_moesaic])
@pytest.mark.parametrize("tokens", [1, 700])
def test_an_input_written_by_the_kernel_just_before_is_seen(device, operation, tokens, write, unpoisoned):
    """A dependent launch starts early, so it must not read even a weight before its wait."""
    arguments = operation.make(tokens, BF16, device)
    expected, _ = evaluate(operation.function, arguments)
    for late in tensors(arguments):
        write(late).zero_()  # The allocator hands this memory out again, so an early read finds zeros.
        torch.cuda._sleep(SLEEP_CYCLES // 10)
        given = map_tensors(lambda x, late=late: write(x) if x is late else x, arguments)
        assert_same_bits(evaluate(operation.function, given)[0], expected)


@gpu_only
@each_operation()
def test_the_device_is_that_of_the_inputs(device, operation):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = operation.make(33, BF16, device)
    result = operation.run(map_tensors(lambda x: x.to("cuda:1"), arguments))
    assert torch.cuda.current_device() == 0
    assert all(x.device.index == 1 for x in tensors(result))
    assert_same_bits(result, operation.run(arguments))


@each_operation()
def test_eight_threads_at_once(device, operation):
    jobs = [operation.make(20 + 90 * thread, BF16, device) for thread in range(8)]
    expected, start = [operation.run(job) for job in jobs], threading.Barrier(8)
    if device == "cuda":
        torch.cuda.synchronize()

    def work(job, wanted):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            start.wait()
            assert_same_bits([operation.run(job) for _ in range(3)], [wanted] * 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, jobs, expected))


class _MallocStatistics(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


def memory_in_use(device):
    """(bytes from malloc, Python objects, bytes on the GPU). Unlike the resident size, these are exact."""
    gc.collect()
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        pytest.skip("needs glibc 2.33")
    mallinfo2.restype = _MallocStatistics
    _, _, _, _, mapped, _, _, on_heap, _, _ = mallinfo2().counters
    return (
        mapped + on_heap,
        sys.getallocatedblocks(),
        torch.cuda.memory_allocated() if device == "cuda" else 0,
    )


@each_operation()
def test_memory_does_not_grow(device, operation, unpoisoned):
    """Over the whole table: at least 100000 good calls, as many failing ones, and some backward passes."""
    arguments = operation.make(2, BF16, device)
    last = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)][-1]
    # With CUDA the heap rises and falls by tens of kilobytes, so a leak takes more calls to stand out.
    calls = -(-(600_000 if device == "cuda" else 100_000) // len(OPERATIONS))

    def repeat(times):
        for index in range(times):
            operation.function(**arguments)
            try:
                operation.function(
                    **arguments | {last: arguments[last].to(torch.complex64).view([1] * 9 + [-1])}
                )
            except (TypeError, ValueError):
                pass
            else:
                pytest.fail("the call was meant to fail")
            if index % 20 == 0:
                operation.run(arguments)

    repeat(100)
    before = memory_in_use(device)
    repeat(calls)
    host_bytes, objects, gpu_bytes = (b - a for a, b in zip(before, memory_in_use(device), strict=True))
    # Caches settle by a few kilobytes; the smallest leak, one malloc a call, takes 32 bytes each time.
    assert host_bytes < 16 * calls
    assert objects < calls / 2
    assert gpu_bytes <= 0


@gpu_only
@each_operation()
def test_ten_times_the_tokens_take_at_most_ten_times_the_memory(device, operation):
    def peak_bytes(tokens):
        arguments = operation.make(tokens, BF16, device)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        operation.run(arguments)
        return torch.cuda.max_memory_allocated() - before

    peak_bytes(2048)  # A process's first cuBLAS call allocates a workspace, which PyTorch keeps.
    assert peak_bytes(20480) <= 11 * peak_bytes(2048) + (4 << 20)  # The allocator rounds blocks up.
