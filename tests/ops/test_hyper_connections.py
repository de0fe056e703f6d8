"""The mHC operations against the float64 reference, and their bits across schedules."""

import math

import pytest
import torch
from support.calls import capture, cotangent, evaluate, gpu_only, in_float64, map_tensors
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import mhc_arguments, normal

import moesaic
from moesaic import compat, reference
from moesaic.bench.holder import multiprocessors_held

BF16, FP16 = torch.bfloat16, torch.float16
# (operation, optional tensors)
FORMS = [
    ("mhc_post", ()),
    ("mhc_pre", ()),
    ("mhc_pre", ("norm_weight",)),
    ("mhc_pre", ("pre",)),
    ("mhc_post_pre", ()),
    ("mhc_post_pre", ("norm_weight",)),
    ("mhc_post_pre", ("norm_weight", "pre")),
    ("mhc_post_collapse", ()),
    ("mhc_post_collapse", ("norm_weight",)),
    ("mhc_coefficients", ()),
    ("mhc_head", ()),
    ("mhc_head", ("norm_weight",)),
]
every_form = pytest.mark.parametrize(
    ("operation", "extras"), FORMS, ids=["+".join([name, *extras]) for name, extras in FORMS]
)
both_16_bit_dtypes = pytest.mark.parametrize("narrow", [BF16, FP16], ids=["bf16", "fp16"])
POST_ARGUMENTS = ("x", "residual", "post", "comb")
PER_TOKEN_ARGUMENTS = (*POST_ARGUMENTS, "pre")
COEFFICIENT_ERROR = 1e-4


def split_fused(arguments):
    """`mhc_post`'s arguments, and those of `mhc_pre` without its residual."""
    post_arguments = {name: arguments[name] for name in POST_ARGUMENTS}
    return post_arguments, {name: value for name, value in arguments.items() if name not in POST_ARGUMENTS}


def select_tokens(arguments, tokens):
    return arguments | {name: arguments[name][tokens] for name in PER_TOKEN_ARGUMENTS if name in arguments}


def check_outputs(operation, arguments, outputs):
    if operation == "mhc_post_pre":
        post_arguments, pre_arguments = split_fused(arguments)
        check_outputs("mhc_post", post_arguments, outputs[:1])
        check_outputs("mhc_pre", pre_arguments | {"residual": outputs[0]}, outputs[1:])
        return
    if (
        operation == "mhc_post_collapse"
    ):  # the reference collapses the rounded residual, which it leaves unmixed
        check_outputs("mhc_post", split_fused(arguments)[0], outputs[:1])
        identity = torch.eye(arguments["comb"].shape[-1], device=outputs[0].device)
        arguments = arguments | {"residual": outputs[0], "post": 0 * arguments["post"], "comb": identity}
    exact, _ = evaluate(getattr(reference, operation), in_float64(arguments))
    if operation == "mhc_post_collapse":
        outputs, exact = outputs[1:], exact[1:]
    if operation == "mhc_coefficients":
        for name, actual, expected in zip(["pre", "post", "comb"], outputs, exact, strict=True):
            assert actual.dtype == torch.float32
            assert_near(actual, expected, absolute=COEFFICIENT_ERROR, name=name)
        return
    dtype = arguments["residual"].dtype
    assert [output.dtype for output in outputs] == [dtype] + [torch.float32] * (len(exact) - 1)
    # The norm works on a rounded layer input, which adds a rounding to each element and one to the RMS.
    relative = torch.finfo(dtype).eps if "norm_weight" in arguments else 0.0
    absolute = (1e-6 if operation == "mhc_post" else COEFFICIENT_ERROR) * peak(exact[0])
    assert_near(outputs[0], exact[0], relative=relative, absolute=absolute, name=operation)
    for name, actual, expected in zip(["post", "comb", "pre"], outputs[1:], exact[1:], strict=False):
        assert_near(actual, expected, absolute=COEFFICIENT_ERROR, name=name)


