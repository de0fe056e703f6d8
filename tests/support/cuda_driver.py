"""The few facts about a CUDA context that PyTorch does not show."""

import ctypes


def _ask(function, *arguments):
    result = ctypes.c_size_t()
    assert getattr(ctypes.CDLL("libcuda.so.1"), function)(ctypes.byref(result), *arguments) == 0
    return result.value


def stack_limit():
    return _ask("cuCtxGetLimit", 0)


def current_context():
    """0 if this thread has none."""
    return _ask("cuCtxGetCurrent")
