"""`rollout`: one batch of completions from an exact model."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from moesaic._ops import checks as check
from moesaic.integrations.transformers._language_model import exact_language_model
from moesaic.integrations.transformers._models import routes_tokens
from moesaic.integrations.transformers._replacement import Module

from ._decoder import Decoder, Draw
from ._graph import LateReader
from ._inference import inference

Integers = Sequence[int] | Tensor


@dataclass(frozen=True)
class Rollout:
    """`rollout`'s result. After its end-of-sequence token, a row has the pad id, mask 0 and log-prob 0."""

    sequences: Tensor
    """The prompts and their completions, [B, length]."""
    attention_mask: Tensor
    """That of `sequences`."""
    tokens: Tensor
    """The completions alone, [B, new tokens]."""
    log_probs: Tensor
    """Those of `tokens`, under the filters."""
    kept: Tensor | None
    """With `max_kept`, the set that each token was drawn from, [B, new tokens, max_kept]."""
    routing: Tensor | None
    """If recorded, int32 [B, length, MoE layers, k], with -1 where no token was run."""


def rollout(
    model: nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    eos_token_id: int | Integers | None = None,
    seeds: Integers | None = None,
    record_routing: bool = False,
    progress: bool = False,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    max_kept: int | None = None,
    vocab_size: int | None = None,
) -> Rollout:
    """Samples a completion of each left-padded prompt, from a model that is patched with `mode="exact"`.

    The log-probs have the bits that `log_probs` gives for the logits of a training pass over the result: with
    the same filters or, if `max_kept` has cut the sets, with `kept=`. The filters are those of `sample`, as
    numbers or as one value for each row. A completion depends on its prompt and its entry of `seeds` alone,
    and ends at any of `eos_token_id`, by default the model's. `record_routing` keeps each token's experts,
    and `progress` shows a bar.
    """
    language_model = exact_language_model(model)
    mask = _checked_mask(input_ids, attention_mask)
    steps = check.at_least("max_new_tokens", max_new_tokens)
    settings = language_model.generation_config
    ends = _integers("eos_token_id", settings.eos_token_id if eos_token_id is None else eos_token_id)
    pad = (_integers("pad_token_id", settings.pad_token_id) or ends or [0])[0]
    generators = _generators(seeds, len(input_ids))
    per_row = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    sampling = {name: _for_each_row(name, value, input_ids) for name, value in per_row.items()}
    sampling |= {"ties": ties, "order": order, "max_kept": max_kept, "vocab_size": vocab_size}
    with inference(model) as callable_model, _recording(language_model, record_routing) as picks:
        decoder = Decoder(
            callable_model, language_model.config, input_ids, mask, steps, ends, sampling, picks
        )
        with contextlib.closing(decoder):
            draws = _draws(decoder, generators, _steps(steps, progress))
    return _assembled(input_ids, mask, draws, pad)


def _draws(decoder: Decoder, generators: list[random.Random], steps: Iterable[int]) -> list[Draw]:
    """On a GPU, the host learns a step late that all rows have ended, so the last draw may have none."""
    draws, reader = [], LateReader()
    for _ in steps:
        draw = decoder.draw([generators[row].random() for row in decoder.rows])
        draws.append(
            draw if len(decoder.rows) == len(generators) else _spread(draw, decoder.rows, len(generators))
        )
        goes_on = reader.exchange(decoder.is_live.any() & ~_has_failed(draw).any())
        if goes_on is not None and not goes_on:
            break
        if decoder.is_live.is_cpu:
            decoder.drop_ended_rows()
    return draws


def _has_failed(draw: Draw) -> Tensor:
    return draw.is_live & (draw.tokens < 0)


def _spread(draw: Draw, rows: list[int], batch: int) -> Draw:
    """The rows that were dropped get zeros, and so are not live."""
    index = draw.tokens.new_tensor(rows)
    whole: Draw = tree_map_only(
        Tensor, lambda x: x.new_zeros(batch, *x.shape[1:]).index_copy_(0, index, x), draw
    )
    return whole


