"""Measures each variant in a fresh process.

Liger changes transformers for good, compiled code and cached memory outlive their model, and running out of
memory on the CPU kills the process. None of that may reach the next variant.
"""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import torch

from ..runner import summarize
from . import steps
from .shapes import SHAPES, Sizes, build
from .steps import Figures
from .variants import BASELINE, VARIANTS, NotAvailable

_AGREEMENT = 0.03  # In bf16, rounding sends a few tokens to other experts.


@dataclass(frozen=True)
class Job:
    shape: str
    sizes: Sizes
    kinds: Sequence[str]
    device: torch.device


@dataclass(frozen=True)
class Result:
    """It has figures, or one of the two reasons why it has none."""

    step: str
    variant: str
    figures: Figures | None = None
    not_available: str = ""
    error: str = ""


def measure_apart(job: Job, variant: str) -> list[Result]:
    try:
        return _in_new_process(measure, job, variant)
    except Exception as error:
        return [_without_figures(step, variant, error) for step in _plan(job, variant)]


def _in_new_process(function: Callable[..., list[Result]], *arguments: object) -> list[Result]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def measure(job: Job, variant: str) -> list[Result]:
    """In this process. A step that fails does not stop the others."""
    if job.device.type == "cuda":
        torch.cuda.set_device(job.device)
    model = build(SHAPES[job.shape], job.sizes, job.device)
    VARIANTS[variant].change(model)
    results = []
    for step, take in _plan(job, variant).items():
        torch.compiler.reset()  # or a second batch size gets code for dynamic shapes
        try:
            results.append(Result(step, variant, take(model)))
        except Exception as error:
            results.append(_without_figures(step, variant, error))
    return results


def _plan(job: Job, variant: str) -> dict[str, Callable[..., Figures]]:
    return steps.plan(VARIANTS[variant], job.sizes, job.kinds)


def _without_figures(step: str, variant: str, error: Exception) -> Result:
    if isinstance(error, NotAvailable):
        return Result(step, variant, not_available=str(error))
    return Result(step, variant, error=summarize(error))


def baselines(results: Sequence[Result]) -> dict[str, Figures]:
    """The unpatched model's figures, by step."""
    return {each.step: each.figures for each in results if each.variant == BASELINE and each.figures}


def checked(results: Sequence[Result]) -> Iterator[Result]:
    """A training step loses its figures unless its loss and its gradient's norm are the unpatched model's."""
    expected = baselines(results)
    for result in results:
        if result.figures and (wrong := _difference(result, expected.get(result.step))):
            yield replace(result, figures=None, error=f"wrong result: {wrong}")
        else:
            yield result


def _difference(result: Result, expected: Figures | None) -> str | None:
    """A new adapter changes no result, but only it has gradients."""
    for name in ("loss", "gradient_norm") if VARIANTS[result.variant].trains_all_weights else ("loss",):
        got, want = getattr(result.figures, name), getattr(expected, name, None)
        if want is not None and not abs(got - want) <= _AGREEMENT * want:
            return f"its {name.replace('_', ' ')} is {got:.4g}, and the unpatched model's {want:.4g}"
    return None
