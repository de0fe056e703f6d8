"""Vocabulary-parallel log-probs against the all-to-all method, with the traffic of each.

torchrun --standalone --nproc-per-node 8 -m moesaic.bench.vocab_parallel
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import moesaic

from .agreement import require_similar
from .families.log_probs import LogProbs, log_probs_by_sort
from .report import figure

_REPEATS = 3
_FILTERS = ((None, 1.0), (50, 1.0), (50, 0.9), (None, 0.9), (4000, 0.9))  # (top_k, top_p)


@dataclass
class Traffic:
    """The collectives that this rank has issued, and the bytes that it sends if each runs as a ring."""

    collectives: int = 0
    bytes: float = 0


@contextlib.contextmanager
def _count_traffic() -> Iterator[Traffic]:
    traffic, ranks = Traffic(), dist.get_world_size()

    def counted(name: str, position: int, times_sent: float) -> Callable[..., Any]:
        collective = getattr(dist, name)

        def send(*args: Any, **kwargs: Any) -> Any:
            traffic.collectives += 1
            traffic.bytes += times_sent * args[position].nbytes
            return collective(*args, **kwargs)

        return send

    group: Any = dist.group.WORLD
    issued_before = group._get_sequence_number_for_group()
    with mock.patch.multiple(
        dist,
        all_reduce=counted("all_reduce", 0, 2 * (ranks - 1) / ranks),
        all_gather_into_tensor=counted("all_gather_into_tensor", 1, ranks - 1),
        all_to_all_single=counted("all_to_all_single", 1, (ranks - 1) / ranks),
    ):
        yield traffic
    issued = group._get_sequence_number_for_group() - issued_before
    if issued != traffic.collectives:
        raise RuntimeError(
            f"the process group ran {issued} collectives, but {traffic.collectives} were counted"
        )


def log_probs_by_all_to_all(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """Trades a shard of every row for whole rows of some tokens, scores those, and gathers the scores."""
    ranks = dist.get_world_size()
    received = torch.empty_like(logits)
    dist.all_to_all_single(received, logits)
    own = log_probs_by_sort(
        torch.cat(received.chunk(ranks), -1), targets.chunk(ranks)[dist.get_rank()], top_k, top_p
    )
    scores = own.new_empty(len(targets))
    dist.all_gather_into_tensor(scores, own)
    return scores


def _measure(call: Callable[[], Tensor]) -> tuple[Tensor, Traffic, float]:
    """The result, the traffic and the median milliseconds."""
    with _count_traffic() as traffic:
        result = call()
    times = []
    for _ in range(_REPEATS):
        dist.barrier()
        start = time.perf_counter()
        call().cpu()
        times.append((time.perf_counter() - start) * 1e3)
    return result, traffic, statistics.median(times)


def _compare(workload: LogProbs, device: torch.device) -> list[str]:
    """Collectives, bytes a token and milliseconds: ours, then the all-to-all method's."""
    torch.manual_seed(0)  # the same whole rows on every rank
    with device:
        whole = workload.inputs()
    shard = whole | {"logits": whole["logits"].chunk(dist.get_world_size(), -1)[dist.get_rank()].contiguous()}
    ours = _measure(functools.partial(moesaic.log_probs, **shard, group=dist.group.WORLD))
    theirs = _measure(functools.partial(log_probs_by_all_to_all, **shard))
    workload.check(whole, [ours[0]])
    require_similar([theirs[0]], [ours[0]])
    return [
        cell
        for _, traffic, ms in (ours, theirs)
        for cell in (str(traffic.collectives), f"{traffic.bytes / workload.tokens:.0f}", figure(ms))
    ]


def _print_row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if each rank has a GPU")
    parser.add_argument("--tokens", type=int, help="default: 4096 on cuda, 64 on the CPU")
    parser.add_argument("--vocabulary", type=int, default=151936)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    enough_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    on_gpu = arguments.device == "cuda" or (arguments.device is None and enough_gpus)
    tokens, ranks = arguments.tokens or (4096 if on_gpu else 64), int(os.environ["WORLD_SIZE"])
    if tokens % ranks or arguments.vocabulary % ranks:
        parser.error(f"the all-to-all method needs --tokens and --vocabulary to be multiples of {ranks}")

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    titles = ("collectives", "bytes a token", "ms")
    heading = f"{ranks} {dist.get_backend()} ranks"
    _print_row(heading, *titles, *(f"all-to-all {title}" for title in titles))
    _print_row("---", *["--:"] * 6)
    for top_k, top_p in _FILTERS:
        workload = LogProbs(tokens, arguments.vocabulary, top_k, top_p)
        _print_row(workload.shape, *_compare(workload, device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
