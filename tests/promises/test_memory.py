"""Memory that is freed, shared, overlapping, too small or exactly enough."""

import pytest
import torch
from support.calls import gpu_only, map_tensors
from support.compare import assert_same_bits
from support.inputs import normal
from support.memory import largest_allocation
from support.operations import each_operation
from support.process import run_python
from torch.utils._pytree import tree_leaves

import moesaic
from moesaic import _native

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@each_operation()
@pytest.mark.parametrize("tokens", [13, 700])
def test_the_measured_workspace_is_enough(device, operation, tokens):
    """PyTorch's allocator gives each block room of its own. A C++ caller has one buffer."""
    strided = lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)  # noqa: E731
    arguments = map_tensors(strided, operation.make(tokens, BF16, device))
    expected = operation.run(arguments)
    _native.measure_workspace(True)
    try:
        assert_same_bits(operation.run(arguments), expected)
    finally:
        _native.measure_workspace(False)


@each_operation(lambda operation: operation.function in vars(moesaic).values())
def test_a_freed_storage_is_refused(device, operation):
    """FSDP frees a shard like this, and its views remain."""
    arguments = operation.make(5, BF16, device)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            freed = torch.stack([value, value])[1]
            freed.untyped_storage().resize_(0)
            with pytest.raises(ValueError, match=rf"\b{name}\b.*freed"):
                operation.function(**arguments | {name: freed})


@each_operation()
def test_a_copy_on_write_input_is_not_copied(device, operation):
    arguments = map_tensors(torch._lazy_clone, operation.make(5, BF16, device))
    operation.function(**arguments)
    assert all(torch._C._is_cow_tensor(x) for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))


def test_a_copy_on_write_output_leaves_its_source_alone(device):
    source = torch.zeros(2, device=device)
    bias = torch._lazy_clone(source)
    moesaic.update_bias(bias, torch.tensor([1, 3], device=device), 0.5)
    assert (source.tolist(), bias.tolist()) == ([0, 0], [0.5, -0.5])


def test_the_negative_bit_is_read_but_not_written(device):
    x = normal(4, 128, device=device)
    q, scales = moesaic.quantize(torch._neg_view(x))
    assert_same_bits((q, scales), moesaic.quantize(-x))
    with pytest.raises(ValueError, match="out"):
        moesaic.quantize(x, out=(q, torch._neg_view(scales)))
    with pytest.raises(ValueError, match="bias"):
        moesaic.update_bias(torch._neg_view(x[0]), torch.arange(128, device=device), 0.1)


@pytest.mark.parametrize("name", ["quantize", "swiglu_quantize"])
def test_an_overlapping_out_is_refused(device, name):
    function, x = getattr(moesaic, name), normal(64, 256, device=device)
    (q, scales), before = function(x), x.clone()

    def inside(host, like):
        return host.flatten().view(torch.uint8)[-like.nbytes :].view(like.dtype).view(like.shape)

    for out in [(inside(x, q), scales), (q, inside(x, scales)), (q, inside(q, scales))]:
        with pytest.raises(ValueError, match=r"out\b.*overlap"):
            function(x, out=out)
    assert_same_bits(x, before)


def test_parts_of_one_buffer_do_not_overlap(device):
    buffer = normal(64 * 128 + 64 * 32 + 64, device=device)
    x, q, scales = buffer.split([64 * 128, 64 * 32, 64])
    out = (q.view(FP8).view(64, 128), scales.view(64, 1))
    assert_same_bits(moesaic.quantize(x.view(64, 128), out=out), moesaic.quantize(x.view(64, 128)))


def test_an_output_too_large_for_the_device_is_pytorchs_error(device):
    x = torch.zeros((), device=device).expand(2**30, 2**20)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        moesaic.swiglu(x)
    assert not moesaic.swiglu(x[:1]).any()


def test_layers_of_very_different_lengths_need_little_memory(device):
    layers = [normal(16384, 256, device=device), *normal(400, 1, 256, device=device)]
    assert 0 < largest_allocation(device, lambda: moesaic.balance_loss(layers, 8)) < 32 << 20


WIDE_ROUTES = """
import torch, moesaic
from support.cuda_driver import stack_limit
moesaic.route(torch.randn(8, 128, device="cuda"), 8)
before = stack_limit()
for experts in (896, 4096):
    logits = torch.randn(8, experts, device="cuda", requires_grad=True)
    (moesaic.route(logits, 16)[0].sum() + moesaic.balance_loss(logits, 16)).backward()
assert stack_limit() == before, f"the stack of each thread grew from {before} to {stack_limit()} bytes"
"""


@gpu_only
@pytest.mark.slow
def test_many_experts_take_no_local_memory(device):
    """The driver reserves a kernel's stack for every thread that the card can hold, for good."""
    run_python(WIDE_ROUTES)
