"""The figures of a run, as `--json` stores them."""

import json
import platform
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

import moesaic
from moesaic import _native

from . import files, timing
from .peers import PEERS

PYTORCH = ("eager", "compiled")


@dataclass
class Result:
    """Times are microseconds per call."""

    op: str
    label: str
    error: str = ""
    us: float | None = None
    eager_us: float | None = None
    moved_bytes: int = 0
    extra_bytes: int | None = None
    kept_bytes: int | None = None
    even_products_us: float | None = None
    contenders: dict[str, float] = field(default_factory=dict)
    """Each contender's fastest form."""
    forms: dict[str, float] = field(default_factory=dict)
    contender_kept_bytes: dict[str, int] = field(default_factory=dict)
    contender_errors: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Result":
        """Other versions may have stored more fields, which are ignored."""
        known = {field.name for field in fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in known})

    @property
    def pytorch_us(self) -> float | None:
        return min((us for name, us in self.contenders.items() if name in PYTORCH), default=None)

    @property
    def peers(self) -> dict[str, float]:
        return {name: us for name, us in self.contenders.items() if name not in PYTORCH}

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)


@dataclass
class Run:
    hardware: str
    software: str
    copy_bytes_per_us: float
    peers: dict[str, str | None] = field(default_factory=dict)
    """Each peer that was looked for, with its version if it is installed."""
    results: list[Result] = field(default_factory=list)

    @classmethod
    def start(cls, device: torch.device, with_peers: bool) -> "Run":
        timing.enter_device(device)
        peers = {
            peer.name: peer.version() for peer in PEERS if with_peers and peer.device_type == device.type
        }
        return cls(describe_hardware(device), describe_software(), timing.copy_bytes_per_us(device), peers)

    @classmethod
    def load(cls, path: Path) -> "Run":
        stored = json.loads(path.read_text())
        return cls(**stored | {"results": [Result.from_json(result) for result in stored["results"]]})

    def save(self, path: Path) -> None:
        files.write(path, f"{json.dumps(asdict(self), indent=1)}\n".encode())

    def floor_us(self, result: Result) -> float:
        return result.moved_bytes / self.copy_bytes_per_us


def describe_software() -> str:
    return f"moesaic {moesaic.__version__}, PyTorch {torch.__version__}"


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    model = next(models, platform.machine())
    return f"{model}, {_native.cpu_instruction_set()}, {torch.get_num_threads()} threads"
