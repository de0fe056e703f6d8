"""Patched models under DDP and FSDP2, against the unpatched model that sees each rank's batch in turn."""

import copy

import pytest
import torch
from forced_routing import forced_step
from tiny_models import (
    CONFIGS,
    KERNELS,
    SWAPPED,
    assert_same_outputs,
    batch,
    build,
    counts,
    gradients,
    kernel_calls,
    kernels_of,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import moesaic

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize("ranks", ["cpu-gloo-2", "cuda-nccl-1"], indirect=True),
]


def step_on_all_batches(plain, group, device):
    """Leaves the mean gradient in `plain`. Returns this rank's batch, and its output."""
    batches = [batch(device) for _ in range(group.size())]
    outputs = [plain(**inputs) for inputs in batches]
    torch.stack([output.loss for output in outputs]).mean().backward()
    return batches[group.rank()], outputs[group.rank()]


def assert_step(model, inputs, expected, kernels):
    with kernel_calls() as calls:
        actual = model(**inputs)
    assert calls == kernels
    assert_same_outputs(actual, expected)
    actual.loss.backward()


def shard(model, group, device, also=()):
    """A unit for each layer and the root, as transformers makes them, and for names that end in `also`."""
    mesh = DeviceMesh.from_group(group, device)
    for name, module in model.named_modules():
        if name.endswith(also):
            fully_shard(module, mesh=mesh)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def assert_same_sharded_gradients(model, plain):
    whole = {name: gradient.full_tensor() for name, gradient in gradients(model).items()}
    torch.testing.assert_close(whole, gradients(plain), rtol=1e-3, atol=1e-5)


def check_ddp(group, device, architecture):
    plain = build(architecture, device, use_cache=False)
    model = copy.deepcopy(plain)
    moesaic.patch(model)
    wrapped = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    assert_step(wrapped, *step_on_all_batches(plain, group, device), KERNELS[architecture])
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_ddp(ranks, architecture):
    ranks.run(check_ddp, architecture)


def check_fsdp(group, device, architecture, patch_first):
    plain, runs = build(architecture, device, use_cache=False), []
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    report = moesaic.patch(model) if patch_first else None
    shard(model, group, device)
    report = report or moesaic.patch(model)
    assert (counts(report), report.skipped) == (SWAPPED[architecture], [])

    inputs, expected = step_on_all_batches(plain, group, device)
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_step(model, inputs, expected, KERNELS[architecture])
    assert len(runs) == 2
    assert_same_sharded_gradients(model, plain)

    report.undo()
    assert all(isinstance(module, FSDPModule) for module in (model, *model.model.layers))
    assert_step(model, inputs, expected, {})
    assert len(runs) == 4
    assert counts(moesaic.patch(model)) == SWAPPED[architecture]
    with torch.no_grad():
        assert kernels_of(model, inputs) == KERNELS[architecture]


@pytest.mark.parametrize("order", ["patch first", "shard first"])
@pytest.mark.parametrize("architecture", CONFIGS)
def test_fsdp2(ranks, architecture, order):
    ranks.run(check_fsdp, architecture, order == "patch first")


def check_small_units(group, device):
    plain = build("deepseek_v4", device, use_cache=False)
    model = copy.deepcopy(plain)
    shard(model, group, device, also=("attn_hc", "ffn_hc", "hc_head", "mlp.gate"))
    assert counts(moesaic.patch(model)) == SWAPPED["deepseek_v4"]
    # FSDP2's hooks on `ffn_hc` split its fused call in two.
    assert_step(model, *step_on_all_batches(plain, group, device), KERNELS["deepseek_v4"] | {"mhc": 9})
    assert_same_sharded_gradients(model, plain)


def test_fsdp2_with_a_unit_for_each_swapped_module(ranks):
    ranks.run(check_small_units)


def check_replay(group, device, wrapper):
    plain = build("deepseek_v3", device, use_cache=False)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    moesaic.patch(model)
    if wrapper == "fsdp2":
        shard(model, group, device, also=("mlp.gate",))
    wrapped = DistributedDataParallel(model, process_group=group) if wrapper == "ddp" else model

    steps = [forced_step(plain, batch(device)) for _ in range(group.size())]
    torch.stack([output.loss for _, output in steps]).mean().backward()
    assert_step(wrapped, *steps[group.rank()], {"route": 4})
    if wrapper == "fsdp2":
        assert_same_sharded_gradients(model, plain)
    else:
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_routing_replay(ranks, wrapper):
    ranks.run(check_replay, wrapper)