def rounding_noise(operation, arguments, exact):
    """How far the roundings that the contract prescribes move each gradient from float64."""
    _, rounded = evaluate(getattr(reference, operation), arguments, list(exact))
    noise = {name: peak(rounded[name] - exact[name]) for name in exact}
    # Each group sums the same terms, and its small members have too few values for a steady maximum.
    if "fn" in noise:
        noise |= dict.fromkeys(("scale", "base"), max(noise[name] for name in ("fn", "scale", "base")))
    return noise | ({"post": max(noise["post"], noise["comb"])} if "post" in noise else {})


def check_with_gradients(operation, arguments):
    wrt = [name for name, value in arguments.items() if isinstance(value, torch.Tensor)]
    outputs, gradients = evaluate(getattr(moesaic, operation), arguments, wrt)
    check_outputs(operation, arguments, outputs)
    _, exact = evaluate(getattr(reference, operation), in_float64(arguments), wrt)
    rounds_midway = operation in ("mhc_post_pre", "mhc_post_collapse") or "norm_weight" in arguments
    noise = rounding_noise(operation, arguments, exact) if rounds_midway else dict.fromkeys(wrt, 0.0)
    for name in wrt:
        # The one to three values of `scale` are sums that may cancel; their terms are as large as base's.
        size = max(peak(exact[name]), peak(exact["base"]) if name == "scale" else 0.0)
        assert_near(
            gradients[name], exact[name], absolute=1e-4 * size + 3 * noise[name], name=f"gradient of {name}"
        )


@every_form
@pytest.mark.parametrize(
    ("streams", "hidden"),
    [
        (1, 40),
        (2, 33),
        (3, 129),
        (4, 7),
        (4, 250),
        (4, 512),
        (5, 64),
        (6, 17),
        (7, 96),
        (8, 1031),
        (2, 520),
        (8, 520),
    ],
)
def test_any_streams_width_and_dtype(device, dtype, streams, hidden, operation, extras):
    check_with_gradients(operation, mhc_arguments(operation, 19, streams, hidden, dtype, device, extras))


@every_form
@pytest.mark.parametrize("hidden", [8, 72, 1000, 2048, 2056, 4096, 5120, 7168, 8200, 16384])
@both_16_bit_dtypes
def test_four_16_bit_streams_at_every_width(device, narrow, hidden, operation, extras):
    for tokens in (3, 777) if device == "cuda" else (3,):
        check_with_gradients(operation, mhc_arguments(operation, tokens, 4, hidden, narrow, device, extras))


@gpu_only
@every_form
@pytest.mark.parametrize(("streams", "hidden"), [(1, 33000), (2, 2056), (4, 1032), (5, 777), (8, 1032)])
def test_many_tokens_of_any_shape_have_the_bits_of_few(device, dtype, streams, hidden, operation, extras):
    arguments = mhc_arguments(operation, 1101, streams, hidden, dtype, device, extras)
    check_with_gradients(operation, arguments)
    function, wrt = getattr(moesaic, operation), [name for name in PER_TOKEN_ARGUMENTS if name in arguments]

    def same_for_all_tokens(output, salt):
        return cotangent(output[0], salt).expand_as(output)

    whole = evaluate(function, arguments, wrt, same_for_all_tokens)
    few = evaluate(function, select_tokens(arguments, slice(-3, None)), wrt, same_for_all_tokens)
    assert_same_bits(few, map_tensors(lambda x: x[-3:], whole))


@pytest.mark.parametrize("tokens", [5, 700])
@pytest.mark.parametrize("size", [1e-5, 1e4])
def test_fp16_streams_with_weights_outside_its_range(device, tokens, size):
    """The rows of fn span 24 powers of ten, as do their gradients. `scale` brings the logits back."""
    arguments = mhc_arguments("mhc_pre", tokens, 4, 2048 if device == "cuda" else 64, FP16, device)
    factors = torch.tensor([1e-12, 1.0, 1e12], device=device)
    arguments["fn"] *= factors.repeat_interleave(torch.tensor([4, 4, 16], device=device))[:, None]
    arguments["scale"] /= factors
    arguments["residual"] = (arguments["residual"] * size).clamp(-16000, 16000)
    outputs, gradients = evaluate(moesaic.mhc_pre, arguments, ["fn"])
    check_outputs("mhc_pre", arguments, outputs)
    exact = evaluate(reference.mhc_pre, in_float64(arguments), ["fn"])[1]["fn"]
    for rows in (slice(4), slice(4, 8), slice(8, 24)):
        assert_near(gradients["fn"][rows], exact[rows], absolute=1e-4 * peak(exact[rows]), name=str(rows))


