"""Shows a run: a table on a terminal, one line a case in a log, Markdown for the docs."""

import sys
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

from .case import Case
from .results import PYTORCH, Result, Run

_MIB = 1 << 20
_TIE = 0.01


def follow(run: Run, results: Iterator[Result], cases: Sequence[Case]) -> Iterator[Result]:
    """Passes the results on while showing them."""
    print(heading(run), flush=True)
    if sys.stdout.isatty():
        yield from _with_progress_bar(results, cases)
        Console().print(_table(run))
    else:
        for result in results:
            print(_line(run, result), flush=True)
            yield result
    print("\n".join(_summary(run)))


def heading(run: Run) -> str:
    peers = ", ".join(f"{name} {version or 'missing'}" for name, version in run.peers.items())
    bandwidth = f"a copy moves {run.copy_bytes_per_us / 1e3:.0f} GB/s"
    return "; ".join(filter(None, (run.hardware, run.software, bandwidth, peers and f"peers: {peers}")))


def markdown(run: Run, results: Sequence[Result]) -> str:
    return _markdown_table(*_grid(run, results))


def losses_markdown(results: Sequence[Result]) -> str:
    """Every case in which a peer or PyTorch is faster by 1% or more."""
    rows = []
    for result in results:
        name = min(result.contenders, key=result.contenders.__getitem__, default="")
        if name and result.us and (lead := result.us / result.contenders[name] - 1) >= _TIE:
            faster = f"{figure(result.contenders[name])} {'PyTorch' if name in PYTORCH else name}"
            rows.append([result.label, figure(result.us), faster, f"{lead:.0%}"])
    return _markdown_table(["case", "µs", "faster µs", "moesaic takes longer by"], *rows)


def _markdown_table(titles: list[str], *rows: list[str]) -> str:
    rule = ["---", *["--:"] * (len(titles) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, rule, *rows))


def figure(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def _with_progress_bar(results: Iterator[Result], cases: Sequence[Case]) -> Iterator[Result]:
    # Refreshed by hand: a drawing thread would compete with the calls being timed.
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    with Progress(*columns, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=f"{case.workload.label:<44}", completed=done, refresh=True)
            yield next(results)


def _cells(run: Run, result: Result) -> dict[str, str]:
    """Every column by its title, empty where there is no figure."""
    us = result.us
    if us is None:
        return {"case": result.label, "µs": "FAILED"}
    pytorch, peers, best_peer = result.pytorch_us, result.peers, result.best_peer
    return {
        "case": result.label,
        "µs": figure(us),
        "GB/s": figure(result.moved_bytes / us / 1e3),
        "/ floor": figure(us / run.floor_us(result)),
        "PyTorch µs": "" if pytorch is None else figure(pytorch),
        "speed-up": "" if pytorch is None else f"{figure(pytorch / us)}x",
        "best peer µs": "" if best_peer is None else f"{figure(peers[best_peer])} {best_peer}",
        "even loads µs": "" if result.even_products_us is None else figure(result.even_products_us),
        "eager µs": "" if result.eager_us is None else figure(result.eager_us),
        "extra MiB": _mebibytes(result.extra_bytes),
        "kept MiB": _mebibytes(result.kept_bytes),
    }


def _mebibytes(count: int | None) -> str:
    return "" if count is None else figure(count / _MIB)


def _grid(run: Run, results: Sequence[Result]) -> list[list[str]]:
    """The titles, then the rows, without the columns that are empty throughout."""
    rows = [_cells(run, result) for result in results]
    titles = [title for title in max(rows, key=len) if any(row.get(title) for row in rows)]
    return [titles, *([row.get(title, "") for title in titles] for row in rows)]


def _table(run: Run) -> Table:
    titles, *rows = _grid(run, run.results)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(titles):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, style="red" if cell == "FAILED" else "") for cell in row))
    return table


def _line(run: Run, result: Result) -> str:
    if result.error:
        return f"{result.label}: FAILED"
    cells = _cells(run, result)
    formats = {
        "µs": "{} us",
        "/ floor": "{}x floor",
        "speed-up": "{} PyTorch",
        "even loads µs": "even loads {}",
        "eager µs": "eager {}",
        "extra MiB": "{} MiB extra",
        "kept MiB": "{} MiB kept",
    }
    parts = [text.format(cells[title]) for title, text in formats.items() if cells[title]]
    parts += [f"{name} {figure(us)}" for name, us in result.peers.items()]
    return f"{result.label}: {', '.join(parts)}"


def _summary(run: Run) -> Iterator[str]:
    """Each distinct failure once, then the counts."""
    failures: dict[str, list[str]] = {}
    for result in run.results:
        if result.error:
            failures.setdefault(f"FAILED, {result.error}", []).append(result.label)
        for name, error in result.contender_errors.items():
            failures.setdefault(f"{name} was not timed, {error}", []).append(result.label)
    for failure, (first, *others) in failures.items():
        yield f"{first}{f' and {len(others)} more' if others else ''}: {failure}"

    right = sum(not result.error for result in run.results)
    yield f"{right} of {len(run.results)} cases agree with the reference"
