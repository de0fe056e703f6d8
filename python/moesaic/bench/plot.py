"""The charts of `--plot`."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from . import cliffs, files
from .report import figure
from .results import Result, Run
from .sweep import Series

_NAMES = {"eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
_MARKERS = "osD^vPX<>*phd8"
_INCHES_PER_CASE = 0.27


def draw(run: Run, results: Sequence[Result], path: Path) -> None:
    """How much longer each contender takes than moesaic."""
    ratios = {
        f"{result.label}   {figure(us)} µs": {name: other / us for name, other in result.contenders.items()}
        for result in results
        if (us := result.us) is not None and result.contenders
    }
    chart = Figure(figsize=(9, 1.8 + _INCHES_PER_CASE * len(ratios)), layout="constrained")
    axes = chart.add_subplot()
    axes.axvline(1, color="black", linewidth=1.2, label="moesaic")
    contenders = dict.fromkeys(name for row in ratios.values() for name in row)
    for name, marker in zip(contenders, _MARKERS, strict=False):
        points = [(row[name], place) for place, row in enumerate(ratios.values()) if name in row]
        axes.plot(*zip(*points, strict=True), marker, label=_NAMES.get(name, name), alpha=0.85)
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.set_ylim(max(len(ratios), 1) - 0.4, -0.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.set_xlabel("time as a multiple of moesaic's; further right is slower")
    axes.set_title(run.hardware)
    axes.grid(color="0.9")
    chart.legend(loc="outside lower center", ncols=4, frameon=False)
    _save(chart, path)


def draw_best_peers(run: Run, results: Sequence[Result], path: Path) -> None:
    """moesaic's speed over that of the fastest peer, with a bar for each case that has one."""
    rows = [
        (each.label, each.us, name, each.peers[name])
        for each in results
        if each.us and (name := each.best_peer)
    ]
    speeds = [theirs / ours for _, ours, _, theirs in rows]
    chart = Figure(figsize=(10, 1.2 + _INCHES_PER_CASE * len(rows)), layout="constrained")
    axes = chart.add_subplot()
    colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
    axes.barh(range(len(rows)), [speed - 1 for speed in speeds], left=1, color=colours, height=0.65)
    for place, speed in enumerate(speeds):
        axes.annotate(f" {figure(speed)}x", (max(speed, 1), place), va="center", fontsize="small")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [label for label, *_ in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    times = [f"{figure(ours)} µs; {name} {figure(theirs)}" for _, ours, name, theirs in rows]
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), times)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min([0.8, *speeds]) / 1.1, max([2, *speeds]) * 1.7)
    axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    axes.set_xlabel("moesaic's speed over the fastest peer's; red is a loss")
    axes.set_title(run.hardware)
    _save(chart, path)


def draw_sweep(run: Run, sweep: Sequence[Series], path: Path) -> None:
    """Time per byte, with a row for each operation and a panel for each axis."""
    rows = len({series.op for series in sweep})
    chart = Figure(figsize=(14, 0.8 + 2.6 * rows), layout="constrained")
    for axes, series in zip(chart.subplots(rows, len(sweep) // rows, squeeze=False).flat, sweep, strict=True):
        _draw_series(axes, series.title, cliffs.timed_points(run, series))
    chart.suptitle(f"{run.hardware}: ns per KiB. Red is over {cliffs.CLIFF} times slower than a neighbour")
    _save(chart, path)


def _draw_series(axes: Axes, title: str, points: dict[int | str, Result]) -> None:
    costs = {place: (result.us or 0) * 1024e3 / result.moved_bytes for place, result in points.items()}
    steep = {place for place, _, _ in cliffs.cliffs(points)}
    colours = ["tab:red" if place in steep else "tab:blue" for place in costs]
    axes.set_title(title, fontsize="medium")
    if all(isinstance(place, str) for place in costs):
        axes.barh(list(costs), list(costs.values()), color=colours)
        axes.invert_yaxis()
        axes.tick_params("y", labelsize="x-small")
        return
    axes.plot(list(costs), list(costs.values()), color="0.7", zorder=1)
    axes.scatter(list(costs), list(costs.values()), s=14, c=colours)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.grid(color="0.9")


def _save(chart: Figure, path: Path) -> None:
    image = io.BytesIO()
    chart.savefig(image, format=path.suffix.removeprefix("."), dpi=130)
    files.write(path, image.getvalue())