@pytest.mark.parametrize("loud", [0, 31, 32, 79, 80, 699])
@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_fp16_streams_with_one_token_whose_gradient_dwarfs_the_rest(device, size, loud):
    arguments = mhc_arguments("mhc_coefficients", 700, 4, 2048 if device == "cuda" else 64, FP16, device)
    sizes = torch.full((700,), size, device=device).index_fill(
        0, torch.tensor(loud, device=device), 1e6 * size
    )

    def uneven(output, salt):
        return cotangent(output, salt) * sizes.view(-1, *[1] * (output.dim() - 1))

    actual = evaluate(moesaic.mhc_coefficients, arguments, ["fn"], uneven)[1]["fn"]
    exact = evaluate(reference.mhc_coefficients, in_float64(arguments), ["fn"], uneven)[1]["fn"]
    assert_near(actual, exact, absolute=1e-4 * peak(exact))


@every_form
@pytest.mark.parametrize("tokens", [1, 8, 9, 16, 17, 65, 128, 129, 257, 385, 513, 1024, 2309, 8192])
def test_four_bf16_streams_at_every_token_count(device, tokens, operation, extras):
    hidden = 2048 if device == "cuda" else 16
    check_with_gradients(operation, mhc_arguments(operation, tokens, 4, hidden, BF16, device, extras))


@gpu_only
@both_16_bit_dtypes
@pytest.mark.parametrize("operation", ["mhc_pre", "mhc_post_pre"])
@pytest.mark.parametrize(("tokens", "hidden"), [(6151, 4096), (3601, 7160), (1031, 24576)])
def test_gradients_in_long_and_short_chunks(device, narrow, operation, tokens, hidden):
    check_with_gradients(operation, mhc_arguments(operation, tokens, 4, hidden, narrow, device, ()))


@pytest.mark.parametrize("operation", ["mhc_pre", "mhc_post_pre"])
@pytest.mark.parametrize("streams", [3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"sinkhorn_iters": 1},
        {"sinkhorn_iters": 2},
        {"sinkhorn_iters": 50},
        {"hc_eps": 0.0},
        {"rms_eps": 0.5, "hc_eps": 0.05},
    ],
)
def test_options(device, operation, streams, options):
    arguments = mhc_arguments(operation, 21, streams, 64, BF16, device) | options
    check_with_gradients(operation, arguments)
    check_with_gradients(operation, arguments | {"norm_weight": normal(64, device=device), "norm_eps": 2.0})


@pytest.mark.parametrize("operation", ["mhc_pre", "mhc_head"])
@pytest.mark.parametrize("size", [0.0, 1e-8, 1e8])
def test_tiny_and_huge_residuals(device, operation, size):
    arguments = mhc_arguments(operation, 5, 4, 256, BF16, device) | {"rms_eps": 1e-20}
    arguments["residual"] *= size
    check_outputs(operation, arguments, evaluate(getattr(moesaic, operation), arguments)[0])


def test_saturated_coefficients(device):
    arguments = mhc_arguments("mhc_pre", 9, 4, 64, BF16, device)
    arguments["base"] *= 300
    outputs, gradients = evaluate(moesaic.mhc_pre, arguments, ["residual", "fn", "scale", "base"])
    check_outputs("mhc_pre", arguments, outputs)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_many_rounds_on_a_matrix_with_zeros(device):
    """With no eps, the factors of its rows and columns part without bound."""
    arguments = mhc_arguments("mhc_pre", 2, 4, 64, BF16, device) | {"hc_eps": 0.0, "sinkhorn_iters": 500}
    arguments["base"][8:].view(4, 4)[1:, 1:] = -1000
    check_outputs("mhc_pre", arguments, moesaic.mhc_pre(**arguments))


@every_form
def test_parameters_and_coefficients_in_bf16(device, operation, extras):
    arguments = mhc_arguments(operation, 9, 4, 64, BF16, device, extras)
    check_with_gradients(
        operation, arguments | {n: arguments[n].to(BF16) for n in ("fn", "scale", "base") if n in arguments}
    )


