"""Every case, and the choice among them."""

from collections.abc import Iterator, Sequence

from .case import Case
from .families import log_probs, losses, mhc, quantization, routing

FAMILIES = {
    "routing": routing,
    "losses": losses,
    "quantization": quantization,
    "mhc": mhc,
    "log_probs": log_probs,
}


def all_cases(device_type: str) -> Iterator[tuple[str, Case]]:
    """Each case with the name of its family."""
    for name, family in FAMILIES.items():
        for case in family.cuda_cases() if device_type == "cuda" else family.cpu_cases():
            yield name, case


def names() -> list[str]:
    """The families, then the operations."""
    return list(dict.fromkeys([*FAMILIES, *(case.workload.op for _, case in all_cases("cuda"))]))


def select(device_type: str, ops: Sequence[str], texts: Sequence[str], quick: bool) -> list[Case]:
    """The cases that pass every filter."""
    if unknown := [op for op in ops if op not in names()]:
        raise ValueError(f"OP: expected any of {', '.join(names())}, got {unknown[0]!r}")
    chosen = [
        case
        for family, case in all_cases(device_type)
        if (not ops or family in ops or case.workload.op in ops)
        and (not texts or any(text in case.workload.label for text in texts))
        and (case.quick or not quick)
    ]
    if not chosen:
        raise ValueError(f"no {device_type} case passes these filters")
    return chosen
