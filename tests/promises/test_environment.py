"""Settings of the thread, the process and the platform that must not change a result or crash a call."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.calls import cpu_only, gpu_only
from support.compare import assert_near, assert_same_bits
from support.cuda_driver import current_context
from support.logits import hard_rows
from support.process import run_python

import moesaic
from moesaic import _native


@pytest.fixture
def flush_denormals():
    yield lambda: torch.set_flush_denormal(True)
    torch.set_flush_denormal(False)


@cpu_only
def test_flushing_denormals_changes_no_result(device, dtype, flush_denormals):
    logits = hard_rows(1024, dtype, device)
    targets = logits.argmax(-1)

    def results():
        return [
            *(
                moesaic.log_probs(logits, targets, top_k=40, top_p=0.9, ties=ties)
                for ties in ("lowest", "highest")
            ),
            *moesaic.route(logits, 8),
            *moesaic.quantize(logits, eps=1e-35),
            moesaic.swiglu(logits),
        ]

    expected = results()
    flush_denormals()
    actual = results()
    tied = moesaic.log_probs(torch.tensor([1.0, 0, 0, 0]), torch.tensor(0), top_k=2, ties="lowest")
    assert torch.tensor(1e-38) / 4 == 0, "the caller's mode is left as it was"
    torch.set_flush_denormal(False)
    assert_near(tied, -math.log1p(math.exp(-1)), absolute=1e-5)
    assert_same_bits(actual, expected)


@gpu_only
def test_a_thread_without_a_context_is_left_without_one(device, unpoisoned):
    """Restoring such a thread's "current" device, 0, would create a context on GPU 0."""
    bias, counts = torch.zeros(2, device=device), torch.tensor([1, 3], device=device)

    def call():
        before = current_context()
        moesaic.update_bias(bias, counts, 0.5)
        return before, current_context()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(call).result() == (0, 0)
    assert bias.tolist() == [0.5, -0.5]


def test_rocm_is_named_as_the_reason(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in _native.cuda_unavailable_reason()


ON_ROCM = """
import pytest, torch, moesaic
with pytest.raises(ValueError, match="ROCm"):
    moesaic.route(torch.randn(2, 8, device="cuda"), 2)
moesaic.route(torch.randn(2, 8), 2)
"""


@gpu_only
@pytest.mark.slow
def test_a_gpu_that_is_not_cuda_is_refused(device, tmp_path, monkeypatch):
    """ROCm's PyTorch has "cuda" tensors and no libtorch_cuda.so. A copy of moesaic is made to miss it too."""
    package = shutil.copytree(Path(moesaic.__file__).parent, tmp_path / "moesaic")
    library = _native.library_path().read_bytes()
    (package / "libmoesaic_torch.so").write_bytes(library.replace(b"libtorch_cuda.so", b"libtorch_none.so"))
    monkeypatch.chdir(tmp_path)
    run_python(ON_ROCM)
