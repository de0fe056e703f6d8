"""The `moesaic` command."""

import argparse
import contextlib
import functools
import importlib.util
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import moesaic

from . import _native
from .bench import catalog, cliffs, files, report, runner, sweep
from .bench.case import Case
from .bench.model import command as model_command
from .bench.results import Run


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run_command(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run_command(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # argparse cannot give `bench` both a list of operations and a subcommand.
    parser, words = (_model_parser(), words[2:]) if words[:2] == ["bench", "model"] else (_parser(), words)
    arguments = parser.parse_args(words)
    try:
        if arguments.command == "info":
            return _info()
        return _bench(arguments) if arguments.command == "bench" else _bench_model(arguments)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def _bench(arguments: argparse.Namespace) -> int:
    if "model" in arguments.ops:
        raise ValueError("OP: 'model' has options of its own, and must come first: moesaic bench model")
    device = _device(arguments.device)
    if arguments.sweep and arguments.match:
        raise ValueError(
            "--match: cannot narrow a sweep, whose points need their neighbours; name operations"
        )
    series = sweep.select(device.type, arguments.ops, arguments.quick) if arguments.sweep else []
    points = dict.fromkeys(Case(workload) for each in series for workload in each.points.values())
    cases = list(points) or catalog.select(device.type, arguments.ops, arguments.match, arguments.quick)
    _check_outputs(arguments)
    run = Run.start(device, with_peers=not (arguments.no_peers or series))
    for _ in report.follow(run, runner.measure_all(run, cases, device, arguments.baseline), cases):
        _save(run, arguments.json)  # after every case, so that an interrupted run keeps its figures
    if series:
        cliffs.retime_suspects(run, series, functools.partial(runner.time_again, run, device))
        if device.type == "cpu":
            cliffs.retime_losses(run, series, functools.partial(runner.time_beside_pytorch, device))
        _save(run, arguments.json)
        print("\n".join(cliffs.summary(run, series)))
    if arguments.plot:
        from .bench import plot

        with _writing("--plot", arguments.plot):
            if series:
                plot.draw_sweep(run, series, arguments.plot)
            else:
                plot.draw(run, run.results, arguments.plot)
    return 1 if any(result.error for result in run.results) else 0


def _bench_model(arguments: argparse.Namespace) -> int:
    def save(content: bytes) -> None:
        if arguments.json:
            with _writing("--json", arguments.json):
                files.write(arguments.json, content)

    device = _device(arguments.device)
    _check_outputs(arguments)
    return model_command.run(arguments, device, save)


def _save(run: Run, path: Path | None) -> None:
    if path:
        with _writing("--json", path):
            run.save(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moesaic", description="Kernels for mixture-of-experts models.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the version and which back ends work here")
    bench = commands.add_parser(
        "bench",
        help="check and time the operations",
        description="Checks each case against the reference, then times it. A wrong result exits with 1.",
        epilog="`moesaic bench model` times a whole transformers model instead.",
    )
    bench.add_argument("ops", nargs="*", metavar="OP", help=f"any of: {', '.join(catalog.names())}")
    bench.add_argument("--quick", action="store_true", help="only a few cases of each family")
    bench.add_argument(
        "--sweep", action="store_true", help="vary sizes, dtypes and options, and list the cliffs"
    )
    bench.add_argument(
        "--match", action="append", default=[], metavar="TEXT", help="only labels with TEXT; may be repeated"
    )
    bench.add_argument(
        "--baseline",
        choices=("none", "eager", "compiled"),
        default="eager",
        help="the PyTorch to compare with; 'compiled' takes the faster of eager and torch.compile",
    )
    bench.add_argument("--no-peers", action="store_true", help="leave out other libraries' kernels")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw the comparison as a .png or .svg")
    _add_common_options(bench)
    return parser


def _model_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moesaic bench model",
        description="Times a training step and a decoding step of transformers models, patched and not.",
    )
    parser.set_defaults(command="bench model", plot=None)
    model_command.add_options(parser)
    _add_common_options(parser)
    return parser


def _add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda where it works)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure to FILE")


def _check_outputs(arguments: argparse.Namespace) -> None:
    """Checked first, so that a long run is not lost to a slip."""
    for option, path in (("--json", arguments.json), ("--plot", arguments.plot)):
        if path:
            with _writing(option, path):
                files.require_writable(path)
    if arguments.plot and arguments.plot.suffix not in (".png", ".svg"):
        raise ValueError(f"--plot: expected a .png or .svg file, got {arguments.plot}")
    if arguments.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


@contextlib.contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{option}: cannot write {path}: {error.strerror}") from None


def _device(name: str | None) -> torch.device:
    if name is None:
        name = "cpu" if _native.cuda_unavailable_reason() else "cuda"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdigit():
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    if reason := _native.cuda_unavailable_reason():
        raise ValueError(f"--device {name}: {reason}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {name}: this machine has {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def _info() -> int:
    reason = _native.cuda_unavailable_reason()
    facts = {
        "moesaic": moesaic.__version__,
        "library": _native.library_path(),
        "PyTorch": torch.__version__,
        "CPU": f"{_native.cpu_instruction_set()}, {torch.get_num_threads()} threads",
        "CUDA": f"off: {reason}" if reason else "on",
    }
    for index in range(0 if reason else torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"GPU {index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    for name, value in facts.items():
        print(f"{name:<8} {value}")
    return 0
