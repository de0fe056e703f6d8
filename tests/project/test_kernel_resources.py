"""The local memory of the compiled kernels, which cuobjdump reads from the library without a GPU.

Registers that spill, and arrays that are indexed at run time, go to a thread's stack. That slows a kernel
without changing its results, so no other test notices. `nvcc -Xptxas -v` tells the two causes apart.
"""

import importlib.metadata
import re
import subprocess
from typing import NamedTuple

import pytest

from moesaic import _native

# For a larger stack the driver reserves more memory for every thread that the GPU can hold. That takes
# hundreds of MiB, outside PyTorch's allocator, until the process ends.
MAX_STACK_BYTES = 1024

# A kernel counts as hot unless it is listed here, so that a new one is checked from the start.
COLD = {
    r"\bHalf\b": "models run in bf16 or fp32",
    r"Quantizer<.*\(QuantizePath\)0>": "rows that are not aligned",
    r"StreamOps<\w+, 0>|gates_backward_kernel<0>": "anything but 2, 4 or 8 streams of whole vectors",
    r"dgrad_wgrad_kernel<\w+, (true|false), false>": "tokens that are not evenly spaced",
}
# Hot kernels that keep an array on the stack by design. The size is exact, so a spill still shows.
STACK_ARRAYS = {"gates_backward_kernel<4>(MhcPreBackwardProblem)": 648}  # the Sinkhorn tape


class Kernel(NamedTuple):
    architecture: str
    name: str
    stack_bytes: int


def cuobjdump(*arguments):
    try:
        files = importlib.metadata.files("nvidia-cuda-cuobjdump")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-cuobjdump")
    program = next(file.locate() for file in files if file.name == "cuobjdump")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    if "does not contain device code" in done.stderr:
        pytest.skip("the library was built without CUDA")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def kernels():
    report = cuobjdump("--dump-resource-usage", _native.library_path())
    report = subprocess.check_output(["c++filt"], input=report, text=True)
    report = re.sub(r"void |(\w+|\(anonymous namespace\))::", "", report)
    _, *parts = re.split(r"^arch = (\w+)$", report, flags=re.MULTILINE)
    found = [
        Kernel(architecture, name, int(stack))
        for architecture, text in zip(parts[::2], parts[1::2], strict=True)
        for name, stack in re.findall(r"Function (.+):\n.* STACK:(\d+)", text)
    ]
    assert len(found) == report.count(" Function "), "cuobjdump's format has changed"
    if not found:
        pytest.skip("the library holds PTX alone")
    return found


@pytest.fixture
def hopper_kernels(kernels):
    found = [kernel for kernel in kernels if kernel.architecture == "sm_90a"]
    if not found:
        pytest.skip("the library has no code for sm_90a")
    return found


def listing(kernels):
    return "\n".join(f"{k.stack_bytes} bytes on {k.architecture}: {k.name}" for k in kernels)


def test_no_kernel_makes_the_driver_reserve_local_memory(kernels):
    offenders = [kernel for kernel in kernels if kernel.stack_bytes > MAX_STACK_BYTES]
    assert not offenders, listing(offenders)


def test_hot_kernels_do_not_spill(hopper_kernels):
    hot = [kernel for kernel in hopper_kernels if not re.search("|".join(COLD), kernel.name)]
    offenders = [kernel for kernel in hot if kernel.stack_bytes > STACK_ARRAYS.get(kernel.name, 0)]
    assert not offenders, listing(offenders)


def test_every_exception_still_names_a_kernel(hopper_kernels):
    names = "\n".join(kernel.name for kernel in hopper_kernels)
    assert [
        pattern for pattern in [*COLD, *map(re.escape, STACK_ARRAYS)] if not re.search(pattern, names)
    ] == []