@every_form
@both_16_bit_dtypes
@pytest.mark.parametrize(("streams", "hidden"), [(4, 2056), (3, 37)])
def test_16_bit_parameters_give_the_bits_of_widened_ones(device, narrow, streams, hidden, operation, extras):
    for tokens in (3, 600) if device == "cuda" else (3,):
        arguments = mhc_arguments(operation, tokens, streams, hidden, BF16, device, extras)
        given = {n: arguments[n].to(narrow) for n in ("fn", "scale", "base", "norm_weight") if n in arguments}
        function, widened = getattr(moesaic, operation), map_tensors(torch.Tensor.float, given)
        assert_same_bits(function(**arguments | given), function(**arguments | widened))


@every_form
def test_an_expanded_embedding_is_a_residual(device, operation, extras):
    for tokens in (5, 700):
        arguments = mhc_arguments(operation, tokens, 4, 128, BF16, device, extras)
        arguments["residual"] = arguments["residual"][:, :1].expand(-1, 4, -1)
        function, dense = (
            getattr(moesaic, operation),
            arguments | {"residual": arguments["residual"].contiguous()},
        )
        assert_same_bits(evaluate(function, arguments, ["residual"]), evaluate(function, dense, ["residual"]))


def test_post_may_lack_its_last_dimension(device):
    arguments = mhc_arguments("mhc_post", 6, 4, 64, BF16, device)
    check_with_gradients("mhc_post", arguments | {"post": arguments["post"].squeeze(-1)})


@pytest.mark.parametrize("operation", ["mhc_post", "mhc_post_pre"])
def test_a_16_bit_sublayer_output_joins_an_fp32_residual(device, operation):
    """As under autocast."""
    arguments = mhc_arguments(operation, 6, 4, 64, torch.float32, device)
    check_with_gradients(operation, arguments | {"x": arguments["x"].to(BF16)})


@pytest.mark.parametrize("used", range(5))
def test_gradient_of_one_output_alone(device, used):
    arguments = mhc_arguments("mhc_post_pre", 7, 4, 64, torch.float32, device) | {"return_pre": True}

    def gradient(module, inputs):
        return evaluate(lambda **given: module.mhc_post_pre(**given)[used], inputs, ["x"])[1]["x"]

    exact = gradient(reference, in_float64(arguments))
    assert_near(gradient(moesaic, arguments), exact, absolute=1e-4 * peak(exact))


@pytest.mark.parametrize("extras", [(), ("norm_weight", "pre")], ids="+".join)
@pytest.mark.parametrize(("streams", "hidden"), [(4, 4096), (4, 7168), (4, 520), (3, 100)])
def test_fused_equals_unfused(device, dtype, streams, hidden, extras):
    for tokens in (1, 17, 129, 1024) if device == "cuda" else (1, 17):
        arguments = mhc_arguments("mhc_post_pre", tokens, streams, hidden, dtype, device, extras)
        post_arguments, pre_arguments = split_fused(arguments)
        residual = moesaic.mhc_post(**post_arguments)
        assert_same_bits(
            moesaic.mhc_post_pre(**arguments), (residual, *moesaic.mhc_pre(residual, **pre_arguments))
        )


@pytest.mark.parametrize("extras", [("pre",), ("norm_weight", "pre")], ids="+".join)
@pytest.mark.parametrize(("streams", "hidden"), [(4, 5120), (4, 8456), (4, 16648), (8, 520), (3, 100)])
def test_the_shifted_form_in_two_calls_equals_one(device, dtype, streams, hidden, extras):
    for tokens in (1, 17, 48, 129, 700) if device == "cuda" else (1, 5):
        arguments = mhc_arguments("mhc_post_pre", tokens, streams, hidden, dtype, device, extras)
        residual, layer_input = moesaic.mhc_post_collapse(
            **{n: arguments[n] for n in (*POST_ARGUMENTS, *extras)}
        )
        pre, post, comb = moesaic.mhc_coefficients(residual, *(arguments[n] for n in ("fn", "scale", "base")))
        assert_same_bits((residual, layer_input, post, comb, pre), moesaic.mhc_post_pre(**arguments))


