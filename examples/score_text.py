"""Scores a text under a language model, as a sampler with top-k and top-p would have seen it.

    python examples/score_text.py "The capital of France is Paris, and that of Peru is Lima." --top-p 0.9

Needs transformers. A token with -inf could never have been sampled with these settings.
"""

import argparse

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import AutoModelForCausalLM, AutoTokenizer

import moesaic

TOLERANCE = 1e-4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "text", nargs="?", default="The capital of France is Paris, a city of seven penguins."
    )
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hugging Face name or a folder")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def show(tokens: list[str], columns: dict[str, torch.Tensor]) -> None:
    table = Table("token", box=box.SIMPLE_HEAD)
    for title in columns:
        table.add_column(title, justify="right")
    for token, values in zip(tokens, torch.stack(list(columns.values()), -1), strict=True):
        style = "red" if values.isinf().any() else None
        table.add_row(Text(repr(token)), *(f"{value:.3f}" for value in values), style=style)
    Console().print(table)


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
    tokens = tokenizer(arguments.text, return_tensors="pt").input_ids[0].to(arguments.device)
    context = getattr(model.config, "max_position_embeddings", len(tokens))
    if not 2 <= len(tokens) <= context:
        raise SystemExit(f"expected a text of 2 to {context} tokens, got {len(tokens)}")

    logits, targets = model(tokens[None]).logits[0, :-1], tokens[1:]
    sampler = {name: getattr(arguments, name) for name in ("top_k", "top_p", "min_p", "temperature")}
    filtered, entropy = moesaic.log_probs_and_entropy(logits, targets, **sampler)
    columns = {"log-prob": moesaic.log_probs(logits, targets), "filtered": filtered, "entropy": entropy}
    show([str(tokenizer.decode(token)) for token in targets], columns)

    exact = moesaic.reference.log_probs(logits.double(), targets, **sampler)
    error = torch.where(filtered == exact, 0, filtered - exact).abs().max()
    print(f"{filtered.isfinite().sum()} of {len(targets)} tokens survive the filter.")
    print(f"Largest difference from a float64 sort: {error:.1e}")
    if not error <= TOLERANCE:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
