"""Fixtures and markers of the whole suite. Every GPU test has `cuda` in its id, so `-k cuda` selects them."""

import contextlib
import fcntl
import os

import pytest
import torch
from support.ranks import RankPool, Ranks

from moesaic import _native

LARGE_TEST_BYTES = 36 << 30
CACHED_BYTES = 2 << 30  # What a worker may keep between tests, since several share the GPU.


def pytest_addoption(parser):
    parser.addoption("--strict-skips", action="store_true", help="fail what skips, unless it is a GPU test")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: needs over 4 GiB of memory; such tests run one at a time")
    config.addinivalue_line("markers", "slow: compiles, spawns processes or imports transformers")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


def pytest_make_parametrize_id(val):
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, dict) and not any(isinstance(value, torch.Tensor) for value in val.values()):
        return ",".join(f"{name}={value}" for name, value in val.items()) or "defaults"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if "cuda" in item.name or hasattr(report, "wasxfail"):
        return report
    return fail_unexpected_skip(report, item.config)


def fail_unexpected_skip(report, config):
    """In CI a missing package or tool must not pass for a green run."""
    if report.skipped and config.getoption("--strict-skips"):
        path, line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"{path}:{line}: not allowed by --strict-skips. {reason}"
    return report


def skip_without_gpu():
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    if reason := _native.cuda_unavailable_reason():
        pytest.skip(reason)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        skip_without_gpu()
    yield request.param
    if request.param == "cuda":
        replace_worker_after_device_fault()
        if torch.cuda.memory_reserved() > CACHED_BYTES:
            torch.cuda.empty_cache()


@pytest.fixture
def on_device(device):
    """For tests that make their models and inputs without naming a device."""
    with torch.device(device) if device == "cuda" else contextlib.nullcontext():
        yield


def replace_worker_after_device_fault():
    """A fault breaks CUDA for the rest of the process. xdist starts a new worker for the remaining tests."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        raise


@pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poisoned():
    """Outputs and workspaces start as garbage, so a missed write cannot pass on a recycled right answer."""
    _native.poison_allocations(True)
    yield
    _native.poison_allocations(False)


@pytest.fixture
def unpoisoned(poisoned):
    """For tests of what runs directly before a kernel: poisoning would put a fill in between."""
    _native.poison_allocations(False)


@pytest.fixture(autouse=True)
def room_for_large_tests(request, tmp_path_factory):
    if request.node.get_closest_marker("large") is None:
        yield
        return
    skip_without_gpu()
    if torch.cuda.get_device_properties(0).total_memory < LARGE_TEST_BYTES:
        pytest.skip(f"needs a GPU with {LARGE_TEST_BYTES >> 30} GiB")
    with open(tmp_path_factory.getbasetemp().parent / "large.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def rank_pools():
    pools = {"cpu": RankPool("cpu", processes=4), "cuda": RankPool("cuda", processes=2)}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture(params=["cpu-gloo-1", "cpu-gloo-2", "cpu-gloo-3", "cpu-gloo-4", "cuda-gloo-2", "cuda-nccl-1"])
def ranks(request, rank_pools):
    device, backend, size = request.param.split("-")
    if device == "cuda":
        skip_without_gpu()
    return Ranks(rank_pools[device], backend, int(size))
