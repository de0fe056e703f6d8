"""Checks and times cases."""

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from . import timing
from .agreement import Mismatch
from .case import (
    TARGET_GPU,
    TARGET_GPU_BYTES_PER_US,
    TARGET_SLACK,
    Case,
    Microseconds,
    SpeedUp,
    TimesFloor,
    TimesNeighbour,
)
from .results import Result, Run
from .workload import Function, Inputs, Workload, bytes_in, tensors_in

_SLOW_CALL_US = 5000  # past this, rotation changes nothing and a contender's replays would take long
_ERROR_LENGTH = 200


def measure_all(run: Run, cases: Sequence[Case], device: torch.device, baseline: str) -> Iterator[Result]:
    """Adds each case's result to `run`, and yields it.

    A fault in a kernel ends the CUDA context of its process, so the cases after it move to a fresh one.
    """
    with contextlib.ExitStack() as stack:
        worker = None
        for case in cases:
            if worker is None:
                result, device_works = _measure(case, device, baseline)
            else:
                result, device_works = worker.submit(_measure, case, device, baseline).result()
            if not device_works:
                stack.close()
                worker = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            _judge(case, result, run)
            run.results.append(result)
            yield result


def _measure(case: Case, device: torch.device, baseline: str) -> tuple[Result, bool]:
    """The result, and whether the device still works."""
    workload = case.workload
    result = Result(workload.op, workload.label, memory_limit=case.memory_limit)
    try:
        timing.enter_device(device)
        torch.manual_seed(0)
        _check(workload, device, result)
        with device:
            sets = workload.input_sets(timing.set_count(result.moved_bytes))
        _time_kernel(case, sets, device, result)
        for name, function in _contenders(workload, baseline):
            try:
                result.contenders[name] = _contender_us(workload, function, sets, device)
            except Exception as error:
                result.contender_errors[name] = _summarize(error)
    except Exception as error:
        result.error = _summarize(error)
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
    result.us = timing.typical_us(calls, device)
    if case.also_eager:
        result.eager_us = timing.eager_us(calls, device)


def _contenders(workload: Workload, baseline: str) -> Iterator[tuple[str, Function]]:
    pytorch = workload.pytorch()
    if pytorch is not None and baseline != "none":
        yield "eager", pytorch
        if baseline == "compiled":
            torch.compiler.reset()  # or the shapes of earlier cases use up the limit on recompilation
            yield "compiled", torch.compile(pytorch, dynamic=False)


def _contender_us(
    workload: Workload, function: Function, sets: Sequence[Inputs], device: torch.device
) -> float:
    first = workload.bind(function, sets[0])
    if device.type == "cuda":
        first()
        if timing.once_us(first, device) > _SLOW_CALL_US:
            return timing.graph_us([first], replays=3)
    return timing.typical_us([first, *(workload.bind(function, inputs) for inputs in sets[1:])], device)


def _judge(case: Case, result: Result, run: Run) -> None:
    if result.us is None:
        return
    result.target_us = _target_us(case, result, run)
    if result.target_us is not None and (isinstance(case.target, SpeedUp) or TARGET_GPU in run.hardware):
        result.met = result.us <= result.target_us * TARGET_SLACK


def _target_us(case: Case, result: Result, run: Run) -> float | None:
    """None if the case has no target, or the time that it is relative to was not measured."""
    match case.target:
        case Microseconds(limit):
            return limit
        case TimesFloor(factor):
            return factor * result.moved_bytes / TARGET_GPU_BYTES_PER_US
        case TimesNeighbour(factor, neighbour):
            for other in run.results:
                if other.label == neighbour.label and other.us is not None:
                    return factor * other.us * result.moved_bytes / other.moved_bytes
        case SpeedUp(factor, over) if all(name in result.contenders for name in over):
            return min(result.contenders[name] for name in over) / factor
    return None


def _device_works(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.randn(1, device=device).item()  # a failed capture also leaves the generator unusable
    except RuntimeError:
        return False
    return True


def _summarize(error: Exception) -> str:
    kind = "wrong result" if isinstance(error, Mismatch) else type(error).__name__
    first_line = str(error).strip().partition("\n")[0]
    return f"{kind}: {first_line}"[:_ERROR_LENGTH]
