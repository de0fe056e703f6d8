"""Every operation: any shape, dtype and layout is right, and a token's bits depend on that token alone."""

import math

import pytest
import torch
from support.calls import cotangent, cpu_only, evaluate, gpu_only, in_float64, map_tensors
from support.compare import assert_codes_agree, assert_near, assert_same_bits, peak, sum_error
from support.operations import each_operation, token_wise
from torch.utils._pytree import tree_leaves

import moesaic
from moesaic import QuantizedWeight

BF16 = torch.bfloat16


def assert_agrees(actual, exact, dtype, name, sums=1e-4):
    """A coarse bound that suits every operation. The tests of each family hold the tight ones."""
    if actual.element_size() == 1:
        assert_codes_agree(actual, exact)
    elif actual.is_floating_point():
        error = (sums + 4 * torch.finfo(dtype).eps) * peak(exact)
        assert_near(actual, exact, absolute=error + 1e-6, name=name)
    else:
        assert_same_bits(actual, exact, name)


@each_operation()
@pytest.mark.parametrize("tokens", [0, 1, 2, 17, 33, 131, 257, 1031])
def test_agrees_with_the_reference(device, dtype, operation, tokens):
    arguments = operation.make(tokens, dtype, device)
    outputs, gradients = operation.run(arguments)
    # Codes depend on the roundings in the input's dtype, which float64 would skip.
    exact_arguments = in_float64(arguments) if operation.differentiable else arguments
    exact, exact_gradients = evaluate(operation.reference, exact_arguments, operation.differentiable)
    multiplies_codes = any(isinstance(each, QuantizedWeight) for each in arguments.values())
    sums = max(1e-4, sum_error(device, torch.float8_e4m3fn, 128) * multiplies_codes)
    for index, pair in enumerate(zip(outputs, exact, strict=True)):
        if operation.requantizes:
            assert (pair[0] - pair[1]).norm() <= 2**-4 * pair[1].norm()  # half a step of e4m3
        else:
            assert_agrees(*pair, dtype, f"output {index}", sums)
    # The few values of mHC's `scale` gradient may cancel, so they are measured beside those of `base`.
    for each in (gradients, exact_gradients):
        if "scale" in each:
            each["scale"] = torch.cat([each["scale"], each["base"]])
    for name in operation.differentiable:
        for pair in zip(tree_leaves(gradients[name]), tree_leaves(exact_gradients[name]), strict=True):
            assert_agrees(*pair, dtype, f"gradient of {name}", sums)


@each_operation(token_wise)
@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 3), (2, 0, 3)], ids=str)
def test_any_leading_dimensions(device, operation, leading):
    def unflatten(x):
        return x.reshape((*leading, *x.shape[1:]))

    arguments = operation.make(math.prod(leading), BF16, device)
    outputs, gradients = operation.run(arguments)
    expected_gradients = {n: unflatten(x) if n in operation.per_token else x for n, x in gradients.items()}
    result = operation.run(operation.map_tokens(unflatten, arguments))
    assert_same_bits(result, (map_tensors(unflatten, outputs), expected_gradients))


def surrounded(x, shape):
    """Memory around a view, filled with what would show if it were read."""
    return x.new_full(shape, math.nan if x.is_floating_point() else 77)


def padded_rows(x):
    return surrounded(x, (*x.shape[:-1], x.shape[-1] + 16))[..., : x.shape[-1]].copy_(x)


def odd_row_stride(x):
    return surrounded(x, (*x.shape[:-1], x.shape[-1] + 3))[..., 2:-1].copy_(x)


def misaligned(x):
    return surrounded(x, (x.numel() + 2,))[1:-1].view(x.shape).copy_(x)


def every_other_element(x):
    return surrounded(x, (*x.shape, 2))[..., 0].copy_(x)


def every_other_token(x):
    return surrounded(x, (len(x), 2, *x.shape[1:]))[:, 1].copy_(x)


def reversed_dimensions(x):
    return surrounded(x, x.shape[::-1]).permute(*reversed(range(x.dim()))).copy_(x)


@each_operation()
@pytest.mark.parametrize(
    "layout",
    [padded_rows, odd_row_stride, misaligned, every_other_element, every_other_token, reversed_dimensions],
)
def test_strides_change_no_bit_and_inputs_are_not_written(device, operation, layout):
    def strided_cotangent(output, salt):
        return layout(cotangent(output, salt)) if output.dim() else cotangent(output, salt)

    for dtype in (BF16, torch.float32):
        arguments = operation.make(19, dtype, device)
        strided = map_tensors(layout, arguments)
        before = map_tensors(torch.clone, strided)
        assert_same_bits(operation.run(strided, strided_cotangent), operation.run(arguments))
        for pair in zip(tree_leaves(strided), tree_leaves(before), strict=True):
            if isinstance(pair[0], torch.Tensor):
                assert_same_bits(*pair, "input")


@each_operation(token_wise)
def test_permuted_leading_dimensions_change_no_bit(device, operation):
    arguments = operation.make(48, BF16, device)
    permuted = operation.map_tokens(
        lambda x: x.unflatten(0, (2, 3, 2, 4)).transpose(0, 3).transpose(1, 2), arguments
    )
    assert_same_bits(
        operation.run(permuted), operation.run(operation.map_tokens(torch.Tensor.contiguous, permuted))
    )


