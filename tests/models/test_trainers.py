"""Fast mode under transformers' Trainer and TRL's SFTTrainer, against the unpatched model, step by step."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from forced_routing import forced_step
from tiny_models import VOCABULARY, batch, build, kernel_calls, tokenizer, with_lora

import moesaic

pytestmark = pytest.mark.slow

STEPS = 4
SETTINGS = {
    "bf16": False,
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    # Adam would hide a gradient of the wrong size.
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_steps": STEPS // 2,
    "report_to": "none",
    "disable_tqdm": True,
}


@pytest.fixture(autouse=True)
def trainers_device(device, monkeypatch):
    monkeypatch.setitem(SETTINGS, "use_cpu", device == "cpu")


def dataset():
    """The rows have different numbers of labels, so a mean over each micro-batch would give another loss."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, VOCABULARY, (16, 12), generator=generator)
    is_prompt = torch.arange(12) < torch.randint(10, (16, 1), generator=generator)
    return datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)})


def make_trainer(kind, model, folder, **changes):
    settings = SETTINGS | {"output_dir": str(folder)} | changes
    if kind == "Trainer":
        return transformers.Trainer(
            model, transformers.TrainingArguments(**settings), train_dataset=dataset()
        )
    return trl.SFTTrainer(
        model, trl.SFTConfig(**settings), train_dataset=dataset(), processing_class=tokenizer()
    )


def train(trainer, **options):
    """Each step's loss and gradient norm, and the trained weights."""
    trainer.train(**options)
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(steps) == STEPS
    return torch.tensor([(step["loss"], step["grad_norm"]) for step in steps]), trainer.model.state_dict()


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_training_and_resuming_match_the_unpatched_model(kind, lora, checkpointing, tmp_path):
    start = build("qwen3_moe", use_cache=False)

    def trainer(name, patched, checkpoint=None):
        # Trainer saves each expert's weights under its own name, and cannot read those back itself.
        model = type(start).from_pretrained(checkpoint) if checkpoint and not lora else copy.deepcopy(start)
        if patched:
            moesaic.patch(model, "fast")
        model = with_lora(model, target_modules="all-linear") if lora else model
        return make_trainer(kind, model, tmp_path / name, gradient_checkpointing=checkpointing)

    expected = train(trainer("plain", patched=False))
    with kernel_calls() as calls:
        actual = train(trainer("patched", patched=True))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert calls["grouped_linear" if lora else "experts"] and calls["rms_norm"]
    assert bool(calls["log_probs"]) == (kind == "Trainer")  # TRL computes the loss itself.

    # Either model resumes from the other's checkpoint.
    for patched, source in ((True, "plain"), (False, "patched")):
        checkpoint = str(tmp_path / source / f"checkpoint-{STEPS // 2}")
        resumed = train(trainer("resumed", patched, checkpoint), resume_from_checkpoint=checkpoint)
        torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def test_sft_trainer_adds_lora_itself_under_autocast(tmp_path):
    """Every token picks all experts, so that rounding cannot change the routing."""
    start, results = build("mixtral", num_experts_per_tok=4), []
    for patched in (False, True):
        model = copy.deepcopy(start)
        if patched:
            moesaic.patch(model, "fast")
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**SETTINGS | {"output_dir": str(tmp_path), "bf16": True}),
            train_dataset=dataset(),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear"),
        )
        with kernel_calls() as calls:
            results.append(train(trainer)[0])
    assert calls["grouped_linear"] and not calls["experts"]
    torch.testing.assert_close(*results, rtol=2**-6, atol=0)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trainer_passes_on_a_column_of_ids(lora, tmp_path):
    plain = build("deepseek_v3", use_cache=False)
    patched = copy.deepcopy(plain)
    moesaic.patch(patched)
    if lora:
        plain, patched = (with_lora(model, target_modules=["o_proj"]) for model in (plain, patched))
    inputs = batch()
    with_ids, expected = forced_step(plain, inputs)
    assert abs(plain(**inputs).loss - expected.loss) > 1e-3

    arguments = transformers.TrainingArguments(**SETTINGS | {"output_dir": str(tmp_path)})
    loss = transformers.Trainer(patched, arguments).evaluate(datasets.Dataset.from_dict(with_ids))[
        "eval_loss"
    ]
    assert loss == pytest.approx(expected.loss.item(), abs=1e-5)
