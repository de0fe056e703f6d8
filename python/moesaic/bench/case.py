"""A case is a workload with its place in the benchmark."""

from dataclasses import dataclass

from .workload import Workload


@dataclass(frozen=True)
class Case:
    workload: Workload
    quick: bool = False
    """Part of `--quick`."""
    on_request: bool = False
    """Left out unless an operation or a label is named, to keep the default run short."""
    also_eager: bool = False
    """Time our call outside a graph too, where its host cost matters."""