def _assembled(prompts: Tensor, prompt_mask: Tensor, draws: list[Draw], pad: int) -> Rollout:
    """A row that has ended draws the pad id with certainty."""
    columns: Any = Draw(*zip(*(draws if draws[-1].is_live.any() else draws[:-1]), strict=True))  # type: ignore[arg-type]
    live, tokens, log_probs = (torch.stack(each, 1) for each in columns[:3])
    _check_drawn(live & (tokens < 0))
    mask, tokens, kept, routing = torch.cat([prompt_mask, live], 1), tokens.where(live, pad), None, None
    if draws[0].kept is not None:
        kept = torch.stack(columns.kept, 1).masked_fill_(~live[..., None], -1)
        kept[..., 0].masked_fill_(~live, pad)
    if draws[0].routing is not None:
        was_run = mask.bool() & functional.pad(mask[:, 1:], (0, 1)).bool()
        routing = functional.pad(torch.cat(columns.routing, 1), (0, 0, 0, 0, 0, 1))
        routing.masked_fill_(~was_run[..., None, None], -1)
    return Rollout(torch.cat([prompts, tokens], 1), mask, tokens, log_probs.where(live, 0), kept, routing)


def _check_drawn(has_failed: Tensor) -> None:
    if steps := has_failed.any(0).nonzero()[:, 0].tolist():
        raise RuntimeError(
            f"rollout: the logits of rows {has_failed[:, steps[0]].nonzero()[:, 0].tolist()} give no "
            f"distribution at step {steps[0]}, as they have a NaN, an infinity or no finite value"
        )


@contextlib.contextmanager
def _recording(model: Module, is_wanted: bool) -> Iterator[list[Tensor]]:
    """A list to which each router adds its ids, [tokens, k]."""
    picks: list[Tensor] = []

    def record(router: Module, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        picks.extend(each.flatten(0, -2) for each in outputs if not each.is_floating_point())

    with contextlib.ExitStack() as hooks:
        if check.flag("record_routing", is_wanted):
            routers = [module for module in model.modules() if routes_tokens(type(module))]
            if not routers:
                raise ValueError("rollout: record_routing needs a model with routers, got a dense one")
            for router in routers:
                hooks.enter_context(router.register_forward_hook(record))
        yield picks


def _steps(count: int, progress: bool) -> Iterator[int]:
    from rich.progress import track

    yield from track(range(count), "Sampling", transient=True) if progress else range(count)


def _checked_mask(input_ids: Tensor, mask: Tensor | None) -> Tensor:
    ids = check.tensor("input_ids", input_ids)
    if ids.dim() != 2 or ids.numel() == 0 or ids.is_floating_point():
        raise ValueError(
            f"rollout: input_ids must be integers [B, length], got {ids.dtype} {list(ids.shape)}"
        )
    if mask is None:
        return torch.ones_like(ids, dtype=torch.int64)
    if check.tensor("attention_mask", mask).shape != ids.shape:
        raise ValueError(f"rollout: attention_mask must have shape {list(ids.shape)}, got {list(mask.shape)}")
    live = (mask.to(ids.device) != 0).long()
    if (live.diff() < 0).any() or not live[:, -1].all():
        raise ValueError("rollout: prompts must be padded on the left, and have at least one token")
    return live


def _integers(name: str, values: Any) -> list[int]:
    """One integer, several, or None for none."""
    values = values.tolist() if hasattr(values, "tolist") else values
    values = [] if values is None else values if isinstance(values, Sequence) else [values]
    return [check.integer(name, each) for each in values]


def _generators(seeds: Integers | None, batch: int) -> list[random.Random]:
    """Python's, since PyTorch's CPU generator reads only 32 bits of a seed."""
    numbers = _integers("seeds", torch.randint(2**62, (batch,), device="cpu") if seeds is None else seeds)
    if len(numbers) != batch:
        raise ValueError(f"rollout: seeds must have one integer for each of {batch} rows, got {len(numbers)}")
    return [random.Random(number % 2**64) for number in numbers]


def _for_each_row(name: str, value: Any, prompts: Tensor) -> Any:
    """Takes [B, 1] too, which is how `log_probs` wants the same values for [B, length, V]."""
    if not isinstance(value, Tensor):
        return value
    batch = len(prompts)
    if value.shape not in ((), (1,), (1, 1), (batch,), (batch, 1)):
        raise ValueError(
            f"rollout: {name} must have one value for each of {batch} rows, got {list(value.shape)}"
        )
    return value.to(prompts.device).flatten().expand(batch)
