"""The options of `moesaic bench model`, and its run."""

import argparse
import dataclasses
import json
from collections.abc import Callable

import torch
from rich.console import Console
from rich.progress import track

from ..peers.peer import installed_version
from ..results import describe_hardware, describe_software
from . import runner, table
from .runner import Job, Result
from .shapes import SHAPES, Sizes
from .steps import STEPS
from .variants import VARIANTS


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shape", nargs="+", choices=SHAPES, default=["qwen3-30b"], help="(default: qwen3-30b)")
    add("--variant", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="(default: all)")
    add("--step", nargs="+", choices=STEPS, default=STEPS, help="(default: both)")
    add = parser.add_argument_group(
        "sizes", "Their defaults depend on the shape and the device."
    ).add_argument
    add("--layers", type=_positive)
    add("--experts", type=_positive, help="in a layer")
    add("--vocabulary", type=_positive)
    add("--dtype", choices=("bfloat16", "float32"))
    add("--train", type=_positive, nargs=2, metavar=("BATCH", "LENGTH"), help="the tokens of a training step")
    add("--decode", type=_positive, nargs="+", metavar="BATCH", help="the batch sizes at which to decode")
    add("--prompt", type=_positive, metavar="LENGTH")
    add("--new-tokens", type=_positive, metavar="COUNT", help="the decoding steps that are averaged")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def run(arguments: argparse.Namespace, device: torch.device, save: Callable[[bytes], None]) -> int:
    """Prints a table for each shape, and after each saves the run so far as JSON. Returns the exit status."""
    jobs = [_job(shape, arguments, device) for shape in dict.fromkeys(arguments.shape)]
    machine = {"hardware": describe_hardware(device), "software": _software()}
    print("; ".join(machine.values()), flush=True)
    stored, failed = [], False
    for job in jobs:
        print(f"\n{table.heading(job)}\n", flush=True)
        results = _measure(job, [name for name in VARIANTS if name in arguments.variant])
        print("\n".join(table.lines(results)), flush=True)
        rows = [dataclasses.asdict(result) for result in results]
        stored.append({"shape": job.shape, "sizes": dataclasses.asdict(job.sizes), "results": rows})
        save(f"{json.dumps(machine | {'models': stored}, indent=1)}\n".encode())
        failed |= any(result.error for result in results)
    return 1 if failed else 0


def _job(shape: str, arguments: argparse.Namespace, device: torch.device) -> Job:
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Sizes)}
    changes = {name: value for name, value in given.items() if value is not None}
    sizes, top_k = dataclasses.replace(SHAPES[shape].defaults[device.type], **changes), SHAPES[shape].top_k
    if sizes.experts < top_k:
        raise ValueError(f"--experts: {shape} picks {top_k} for each token, got only {sizes.experts}")
    if sizes.train[1] < 2:
        raise ValueError("--train: LENGTH must be 2 or more, so that some token has a next one")
    return Job(shape, sizes, arguments.step, device)


def _software() -> str:
    versions = {name: installed_version(name) for name in ("transformers", "liger-kernel")}
    if versions["transformers"] is None:
        raise ValueError("bench model needs transformers: pip install transformers")
    return ", ".join([describe_software(), *(f"{name} {at}" for name, at in versions.items() if at)])


def _measure(job: Job, variants: list[str]) -> list[Result]:
    # Refreshed only between variants: a drawing thread would compete with the steps being timed.
    console = Console(stderr=True)
    shown = track(
        variants,
        "variants",
        auto_refresh=False,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    return list(runner.checked([result for name in shown for result in runner.measure_apart(job, name)]))
