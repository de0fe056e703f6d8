"""Fine-tunes a mixture-of-experts checkpoint on a text, with LoRA and transformers' Trainer.

    python examples/finetune_moe.py FILE
    torchrun --standalone --nproc-per-node 2 examples/finetune_moe.py FILE

Under torchrun, FSDP2 shards the model over the ranks. The end of the text is held out. The adapter and a plot
of the loss go to --output. Needs transformers, accelerate, peft and matplotlib.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import moesaic

HELD_OUT_SHARE, MAX_HELD_OUT_WINDOWS = 0.1, 8
Dataset = list[dict[str, Tensor]]
Curve = dict[int, float]


class ProgressBar(transformers.ProgressCallback):
    """Shows the loss on the bar, where Trainer's own prints a line for every step."""

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"])


def read_windows(file: Path, checkpoint: str, length: int) -> tuple[Dataset, Dataset]:
    """The text in windows of `length` tokens: those to train on, and those to hold out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokens = torch.tensor(tokenizer(file.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < 2 * length:
        raise ValueError(f"{file} has {len(tokens)} tokens; --length {length} needs at least {2 * length}")
    windows = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, length, length)]
    held_out = min(math.ceil(HELD_OUT_SHARE * len(windows)), MAX_HELD_OUT_WINDOWS)
    return windows[:-held_out], windows[-held_out:]


def with_lora(model: nn.Module, rank: int) -> peft.PeftModel:
    """The experts are named, since "all-linear" implies them for some architectures only, and not Granite."""
    experts = [name for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
    if not experts:
        raise ValueError(f"--model: {type(model).__name__} has no stacked weights of experts to adapt")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        target_parameters=experts,
    )
    return peft.get_peft_model(model, config)


def shard(model: peft.PeftModel, settings: transformers.TrainingArguments) -> None:
    """Trainer's `fsdp=True` is ignored on the CPU, where accelerate always chooses DDP."""
    mesh = init_device_mesh(settings.device.type, (settings.world_size,))
    for module in model.modules():
        if isinstance(module, transformers.GradientCheckpointingLayer):  # the decoder layers
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    model._is_accelerate_prepared = True  # Otherwise accelerate puts DDP around the shards.
    held = sum(weight.to_local().numel() for weight in model.parameters())
    print(
        f"rank {settings.process_index} holds {held / model.num_parameters():.0%} of the weights", flush=True
    )


def training_settings(arguments: argparse.Namespace) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        output_dir=arguments.output,
        use_cpu=arguments.device == "cpu",
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        per_device_eval_batch_size=arguments.batch,
        learning_rate=arguments.learning_rate,
        warmup_steps=arguments.steps // 10,
        gradient_checkpointing=arguments.checkpointing or None,  # Newer releases warn about a False too.
        logging_steps=1,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=math.ceil(arguments.steps / 4),
        save_strategy="no",
        disable_tqdm=False,
    )


def make_trainer(arguments: argparse.Namespace) -> transformers.Trainer:
    settings = training_settings(arguments)  # This also joins the ranks.
    training, held_out = read_windows(arguments.file, arguments.model, arguments.length)
    dtype = arguments.dtype or ("bfloat16" if arguments.device == "cuda" else "float32")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    transformers.set_seed(settings.seed)  # Every rank must start from the same adapter.
    model = with_lora(model, arguments.rank)
    report = "unpatched" if arguments.unpatched else moesaic.patch(model, mode="fast")
    if settings.world_size > 1:
        shard(model, settings)
    if settings.should_log:
        print(report)
        model.print_trainable_parameters()
    trainer = transformers.Trainer(model, settings, train_dataset=training, eval_dataset=held_out)
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.add_callback(ProgressBar)
    return trainer


def curve(trainer: transformers.Trainer, name: str) -> Curve:
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def plot(training: Curve, held_out: Curve, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats per token")
    axes.plot(list(training), list(training.values()), label="training", linewidth=1)
    axes.plot(list(held_out), list(held_out.values()), "o-", label="held out")
    axes.legend()
    figure.savefig(path, dpi=130)


def save(trainer: transformers.Trainer, folder: Path) -> None:
    """Every rank helps to gather the adapter, and the first writes it."""
    options = StateDictOptions(full_state_dict=True, ignore_frozen_params=True)
    adapter = get_model_state_dict(trainer.model, options=options)
    if trainer.is_world_process_zero():
        trainer.model.save_pretrained(folder, state_dict=adapter)
        held_out = curve(trainer, "eval_loss")
        plot(curve(trainer, "loss"), held_out, folder / "loss.png")
        print(f"held-out loss: before {held_out[0]:.4f}, after {held_out[trainer.state.global_step]:.4f}")
        print(f"The adapter and loss.png are in {folder}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("file", type=Path, help="a text in UTF-8")
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name on the Hub, or a folder")
    add("--output", type=Path, default=Path("finetuned"))
    add("--steps", type=int, default=40)
    add("--batch", type=int, default=1, help="windows in a step, on each rank")
    add("--length", type=int, default=256, help="tokens in a window")
    add("--rank", type=int, default=8, help="of the LoRA adapters")
    add("--learning-rate", type=float, default=3e-4)
    add("--dtype", choices=("float32", "bfloat16"), help="of the frozen weights (default: bfloat16 on a GPU)")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--checkpointing", action="store_true", help="recompute activations, to save memory")
    add("--unpatched", action="store_true", help="train without moesaic, to compare")
    return parser


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    for name, least in (("steps", 1), ("batch", 1), ("length", 2), ("rank", 1)):
        if getattr(arguments, name) < least:
            parser.error(f"--{name} must be {least} or more")
    try:
        trainer = make_trainer(arguments)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    trainer.train()
    save(trainer, arguments.output)
    trainer.accelerator.wait_for_everyone()  # No rank may shut down while the first is still writing.
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
