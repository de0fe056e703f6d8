"""The usual ways to spell an argument all give the same bits."""

import inspect

import numpy as np
import pytest
import torch
from support.calls import map_tensors
from support.compare import assert_same_bits
from support.inputs import normal, uniform
from support.operations import each_operation

import moesaic


@each_operation(lambda operation: operation.function in vars(moesaic).values())
@pytest.mark.parametrize(
    "wrap", [lambda x: np.array(x)[()], lambda x: torch.from_numpy(np.array(x))], ids=["numpy", "tensor"]
)
def test_numbers_and_flags_may_be_scalars_of_numpy_or_pytorch(device, operation, wrap):
    arguments = operation.make(5, torch.bfloat16, device)
    bound = inspect.signature(operation.function).bind(**arguments)
    bound.apply_defaults()
    filters = ("top_p", "min_p") if "kept" in arguments else ()
    wrapped = {
        name: wrap(value)
        for name, value in bound.arguments.items()
        if type(value) in (bool, int, float) and name not in filters
    }
    assert_same_bits(operation.run(arguments | wrapped), operation.run(arguments))


@pytest.mark.parametrize("option", ["top_k", "top_p", "min_p", "temperature"])
def test_none_turns_a_filter_off(device, option):
    logits = normal(3, 50, device=device)
    targets = logits.argmin(-1)
    assert_same_bits(moesaic.log_probs(logits, targets, **{option: None}), moesaic.log_probs(logits, targets))


@pytest.mark.parametrize(
    ("tokens", "shape"), [((3, 4), ()), ((3, 4), (1,)), ((3, 4), (3, 1)), ((3, 4), (1, 4)), ((3,), (3, 1))]
)
@pytest.mark.parametrize("option", ["top_p", "min_p", "temperature"])
def test_a_setting_broadcasts_to_the_tokens(device, option, tokens, shape):
    logits, value = normal(*tokens, 50, device=device), uniform(*shape, device=device, low=0.3)
    expanded = value.view(tokens) if len(shape) > len(tokens) else value.expand(tokens).contiguous()
    assert_same_bits(
        *(moesaic.log_probs(logits, logits.argmax(-1), **{option: each}) for each in (value, expanded))
    )


INDICES = ("ids", "offsets", "counts", "kept")


@each_operation(lambda operation: set(INDICES) & set(operation.make(1, torch.float32, "cpu")))
@pytest.mark.parametrize("narrow", [torch.int16, torch.int8, torch.uint8, torch.uint16])
def test_indices_may_have_any_integer_dtype(device, operation, narrow):
    arguments = operation.make(5, torch.float32, device)
    names = set(INDICES) & set(arguments)
    arguments |= {
        name: map_tensors(lambda x: x.clamp(min=0 - narrow.is_signed), arguments[name]) for name in names
    }
    if "kept" in names:
        arguments["kept"] = torch.arange(35, device=device).view(5, 7)
        arguments["targets"] = arguments["kept"][:, 2]
    narrowed = {name: map_tensors(lambda x: x.to(narrow), arguments[name]) for name in names}
    assert_same_bits(operation.run(arguments | narrowed), operation.run(arguments))
