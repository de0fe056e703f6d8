"""The private products of LoRA adapters."""

import functools

import pytest
import torch
from support.calls import evaluate, in_float64
from support.compare import assert_same_bits
from support.inputs import normal

import moesaic
from moesaic import reference
from moesaic._ops.lora import Adapter, with_adapters

SCALE = 0.7


def product_of(library, offsets):
    return library.linear if offsets is None else functools.partial(library.grouped_linear, offsets=offsets)


def adapted(x, weight, a, b, offsets):
    base = functools.partial(product_of(moesaic, offsets), weight=weight)
    return with_adapters(base, x, [Adapter(a, b, SCALE)], offsets)


def composed(library, x, weight, a, b, offsets):
    product = product_of(library, offsets)
    return product(x, weight) + product(product(x, a), b) * SCALE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "rank"), [(8, 8), (264, 16), (160, 40), (21, 3)])
@pytest.mark.parametrize(
    ("rows", "offsets"),
    [(1, None), (331, None), (350, [2, 2, 3, 70, 75, 341]), (20, [0] * 40 + list(range(21)))],
    ids=["one", "dense", "ragged", "decoding"],
)
def test_it_has_the_bits_of_its_parts_and_the_gradients_of_float64(
    device, dtype, outputs, rank, rows, offsets
):
    experts = () if offsets is None else (len(offsets) - 1,)
    sizes = {"weight": (outputs, 72), "a": (rank, 72), "b": (outputs, rank)}
    arguments = {
        name: normal(*experts, *size, device=device, dtype=dtype) / 4 for name, size in sizes.items()
    }
    arguments["x"] = normal(rows, 72, device=device, dtype=dtype)
    trained = list(arguments)
    arguments["offsets"] = offsets and torch.tensor(offsets, dtype=torch.int32, device=device)

    (y,), gradients = evaluate(adapted, arguments, trained)
    assert_same_bits(y, composed(moesaic, **arguments))
    _, exact_gradients = evaluate(functools.partial(composed, reference), in_float64(arguments), trained)
    for name, exact in exact_gradients.items():  # Each passes through at most four roundings.
        assert (gradients[name] - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm(), name
