"""Process groups as arguments of ops, and sums over their ranks."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import checks as check

# A serving engine may build groups that torch.distributed has never registered, and those have no name.
_eager_groups: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


def name_of(group: Any) -> str:
    """The string that stands for `group` among an op's arguments."""
    if not isinstance(group, dist.ProcessGroup):
        raise check.wrong_type("group", "a torch.distributed process group", group)
    if torch.compiler.is_compiling():
        return str(group.group_name)
    name = f"object {id(group)}"
    _eager_groups[name] = group
    return name


def resolve(name: str) -> dist.ProcessGroup:
    if (group := _eager_groups.get(name)) is not None:
        return group
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def agreed_sum(
    values: Tensor, fingerprint: Tensor, group: dist.ProcessGroup, complaint: str, poison: float
) -> Tensor:
    """The sum of 64-bit `values` over the ranks, which must all have the same `fingerprint` of their options.

    It is one whole number of 32 bits, and travels with the values. If the ranks differ, the CPU raises
    `complaint` and CUDA gives `poison`.
    """
    message = torch.cat([values.flatten(), fingerprint := fingerprint.to(values.dtype).view(1)])
    dist.all_reduce(message, group=group)
    total, agreed = message[:-1].view(values.shape), message[-1] == fingerprint[0] * group.size()
    if not values.is_cpu:
        return total.where(agreed, poison)
    if not agreed:
        raise ValueError(complaint)
    return total
