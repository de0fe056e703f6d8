"""`rl.rollout` and `rl.first_difference`."""

from unittest import mock

import accelerate
import pytest
import torch
import transformers
from exact_models import ARCHITECTURES, build, every_precision, exact, prompts, training_log_probs
from support.calls import cpu_only
from support.compare import assert_same_bits
from test_patch_distributed import shard
from tiny_models import VOCABULARY, large_results, with_lora
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import moesaic
from moesaic import rl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_device")]

ENDS = list(range(3, 14))  # Enough of them that rows end at different steps.
FILTERS = {"top_p": 0.9, "temperature": 1.3}


def sample(model, lengths=(5, 1, 9), **options):
    return rl.rollout(model, *prompts(lengths), **{"max_new_tokens": 12, "eos_token_id": ENDS} | options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@every_precision
def test_log_probs_are_those_of_training(architecture, device, precision):
    model = exact(architecture, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    model = with_lora(model, target_modules="all-linear") if precision == "autocast" else model
    model.gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        result = sample(model, **FILTERS)
        assert all(module.training for module in model.modules())
        trained = training_log_probs(model, result, **FILTERS)
    assert_same_bits(result.log_probs, trained)
    assert trained.isfinite().all() and trained.min() < -1
    trained.sum().backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize("rank", [2, 8, 24])
def test_with_lora_whether_or_not_the_factors_are_hooked(rank):
    """Multiples of 8 take a kernel of their own on CUDA. A hook sends an adapter through PEFT's code."""
    sizes = {"hidden_size": 96, "moe_intermediate_size": 24, "initializer_range": 0.1}
    model = with_lora(exact("qwen3_moe", torch.bfloat16, **sizes), target_modules="all-linear", r=rank)
    weights = dict(model.named_parameters())
    result = sample(model)
    assert all(weights[name] is each for name, each in model.named_parameters())
    assert_same_bits(training_log_probs(model, result), result.log_probs)
    for name, module in model.named_modules():
        if name.endswith("lora_A.default"):
            module.register_forward_hook(lambda *_: None)
    assert_same_bits(training_log_probs(model, result), result.log_probs)
    with model.disable_adapter():
        without = sample(model)
        assert_same_bits(training_log_probs(model, without), without.log_probs)


def test_rows_after_their_end():
    model = exact("qwen3_moe", pad_token_id=2)
    result = sample(model, (5, 1, 9, 2, 2, 2), max_new_tokens=200, max_kept=40, record_routing=True)
    live = result.attention_mask[:, 9:].bool()
    is_end = torch.isin(result.tokens, torch.tensor(ENDS))
    assert torch.equal(live, is_end.cumsum(1) - is_end.long() == 0) and not live.all()
    assert is_end.sum(1).eq(1).all() and live[:, -1].any()
    assert result.tokens[~live].eq(2).all() and result.log_probs[~live].eq(0).all()
    assert torch.equal(result.sequences[:, 9:], result.tokens)

    logits = model(result.sequences, attention_mask=result.attention_mask).logits[:, 8:-1]
    assert_same_bits(moesaic.log_probs(logits, result.tokens, kept=result.kept), result.log_probs)
    was_run = result.attention_mask.bool() & result.attention_mask.roll(-1, 1).bool()
    was_run[:, -1] = False
    assert result.routing.dtype == torch.int32 and result.routing.shape == (*was_run.shape, 2, 3)
    assert (result.routing[was_run] >= 0).all() and (result.routing[~was_run] == -1).all()


def test_the_model_gives_the_default_ends():
    model = exact("llama")
    assert sample(model, eos_token_id=None).attention_mask[:, 9:].all()
    model.generation_config.eos_token_id = list(range(VOCABULARY))
    assert sample(model, eos_token_id=None, progress=True).tokens.shape == (3, 1)


def test_a_seeded_row_is_the_same_in_any_batch():
    model, (ids, mask) = exact("deepseek_v3"), prompts((5, 1, 9, 5))
    ids[3], seeds, top_k = ids[0], [7, -8, 9, 7 + 2**32], torch.tensor([50, 2, 20, 50])
    together = rl.rollout(model, ids, mask, max_new_tokens=9, eos_token_id=ENDS[:4], seeds=seeds, top_k=top_k)
    assert not torch.equal(together.tokens[0], together.tokens[3])
    for row, seed in enumerate(seeds):
        prompt, options = ids[row, mask[row] == 1][None], {"seeds": [seed], "top_k": top_k[row].item()}
        alone = rl.rollout(model, prompt, max_new_tokens=20, eos_token_id=ENDS[:4], **options)
        count = together.attention_mask[row, 9:].sum()
        assert torch.equal(alone.tokens[0, :count], together.tokens[row, :count])
        assert_same_bits(alone.log_probs[0, :count], together.log_probs[row, :count])


def test_without_seeds_it_follows_pytorchs_generator():
    model, results = exact("llama"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(rl.rollout(model, torch.ones(2, 1).int(), max_new_tokens=9).tokens.tolist())
    assert results[0] == results[1] != results[2] and results[0][0] != results[0][1]


def test_tokens_follow_the_distribution():
    model, ids = exact("llama"), torch.full((20000, 1), 5)
    drawn = rl.rollout(model, ids, max_new_tokens=1, top_k=4).tokens.flatten().bincount(minlength=VOCABULARY)
    top = model(ids[:1]).logits[0, 0].detach().topk(4)
    assert drawn[top.indices].sum() == len(ids)
    torch.testing.assert_close(
        drawn[top.indices] / len(ids), top.values.float().softmax(0), rtol=0, atol=0.015
    )


@pytest.mark.parametrize("architecture", ["granitemoe", "glm4_moe", "qwen2_moe"])
def test_recorded_routing_replays(architecture):
    model = exact(architecture)
    result = sample(model, record_routing=True)
    assert_same_bits(training_log_probs(model, result, result.routing), result.log_probs)
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "router.weight")):
            weight.data.normal_(std=0.2)
    picks = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: picks.append(inputs[1]))
    training_log_probs(model, result, result.routing)
    recorded = result.routing.flatten(0, 1)
    assert torch.equal(torch.stack(picks, 1)[recorded >= 0], recorded[recorded >= 0].long())


