"""The binding declares PyTorch's C functions itself. A compiler holds them to the installed headers."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

BINDING = Path(__file__).parents[2] / "src" / "torch"
TORCH_HEADERS = Path(torch.__file__).parent / "include"

CHECK = """
#define USE_CUDA
#define TORCH_TARGET_VERSION (((0ULL + 2) << 56) | ((0ULL + 10) << 48))
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/c/shim.h>

#include <type_traits>

#include "abi.h"

namespace moesaic::torch {
static_assert(kAbiVersion == TORCH_TARGET_VERSION);
#define SAME_PROTOTYPE(result, name, ...) \\
  static_assert(std::is_same_v<result(__VA_ARGS__), decltype(::name)>, #name " differs");
MOESAIC_TORCH_FUNCTIONS(SAME_PROTOTYPE)
MOESAIC_TORCH_CUDA_FUNCTIONS(SAME_PROTOTYPE)
EXTRA
}
"""


def compile_check(extra=""):
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        pytest.skip("needs a C++ compiler")
    command = [
        compiler,
        "-std=c++20",
        "-fsyntax-only",
        f"-I{TORCH_HEADERS}",
        f"-iquote{BINDING}",
        "-xc++",
        "-",
    ]
    return subprocess.run(command, input=CHECK.replace("EXTRA", extra), capture_output=True, text=True)


@pytest.mark.slow
def test_our_prototypes_are_those_of_the_installed_pytorch():
    result = compile_check()
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_a_wrong_prototype_is_caught():
    result = compile_check("SAME_PROTOTYPE(AOTITorchError, aoti_torch_get_dim, AtenTensorHandle, int32_t*)")
    assert "aoti_torch_get_dim differs" in result.stderr
