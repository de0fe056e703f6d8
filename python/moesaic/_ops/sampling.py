"""Drawing tokens from the distribution that `log_probs` scores."""

from typing import Any

import torch
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op
from moesaic._ops.vocab import NO_FILTER, result_layouts


def _layouts(logits: Tensor, uniform: Tensor, max_kept: int | None, **_: Any) -> dict[str, Tensor]:
    return result_layouts(logits, uniform) | {
        "out_tokens": logits.new_empty(uniform.shape, dtype=torch.int64),
        "out_kept": logits.new_empty((*uniform.shape, max_kept or 0), dtype=torch.int32),
    }


_sample = native_op("sample", _layouts, neutral=NO_FILTER)
Gradient(
    _sample,
    native_op("sample_backward", lambda logits, **_: {"grad_logits": logits.new_empty(logits.shape)}),
    fixed={f"{name}_tensor": None for name in NO_FILTER},
    refused=["temperature_tensor"],
)


@_sample.serves(own=["generator"])
def sample(
    logits: Tensor,
    *,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    uniform: Tensor | None = None,
    generator: torch.Generator | None = None,
    max_kept: int | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, ...]:
    """Draws a token from each row of `logits` [..., V]. Returns int64 tokens and their fp32 log-probs.

    The filters are those of `log_probs`, whose bits and gradient the second result has. A token depends only
    on its row and its entry of `uniform` [...], which by default comes from `generator`. With `max_kept`, a
    third result lists the set for `log_probs(kept=)`, once a larger one is cut to that many of its best.
    """
    if generator is not None and not isinstance(generator, torch.Generator):
        raise check.wrong_type("generator", "a torch.Generator", generator)
    if uniform is None:
        shape, device = check.tensor("logits", logits).shape[:-1], logits.device
        # In float64, since fp32 uniforms are too coarse for tokens with a probability below 1e-7.
        source = {} if generator is None else {"generator": generator}
        uniform = torch.rand(shape, dtype=torch.float64, device=device, **source)  # type: ignore[call-overload]
    elif generator is not None:
        raise ValueError("sample: pass uniform or generator, got both")
    log_probs, tokens, kept, _ = _sample.call(
        logits=logits,
        uniform=uniform,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        temperature=temperature,
        ties=ties,
        order=order,
        max_kept=max_kept,
        vocab_size=vocab_size,
        with_out_kept=max_kept is not None,
        with_out_saved=False,
    )
    return (tokens, log_probs) if max_kept is None else (tokens, log_probs, kept)
