"""The modules and the losses under PyTorch's data-parallel wrappers."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import normal
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import moesaic
from moesaic import reference
from moesaic.nn import MoE, Router

pytestmark = pytest.mark.slow
two_ranks = pytest.mark.parametrize("ranks", ["cpu-gloo-2", "cuda-gloo-2"], indirect=True)
each_wrapper = pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])


def wrapped(module, wrapper, group, device):
    if wrapper == "ddp":
        return DistributedDataParallel(module, process_group=group)
    return fully_shard(module, mesh=DeviceMesh.from_group(group, device))


def own_part(whole, like, group):
    return whole.chunk(group.size())[group.rank()] if hasattr(like, "to_local") else whole


def check_the_bias_follows_the_whole_load(group, device, wrapper):
    router = Router(2, 2, 1, bias=True, device=device)
    router.weight.data.copy_(torch.eye(2))
    model = wrapped(router, wrapper, group, device)
    x = torch.eye(2, device=device)[[[0, 0, 0, 1], [1, 1, 1, 1]][group.rank()]]
    for _ in range(4):
        model(x)[2].sum().backward()
    assert router.counts.tolist() == [[12, 4], [0, 16]][group.rank()]
    router.update_bias(0.5, group=group)
    assert router.bias.tolist() == [0.5, -0.5]


@two_ranks
@each_wrapper
def test_the_bias_follows_the_whole_load(ranks, wrapper):
    ranks.run(check_the_bias_follows_the_whole_load, wrapper)


def check_losses_have_the_unsharded_gradient(group, device, wrapper):
    router, x = Router(16, 8, 2, device=device), normal(group.size(), 20, 16, device=device)
    for name, options in [("balance_loss", {"top_k": 2}), ("z_loss", {})]:
        weight = router.weight.detach().double().requires_grad_()
        getattr(reference, name)(x.double() @ weight.T, **options).backward()
        replica = copy.deepcopy(router)
        model = wrapped(replica, wrapper, group, device)
        getattr(moesaic, name)(model(x[group.rank()])[2], group=group, **options).backward()
        grad = replica.weight.grad
        local = grad.to_local() if wrapper == "fsdp2" else grad
        assert_near(local, own_part(weight.grad, grad, group), absolute=1e-5 * peak(weight.grad), name=name)


@two_ranks
@each_wrapper
def test_losses_have_the_unsharded_gradient(ranks, wrapper):
    ranks.run(check_losses_have_the_unsharded_gradient, wrapper)


def check_a_layer_trains_as_in_one_process(group, device, wrapper):
    def loss(model, x, ids, group=None):
        y, logits = model(x, ids=ids)
        return y.square().mean() + 0.1 * moesaic.balance_loss(logits, 2, group=group)

    alone = MoE(24, 20, 6, 2, shared_size=10, device=device)
    replica = copy.deepcopy(alone)
    model = wrapped(replica, wrapper, group, device)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (alone, replica)]
    # In the last step each rank leaves some experts idle, and both leave the last two.
    split = torch.tensor([[0, 1], [2, 3]], device=device)[:, None].expand(2, 11, 2)
    for ids in (None, None, split):
        x = normal(2, 11, 24, device=device)
        loss(alone, x, ids).backward()
        loss(model, x[group.rank()], None if ids is None else ids[group.rank()], group).backward()
        for (name, whole), own in zip(alone.named_parameters(), replica.parameters(), strict=True):
            local = own.grad.to_local() if wrapper == "fsdp2" else own.grad
            assert_near(
                local, own_part(whole.grad, own.grad, group), absolute=1e-5 * peak(whole.grad), name=name
            )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("ranks", ["cpu-gloo-2"], indirect=True)
@each_wrapper
def test_a_layer_trains_as_in_one_process(ranks, wrapper):
    ranks.run(check_a_layer_trains_as_in_one_process, wrapper)


def check_update_bias_needs_a_group(group, device):
    router = Router(2, 2, 1, bias=True, device=device)
    router.counts[group.rank()] = 1
    with pytest.raises(ValueError, match="group"):
        router.update_bias(0.5)
    alone = dist.new_group([dist.get_rank()], use_local_synchronization=True)
    router.update_bias(0.5, group=alone)
    dist.destroy_process_group(alone)
    assert router.bias[group.rank()] == -0.5


@two_ranks
def test_update_bias_needs_a_group_in_a_job_of_several_ranks(ranks):
    ranks.run(check_update_bias_needs_a_group)


def check_a_dtensor_is_refused(group, device):
    mesh = DeviceMesh.from_group(group, device)
    with pytest.raises(NotImplementedError, match="route"):
        moesaic.route(DTensor.from_local(normal(4, 8, device=device), mesh, [Shard(1)]), 2)


@two_ranks
def test_a_dtensor_is_refused(ranks):
    ranks.run(check_a_dtensor_is_refused)


def check_buffer_dtype(group, device):
    router = Router(8, 4, 2, bias=True, device=device)
    expected = router.bias.normal_().clone()
    narrow = MixedPrecision(param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16)
    model = FullyShardedDataParallel(router, group, mixed_precision=narrow)
    for _ in range(2):
        model(normal(9, 8, device=device))[0].square().sum().backward()
        reference.update_bias(expected, router.counts, 1e-3)
        router.update_bias(1e-3, group=group)
        assert_same_bits((router.bias, model.state_dict()["bias"]), (expected, expected))


@pytest.mark.parametrize("ranks", ["cuda-nccl-1"], indirect=True)
def test_the_bias_is_exact_under_fsdps_buffer_dtype(ranks):
    ranks.run(check_buffer_dtype)
