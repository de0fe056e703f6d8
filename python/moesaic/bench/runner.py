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
from .workload import Function, Inputs, Workload, bytes_in, kept_bytes, tensors_in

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


def time_beside_pytorch(device: torch.device, workload: Workload) -> list[float]:
    """moesaic's time and eager PyTorch's, in turns."""
    functions = filter(None, (workload.kernel(), workload.pytorch()))
    with device:
        sets = workload.input_sets(timing.set_count(bytes_in(workload.inputs())))
    return timing.in_turns_us(
        [[workload.bind(each, inputs) for inputs in sets] for each in functions], device
    )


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
        for name, forms in _contenders(workload, baseline, peers, device):
            _time_contender(name, forms, workload, sets, device, result)
        if baseline != "none" and (products := list(filter(None, map(workload.even_products, sets)))):
            result.even_products_us = _time_calls(workload, products, device)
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
    workload = case.workload
    calls = [workload.bind(workload.kernel(), inputs) for inputs in sets]
    result.us = _time_calls(workload, calls, device)
    if case.also_eager:
        result.eager_us = timing.eager_us(calls, device)
    if workload.reports_kept_memory:
        result.kept_bytes = kept_bytes(calls[0], sets[0])


def _time_calls(workload: Workload, calls: Sequence[timing.Call], device: torch.device) -> float:
    return (
        timing.sustained_us(calls) if workload.is_power_limited(device) else workload.time_us(calls, device)
    )


def _contenders(
    workload: Workload, baseline: str, peers: Sequence[str], device: torch.device
) -> Iterator[tuple[str, list[Form]]]:
    pytorch = workload.pytorch()
    if pytorch is not None and baseline != "none":
        yield "eager", [_baseline(workload, pytorch)]
        if baseline == "compiled":
            torch.compiler.reset()  # or the shapes of earlier cases use up the limit on recompilation
            yield "compiled", [_baseline(workload, torch.compile(pytorch, dynamic=False))]
    for peer in PEERS:
        if peer.name in peers and peer.device_type == device.type:
            yield peer.name, list(peer.forms_of(workload))


def _baseline(workload: Workload, function: Function) -> Form:
    return Form(workload.op, lambda **inputs: workload.bind(function, inputs))


def _time_contender(
    name: str,
    forms: Sequence[Form],
    workload: Workload,
    sets: Sequence[Inputs],
    device: torch.device,
    result: Result,
) -> None:
    """Tries every form briefly. Only the fastest gets the long timing of work that is limited by power."""
    times: dict[Form, float] = {}
    for form in forms:
        full_name = f"{name} ({form.name})" if form.name else name
        with _noting_errors(full_name, result):
            if us := _time_form(form, workload, sets, device, is_peer=name not in PYTORCH):
                times[form] = result.forms[full_name] = us
    if not times:
        return
    best = min(times, key=times.__getitem__)
    with _noting_errors(name, result):
        long = workload.is_power_limited(device)
        result.contenders[name] = timing.sustained_us(_bind_all(best, sets)) if long else times[best]
        if workload.reports_kept_memory and device.type == "cuda":
            result.contender_kept_bytes[name] = kept_bytes(_bind_all(best, sets[:1])[0], sets[0])


@contextlib.contextmanager
def _noting_errors(contender: str, result: Result) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        result.contender_errors[contender] = summarize(error)


def _time_form(
    form: Form, workload: Workload, sets: Sequence[Inputs], device: torch.device, is_peer: bool
) -> float | None:
    """None if the form does not take these inputs."""
    first = form.bind(sets[0])
    if first is None:
        return None
    if is_peer:
        form.require_agreement(workload, sets[0], first)
    if device.type == "cuda" and timing.eager_us([first], device, seconds=0) > _SLOW_CALL_US:
        return timing.graph_us([first], replays=3)
    return workload.time_us([first, *_bind_all(form, sets[1:])], device)


def _bind_all(form: Form, sets: Sequence[Inputs]) -> list[timing.Call]:
    return [call for inputs in sets if (call := form.bind(inputs))]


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
