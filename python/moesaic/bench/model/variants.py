"""The ways to run a model. Each is one row of `VARIANTS`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moesaic

from .shapes import Model

TOP_P = 0.95
LORA_RANK = 16
Decoder = Callable[[Model, Tensor, int], object]
"""Samples so many new tokens after each prompt."""


class NotAvailable(Exception):
    """A variant cannot run here, which is no failure. The message is the reason."""


def _as_it_is(model: Model) -> Model:
    return model


def _patch(mode: str) -> Callable[[Model], None]:
    def patch(model: Model) -> None:
        try:
            moesaic.patch(model, mode)
        except ValueError as refusal:
            raise NotAvailable(str(refusal)) from None

    return patch


def _patch_with_lora(mode: str) -> Callable[[Model], None]:
    """PEFT puts its adapters into the model itself. Its wrapper, which is dropped, only passes calls on."""

    def patch(model: Model) -> None:
        if importlib.util.find_spec("peft") is None:
            raise NotAvailable("PEFT is not installed: pip install peft")
        peft = importlib.import_module("peft")
        _patch(mode)(model)
        peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))

    return patch


def _apply_liger(model: Model) -> None:
    """The call that Trainer's `use_liger_kernel` makes. It also changes transformers' modeling file."""
    if model.device.type != "cuda":
        raise NotAvailable("its Triton kernels need a GPU")
    if importlib.util.find_spec("liger_kernel") is None:
        raise NotAvailable("it is not installed: pip install liger-kernel")
    importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(model=model)


def _compile_unpatched(model: Model) -> Model:
    """Compiled fp32 experts take a fallback, whose backward pass transformers 5.17 has not made traceable."""
    if model.dtype == torch.float32 and not hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        raise NotAvailable("this transformers cannot compile the backward pass of fp32 experts")
    return torch.compile(model)


def _generate(model: Model, prompts: Tensor, new_tokens: int, **options: Any) -> object:
    """Without `top_k=0`, `generate` would add a top-k of 50."""
    sampling = {"do_sample": True, "top_p": TOP_P, "top_k": 0, "max_new_tokens": new_tokens}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **sampling, **options)


def _generate_compiled(model: Model, prompts: Tensor, new_tokens: int) -> object:
    """Given a static cache, `generate` compiles its decoding step, and on a GPU replays it as a graph."""
    import transformers

    if not model._can_compile_fullgraph:
        raise NotAvailable("transformers cannot decode this model from a static cache")
    config: Any = transformers.CompileConfig()
    config._compile_all_devices = True  # Otherwise the CPU runs eagerly.
    return _generate(model, prompts, new_tokens, cache_implementation="static", compile_config=config)


def _rollout(model: Model, prompts: Tensor, new_tokens: int) -> object:
    return moesaic.rl.rollout(model, prompts, max_new_tokens=new_tokens, eos_token_id=[], top_p=TOP_P)


@dataclass(frozen=True)
class Variant:
    change: Callable[[Model], object] = _as_it_is
    """Changes the model in place, before any step."""
    trainer: Callable[[Model], Model] | None = _as_it_is
    """Gives what a training step calls. None leaves that step out."""
    decoder: Decoder | None = _generate
    trains_all_weights: bool = True


BASELINE = "unpatched"
VARIANTS = {
    BASELINE: Variant(),
    "eager-experts": Variant(lambda model: model.set_experts_implementation("eager")),
    "compiled": Variant(trainer=_compile_unpatched, decoder=_generate_compiled),
    "liger": Variant(_apply_liger),
    "routing": Variant(_patch("routing")),
    "fast": Variant(_patch("fast")),
    "fast-compiled": Variant(_patch("fast"), trainer=torch.compile, decoder=_generate_compiled),
    "fast-lora": Variant(_patch_with_lora("fast"), trains_all_weights=False),
    "exact": Variant(_patch("exact"), decoder=_rollout),
    "exact-lora": Variant(_patch_with_lora("exact"), decoder=_rollout, trains_all_weights=False),
}
