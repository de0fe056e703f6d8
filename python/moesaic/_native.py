"""Loads the compiled library, which registers the raw ops with PyTorch."""

import ctypes
import json
import sys
from pathlib import Path

import torch


def library_path() -> Path:
    """Where the compiled library is. An editable install gives the package more than one folder."""
    folders = list(sys.modules["moesaic"].__path__)
    for folder in folders:
        if (path := Path(folder, "libmoesaic_torch.so")).exists():
            return path
    raise ImportError(
        f"moesaic's compiled library is not in {folders}; install the package with `pip install .`"
    )


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path()))
    for name in ("register", "choices", "last_refusal", "cpu_instruction_set", "cuda_unavailable_reason"):
        getattr(library, f"moesaic_{name}").restype = ctypes.c_char_p
    if error := library.moesaic_register():
        raise ImportError(f"moesaic cannot start: {error.decode()}")
    return library


_library = _load()


def choices(op: str) -> dict[str, list[str]]:
    """For each enum argument of an op, the names of its values, in their order in C++."""
    return dict(json.loads(_library.moesaic_choices(op.encode())))


def last_refusal() -> str:
    """The message with which this thread last had an argument refused."""
    return str(_library.moesaic_last_refusal().decode())


def cpu_instruction_set() -> str:
    return str(_library.moesaic_cpu_instruction_set().decode())


def cuda_unavailable_reason() -> str:
    """Why CUDA tensors cannot be used, or an empty string when they can."""
    if torch.version.hip:
        return "this PyTorch is built for ROCm, and moesaic has no ROCm kernels"
    if reason := _library.moesaic_cuda_unavailable_reason():
        return str(reason.decode())
    return "" if torch.cuda.is_available() else "this build of PyTorch cannot use the GPU"


def poison_allocations(on: bool) -> None:
    """For tests: fills every output and workspace with garbage before the kernel runs."""
    _library.moesaic_poison_allocations(int(on))


def measure_workspace(on: bool) -> None:
    """For tests: gives every call one buffer of exactly the measured size, as a C++ caller would."""
    _library.moesaic_measure_workspace(int(on))
