"""Every case, and the choice among them."""

from collections.abc import Iterator, Sequence

from .case import Case
from .families import experts, log_probs, losses, mhc, quantization, routing, sampling

FAMILIES = {
    "routing": routing,
    "losses": losses,
    "quantization": quantization,
    "experts": experts,
    "mhc": mhc,
    "log_probs": log_probs,
    "sampling": sampling,
}


def all_cases(device_type: str) -> Iterator[tuple[str, Case]]:
    """Each case with the name of its family."""
    for name, family in FAMILIES.items():
        for case in family.cuda_cases() if device_type == "cuda" else family.cpu_cases():
            yield name, case


def families_by_operation() -> dict[str, str]:
    return {case.workload.op: family for device in ("cuda", "cpu") for family, case in all_cases(device)}


def names() -> list[str]:
    """The families, then the operations."""
    return list(dict.fromkeys([*FAMILIES, *families_by_operation()]))


def operations(ops: Sequence[str]) -> set[str]:
    """Those that `ops` names, itself or by its family. If it is empty, all."""
    if unknown := [op for op in ops if op not in names()]:
        raise ValueError(f"OP: expected any of {', '.join(names())}, got {unknown[0]!r}")
    return {op for op, family in families_by_operation().items() if not ops or op in ops or family in ops}


def select(device_type: str, ops: Sequence[str], texts: Sequence[str], quick: bool) -> list[Case]:
    """The cases that pass every filter."""
    named = operations(ops)
    chosen = [
        case
        for _, case in all_cases(device_type)
        if case.workload.op in named
        and (not texts or any(text in case.workload.label for text in texts))
        and (case.quick or not quick)
        and (ops or texts or not case.on_request)
    ]
    if not chosen:
        raise ValueError(f"no {device_type} case passes these filters")
    return chosen
