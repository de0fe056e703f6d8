"""The models, which have their real widths and random weights, and the sizes at which they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Model = Any  # a transformers model, whose attributes a type checker cannot know


@dataclass(frozen=True)
class Sizes:
    """What the command's options can change. Each field has the name of its option."""

    layers: int
    experts: int
    vocabulary: int
    dtype: str
    train: tuple[int, int]
    """The batch size and the length of a training step."""
    decode: tuple[int, ...]
    """The batch sizes at which to decode."""
    prompt: int
    new_tokens: int


@dataclass(frozen=True)
class Shape:
    settings: Callable[[Sizes], dict[str, Any]]
    """Those that differ from the defaults of transformers' config."""
    top_k: int
    defaults: dict[str, Sizes]
    """By device type. On the CPU they are fp32, since PyTorch's bf16 products are slow on most processors."""
    fp32_modules: tuple[str, ...] = ()


def _qwen3_30b(sizes: Sizes) -> dict[str, Any]:
    return {"model_type": "qwen3_moe", "num_experts": sizes.experts, "head_dim": 128, "norm_topk_prob": True}


def _deepseek_v4(sizes: Sizes) -> dict[str, Any]:
    """No hash layers: without a checkpoint, their tables send every token to expert 0."""
    kinds = ["moe"] * sizes.layers
    return {"model_type": "deepseek_v4", "n_routed_experts": sizes.experts, "mlp_layer_types": kinds}


SHAPES = {
    "qwen3-30b": Shape(
        _qwen3_30b,
        top_k=8,
        defaults={
            "cuda": Sizes(4, 128, 151936, "bfloat16", (2, 4096), (1, 16, 64), prompt=512, new_tokens=64),
            "cpu": Sizes(1, 32, 8192, "float32", (1, 256), (1,), prompt=16, new_tokens=16),
        },
    ),
    "deepseek-v4": Shape(
        _deepseek_v4,
        top_k=6,
        defaults={
            "cuda": Sizes(4, 32, 8192, "bfloat16", (8, 512), (16,), prompt=128, new_tokens=64),
            "cpu": Sizes(1, 8, 8192, "float32", (1, 64), (1,), prompt=16, new_tokens=8),
        },
        fp32_modules=("attn_hc", "ffn_hc", "hc_head"),  # as `from_pretrained` keeps them
    ),
}


def build(shape: Shape, sizes: Sizes, device: torch.device) -> Model:
    """The same weights in every process. It has no end-of-sequence token, so that decoding never stops."""
    import transformers

    config = transformers.AutoConfig.for_model(
        num_hidden_layers=sizes.layers,
        num_experts_per_tok=shape.top_k,
        vocab_size=sizes.vocabulary,
        eos_token_id=None,
        **shape.settings(sizes),
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, sizes.dtype))
    for name, module in model.named_modules():
        if name.endswith(shape.fp32_modules):
            module.float()
    return model
