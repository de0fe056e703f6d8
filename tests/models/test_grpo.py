"""`moesaic.integrations.trl.GRPOTrainer`."""

import os

import accelerate
import datasets
import peft
import pytest
import torch
import trl
from exact_models import build
from support.calls import cpu_only, gpu_only
from support.ranks import RankPool, Ranks
from tiny_models import kernel_calls, kernels_of, tokenizer

import moesaic
from moesaic.integrations.trl import GRPOTrainer

pytestmark = pytest.mark.slow

DIFFERENCE = "sampling/max_logp_difference"
# Apart from these, the settings are TRL's: fp32 weights under bf16 autocast, with checkpointing.
SETTINGS = {
    "use_cpu": True,
    "max_steps": 2,
    "max_completion_length": 6,
    "learning_rate": 1e-2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
PROMPTS = datasets.Dataset.from_dict({"prompt": ["5", "6 7 8", "9 10", "11 12 13 14 15"] * 8})


@pytest.fixture(autouse=True)
def trainers_device(device, monkeypatch):
    monkeypatch.setitem(SETTINGS, "use_cpu", device == "cpu")


def large_numbers(completion_ids, **_):
    return [sum(token > 48 for token in tokens) / len(tokens) for tokens in completion_ids]


def save(folder, architecture="qwen3_moe", **changes):
    build(architecture, eos_token_id=[2, 3, 4, 5, 6, 7], **changes).save_pretrained(folder)
    return str(folder)


def make(folder, cls=GRPOTrainer, lora=False, named=None, model=None, **changes):
    return cls(
        model or str(folder),
        large_numbers,
        trl.GRPOConfig(f"{folder}/output", **SETTINGS | changes),
        PROMPTS,
        processing_class=tokenizer(),
        **{"peft_config": peft.LoraConfig(r=2, target_modules="all-linear") if lora else None}
        | (named or {}),
    )


def train_exactly(trainer):
    trainer.train()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [step[DIFFERENCE] for step in steps] == [0] * trainer.args.max_steps
    assert all(0 < step["grad_norm"] < torch.inf for step in steps)
    if trainer.beta:
        assert steps[0]["kl"] == 0 < steps[-1]["kl"]
    return steps


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"top_p": 0.9, "temperature": 0.8, "beta": 0.1}),
        ("qwen3_moe", {"lora": True, "beta": 0.1, "top_k": 20}),
        ("granitemoe", {"min_p": 0.01, "entropy_coef": 0.1, "mask_truncated_completions": True}),
        ("deepseek_v3", {"top_p": 0.9, "num_iterations": 2, "steps_per_generation": 2, "max_steps": 4}),
        ("llama", {"bf16": False, "gradient_accumulation_steps": 2, "lora": True, "top_p": None}),
    ],
)
def test_the_difference_is_zero(device, tmp_path, architecture, changes):
    if device == "cuda" and "bf16" in changes:
        changes = changes | {"model_init_kwargs": {"dtype": "bfloat16"}}
    with kernel_calls() as calls:
        train_exactly(make(save(tmp_path, architecture), **changes))
    assert calls["log_probs"]


@gpu_only
def test_fp32_on_a_gpu_raises_at_construction(tmp_path):
    with pytest.raises(ValueError, match="fp32 on a GPU"):
        make(save(tmp_path), bf16=False)


def test_a_planted_difference_is_logged(tmp_path):
    trainer = make(save(tmp_path), max_steps=1, named={"eval_dataset": PROMPTS.select([0])})
    assert trainer.evaluate()[f"eval_{DIFFERENCE}"] == 0
    trainer.model.model.norm.register_forward_hook(lambda norm, _, output: output * (1 + 0.1 * norm.training))
    trainer.train()
    assert trainer.state.log_history[0][DIFFERENCE] > 0.01


@pytest.mark.parametrize(("max_kept", "share"), [(2, 1), (4096, 0)])
def test_the_share_of_cut_sets_is_logged(tmp_path, max_kept, share):
    steps = train_exactly(make(save(tmp_path), top_p=0.99, max_steps=1, named={"max_kept": max_kept}))
    assert steps[0]["sampling/cut_share"] == share