def test_autocast_casts_each_weight_once(device):
    model = exact("qwen3_moe", torch.float32, moe_intermediate_size=256)
    weights, size = dict(model.named_parameters()), model.model.layers[0].mlp.experts.down_proj.numel()
    with torch.autocast(device, torch.bfloat16):
        assert large_results(size, lambda: sample(model, (1,), eos_token_id=None)) == [torch.bfloat16] * 4
    assert all(weights[name] is each for name, each in model.named_parameters())


def test_an_offloaded_model_under_autocast(device):
    model = accelerate.cpu_offload(exact("qwen3_moe", torch.float32), torch.device(device))
    with torch.autocast(device, torch.bfloat16):
        result = sample(model)
        assert_same_bits(training_log_probs(model, result), result.log_probs)


def check_ranks(group, device, style):
    """The ranks take different numbers of steps, so a collective in a step would hang."""
    with torch.device(device):
        model, (ids, mask) = exact("qwen3_moe", torch.float32 if "bf16" in style else None), prompts()
    if style == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    elif style == "fsdp2":
        shard(model, group, device, also=("experts", "lm_head"))
    else:
        options = {
            "mesh": DeviceMesh.from_group(group, device),
            "mp_policy": MixedPrecisionPolicy(torch.bfloat16),
        }
        for module in (*model.model.layers, model):
            fully_shard(module, **options)
    for _ in range(2):
        result = rl.rollout(model, ids, mask, max_new_tokens=3 + 4 * group.rank())
        assert style == "ddp" or all(isinstance(each, DTensor) for each in model.parameters())
        trained = training_log_probs(model, result)
        assert_same_bits(trained, result.log_probs)
        trained.sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()


@pytest.mark.parametrize("style", ["ddp", "fsdp2", "fsdp2 in bf16"])
@pytest.mark.parametrize(("device", "ranks"), [("cpu", "cpu-gloo-2"), ("cuda", "cuda-nccl-1")], indirect=True)
def test_ranks(ranks, style):
    ranks.run(check_ranks, style)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1], [1, 0]])}, ValueError, "padded on the left"),
        ({"attention_mask": torch.tensor([[1, 1], [0, 0]])}, ValueError, "at least one token"),
        ({"attention_mask": torch.ones(2, 3)}, ValueError, "attention_mask must have shape"),
        ({"input_ids": torch.ones(2).long()}, ValueError, "input_ids must be integers"),
        ({"input_ids": [[1]]}, TypeError, "input_ids must be a tensor"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"seeds": [1]}, ValueError, "one integer for each of 2 rows"),
        ({"seeds": [0.5, 1]}, TypeError, "seeds must be an int"),
        ({"top_p": torch.ones(3)}, ValueError, "top_p must have one value for each"),
        ({"temperature": -1.0}, ValueError, "temperature"),
        ({"record_routing": True}, ValueError, "needs a model with routers"),
    ],
    ids=range(11),
)
def test_bad_input(change, error, message):
    model = exact("llama")
    with pytest.raises(error, match=message):
        rl.rollout(model, **{"input_ids": torch.ones(2, 2).long(), "max_new_tokens": 2} | change)
    assert model.training


def test_other_modes_and_nan_logits_raise():
    model = build("mixtral")
    moesaic.patch(model, "fast")
    with pytest.raises(ValueError, match='mode="exact"'):
        sample(model)
    model = exact("llama")
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RuntimeError, match=r"rows \[0, 1, 2\] give no distribution"):
        sample(model)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_first_difference_finds_none_only_once_patched(architecture):
    model, ids = build(architecture), torch.randint(VOCABULARY, (2, 9))
    assert rl.first_difference(model, ids).startswith("model.")
    model = model.bfloat16() if ids.is_cuda else model
    moesaic.patch(model, "exact")
    assert rl.first_difference(model, ids) is None


@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.kv_b_proj", "model.layers.1.mlp.experts", "model.norm", "lm_head"]
)
def test_first_difference_names_a_planted_one(name):
    model = exact("deepseek_v3")

    def depend_on_the_batch(module, inputs, output):
        return output.nextafter(output + 1) if output.numel() == 2 * 6 * output.shape[-1] else output

    model.get_submodule(name).register_forward_hook(depend_on_the_batch)
    assert rl.first_difference(model, torch.randint(VOCABULARY, (2, 6))) == name


@cpu_only
def test_first_difference_does_not_compare_rows_that_are_sorted_by_expert():
    model = build("mixtral", hidden_size=48, intermediate_size=32)
    model.set_experts_implementation("grouped_mm")
    moesaic.patch(model, "exact")
    experts = model.model.layers[0].mlp.experts
    moesaic.unpatch(experts)
    # Nothing else can differ, and the check would refuse these experts.
    with mock.patch("moesaic.integrations.transformers._exact.check_call", return_value=[]):
        found = rl.first_difference(model, torch.randint(VOCABULARY, (2, 6)))
    assert found in (None, "model.layers.0.mlp.experts")


def test_first_difference_takes_any_model():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=48, vocab_size=VOCABULARY))
    model.transformer.wpe.register_forward_hook(lambda _, inputs, output: output + output.shape[1])
    assert rl.first_difference(model, torch.randint(VOCABULARY, (2, 6))) == "transformer.wpe"
