"""Random inputs. The suite seeds PyTorch's generators before each test."""

import math

import torch

import moesaic

# Smaller inputs come from the CPU's generator, so that a failure on the GPU can be studied without one.
_DEVICE_GENERATED_ELEMENTS = 1 << 22


def normal(*shape, device, dtype=torch.float32, std=1.0):
    source = device if math.prod(shape) >= _DEVICE_GENERATED_ELEMENTS else "cpu"
    return torch.randn(shape, device=source).mul_(std).to(device, dtype)


def uniform(*shape, device, low=0.0, high=1.0):
    return torch.empty(shape).uniform_(low, high).to(device)


def integers(low, high, *shape, device, dtype=torch.int64):
    return torch.randint(low, high, shape).to(device, dtype)


def distinct_ids(tokens, count, limit, *, device, dtype=torch.int32, dropped=0.0):
    """[tokens, count] ids below `limit`, distinct in each row, the share `dropped` of them -1."""
    ids = torch.rand(tokens, limit).topk(count).indices
    return ids.masked_fill(torch.rand(tokens, count) < dropped, -1).to(device, dtype)


def matrix(*shape, device, dtype=torch.float32):
    """Weights that keep the size of what they multiply."""
    return normal(*shape, device=device, dtype=dtype, std=max(shape[-1], 1) ** -0.5)


def quantized_matrix(*shape, device, dtype=torch.float32, pow2=False, master=False):
    """A `QuantizedWeight` with another scale for each block. The master is zero, as nothing reads it."""
    blocks = (*shape[:-2], -(-shape[-2] // 128), shape[-1] // 128)
    codes = normal(*shape, device=device, std=64).to(torch.float8_e4m3fn)
    scales = uniform(*blocks, device=device, low=0.3, high=1.7) / (64 * max(shape[-1], 1) ** 0.5)
    zeros = torch.zeros(shape, device=device, dtype=dtype) if master else None
    return moesaic.QuantizedWeight(codes, scales, zeros, pow2)


def experts_arguments(tokens, hidden, intermediate, experts, top_k, dtype, device, dropped=0.0):
    return {
        "x": normal(tokens, hidden, device=device, dtype=dtype),
        "ids": distinct_ids(tokens, top_k, experts, device=device, dropped=dropped),
        "weights": uniform(tokens, top_k, device=device),
        "gate_up": matrix(experts, 2 * intermediate, hidden, device=device, dtype=dtype),
        "down": matrix(experts, hidden, intermediate, device=device, dtype=dtype),
    }


def mhc_arguments(operation, tokens, streams, hidden, dtype, device, extras=()):
    """Keyword arguments of the mHC function named `operation`. `extras` may name "norm_weight" and "pre"."""
    arguments = {"residual": normal(tokens, streams, hidden, device=device, dtype=dtype)}
    if operation in ("mhc_post", "mhc_post_pre", "mhc_post_collapse"):
        arguments["x"] = normal(tokens, hidden, device=device, dtype=dtype)
        arguments["post"] = uniform(tokens, streams, 1, device=device, high=2)
        arguments["comb"] = normal(tokens, streams, streams, device=device).softmax(-2)
    if operation not in ("mhc_post", "mhc_post_collapse"):
        mixes, scales = (streams, 1) if operation == "mhc_head" else (streams * (2 + streams), 3)
        arguments["fn"] = normal(mixes, streams * hidden, device=device, std=(streams * hidden) ** -0.5)
        arguments["scale"] = uniform(scales, device=device, low=0.5, high=1.5)
        arguments["base"] = normal(mixes, device=device, std=0.5)
    if "norm_weight" in extras:
        arguments["norm_weight"] = uniform(hidden, device=device, low=0.5, high=1.5).to(dtype)
    if operation == "mhc_post_collapse":
        arguments["pre"] = uniform(tokens, streams, device=device, low=0.1)
    if "pre" in extras:
        arguments |= {"pre": uniform(tokens, streams, device=device, low=0.1), "return_pre": True}
    return arguments