@both_16_bit_dtypes
@pytest.mark.parametrize("hidden", [72, 4096, 7168])
def test_fused_gradients_equal_unfused(device, narrow, hidden):
    """Both round the new residual's gradient alike, so no allowance for that rounding hides an error here."""

    def unfused(**arguments):
        post_arguments, pre_arguments = split_fused(arguments)
        return moesaic.mhc_pre(moesaic.mhc_post(**post_arguments), **pre_arguments)

    for tokens in (1, 1001) if device == "cuda" else (1, 5):
        arguments = mhc_arguments("mhc_post_pre", tokens, 4, hidden, narrow, device)
        _, expected = evaluate(unfused, arguments, arguments)
        _, actual = evaluate(lambda **given: moesaic.mhc_post_pre(**given)[1:], arguments, arguments)
        for name in ("post", "comb"):  # these are added up in another order
            exact = expected.pop(name)
            assert_near(actual.pop(name), exact, absolute=1e-5 * peak(exact), name=name)
        assert_same_bits(actual, expected)


@gpu_only
@every_form
@pytest.mark.parametrize("hidden", [520, 1024, 2056, 8192])
def test_many_strided_tokens_have_the_bits_of_few_dense_ones(device, hidden, operation, extras):
    """Many tokens take the single pass: here a slice of each sequence, expanded, with NaN among them."""
    arguments = mhc_arguments(operation, 7 * 334, 4, hidden, BF16, device, extras)
    arguments["residual"][5::11] = math.nan
    sliced = select_tokens(arguments, torch.arange(7 * 334, device=device).view(7, 334))
    sliced = select_tokens(sliced, (slice(None), slice(1, None)))
    function, wrt = getattr(moesaic, operation), [name for name in PER_TOKEN_ARGUMENTS if name in arguments]
    for given in (sliced, sliced | {"residual": sliced["residual"][..., :1, :].expand(-1, -1, 4, -1)}):
        dense = map_tensors(torch.Tensor.contiguous, given)
        outputs, gradients = evaluate(function, given, wrt)
        assert_same_bits(gradients, evaluate(function, dense, wrt)[1])
        for few in ((0, slice(40)), (-1, slice(-40, None))):
            assert_same_bits(
                [output[few] for output in outputs], evaluate(function, select_tokens(dense, few))[0]
            )


@every_form
@pytest.mark.parametrize("hidden", [64, 4096, 5120, 7168])
@both_16_bit_dtypes
def test_a_token_has_the_same_bits_in_any_batch(device, narrow, hidden, operation, extras):
    most = 8192 if device == "cuda" or hidden == 64 else 17
    arguments = mhc_arguments(operation, most, 4, hidden, narrow, device, extras)
    function = getattr(moesaic, operation)
    whole, _ = evaluate(function, arguments)
    for tokens in (slice(-1, None), slice(-17, None), slice(-129, None), slice(-1024, None), slice(3, 16)):
        part, _ = evaluate(function, select_tokens(arguments, tokens))
        assert_same_bits(part, [output[tokens] for output in whole], f"tokens {tokens}")
    check_outputs(operation, select_tokens(arguments, tokens), part)


@every_form
def test_nan_stays_in_its_token_among_many(device, operation, extras):
    arguments = mhc_arguments(operation, 1001, 4, 264, BF16, device, extras)
    clean, _ = evaluate(getattr(moesaic, operation), arguments)
    arguments["residual"][::2] = math.nan
    outputs, _ = evaluate(getattr(moesaic, operation), arguments)
    assert_same_bits([output[1::2] for output in outputs], [output[1::2] for output in clean])


@pytest.mark.parametrize("name", ["post", "comb", "pre"])
def test_a_nan_coefficient_of_any_payload_gives_nan(device, name):
    arguments = mhc_arguments("mhc_post_pre", 3, 4, 72, BF16, device, ("pre",))
    for token, bits in enumerate([0x7FFFFFFF, 0x7F800001, -1]):
        arguments[name].view(torch.int32)[token] = bits
    residual, layer_input, *_ = moesaic.mhc_post_pre(**arguments)
    assert (layer_input if name == "pre" else residual).isnan().all()


