"""The chart of `--plot`: how much longer each contender takes than moesaic."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from . import files
from .report import figure
from .results import Result, Run

_NAMES = {"eager": "PyTorch, eager", "compiled": "PyTorch, compiled"}
_MARKERS = "osD^vP"
_INCHES_PER_CASE = 0.27


def draw(run: Run, results: Sequence[Result], path: Path) -> None:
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
    image = io.BytesIO()
    chart.savefig(image, format=path.suffix.removeprefix("."), dpi=130)
    files.write(path, image.getvalue())