@each_operation(lambda operation: operation.per_token)
def test_expanded_inputs_and_cotangents_change_no_bit(device, operation):
    expanded = operation.map_tokens(lambda x: x.expand(9, *x.shape[1:]), operation.make(1, BF16, device))
    result = operation.run(expanded, lambda output, _: output.new_ones(()).expand_as(output))
    dense = operation.map_tokens(torch.Tensor.contiguous, expanded)
    assert_same_bits(result, operation.run(dense, lambda output, _: torch.ones_like(output)))


@each_operation()
def test_calls_repeat_exactly_in_every_grad_mode(device, operation):
    arguments = operation.make(3001, BF16, device)
    first = operation.run(arguments)
    for _ in range(3):
        assert_same_bits(operation.run(arguments), first)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_same_bits(evaluate(operation.function, arguments)[0], first[0], mode.__name__)


@cpu_only
@each_operation()
def test_the_thread_count_changes_no_bit(device, operation):
    arguments, usual = operation.make(3001, torch.float32, device), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(operation.run(arguments))
    finally:
        torch.set_num_threads(usual)
    assert_same_bits(results[1:], results[:1] * 2)


def token_results(operation, arguments):
    """Outputs and per-token gradients, under a cotangent that is the same for every token."""
    outputs, gradients = operation.run(
        arguments, lambda output, salt: cotangent(output[0], salt).expand_as(output)
    )
    return outputs + [gradients[name] for name in operation.per_token if name in gradients]


def assert_same_tokens(operation, arguments, whole, tokens):
    part = token_results(operation, operation.map_tokens(lambda x: x[tokens], arguments))
    assert_same_bits(part, [x[tokens] for x in whole], f"tokens {tokens}")


@each_operation(token_wise)
def test_batch_size_and_position_change_no_bit(device, dtype, operation):
    arguments = operation.make(8192 if device == "cuda" else 1100, dtype, device)
    whole = token_results(operation, arguments)
    for tokens in (slice(5, 6), slice(3, 20), slice(1, 130), slice(-1024, None)):
        assert_same_tokens(operation, arguments, whole, tokens)


@each_operation(token_wise)
@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
def test_a_faulty_token_reaches_no_other(device, operation, fault):
    arguments = operation.make(41, BF16, device)
    clean = token_results(operation, arguments)
    next(x for x in arguments.values() if x.is_floating_point())[::2] = fault
    faulty = token_results(operation, arguments)
    assert_same_bits([x[1::2] for x in faulty], [x[1::2] for x in clean])


def repeated(x, times):
    return x.repeat(times, *[1] * (x.dim() - 1))


@gpu_only
@pytest.mark.large
@each_operation(
    lambda operation: (
        operation.name
        in (
            "route-groups",
            "dispatch-combine",
            "quantize",
            "swiglu",
            "mhc_post_pre-4-norm_weight",
            "mhc_post_collapse-4-norm_weight",
            "mhc_coefficients-4",
            "log_probs-filtered",
            "sample-filtered",
            "rms_norm",
            "linear-fp8",
        )
    )
)
def test_tokens_past_two_to_the_31_elements(device, operation):
    arguments = operation.make(1021, BF16, device)
    expected = token_results(operation, arguments)
    # Dispatch makes three rows of each token, and it is those that pass the limit.
    elements = next(iter(arguments.values())).numel() * (3 if operation.name == "dispatch-combine" else 1)
    many = operation.map_tokens(lambda x: repeated(x, 2**31 // elements + 2), arguments)
    assert_same_bits([x[-1021:] for x in token_results(operation, many)], expected)


@gpu_only
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_more_rows_than_a_float_can_count(device, dtype, top_p):
    """Each has a block, whose number the hardware's cluster index rounds to 24 bits."""

    def results(logits, uniforms):
        tokens, sampled = moesaic.sample(logits, uniform=uniforms, top_p=top_p)
        return tokens, sampled, moesaic.log_probs(logits, tokens, top_p=top_p)

    logits, uniforms = torch.randn(1021, 8, device=device, dtype=dtype), torch.rand(1021, device=device)
    many = results(*(repeated(x, 2**24 // 1021 + 2) for x in (logits, uniforms)))
    assert_same_bits([x[-1021:] for x in many], list(results(logits, uniforms)))


@gpu_only
@pytest.mark.large
@each_operation(lambda operation: operation.name.endswith("_loss"))
def test_losses_past_two_to_the_31_elements(device, operation):
    """Only the last tokens are live, so the loss is theirs alone."""
    arguments = operation.make(1021, BF16, device)
    arguments["logits"] = arguments["logits"][0]
    (expected,), expected_gradients = operation.run(arguments)
    many = operation.map_tokens(lambda x: repeated(x, 2**31 // arguments["logits"].numel() + 2), arguments)
    many["mask"][:-1021] = 0
    (loss,), gradients = operation.run(many)
    assert_near(loss, expected, relative=1e-5)
    assert_agrees(gradients["logits"][-1021:], expected_gradients["logits"], BF16, "gradient")
