"""Exact mode's tables of cosines and sines.

transformers 5.17 finds the angles by a matrix product. With a lowered matmul precision, cuBLAS and oneDNN
round its inputs, but only if it is large.
"""

import functools

import torch
from torch import Tensor

from ._replacement import CannotSwap, Forward, Module, Random, Replacement, StandIn
from ._swap import CARRIER

_FIXED_TYPES = ("default", "linear", "llama3", "yarn")


def _tables(stays_fp32: bool, module: Module, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
    angles = position_ids[..., None].float() * module.inv_freq.to(x.device, torch.float32)
    angles = torch.cat([angles, angles], -1)
    tables = (each * module.attention_scaling for each in (angles.cos(), angles.sin()))
    return tuple(each if stays_fp32 else each.to(x.dtype) for each in tables)


def _trial(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    if module.rope_type not in _FIXED_TYPES:
        raise CannotSwap(f"its {module.rope_type} RoPE depends on the length")
    cos, sin = forward(
        StandIn(module, inv_freq=random(3).float()), random(2, 4, 1), torch.arange(8).view(2, 4)
    )
    return {"cosines": cos, "sines": sin}


TABLES = tuple(
    Replacement(
        CARRIER, functools.partial(_tables, stays_fp32), _trial, libraries=("torch.utils._contextlib",)
    )
    for stays_fp32 in (False, True)
)
