"""`rollout`: one batch of completions from an exact model."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moesaic import _ops
from moesaic._ops import checks as check
from moesaic.integrations.transformers._language_model import exact_language_model
from moesaic.integrations.transformers._models import routes_tokens
from moesaic.integrations.transformers._replacement import Module

from ._inference import cache_keyword, inference

Integers = Sequence[int] | Tensor


@dataclass(frozen=True)
class Rollout:
    """After its end-of-sequence token, a row has the pad id, a mask of 0 and a log-prob of 0."""

    sequences: Tensor
    """The prompts and their completions, [B, length]."""
    attention_mask: Tensor
    tokens: Tensor
    """The completions alone, [B, new tokens]."""
    log_probs: Tensor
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

    The log-probs have the bits that `log_probs` gives, with the same filters, for the logits of a training
    pass over the result. A completion depends on its prompt and its entry of `seeds` alone. The filters are
    those of `sample`, as numbers or as one value for each row.
    """
    language_model = exact_language_model(model)
    mask = _checked_mask(input_ids, attention_mask)
    steps = check.integer("max_new_tokens", max_new_tokens)
    if steps < 1:
        raise ValueError(f"rollout: max_new_tokens must be 1 or more, got {steps}")
    settings = language_model.generation_config
    ends = _integers("eos_token_id", settings.eos_token_id if eos_token_id is None else eos_token_id)
    pad = (_integers("pad_token_id", settings.pad_token_id) or ends or [0])[0]
    generators = _generators(seeds, len(input_ids))
    per_row = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "temperature": temperature}
    sampler = _Sampler(
        generators,
        {name: _for_each_row(name, value, len(input_ids)) for name, value in per_row.items()},
        {"ties": ties, "order": order, "max_kept": max_kept, "vocab_size": vocab_size},
        pad,
    )
    with inference(model) as callable_model, _recording(language_model, record_routing) as picks:
        decoder = _Decoder(callable_model, language_model.config, input_ids, mask, picks)
        for _ in _steps(steps, progress):
            tokens = sampler.draw(decoder.next_logits(), decoder.rows)
            if not decoder.extend(tokens, goes_on=~torch.isin(tokens, tokens.new_tensor(ends))):
                break
    return _assembled(input_ids, mask, sampler, decoder)


class _Decoder:
    """Runs the rows that have not ended. Dropping the others changes no bit of these."""

    def __init__(
        self, model: nn.Module, config: Any, tokens: Tensor, mask: Tensor, picks: list[Tensor]
    ) -> None:
        from transformers import DynamicCache

        self.model, self.tokens, self.mask, self.picks = model, tokens.long(), mask, picks
        self.batch, self.rows = len(tokens), torch.arange(len(tokens), device=tokens.device)
        self.cache = DynamicCache()
        has_routers = hasattr(config, "output_router_logits")
        self.options: dict[str, Any] = {"output_router_logits": False} if has_routers else {}
        self.options[cache_keyword(model)] = self.cache
        self.routing: list[Tensor] = []

    def next_logits(self) -> Tensor:
        output = self.model(
            input_ids=self.tokens,
            attention_mask=self.mask,
            use_cache=True,
            logits_to_keep=1,
            return_dict=True,
            **self.options,
        )
        if self.picks:
            ids = torch.stack(self.picks, 1).unflatten(0, self.tokens.shape).int()
            self.routing.append(_spread(ids, self.rows, self.batch, -1))
            self.picks.clear()
        logits: Tensor = output.logits[:, -1]
        return logits

    def extend(self, tokens: Tensor, goes_on: Tensor) -> bool:
        """Returns whether any row is left."""
        self.tokens, self.mask = tokens[goes_on, None], functional.pad(self.mask[goes_on], (0, 1), value=1)
        if not goes_on.all():
            self.cache.batch_select_indices(goes_on.nonzero()[:, 0])
            self.rows = self.rows[goes_on]
        return len(self.rows) > 0


class _Sampler:
    """Keeps each step's draws for the whole batch. A row that has ended draws the pad id with certainty."""

    def __init__(
        self, generators: list[random.Random], per_row: dict[str, Any], options: dict[str, Any], pad: int
    ) -> None:
        self.generators, self.per_row, self.options, self.pad = generators, per_row, options, pad
        self.steps: list[list[Tensor]] = []
        self.sets: list[tuple[Tensor, Tensor]] = []

    def draw(self, logits: Tensor, rows: Tensor) -> Tensor:
        uniform = [self.generators[row].random() for row in rows.tolist()]
        filters: dict[str, Any] = {
            name: each[rows] if isinstance(each, Tensor) else each for name, each in self.per_row.items()
        }
        tokens, log_probs, *kept = _ops.sample(
            logits, uniform=logits.new_tensor(uniform, dtype=torch.float64), **filters, **self.options
        )
        if (tokens < 0).any():
            raise RuntimeError(
                f"rollout: the logits of rows {rows[tokens < 0].tolist()} give no distribution at step "
                f"{len(self.steps)}, as they have a NaN, an infinity or no finite value"
            )
        step = (torch.ones_like(tokens), 0), (tokens, self.pad), (log_probs, 0)
        self.steps.append([_spread(values, rows, len(self.generators), fill) for values, fill in step])
        # Most sets are far smaller than `max_kept`.
        self.sets += [(rows, each[:, : int((each >= 0).sum(1).max())].clone()) for each in kept]
        return tokens

    def kept(self) -> Tensor | None:
        if not self.sets:
            return None
        kept = self.sets[0][1].new_full((len(self.generators), len(self.sets), self.options["max_kept"]), -1)
        kept[..., 0] = self.pad
        for step, (rows, sets) in enumerate(self.sets):
            kept[rows, step, : sets.shape[1]] = sets
        return kept


def _assembled(prompts: Tensor, prompt_mask: Tensor, sampler: _Sampler, decoder: _Decoder) -> Rollout:
    live, tokens, log_probs = (torch.stack(each, 1) for each in zip(*sampler.steps, strict=True))
    mask, routing = torch.cat([prompt_mask, live], 1), None
    if decoder.routing:
        routing = functional.pad(torch.cat(decoder.routing, 1), (0, 0, 0, 0, 0, 1), value=-1)
        routing[mask == 0] = -1
    return Rollout(torch.cat([prompts, tokens], 1), mask, tokens, log_probs, sampler.kept(), routing)


def _spread(values: Tensor, rows: Tensor, batch: int, fill: int) -> Tensor:
    return values.new_full((batch, *values.shape[1:]), fill).index_copy_(0, rows, values)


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
    live = (mask != 0).long()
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


def _for_each_row(name: str, value: Any, batch: int) -> Any:
    """Takes [B, 1] too, which is how `log_probs` wants the same values for [B, length, V]."""
    if not isinstance(value, Tensor):
        return value
    if value.shape not in ((), (1,), (1, 1), (batch,), (batch, 1)):
        raise ValueError(
            f"rollout: {name} must have one value for each of {batch} rows, got {list(value.shape)}"
        )
    return value.flatten().expand(batch)
