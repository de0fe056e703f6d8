"""Times a few DeepSeek-V4 layers of transformers on a GPU, with and without `moesaic.patch`.

The weights are random. The widths are the real model's; the experts and the vocabulary are cut so that
weights and gradients fit on one card. Prints a Markdown table.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import moesaic

VOCABULARY, PROMPT_LENGTH = 8192, 128
WARM_UP, ROUNDS = 2, 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--train", type=int, nargs=2, default=(8, 512), metavar=("BATCH", "LENGTH"))
    parser.add_argument("--decode-batch", type=int, default=16)
    return parser.parse_args()


def build(layers: int, experts: int) -> Any:
    config = transformers.AutoConfig.for_model(
        "deepseek_v4",
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        n_routed_experts=experts,
        mlp_layer_types=["moe"] * layers,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in model.named_modules():
        if name.endswith(("attn_hc", "ffn_hc", "hc_head")):
            module.float()  # as from_pretrained keeps them
    return model


def training_step(model: Any, batch: int, length: int) -> Callable[[], None]:
    tokens = torch.randint(VOCABULARY, (batch, length), device=model.device)
    model.train()

    def step() -> None:
        model(tokens, labels=tokens, output_router_logits=True, use_cache=False).loss.backward()
        model.zero_grad()

    return step


def decode_step(model: Any, batch: int) -> Callable[[], object]:
    tokens = torch.randint(VOCABULARY, (batch, PROMPT_LENGTH), device=model.device)
    cache = transformers.DynamicCache(config=model.config)
    infer = torch.inference_mode()(model.eval())
    infer(tokens, past_key_values=cache)
    return lambda: infer(tokens[:, -1:], past_key_values=cache)


def measure(step: Callable[[], object], repeats: int) -> tuple[float, float]:
    """Median milliseconds, and the peak GiB."""
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(WARM_UP + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[WARM_UP:]), torch.cuda.max_memory_allocated() / 2**30


def compare(name: str, model: Any, make_step: Callable[[], Callable[[], object]], repeats: int) -> None:
    """Alternates the two versions, and keeps the faster round of each."""
    plain, patched = [], []
    for _ in range(ROUNDS):
        torch.manual_seed(0)
        plain.append(measure(make_step(), repeats))
        report = moesaic.patch(model)
        torch.manual_seed(0)
        patched.append(measure(make_step(), repeats))
        report.undo()
    (plain_ms, plain_gib), (ms, gib) = min(plain), min(patched)
    print(f"| {name} | {plain_ms:.1f} | {ms:.1f} | {plain_ms / ms:.2f}x | {plain_gib:.1f} | {gib:.1f} |")


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    with torch.device("cuda"):
        model = build(arguments.layers, arguments.experts)
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}: "
        f"{arguments.layers} layers, hidden {model.config.hidden_size}, {arguments.experts} experts, bf16\n\n"
        "| step | unpatched ms | patched ms | speed-up | unpatched peak GiB | patched peak GiB |\n"
        "| --- | --: | --: | --: | --: | --: |"
    )
    (batch, length), sequences = arguments.train, arguments.decode_batch
    compare(f"training, {batch} x {length}", model, lambda: training_step(model, batch, length), repeats=4)
    compare(f"decode, batch {sequences}", model, lambda: decode_step(model, sequences), repeats=15)


if __name__ == "__main__":
    main()