@cpu_only
@pytest.mark.parametrize("architecture", ["qwen3_moe", "granitemoe"])
def test_the_loss_and_its_gradients_are_trls(tmp_path, architecture):
    settings = {"bf16": False, "temperature": 0.7, "entropy_coef": 0.1, "router_aux_loss_coef": 0.1}
    ours, stock = (
        make(save(tmp_path, architecture), cls, **settings) for cls in (GRPOTrainer, trl.GRPOTrainer)
    )
    stock.model.set_experts_implementation("eager")  # PyTorch's grouped product refuses odd sizes.
    stock.model.load_state_dict(ours.model.state_dict())
    inputs = ours._generate_and_score_completions([PROMPTS[0]] * 8 + [PROMPTS[3]] * 8)
    results = []
    for trainer in (ours, stock):
        trainer.current_gradient_accumulation_steps = 1
        loss = trainer.compute_loss(trainer.model.train(), inputs)
        results.append((loss, torch.autograd.grad(loss, list(trainer.model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_the_reward_rises_and_the_result_loads_unpatched(device, tmp_path):
    trainer = make(save(tmp_path, "llama"), max_steps=12, per_device_train_batch_size=32)
    rewards = [step["reward"] for step in train_exactly(trainer)]
    assert rewards[-1] > rewards[0] + 0.2
    trainer.save_model(tmp_path / "trained")
    loaded = type(build("llama")).from_pretrained(tmp_path / "trained").to(device)
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert trainer.model.generate(torch.tensor([[9]], device=device), max_new_tokens=1).shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_vllm": True}, "use_vllm"),
        ({"repetition_penalty": 1.1}, "repetition_penalty"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "generation_kwargs"),
        ({"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32"),
        ({"named": {"rollout_func": print}}, "rollout_func"),
        ({"named": {"peft_config": peft.LoraConfig(target_modules=["q_proj"], lora_dropout=0.1)}}, "dropout"),
    ],
    ids=range(6),
)
def test_a_setting_that_cannot_be_honoured_raises_at_construction(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        make(save(tmp_path), **changes)


@pytest.mark.parametrize(("mode", "kernel"), [("routing", "route"), ("fast", "experts")])
def test_a_refused_model_keeps_its_patch(device, tmp_path, mode, kernel):
    model = build("mixtral", attention_dropout=0.1).to(device)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]], device=device)}
    moesaic.patch(model, mode)
    before = kernels_of(model, inputs)
    with pytest.raises(ValueError, match="dropout"):
        make(tmp_path, model=model)
    assert kernel in before and kernels_of(model, inputs) == before


def test_unpatch_removes_what_the_trainer_added(tmp_path):
    ours, trls = (make(save(tmp_path), cls).model for cls in (GRPOTrainer, trl.GRPOTrainer))
    moesaic.unpatch(ours)
    assert ours.forward.__code__ is trls.forward.__code__


def test_disable_dropout_covers_attention_and_jitter(tmp_path):
    folder = save(tmp_path, "mixtral", attention_dropout=0.1, router_jitter_noise=0.1)
    train_exactly(make(folder, disable_dropout=True))


def allow_fsdp_on_the_cpu():
    """accelerate picks DDP there whatever is asked. This makes the choice that it makes on a GPU."""
    initialize = accelerate.state.AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = state.distributed_type
            fsdp_plugin.set_mixed_precision(state.mixed_precision)

    accelerate.state.AcceleratorState.__init__ = with_fsdp


def check_ranks(group, device, folder, changes):
    rank = str(group.rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    if "fsdp" in changes:
        allow_fsdp_on_the_cpu()
    trainer = make(folder, **changes)
    train_exactly(trainer)
    wrapper = type(trainer.model_wrapped).__name__
    assert wrapper.startswith("FSDP" if "fsdp" in changes else "DistributedDataParallel")


@cpu_only
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("style", [{}, {"fsdp": True, "fsdp_config": {"version": 2}}], ids=["ddp", "fsdp2"])
def test_two_ranks(tmp_path, style, lora):
    pool = RankPool("cpu", processes=2)  # accelerate keeps its settings for the life of a process.
    try:
        Ranks(pool, "gloo", 2).run(
            check_ranks, save(tmp_path), style | {"lora": lora, "beta": 0.1, "top_p": 0.9}
        )
    finally:
        pool.stop()
