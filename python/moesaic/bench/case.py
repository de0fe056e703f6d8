"""A case is a workload with the figures it should reach."""

from dataclasses import dataclass

from .workload import Workload

TARGET_GPU = "H100 80GB HBM3"
TARGET_GPU_BYTES_PER_US = 3.0e6
TARGET_SLACK = 1.03
MIB = 1 << 20


@dataclass(frozen=True)
class Microseconds:
    limit: float


@dataclass(frozen=True)
class TimesFloor:
    """A multiple of the time that the target GPU needs for the fewest bytes."""

    factor: float


@dataclass(frozen=True)
class TimesNeighbour:
    """A multiple of another workload's time per byte. That workload comes earlier in the catalog."""

    factor: float
    neighbour: Workload


@dataclass(frozen=True)
class SpeedUp:
    """Over the faster of eager and compiled PyTorch, or over eager alone."""

    factor: float
    over: tuple[str, ...] = ("eager", "compiled")


@dataclass(frozen=True)
class Case:
    workload: Workload
    target: Microseconds | TimesFloor | TimesNeighbour | SpeedUp | None = None
    memory_limit: int | None = None
    """Bytes allocated beyond outputs and gradients."""
    quick: bool = False
    also_eager: bool = False
    """Time our call outside a graph too, where its host cost matters."""


def no_cliff(workload: Workload, neighbour: Workload) -> Case:
    """A real model's shape, which should not be much slower than the tuned shape nearest to it."""
    return Case(workload, TimesNeighbour(2, neighbour))
