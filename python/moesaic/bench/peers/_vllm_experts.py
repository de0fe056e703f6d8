"""vLLM's Triton `fused_moe`. It ships no H100 tiling for these shapes, so several are tried."""

import json
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

from torch import Tensor

from ..timing import Call
from .peer import Form

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_FP8_UTILITIES = "vllm.model_executor.layers.quantization.utils.fp8_utils"
_BLOCK = [128, 128]
_FEW_TOKENS = 128
_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_Tiling = dict[str, int]
_Chooser = Callable[[int, Tensor], _Tiling | None]
"""From the number of tokens and the second weight. An empty tiling leaves the choice to vLLM."""


def _tuned_for_h200(tokens: int, down: Tensor) -> _Tiling | None:
    kind = ",dtype=fp8_w8a8,block_shape=[128,128]" if down.element_size() == 1 else ""
    folder = Path(str(import_module(f"{_PACKAGE}.fused_moe").__file__)).with_name("configs")
    path = folder / f"E={len(down)},N={down.shape[-1]},device_name=NVIDIA_H200{kind}.json"
    if not path.exists():
        return None
    tilings = {int(key): tiling for key, tiling in json.loads(path.read_text()).items() if key.isdigit()}
    return dict(tilings[min(tilings, key=lambda count: abs(count - tokens))])


def _without_tma(tokens: int, down: Tensor) -> _Tiling | None:
    """It loads only FP8 weights by TMA."""
    tiling = _tuned_for_h200(tokens, down) if tokens < _FEW_TOKENS and down.element_size() == 1 else None
    return tiling and tiling | {"USE_TMA": False}


def _wide(tokens: int, down: Tensor) -> _Tiling | None:
    """Larger tiles, and a deeper pipeline, for many tokens."""
    if tokens < _FEW_TOKENS:
        return None
    sizes = (64, 128, 128, 16, 4, 4) if down.element_size() == 1 else (128, 256, 64, 16, 8, 4)
    return dict(zip(_KEYS, sizes, strict=True))


def _experts(
    choose: _Chooser, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Any, down: Any
) -> Call | None:
    options = {}
    if not isinstance(down, Tensor):
        options = {"w1_scale": gate_up.scales, "w2_scale": down.scales}
        options |= {"use_fp8_w8a8": True, "block_shape": _BLOCK}
        gate_up, down = gate_up.codes, down.codes
    if (tiling := choose(len(x), down)) is None:
        return None
    run = import_module(f"{_PACKAGE}.fused_moe").fused_experts_impl

    def call() -> object:
        # With DeepGEMM installed it would round the inputs' scales to powers of two.
        exact_scales = mock.patch.object(
            import_module(_FP8_UTILITIES), "is_deep_gemm_e8m0_used", lambda: False
        )
        with import_module(_PACKAGE).override_config(tiling), exact_scales:
            return run(x, gate_up, down, weights, ids, **options)

    return call


_CHOOSERS: dict[str, _Chooser] = {
    "default": lambda tokens, down: {},
    "H200's tiling": _tuned_for_h200,
    "without TMA": _without_tma,
    "wide": _wide,
}
FORMS = tuple(Form("experts", partial(_experts, choose), name) for name, choose in _CHOOSERS.items())
