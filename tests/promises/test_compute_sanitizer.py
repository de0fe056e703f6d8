"""Every kernel under compute-sanitizer. The caching allocator is off, so each tensor has its own bounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.calls import gpu_only
from support.every_kernel import PARTS


@gpu_only
@pytest.mark.slow
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck"])
def test_compute_sanitizer_finds_nothing(device, tool, part):
    # initcheck must also see what PyTorch's kernels write.
    only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=moesaic"]
    sanitizer = [
        "compute-sanitizer",
        "--tool",
        tool,
        "--error-exitcode",
        "1",
        "--print-limit",
        "20",
        *only_ours,
    ]
    done = subprocess.run(
        [*sanitizer, sys.executable, "-m", "support.every_kernel", part],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    # A warning does not change the exit status.
    is_clean = done.returncode == 0 and "Warning: Race" not in done.stdout
    assert is_clean and "all launched" in done.stdout, done.stdout + done.stderr
