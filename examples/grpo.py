"""GRPO with LoRA, in which the sampler and the trainer compute the same log-probs.

    python examples/grpo.py [--model NAME] [--steps N]

The model learns to answer sums with the right number and nothing else. Then TRL's own trainer takes a few
steps, to show how far its sampler and its trainer are apart. Needs trl, peft and matplotlib.
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from matplotlib.figure import Figure

from moesaic.integrations.trl import GRPOTrainer

GAP = "sampling/max_logp_difference"


def sums(is_chat: bool) -> datasets.Dataset:
    pairs = [(a, b) for a in range(10) for b in range(10)]
    random.Random(0).shuffle(pairs)
    questions = [f"What is {a} + {b}? Answer with just the number." for a, b in pairs]
    prompts = [[{"role": "user", "content": each}] for each in questions] if is_chat else questions
    return datasets.Dataset.from_dict({"prompt": prompts, "answer": [str(a + b) for a, b in pairs]})


def right_and_short(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Half a point if the last number is right, and up to half for how much of the reply that number is."""
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        text = (completion if isinstance(completion, str) else completion[0]["content"]).strip()
        is_right = re.findall(r"\d+", text)[-1:] == [expected]
        rewards.append((1 + len(expected) / len(text)) / 2 if is_right else 0.0)
    return rewards


class StockTrainer(trl.GRPOTrainer):
    """TRL's trainer, which also logs the gap. It keeps no log-probs from `generate`, so a hook reads them."""

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        steps = []
        with self.model.get_base_model().register_forward_hook(
            lambda model, inputs, output: steps.append(output.logits[:, -1].float().log_softmax(-1))
        ):
            completions, _, sets = super()._generate_single_turn(*args, **kwargs)
        log_probs = [
            [steps[step][row, token].item() for step, token in enumerate(tokens)]
            for row, tokens in enumerate(completions)
        ]
        return completions, log_probs, sets

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        self.scores = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        return self.scores

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        gaps = (self.scores[0] - inputs["sampling_per_token_logps"]) * inputs["completion_mask"]
        self._metrics["train"][GAP].append(gaps.abs().max().item())
        return loss


def train(trainer_class: type, steps: int, arguments: argparse.Namespace) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    settings = trl.GRPOConfig(
        output_dir=str(arguments.output),
        use_cpu=arguments.device == "cpu",
        max_steps=steps,
        learning_rate=arguments.learning_rate,
        per_device_train_batch_size=16,
        max_completion_length=12,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = trainer_class(
        arguments.model,
        right_and_short,
        settings,
        sums(is_chat=tokenizer.chat_template is not None),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    trainer.pop_callback(transformers.ProgressCallback)
    trainer.add_callback(QuietProgress)
    trainer.train()
    return trainer


class QuietProgress(transformers.ProgressCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if self.training_bar is not None and "reward" in logs:
            self.training_bar.set_postfix(reward=logs["reward"], gap=logs[GAP])


def logged(trainer: Any, name: str) -> list[float]:
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def plot(rewards: list[float], gaps: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(range(1, len(rewards) + 1), rewards)
    left.set(xlabel="step", ylabel="mean reward", ylim=(0, 1))
    for name, values in gaps.items():
        right.plot(range(1, len(values) + 1), values, marker=".", label=name)
    right.set(xlabel="step", ylabel="largest |trainer - sampler| log-prob")
    right.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stock-steps", type=int, default=2, help="steps of TRL's own trainer; 0 for none")
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--output", type=Path, default=Path("grpo"), help="gets the adapter and the plot")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    arguments = parser.parse_args()

    trainer = train(GRPOTrainer, arguments.steps, arguments)
    trainer.save_model()
    rewards, gaps = logged(trainer, "reward"), {"moesaic": logged(trainer, GAP)}
    del trainer
    if arguments.stock_steps:
        gaps["TRL"] = logged(train(StockTrainer, arguments.stock_steps, arguments), GAP)
    plot(rewards, gaps, arguments.output / "grpo.png")

    count = max(1, len(rewards) // 4)
    first, last = (torch.tensor(part).mean() for part in (rewards[:count], rewards[-count:]))
    print(f"Reward: {first:.2f} in the first quarter of the steps, {last:.2f} in the last")
    for name, values in gaps.items():
        print(f"Largest gap with {name}: {max(values):.3g}")
    print(f"The adapter and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
