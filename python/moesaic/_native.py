"""Loads the compiled library, which registers the raw ops with PyTorch."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

_Fake = TypeVar("_Fake", bound=Callable[..., Any])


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
    for name in ("register", "last_refusal", "cpu_instruction_set", "cuda_unavailable_reason"):
        getattr(library, f"moesaic_{name}").restype = ctypes.c_char_p
    if error := library.moesaic_register():
        raise ImportError(f"moesaic cannot start: {error.decode()}")
    return library


_library = _load()
ops = torch.ops._moesaic
registry = torch.library.Library("_moesaic", "FRAGMENT")


def run(op: Any, *arguments: Any) -> Any:
    """Calls a raw op. What its checks refuse is a ValueError on every version of PyTorch."""
    try:
        return op.default(*arguments)
    except RuntimeError as error:
        if (
            not torch.compiler.is_compiling()
            and (refusal := _library.moesaic_last_refusal().decode())
            and refusal in str(error)
        ):
            raise ValueError(refusal) from None
        raise


def cpu_instruction_set() -> str:
    return str(_library.moesaic_cpu_instruction_set().decode())


def cuda_unavailable_reason() -> str:
    """Why CUDA tensors cannot be used, or an empty string when they can."""
    if reason := _library.moesaic_cuda_unavailable_reason():
        return str(reason.decode())
    return "" if torch.cuda.is_available() else "this build of PyTorch cannot use the GPU"


def poison_allocations(on: bool) -> None:
    """For tests: fills every output and workspace with garbage before the kernel runs."""
    _library.moesaic_poison_allocations(int(on))


def fake(name: str) -> Callable[[_Fake], _Fake]:
    """Registers what gives an op's output layouts under `torch.compile` and for meta tensors."""

    def register(function: _Fake) -> _Fake:
        names = [argument.name for argument in getattr(ops, name).default._schema.arguments]

        def checked(*arguments: Any) -> Any:
            _check_one_device(name, names, arguments)
            return function(*arguments)

        torch.library.register_fake(f"_moesaic::{name}", checked, lib=registry)
        # Gradients come from the autograd functions around the raw ops.
        registry.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return function

    return register


def _check_one_device(op: str, names: list[str], arguments: tuple[Any, ...]) -> None:
    """One meta tensor sends a call here, and must not turn real inputs into garbage outputs."""
    device = None
    for name, argument in zip(names, arguments, strict=False):
        for tensor in argument if isinstance(argument, list | tuple) else [argument]:
            if isinstance(tensor, torch.Tensor):
                device = device or tensor.device
                if tensor.device != device:
                    raise ValueError(f"{op}: {name} must be on {device} like {names[0]}, got {tensor.device}")
