"""Ways to call an operation: with gradients, in float64, in a CUDA graph."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)
gpu_only = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def in_float64(tree):
    """Floating tensors widened exactly; fp8 codes and integers as they are."""
    return map_tensors(lambda x: x.double() if x.is_floating_point() and x.element_size() > 1 else x, tree)


def cotangent(output, salt=0):
    """Scrambled values that every floating dtype holds exactly, made without touching the host."""
    index = torch.arange(1009, device=output.device) + 7 * salt + 3
    pattern = (((index * index * index) % 1009 % 255 - 127) / 128).to(output.dtype)
    return pattern.repeat(output.numel() // 1009 + 1)[: output.numel()].view(output.shape)


def evaluate(function, arguments, wrt=(), make_cotangent=cotangent):
    """The list of outputs, and the gradients of the arguments named in `wrt`, by name."""
    leaves = {name: map_tensors(lambda x: x.detach().requires_grad_(), arguments[name]) for name in wrt}
    outputs = tree_leaves(function(**arguments | leaves))
    if not wrt:
        return outputs, {}
    floating = [output for output in outputs if output.is_floating_point()]
    cotangents = [make_cotangent(output, salt) for salt, output in enumerate(floating)]
    torch.autograd.backward(floating, cotangents, inputs=tree_leaves(leaves))
    return [output.detach() for output in outputs], map_tensors(lambda x: x.grad, leaves)


def capture(call):
    """A CUDA graph of `call()`, and the result that each replay overwrites."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = call()
    return graph, result
