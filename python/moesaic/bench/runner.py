"""Checks and times cases."""

import contextlib
import dataclasses
import functools
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from . import timing
from .agreement import Mismatch
from .case import Case
from .peers import PEERS
from .peers.peer import Form
from .results import PYTORCH, Result, Run
from .workload import Function, Inputs, Workload, bytes_in, tensors_in

_SLOW_CALL_US = 5000  # past this, rotation changes nothing and a contender's replays would take long
_ERROR_LENGTH = 200


def measure_all(run: Run, cases: Sequence[Case], device: torch.device, baseline: str) -> Iterator[Result]:
    """Adds each case's result to `run`, and yields it.

    A fault in a kernel ends the CUDA context of its process, so the cases after it move to a fresh one.
    """
    peers = [name for name, version in run.peers.items() if version]
    measure = functools.partial(_measure, device=device, baseline=baseline, peers=peers)
    with contextlib.ExitStack() as stack:
        worker = None
        for case in cases:
            result, device_works = measure(case) if worker is None else worker.submit(measure, case).result()
            if not device_works:
                stack.close()
                with contextlib.suppress(RuntimeError):
                    torch.cuda.empty_cache()
                worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            run.results.append(result)
            yield result


def time_again(run: Run, device: torch.device, workload: Workload) -> float | None:
    """moesaic's time alone. Only a failure is added to `run`."""
    [result] = measure_all(dataclasses.replace(run, results=[]), [Case(workload)], device, "none")
    if result.error:
        run.results.append(result)
    return result.us


def _measure(case: Case, device: torch.device, baseline: str, peers: Sequence[str]) -> tuple[Result, bool]:
    """The result, and whether the device still works."""
    workload = case.workload
    result = Result(workload.op, workload.label)
    try:
        timing.enter_device(device)
        torch.manual_seed(0)
        _check(workload, device, result)
        with device:
            sets = workload.input_sets(timing.set_count(result.moved_bytes))
        _time_kernel(case, sets, device, result)
        for name, form in _contenders(workload, baseline, peers, device):
            full_name = f"{name} ({form.name})" if form.name else name
            try:
                if us := _time_contender(name, form, workload, sets, device):
                    result.forms[full_name] = us
                    result.contenders[name] = min(us, result.contenders.get(name, us))
            except Exception as error:
                result.contender_errors[full_name] = summarize(error)
    except Exception as error:
        result.error = summarize(error)
    return result, _device_works(device)


def _check(workload: Workload, device: torch.device, result: Result) -> None:
    """Runs the kernel once, for its answer, its bytes and its memory."""
    with device:
        inputs = workload.inputs()
    call = workload.bind(workload.kernel(), inputs)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        outputs = tensors_in(call())
        peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        result.extra_bytes = max(0, peak - before - bytes_in(outputs))
    else:
        outputs = tensors_in(call())
    workload.check(inputs, outputs)
    result.moved_bytes = workload.moved_bytes(inputs, outputs)


def _time_kernel(case: Case, sets: Sequence[Inputs], device: torch.device, result: Result) -> None:
    calls = [case.workload.bind(case.workload.kernel(), inputs) for inputs in sets]
    result.us = case.workload.time_us(calls, device)
    if case.also_eager:
        result.eager_us = timing.eager_us(calls, device)


def _contenders(
    workload: Workload, baseline: str, peers: Sequence[str], device: torch.device
) -> Iterator[tuple[str, Form]]:
    pytorch = workload.pytorch()
    if pytorch is not None and baseline != "none":
        yield "eager", _baseline(workload, pytorch)
        if baseline == "compiled":
            torch.compiler.reset()  # or the shapes of earlier cases use up the limit on recompilation
            yield "compiled", _baseline(workload, torch.compile(pytorch, dynamic=False))
    for peer in PEERS:
        if peer.name in peers and peer.device_type == device.type:
            yield from ((peer.name, form) for form in peer.forms_of(workload))


def _baseline(workload: Workload, function: Function) -> Form:
    return Form(workload.op, lambda **inputs: workload.bind(function, inputs))


def _time_contender(
    name: str, form: Form, workload: Workload, sets: Sequence[Inputs], device: torch.device
) -> float | None:
    """None if the contender has no such call."""
    first = form.bind(sets[0])
    if first is None:
        return None
    if name not in PYTORCH:
        form.require_agreement(workload, sets[0], first)
    if device.type == "cuda" and timing.eager_us([first], device, seconds=0) > _SLOW_CALL_US:
        return timing.graph_us([first], replays=3)
    return workload.time_us([first, *filter(None, map(form.bind, sets[1:]))], device)


def _device_works(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.randn(1, device=device).item()  # a failed capture also leaves the generator unusable
    except RuntimeError:
        return False
    return True


def summarize(error: Exception) -> str:
    error = getattr(error, "inner_exception", error)  # torch.compile's own first line names no cause
    kind = "wrong result" if isinstance(error, Mismatch) else type(error).__name__
    first_line = str(error).strip().partition("\n")[0]
    return f"{kind}: {first_line}"[:_ERROR_LENGTH]
