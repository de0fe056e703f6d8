"""`first_difference`: finds where decoding and a training pass part ways."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from moesaic._ops import checks as check
from moesaic.integrations.transformers._masks import cache_of
from moesaic.integrations.transformers._swap import swap_of

from ._inference import cache_keyword, inference

Outputs = dict[str, list[list[Tensor]]]
"""For each module, in the order in which they first returned, the tensors of each of its calls."""


def first_difference(model: nn.Module, input_ids: Tensor) -> str | None:
    """The first module whose output for some token differs between decoding and one pass, or None.

    `model` is any causal language model of transformers, patched or not, and `input_ids` are [B, length].
    The name is that of `model.named_modules()`, so "" is the model itself. A difference that arises in a
    function, such as attention, shows in the next module to return.
    """
    if check.tensor("input_ids", input_ids).dim() != 2 or input_ids.numel() == 0:
        raise ValueError(f"first_difference: input_ids must be [B, length], got {list(input_ids.shape)}")
    length, differing, cache = input_ids.shape[1], set(), None
    with inference(model) as callable_model:
        keyword = cache_keyword(model)
        with _recording(model) as whole:
            callable_model(input_ids=input_ids, use_cache=False)
        for position in range(length):
            with _recording(model) as step:
                token = input_ids[:, position : position + 1]
                cache = cache_of(callable_model(input_ids=token, use_cache=True, **{keyword: cache}))
            differing |= {name for name in whole if _differs(whole[name], step[name], position, length)}
    return next((name for name in whole if name in differing), None)


@contextlib.contextmanager
def _recording(model: nn.Module) -> Iterator[Outputs]:
    outputs: Outputs = collections.defaultdict(list)

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        outputs[name].append([each.clone() for each in tree_leaves(output) if isinstance(each, Tensor)])

    # The kernels do the work of these, and a hook on one would turn them off.
    inlined = {
        module._modules[child]
        for module in model.modules()
        if (swap := swap_of(module))
        for child in swap.replacement.inlined_children
    }
    # These get their rows in the order of the experts, and not of the tokens.
    in_experts = {
        child for module in model.modules() if hasattr(module, "has_gate") for child in module.children()
    }
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if module not in inlined and module not in in_experts:
                hooks.enter_context(module.register_forward_hook(functools.partial(record, name)))
        yield outputs


def _differs(whole: list[list[Tensor]], step: list[list[Tensor]], position: int, length: int) -> bool:
    """A module that is called several times is left to the comparison of its parent."""
    if len(whole) != 1 or len(step) != 1:
        return False
    pairs = (_token_of(*pair, position, length) for pair in zip(whole[0], step[0], strict=False))
    return any(((a != b) & ~(a.isnan() & b.isnan())).any() for a, b in filter(None, pairs))


def _token_of(whole: Tensor, step: Tensor, position: int, length: int) -> tuple[Tensor, Tensor] | None:
    """The parts that belong to the token at `position`, or None if the result has no such parts."""
    if whole.dim() != step.dim() or whole.dim() == 0:
        return None
    if whole.shape == step.shape:
        return (whole, step) if position == length - 1 else None
    axis, *others = (i for i in range(whole.dim()) if whole.shape[i] != step.shape[i])
    if others:
        return None
    if whole.shape[axis] == length * step.shape[axis]:  # The axis may hold the batch as well.
        return whole.unflatten(axis, (-1, length)).select(axis + 1, position), step
    if (whole.shape[axis], step.shape[axis]) == (length, position + 1):  # It also ran on the cache.
        return whole.select(axis, position), step.select(axis, position)
    return None
