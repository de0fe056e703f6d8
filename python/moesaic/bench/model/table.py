"""One model's figures as Markdown, in columns that also line up on a terminal."""

from collections.abc import Iterator, Sequence

from ..report import figure
from .runner import Job, Result, baselines
from .steps import Figures

_TITLES = ("step", "variant", "ms", "speed-up", "peak GiB")
_TEXT_COLUMNS = 2


def heading(job: Job) -> str:
    sizes = job.sizes
    return (
        f"{job.shape}: layers {sizes.layers}, experts {sizes.experts}, vocabulary {sizes.vocabulary}, "
        f"{sizes.dtype}; prompt {sizes.prompt}, new tokens {sizes.new_tokens}"
    )


def lines(results: Sequence[Result]) -> Iterator[str]:
    """The table, by step, and then each distinct reason for a missing figure once."""
    expected, steps = baselines(results), dict.fromkeys(result.step for result in results)
    rows = [_cells(each, expected.get(step)) for step in steps for each in results if each.step == step]
    widths = [max(3, *map(len, column)) for column in zip(_TITLES, *rows, strict=True)]
    rule = ["---" if index < _TEXT_COLUMNS else "--:" for index in range(len(_TITLES))]
    yield from (_line(row, widths) for row in (_TITLES, rule, *rows))
    if notes := dict.fromkeys(_note(result) for result in results if not result.figures):
        yield ""
        yield from notes


def _cells(result: Result, baseline: Figures | None) -> tuple[str, ...]:
    figures = result.figures
    if figures is None:
        return result.step, result.variant, "FAILED" if result.error else "not available", "", ""
    speed_up = f"{figure(baseline.ms / figures.ms)}x" if baseline else ""
    return result.step, result.variant, figure(figures.ms), speed_up, figure(figures.peak_bytes / 2**30)


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = [
        cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
    ]
    return f"| {' | '.join(padded)} |"


def _note(result: Result) -> str:
    if result.error:
        return f"- {result.variant} FAILED in {result.step}: {result.error}"
    return f"- {result.variant} is not available: {result.not_available}"
