"""Times a training step and a decoding step, by the wall clock, so that the host's share counts."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .shapes import Model, Sizes
from .variants import Decoder, Variant

STEPS = ("training", "decoding")
# The first call compiles and tunes. A training step on a GPU is short, and gets more calls.
_WARM_UPS_AND_REPEATS = {"long": (1, 3), "short": (3, 7)}
_FIRST_TOKENS = 3  # One comes from the prompt's pass, and the next may record a graph.


@dataclass(frozen=True)
class Figures:
    ms: float
    peak_bytes: int
    loss: float | None = None
    gradient_norm: float | None = None


def plan(variant: Variant, sizes: Sizes, kinds: Sequence[str]) -> dict[str, Callable[[Model], Figures]]:
    """The measurements to take, by their labels."""
    steps: dict[str, Callable[[Model], Figures]] = {}
    if "training" in kinds and (trainer := variant.trainer):
        batch, length = sizes.train
        steps[f"training, {batch} x {length}"] = lambda model: _train(model, trainer(model), batch, length)
    if "decoding" in kinds and (decoder := variant.decoder):
        for size in sizes.decode:
            steps[f"decoding, batch {size}"] = functools.partial(_decode, decoder, sizes, size)
    return steps


def _train(model: Model, forward: Model, batch: int, length: int) -> Figures:
    tokens = _tokens(model, batch, length)
    model.train()

    def step() -> Tensor:
        model.zero_grad()
        loss: Tensor = forward(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        return loss

    [ms], peak = _measure([step], model.device, "short" if tokens.is_cuda else "long")
    loss = step().item()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    norms = torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients])
    return Figures(ms, peak, loss, norms.norm().item())


def _decode(decoder: Decoder, sizes: Sizes, batch: int, model: Model) -> Figures:
    """The time for the first few tokens is taken off that for more."""
    model.eval().zero_grad()
    prompts = _tokens(model, batch, sizes.prompt)
    counts = (_FIRST_TOKENS + sizes.new_tokens, _FIRST_TOKENS)
    calls = [functools.partial(decoder, model, prompts, count) for count in counts]
    (whole_ms, prompt_ms), peak = _measure(calls, model.device, "long")
    if whole_ms <= prompt_ms:
        raise RuntimeError("the prompt's time varied by more than the new tokens took; raise --new-tokens")
    return Figures((whole_ms - prompt_ms) / sizes.new_tokens, peak)


def _tokens(model: Model, batch: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, length), generator=generator).to(model.device)


def _measure(
    calls: Sequence[Callable[[], object]], device: torch.device, kind: str
) -> tuple[list[float], int]:
    """Each call's median milliseconds when they take turns, and the peak bytes once they are warm."""
    warm_ups, repeats = _WARM_UPS_AND_REPEATS[kind]
    for call in [*calls] * warm_ups:
        call()
    _reset_peak(device)
    rounds = [list(_times_ms(calls, device)) for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)], _peak_bytes(device)


def _times_ms(calls: Sequence[Callable[[], object]], device: torch.device) -> Iterator[float]:
    synchronize = torch.get_device_module(device).synchronize
    for call in calls:
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        yield (time.perf_counter() - start) * 1e3


def _reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # Linux's way to reset VmHWM


def _peak_bytes(device: torch.device) -> int:
    """PyTorch keeps no such count on the CPU, so there it is the resident memory of the process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kib) << 10
