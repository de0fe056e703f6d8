"""Every operation: each argument given wrong in turn is refused by name, as is each limit."""

import inspect
import re

import pytest
import torch
from support.calls import gpu_only, map_tensors
from support.operations import OPERATIONS, each_operation
from torch.utils._pytree import tree_leaves

import moesaic
from moesaic import reference

BF16 = torch.bfloat16


def assert_all_refused(operation, arguments, wrong_values):
    """Reports every miss at once. `wrong_values` holds (argument, what is wrong, value)."""
    misses = []
    for name, what, value in wrong_values:
        try:
            operation.function(**arguments | {name: value})
            misses.append(f"{name} ({what}) was accepted")
        except Exception as error:
            if not isinstance(error, TypeError | ValueError) or not re.search(rf"\b{name}\b", str(error)):
                misses.append(f"{name} ({what}) raised {type(error).__name__}: {str(error)[:200]}")
    assert not misses, "\n".join(misses)


def tensor_arguments(arguments):
    return {
        name: value for name, value in arguments.items() if isinstance(tree_leaves(value)[0], torch.Tensor)
    }


def is_public(operation):
    return operation.function in vars(moesaic).values() or operation.name == "update_bias"


def takes_several_tensors(operation):
    return is_public(operation) and len(tensor_arguments(operation.make(1, BF16, "cpu"))) > 1


@each_operation(is_public)
def test_wrong_types(device, operation):
    names = inspect.signature(operation.function).parameters
    wrong = [(name, "an object", object()) for name in names] + [(name, "text", "wrong") for name in names]
    assert_all_refused(operation, operation.make(5, BF16, device), wrong)


@each_operation(is_public)
def test_wrong_dtypes(device, operation):
    arguments, wrong = operation.make(5, BF16, device), []
    for name, value in tensor_arguments(arguments).items():
        dtypes = [torch.complex64]
        if name in ("ids", "plan", "offsets", "counts", "targets", "kept", "top_k", "q"):
            dtypes.append(torch.float32)
        elif name in ("logits", "x", "rows", "residual", "hidden"):
            dtypes += [torch.float64, torch.int64]
        if (operation.name, name) != ("dispatch", "x"):  # It moves any dtype.
            wrong += [(name, dtype, map_tensors(lambda x, to=dtype: x.to(to), value)) for dtype in dtypes]
    assert_all_refused(operation, arguments, wrong)


@each_operation(is_public)
def test_wrong_shapes(device, operation):
    """The first tensor sets the sizes that the others are held to."""
    arguments = operation.make(5, BF16, device)
    (first, main), *others = tensor_arguments(arguments).items()
    wrong = [(first, "no dimensions", map_tensors(lambda x: x.flatten()[0], main))]
    for name, value in others:
        # A longer plan is a good plan for other rows, so it gets another dimension instead.
        misshape = (lambda x: x[None]) if name == "plan" else (lambda x: torch.cat([x, x[:1]]))
        wrong.append((name, "misshapen", map_tensors(misshape, value)))
    assert_all_refused(operation, arguments, wrong)


@gpu_only
@each_operation(takes_several_tensors)
def test_wrong_devices(device, operation):
    arguments = operation.make(5, BF16, device)
    _, *others = tensor_arguments(arguments).items()
    wrong = [(name, "on the CPU", map_tensors(torch.Tensor.cpu, value)) for name, value in others]
    assert_all_refused(operation, arguments, wrong)


@each_operation(takes_several_tensors)
def test_a_meta_tensor_among_real_ones_is_refused(operation):
    """PyTorch sends such a call to the shape function, which must not answer with uninitialised memory."""
    arguments = operation.make(5, BF16, "cpu")
    name, value = list(tensor_arguments(arguments).items())[-1]
    with pytest.raises((TypeError, ValueError), match="meta"):
        operation.function(**arguments | {name: map_tensors(lambda x: x.to("meta"), value)})


@each_operation(lambda operation: operation.refused)
def test_wrong_options(device, operation):
    wrong = [(name, value, value) for name, values in operation.refused.items() for value in values]
    assert_all_refused(operation, operation.make(5, BF16, device), wrong)


def huge(*shape, device, dtype=BF16):
    """2^30 tokens in no memory. Allocating their outputs before checking would fail or stall."""
    return torch.zeros((), device=device, dtype=dtype).expand(2**30, *shape)


def nine_streams(device):
    weights = (torch.zeros(shape, device=device) for shape in [(99, 9 * 64), (3,), (99,)])
    return moesaic.mhc_pre(huge(9, 64, device=device), *weights)


PAST_A_LIMIT = {
    "route-experts": (lambda d: moesaic.route(huge(4097, device=d), 64), "4096"),
    "route-top_k": (lambda d: moesaic.route(huge(128, device=d), 65), "64"),
    "plan_dispatch": (lambda d: moesaic.plan_dispatch(huge(1, device=d, dtype=torch.int32), 4097), "4096"),
    "balance_loss-top_k": (lambda d: moesaic.balance_loss(huge(128, device=d), 65), "64"),
    "balance_loss-experts": (lambda d: moesaic.balance_loss(huge(4097, device=d), 2), "4096"),
    "z_loss": (lambda d: moesaic.z_loss(huge(4097, device=d)), "4096"),
    "mhc_pre": (nine_streams, "8"),
    "log_probs": (
        lambda d: moesaic.log_probs(huge(2**21 + 1, device=d), huge(device=d, dtype=torch.int64)),
        "2097152",
    ),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_limits_are_refused_before_any_allocation(device, case):
    call, limit = PAST_A_LIMIT[case]
    with pytest.raises(ValueError, match=rf"\b{limit}\b"):
        call(device)


def test_the_largest_vocabulary_works(device, dtype):
    logits, targets = (
        torch.zeros(2, 2**21, device=device, dtype=dtype),
        torch.tensor([0, 2**21 - 1], device=device),
    )
    probabilities = moesaic.log_probs(logits, targets, top_p=0.5).double().exp() * 2**20
    assert probabilities.tolist() == pytest.approx([0, 1], rel=1e-5)


FUNCTIONS = [name for name in moesaic.__all__ if inspect.isfunction(getattr(moesaic, name))]


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name not in ("patch", "unpatch")])
def test_every_function_is_in_the_table_and_has_its_reference(name):
    def signature(function, without=()):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters if each.name not in without]

    function = getattr(moesaic, name)
    assert signature(function, without=("group", "vocab_start", "out")) == signature(getattr(reference, name))
    assert any(operation.function is function or operation.name == name for operation in OPERATIONS)


@each_operation(is_public)
def test_sparse_tensors_and_huge_ints(operation):
    arguments = operation.make(5, torch.float32, "cpu")
    first = next(iter(tensor_arguments(arguments)))
    wrong = [(name, "past 64 bits", 2**64) for name, value in arguments.items() if type(value) is int]
    if "targets" in arguments or "uniform" in arguments:
        wrong = []  # A top_k past the vocabulary filters nothing.
    if operation.name not in ("update_bias", "grouped_linear-codes"):  # PyTorch cannot make fp8 sparse.
        wrong.append((first, "sparse", map_tensors(torch.Tensor.to_sparse, arguments[first])))
    assert_all_refused(operation, arguments, wrong)


def test_a_function_that_differs_from_its_op_fails_at_import():
    from moesaic._ops import routing

    def too_few(ids, num_experts):
        pass

    def too_many(ids, num_experts, align, capacity):
        pass

    for function, name in [(too_few, "align"), (too_many, "capacity")]:
        with pytest.raises(ImportError, match=name):
            routing._plan_dispatch.serves()(function)
