"""Fast mode on two ranks: under DDP, FSDP2, and transformers' tensor and expert parallelism."""

import contextlib
import copy
import os
import sys

import pytest
import torch
import transformers
from support.ranks import RankPool, Ranks
from test_patch_distributed import assert_same_sharded_gradients, shard, step_on_all_batches
from tiny_models import assert_same_outputs, batch, build, gradients, kernel_calls, kernels_of, with_lora
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import moesaic

pytestmark = pytest.mark.slow

LORA = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(scope="module")
def two_ranks():
    """transformers shards over the whole world, so these cannot be a part of the suite's larger pool."""
    pool = RankPool("cpu", processes=2)
    yield Ranks(pool, "gloo", 2)
    pool.stop()


def assert_fast_step(model, inputs, expected, expert_kernels):
    with kernel_calls() as calls:
        actual = model(**inputs)
    assert_same_outputs(actual, expected)
    assert calls.items() >= (expert_kernels | {"rms_norm": 9, "log_probs": 1}).items()
    actual.loss.backward()


def expert_kernels(lora):
    return {"grouped_linear": 12} if lora else {"experts": 2}


def models(lora):
    plain = build("qwen3_moe", use_cache=False)
    plain = with_lora(plain, **LORA) if lora else plain
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return plain, model


def check_ddp(group, device, lora):
    plain, model = models(lora)
    moesaic.patch(model, "fast")
    wrapped = DistributedDataParallel(model, process_group=group)
    for _ in range(2):  # DDP notices in the second step if some parameter got no gradient in the first.
        assert_fast_step(wrapped, *step_on_all_batches(plain, group, device), expert_kernels(lora))
        torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_ddp(two_ranks, lora):
    two_ranks.run(check_ddp, lora)


def check_fsdp(group, device, lora, patch_first, units):
    plain, model = models(lora)
    report = moesaic.patch(model, "fast") if patch_first else None
    shard(model.get_base_model() if lora else model, group, device, also=units)
    assert not (report or moesaic.patch(model, "fast")).skipped
    assert_fast_step(model, *step_on_all_batches(plain, group, device), expert_kernels(lora))
    assert_same_sharded_gradients(model, plain)


@pytest.mark.parametrize("units", [(), ("experts",)], ids=["layers", "experts too"])
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch first", "shard first"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_fsdp2(two_ranks, lora, patch_first, units):
    two_ranks.run(check_fsdp, lora, patch_first, units)


def load_in_parallel(folder, group, style, **options):
    os.environ.update(RANK=str(group.rank()), LOCAL_RANK=str(group.rank()), WORLD_SIZE="2")
    if style == "tensor":
        config = DistributedConfig(tp_size=2)
    elif hasattr(DistributedConfig, "ep_size"):
        config = DistributedConfig(tp_size=2, ep_size=2, ep_implementation=style)
    else:  # transformers 5.17 has one way, which is an all-reduce.
        config = DistributedConfig(tp_size=2, enable_expert_parallel=True)
    # transformers silences the other ranks for good.
    with contextlib.redirect_stdout(sys.stdout), contextlib.redirect_stderr(sys.stderr):
        return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, **options)


def local_gradients(model):
    return {
        name: each.to_local() if isinstance(each, DTensor) else each
        for name, each in gradients(model).items()
    }


def check_parallel(group, device, folder, style, way):
    """The logits are those of the whole model, and each shard's gradient that of the unpatched shard."""
    whole, inputs = transformers.AutoModelForCausalLM.from_pretrained(folder), batch()
    plain = load_in_parallel(folder, group, style)
    plain(**inputs).loss.backward()
    if way == "patch":
        model = load_in_parallel(folder, group, style)
        report = moesaic.patch(model, "fast")
        assert all(name.endswith("mlp.gate") for name in report.skipped), report
        assert_fast_step(model, inputs, whole(**inputs), {"experts": 2})
        report.undo()
        assert not kernels_of(model, inputs) and model.model.layers[0].mlp.experts.config is model.config
    else:
        moesaic.integrations.transformers.register()
        model = load_in_parallel(folder, group, style, experts_implementation="moesaic")
        assert kernels_of(model, inputs) == {"experts": 2}
        model(**inputs).loss.backward()
    assert any(isinstance(each, DTensor) for each in model.parameters())
    assert style == "tensor" or model.model.layers[0].mlp.experts.num_experts == 4
    torch.testing.assert_close(local_gradients(model), local_gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("way", ["patch", "register"])
@pytest.mark.parametrize("style", ["tensor", "all_reduce", "all_to_all"])
def test_tensor_and_expert_parallelism(two_ranks, style, way, tmp_path):
    build("qwen3_moe", use_cache=False, output_router_logits=False).save_pretrained(tmp_path)
    two_ranks.run(check_parallel, tmp_path, style, way)