def test_the_first_index_of_comb_is_the_source_stream(device):
    residual = torch.arange(1.0, 5.0, device=device, dtype=BF16).view(1, 4, 1).repeat(1, 1, 64)
    comb, post = torch.eye(4, device=device).roll(1, dims=1)[None], torch.ones(1, 4, 1, device=device)
    mixed = moesaic.mhc_post(torch.zeros_like(residual[:, 0]), residual, post, comb)
    assert mixed.tolist() == [[[stream] * 64 for stream in (4, 1, 2, 3)]]


def neutral_weights(hidden, device):
    return (
        torch.zeros(24, 4 * hidden, device=device),
        torch.ones(3, device=device),
        torch.zeros(24, device=device),
    )


def test_the_norm_is_applied(device):
    residual, weights = torch.full((2, 4, 64), 3.0, device=device, dtype=BF16), neutral_weights(64, device)
    assert (moesaic.mhc_pre(residual, *weights)[0] == 6).all()
    assert (moesaic.mhc_pre(residual, *weights, norm_weight=torch.ones_like(residual[0, 0]))[0] == 1).all()


@gpu_only
@pytest.mark.large
def test_74912_tokens_of_width_7168(device):
    residual = torch.ones(74912, 4, 7168, device=device, dtype=BF16)
    assert (moesaic.mhc_pre(residual, *neutral_weights(7168, device))[0] == 2).all()


@gpu_only
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.parametrize("tokens", [16, 4096])
def test_two_streams_finish_beside_a_long_kernel(device, tokens, replayed, unpoisoned):
    jobs = [mhc_arguments("mhc_post_pre", tokens, 4, hidden, BF16, device) for hidden in (4096, 7168)]
    expected = [moesaic.mhc_post_pre(**job) for job in jobs]
    graphs = [capture(lambda job=job: moesaic.mhc_post_pre(**job)) for job in jobs] if replayed else []
    busy, results = normal(4096, 4096, device=device), [[], []]
    *streams, background = (torch.cuda.Stream() for _ in range(3))
    torch.cuda.synchronize()

    for _ in range(4):
        with torch.cuda.stream(background):
            torch.mm(busy, busy)
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                if replayed:
                    graph, outputs = graphs[index]
                    graph.replay()
                    results[index].append([output.clone() for output in outputs])
                else:
                    results[index].append(moesaic.mhc_post_pre(**jobs[index]))
    torch.cuda.synchronize()
    assert_same_bits(results, [[outputs] * 4 for outputs in expected])


@gpu_only
@every_form
@pytest.mark.parametrize("free", [3, 20, 40, 110])
@both_16_bit_dtypes
def test_finishes_beside_a_kernel_that_waits_for_it(device, narrow, free, operation, extras):
    """As a receive does whose sender needs our result. A group needs 17 multiprocessors here."""
    arguments = mhc_arguments(operation, 1203, 4, 4104, narrow, device, extras)
    function = getattr(moesaic, operation)
    expected, _ = evaluate(function, arguments)
    with multiprocessors_held(max(torch.cuda.get_device_properties(0).multi_processor_count - free, 1)):
        outputs, _ = evaluate(function, arguments)
    assert_same_bits(outputs, expected)


def test_compat_takes_the_original_argument_names(device):
    given = mhc_arguments("mhc_post_pre", 5, 4, 64, BF16, device)
    x, residual, post, comb = (given[name] for name in POST_ARGUMENTS)
    options = {"rms_eps": 0.1, "hc_eps": 0.01, "sinkhorn_iters": 3}
    weights = {"fn": given["fn"], "hc_scale": given["scale"], "hc_base": given["base"], **options}
    expected = moesaic.mhc_post_pre(**given, **options)

    fused = compat.mhc_fused_hc(x_prev=x, residual_prev=residual, post_prev=post, comb_prev=comb, **weights)
    assert_same_bits(fused, expected)
    assert_same_bits(compat.mhc_post(hidden_states=x, residual=residual, post=post, comb=comb), expected[0])
    assert_same_bits(compat.mhc_pre(residual=expected[0], **weights), expected[1:])
