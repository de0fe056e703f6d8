"""Finds the points of a sweep that are much slower than their neighbours, or slower than PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from .report import figure
from .results import Result, Run
from .sweep import Series
from .workload import Workload

CLIFF = 1.5
_RETRIES = 3


def timed_points(run: Run, series: Series) -> dict[int | str, Result]:
    """The results of a series, without those that failed."""
    by_label = {result.label: result for result in run.results if result.us}
    return {place: by_label[each.label] for place, each in series.points.items() if each.label in by_label}


def slowdown(point: Result, neighbour: Result) -> float:
    """A point counts as slower only if it is so in all and per byte. Small calls all take about as long."""
    ratio = (point.us or 0) / (neighbour.us or 1)
    return min(ratio, ratio * neighbour.moved_bytes / point.moved_bytes)


def cliffs(points: dict[int | str, Result]) -> Iterator[tuple[int | str, int | str, float]]:
    """Each point that is over CLIFF times slower than a neighbour, with the worst of those and the ratio."""
    places = list(points)
    if places and isinstance(places[0], int):
        pairs = [*pairwise(places), *pairwise(reversed(places))]
    else:
        pairs = [(place, places[0]) for place in places[1:]]
    for place in places:
        ratios = {other: slowdown(points[place], points[other]) for own, other in pairs if own == place}
        if ratios and ratios[worst := max(ratios, key=ratios.__getitem__)] > CLIFF:
            yield place, worst, ratios[worst]


def retime_suspects(run: Run, sweep: Sequence[Series], time_us: Callable[[Workload], float | None]) -> None:
    """Times both sides of each cliff again and keeps their best, since a busy machine makes false cliffs."""
    for _ in range(_RETRIES):
        for series in sweep:
            points = timed_points(run, series)
            for place in dict.fromkeys(place for *pair, _ in cliffs(points) for place in pair):
                points[place].us = min(filter(None, (points[place].us, time_us(series.points[place]))))


def retime_losses(run: Run, sweep: Sequence[Series], time_both: Callable[[Workload], list[float]]) -> None:
    """Replaces both times wherever eager PyTorch won, since a shared CPU's speed drifts between the two."""
    workloads = {each.label: each for series in sweep for each in series.points.values()}
    for result in run.results:
        if result.us and result.us > result.contenders.get("eager", result.us):
            result.us, eager_us = time_both(workloads[result.label])
            result.contenders["eager"] = result.forms["eager"] = eager_us


def summary(run: Run, sweep: Sequence[Series]) -> Iterator[str]:
    found = [
        f"{series.title}: {place} is {figure(ratio)} times slower than {neighbour}"
        for series in sweep
        for place, neighbour, ratio in cliffs(timed_points(run, series))
    ]
    yield from found
    yield f"{len(found)} points are over {CLIFF} times slower than a neighbour"
    for result in run.results:
        if result.error:
            yield f"{result.label}: {result.error}"
        if result.us and result.pytorch_us and result.us > result.pytorch_us:
            yield f"{result.label}: {figure(result.us / result.pytorch_us)} times slower than PyTorch"
