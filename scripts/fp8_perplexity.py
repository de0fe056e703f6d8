"""The perplexity of a bf16 MoE model on a text, before and after its experts are quantized to FP8."""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moesaic


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    report = moesaic.patch(model, mode="fast")
    assert "experts" in report.swapped, report
    loss = model(tokens, labels=tokens).loss
    report.undo()
    return float(loss.exp())


def quantize_experts(model: Any) -> None:
    """Leaves the model as transformers holds an FP8 checkpoint whose other layers are bf16."""
    experts = {name: module for name, module in model.named_modules() if name.endswith(".experts")}
    others = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    replace_with_fp8_linear(model, others, transformers.FineGrainedFP8Config())
    for name, original in experts.items():
        for projection in ("gate_up_proj", "down_proj"):
            codes, scales, *_ = moesaic.quantize_weight(getattr(original, projection))
            setattr(model.get_submodule(name), projection, torch.nn.Parameter(codes))
            setattr(model.get_submodule(name), f"{projection}_scale_inv", torch.nn.Parameter(scales))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(), return_tensors="pt").input_ids[:, : options.tokens]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    before = perplexity(model, tokens)
    quantize_experts(model)
    after = perplexity(model, tokens)
    print(f"{tokens.numel()} tokens: bf16 {before:.3f}, FP8 experts {after:.3f} ({after / before - 1:+.2%})")


if __name__ == "__main__":
    main()
