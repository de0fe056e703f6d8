"""The quantizers, `dequantize` and `swiglu` against the reference."""

import itertools
import math

import pytest
import torch
from support.calls import capture, evaluate, gpu_only, in_float64
from support.compare import assert_codes_agree, assert_near, assert_same_bits
from support.inputs import integers, normal, uniform
from torch.nn import functional

import moesaic
from moesaic import compat, reference

FP8 = torch.float8_e4m3fn
GROUP_SIZES = [16, 32, 64, 128, 256]
LAYOUTS = ["row", "column", "tma", "packed"]
CODES = [{"dtype": FP8}, {"dtype": torch.int8}, {"dtype": torch.int8, "rounding": "toward_zero"}]
RULES = [code | {"pow2": pow2} for code in CODES for pow2 in (False, True)]
GUARD = 0xA5
GUARD_WORD = int.from_bytes(bytes([GUARD] * 4), signed=True, byteorder="little")


def activations(*shape, device, dtype=torch.bfloat16):
    """Normal values with an outlier ten times the size in about every hundred."""
    x = normal(*shape, device=device, dtype=dtype)
    return torch.where(normal(*shape, device=device, dtype=dtype) > 2.3, 10 * x, x)


def live_rows(x, counts):
    return torch.arange(x.shape[1], device=x.device) < counts[:, None]


def written(result, counts=None):
    """(q, scales), less the rows that `counts` leaves unwritten."""
    if counts is None:
        return result
    q, scales = result
    live = live_rows(q, counts)
    return q.view(torch.int8)[live].view(q.dtype), scales[live]


def assert_same_layout(actual, expected):
    found, wanted = (
        [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in (actual, expected)
    )
    assert (actual.shape, found) == (expected.shape, wanted)


def check_quantize(x, group_size=128, **options):
    result, counts = moesaic.quantize(x, group_size, **options), options.get("counts")
    expected = reference.quantize(x, group_size, **options)
    assert_same_layout(result[1], expected[1])
    assert_same_bits(written(result, counts), written(expected, counts), f"quantize with {options.keys()}")


def check_fused(x, group_size=128, *, limit=None, weights=None, **options):
    """The fused form has the bits of the two steps, and codes within a step of eager PyTorch's."""
    gating, counts = {"limit": limit, "weights": weights}, options.get("counts")
    fused = written(moesaic.swiglu_quantize(x, group_size, **gating, **options), counts)
    two_steps = reference.quantize(moesaic.swiglu(x, counts=counts, **gating), group_size, **options)
    assert_same_bits(fused, written(two_steps, counts), "fused")
    eager = written(reference.swiglu_quantize(x, group_size, **gating, **options), counts)
    # Truncation sends each group's peak to 126 or 127 on the last bit of an fp32 activation.
    if not (x.dtype == torch.float32 and options.get("rounding") == "toward_zero"):
        assert_codes_agree(fused[0], eager[0])


def guarded(like):
    """A tensor with the layout of `like`, in the middle of a buffer of guard bytes."""
    margin = 256 // like.element_size()
    buffer = torch.full(
        (like.untyped_storage().nbytes() + 512,), GUARD, dtype=torch.uint8, device=like.device
    )
    return buffer.view(like.dtype).as_strided(like.shape, like.stride(), margin), buffer


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_every_combination(device, dtype, group_size, layout, masked):
    x = activations(3, 7, 10 * group_size, device=device, dtype=dtype)
    counts = torch.tensor([7, 0, 5], device=device, dtype=torch.int32) if masked else None
    weights = uniform(3, 7, device=device)
    for rule in RULES:
        options = {"scale_layout": layout, "counts": counts, **rule}
        check_quantize(x, group_size, **options)
        check_fused(x, group_size, **options)
        check_fused(x, group_size, limit=2.3, weights=weights, **options)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_every_layout_and_rule_with_many_rows(device, dtype, group_size):
    """Past 2^18 values the GPU gives each lane a longer piece of the row."""
    x = activations(211, 2560, device=device, dtype=dtype)
    for layout, rule in zip(itertools.cycle(LAYOUTS), RULES):
        check_quantize(x, group_size, scale_layout=layout, **rule)
        check_fused(x, group_size, scale_layout=layout, limit=4.0, **rule)


@pytest.mark.parametrize("tokens", [1, 127, 8192])
@pytest.mark.parametrize("hidden", [128, 384, 1664, 7168, 16384])
def test_model_sizes(device, hidden, tokens):
    if device == "cpu":
        tokens = min(tokens, (1 << 22) // hidden)  # The reference is slow there.
    # In pieces of at most 2^25 elements, to bound the memory of the reference.
    x = activations(tokens, 2 * hidden, device=device)
    plain, fused = moesaic.quantize(x[:, :hidden], scale_layout="column"), moesaic.swiglu_quantize(x)
    assert_same_bits(fused, moesaic.quantize(moesaic.swiglu(x)))
    for start in range(0, tokens, 2048):
        rows = slice(start, start + 2048)
        assert_same_bits([part[rows] for part in plain], reference.quantize(x[rows, :hidden]))
        assert_codes_agree(fused[0][rows], reference.swiglu_quantize(x[rows])[0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_all_16_bit_values_convert_as_on_the_cpu(device, source, rule):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(source)
    largest = 448 if rule["dtype"] == FP8 else 127
    at_scale_one = functional.pad(values.view(-1, 1), (0, 15), value=largest)
    for x in (values.view(-1, 16), at_scale_one, values[torch.randperm(2**16)].view(-1, 16)):
        assert_same_bits(moesaic.quantize(x.to(device), 16, **rule), reference.quantize(x, 16, **rule))


@pytest.mark.parametrize("eps", [1e-35, 1e-10, 0.5])
def test_fp32_of_every_magnitude(device, eps):
    x = normal(276, 64, device="cpu") * torch.arange(-150.0, 126.0).exp2()[:, None]
    x[0] = 0
    for rule in RULES:
        expected = reference.quantize(x, 32, eps=eps, **rule)
        assert_same_bits(moesaic.quantize(x.to(device), 32, eps=eps, **rule), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fault", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("size", [16, 32, 128])
def test_a_faulty_group_stays_visible(device, dtype, size, fault, layout):
    x = normal(2, 3 * size, device=device, dtype=dtype)
    x[1, size + 8] = fault
    for code in CODES:
        check_quantize(x, size, scale_layout=layout, **code)
        q, scales = moesaic.quantize(x, size, scale_layout=layout, **code)
        assert not q.view(torch.int8)[1, size : 2 * size].any()
        faulty = moesaic.dequantize(q, scales, size).isnan().view(2, 3, size)
        assert faulty[1, 1].all() and faulty.sum() == size


@pytest.mark.parametrize("column", [3, 128 + 3])
def test_the_limit_does_not_hide_nan(device, dtype, column):
    x = normal(1, 256, device=device, dtype=dtype)
    x[0, column] = math.nan
    assert moesaic.swiglu(x, limit=7.0)[0, 3].isnan()
    assert moesaic.swiglu_quantize(x, limit=7.0)[1].isnan().all()


def test_a_nan_weight_of_any_payload_gives_nan(device, dtype):
    weights = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32, device=device).view(torch.float32)
    x = normal(3, 256, device=device, dtype=dtype)
    assert moesaic.swiglu(x, weights=weights).isnan().all()
    assert moesaic.swiglu_quantize(x, weights=weights)[1].isnan().all()


def test_layouts_of_a_worked_example(device):
    x = torch.tensor([448.0, 896, 224, 449, 1792], device=device).repeat_interleave(16).expand(6, -1)
    strides = {layout: moesaic.quantize(x, 16, scale_layout=layout)[1].stride() for layout in LAYOUTS}
    assert strides == {"row": (5, 1), "column": (1, 6), "tma": (1, 8), "packed": (1, 8)}
    packed = moesaic.quantize(x * 0.99, 16, scale_layout="packed")[1]
    assert packed.tolist() == [[int.from_bytes(bytes([127, 128, 126, 127]), "little"), 129]] * 6


def expert_loads(load, rows, experts, capacity):
    if load == "extreme":
        return functional.pad(torch.tensor([min(rows, capacity)]), (0, experts - 1))
    shares = torch.ones(experts) if load == "balanced" else torch.rand(experts) ** 3
    return (rows * shares / shares.sum()).ceil().long().clamp(max=capacity)


@pytest.mark.parametrize("load", ["balanced", "imbalanced", "extreme"])
@pytest.mark.parametrize("num_ranks", [8, 16, 32, 48])
def test_288_experts_spread_over_ranks(device, num_ranks, load):
    rows, capacity, hidden = (4096, 768 * num_ranks, 2048) if device == "cuda" else (100, 16 * num_ranks, 256)
    counts = expert_loads(load, rows, 288 // num_ranks, capacity).to(device, torch.int32)
    x = torch.full((len(counts), capacity, 2 * hidden), math.nan, device=device, dtype=torch.bfloat16)
    live = activations(int(counts.sum()), 2 * hidden, device=device)
    x[live_rows(x, counts)] = live
    for layout in ("tma", "packed"):
        q, scales = written(moesaic.swiglu_quantize(x, scale_layout=layout, counts=counts), counts)
        assert_same_bits((q, scales), moesaic.swiglu_quantize(live, scale_layout=layout))
        assert_codes_agree(q, reference.swiglu_quantize(live, scale_layout=layout)[0])


@pytest.mark.parametrize("experts", [1, 31, 33, 257, 1025, 4096])
def test_any_number_of_experts(device, experts):
    x, counts = activations(experts, 3, 64, device=device), integers(0, 4, experts, device=device)
    check_quantize(x, 32, counts=counts, scale_layout="column")
    check_fused(x, 32, counts=counts)


@pytest.mark.parametrize("counts", [None, [1, 0], [5, 3]])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["quantize", "swiglu_quantize"])
def test_out_is_written_in_live_rows_and_nowhere_else(device, name, layout, counts):
    x, function = activations(2, 5, 6 * 128, device=device), getattr(moesaic, name)
    live = torch.ones(2, 5, dtype=torch.bool, device=device)
    if counts is not None:
        counts = torch.tensor(counts, device=device)
        live = live_rows(x, counts)
    expected = getattr(reference, name)(x, scale_layout=layout, counts=counts)
    dense = function(x, scale_layout=layout)
    x[~live] = math.nan

    (q, q_buffer), (scales, scale_buffer) = map(guarded, expected)
    result = function(x, scale_layout=layout, counts=counts, out=(q, scales))
    assert [part.data_ptr() for part in result] == [q.data_ptr(), scales.data_ptr()]
    assert_same_bits(written((q, scales), counts), written(dense, counts))
    q.view(torch.uint8)[live] = GUARD
    scales.view(torch.int32)[live] = GUARD_WORD
    for start in range(2 if counts is not None else 1):
        # The padding between columns is zeroed. What follows the last column may be another tensor's.
        rows, columns, step = 5 if counts is not None else 10, scales.shape[-1], scales.stride(-1)
        if layout in ("tma", "packed"):
            inner = columns if counts is not None and start == 0 else columns - 1
            padding = scales.as_strided(
                (inner, step - rows), (step, 1), scales[start].storage_offset() + rows
            )
            assert not padding.view(torch.int32).any()
            padding.view(torch.int32).fill_(GUARD_WORD)
    assert (q_buffer == GUARD).all() and (scale_buffer == GUARD).all()


@pytest.mark.parametrize("shape", [(128, 16), (384, 203), (3, 128, 65), (2, 3, 256, 130)])
def test_a_transposed_input(device, dtype, shape):
    x = activations(*shape[:-1], shape[-1] + 3, device=device, dtype=dtype)[..., 1:-2].mT
    q, scales = moesaic.quantize(x)
    assert_same_bits((q, scales), reference.quantize(x))
    assert_same_bits(moesaic.dequantize(q.mT.contiguous().mT, scales), reference.dequantize(q, scales))


def test_out_may_be_misaligned(device):
    x = activations(5, 256, device=device)
    q = torch.empty(x.numel() + 1, dtype=FP8, device=device)[1:].view(x.shape)
    result = moesaic.quantize(x, out=(q, torch.empty(5, 2, device=device)))
    assert_same_bits(result, reference.quantize(x))


def test_out_in_another_layout_is_refused(device):
    x = activations(6, 256, device=device)
    with pytest.raises(ValueError, match="out"):
        moesaic.quantize(x, scale_layout="tma", out=moesaic.quantize(x, scale_layout="column"))


def test_autograd_notices_out(device):
    x = activations(2, 128, device=device)
    q, scales = moesaic.quantize(x)
    product = (torch.ones(2, 1, device=device, requires_grad=True) * scales).sum()
    moesaic.quantize(2 * x, out=(q, scales))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_dequantize(device, dtype, group_size, layout):
    x = activations(3, 7, 5 * group_size, device=device)
    for code, counts in itertools.product([FP8, torch.int8], [None, torch.tensor([7, 0, 2], device=device)]):
        quantized = moesaic.quantize(x, group_size, dtype=code, scale_layout=layout, counts=counts)
        options = {"group_size": group_size, "dtype": dtype, "counts": counts}
        assert_same_bits(
            moesaic.dequantize(*quantized, **options), reference.dequantize(*quantized, **options)
        )


@pytest.mark.parametrize("code", [FP8, torch.int8])
def test_dequantize_reads_all_256_codes(device, code):
    q = torch.arange(256, dtype=torch.uint8, device=device).view(code)
    assert_same_bits(moesaic.dequantize(q, torch.ones(2, device=device), dtype=torch.float32), q.float())


@pytest.mark.parametrize("hidden", [1, 7, 128, 1000, 4224])
@pytest.mark.parametrize(
    "extras", [(), ("limit",), ("weights",), ("limit", "weights", "counts")], ids="+".join
)
def test_swiglu_and_its_gradients(device, dtype, hidden, extras):
    x, counts = (
        normal(3, 5, 2 * hidden, device=device, dtype=dtype, std=2),
        torch.tensor([5, 0, 2], device=device),
    )
    available = {"limit": 2.5, "weights": uniform(3, 5, device=device, low=0.1), "counts": counts}
    if "counts" in extras:
        x[~live_rows(x, counts)] = available["weights"][~live_rows(x, counts)] = math.nan
    arguments = {"x": x} | {name: available[name] for name in extras}
    wrt = [name for name in ("x", "weights") if name in arguments]
    (y,), gradients = evaluate(moesaic.swiglu, arguments, wrt)
    (exact,), exact_gradients = evaluate(reference.swiglu, in_float64(arguments), wrt)

    step = torch.finfo(dtype).eps  # Two roundings of half a step each come before the last.
    assert y.dtype == dtype
    assert_near(y, exact, relative=step + 2e-6, absolute=1e-6)
    assert_near(gradients["x"], exact_gradients["x"], relative=step + 2e-6, absolute=4e-6, name="x")
    if "weights" in wrt:
        noise = (4 * step + 1e-6) * math.sqrt(hidden)
        assert_near(gradients["weights"], exact_gradients["weights"], absolute=2 * noise, name="weights")


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_swiglu_rounds_as_eager_pytorch_for_every_gate(device, source):
    gate = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(source)
    gate = gate[gate.isfinite() & (gate > -80) & (gate.float().abs() > 1e-30)]
    x = torch.cat([gate, normal(len(gate), device=device, dtype=source)])
    assert (moesaic.swiglu(x) != reference.swiglu(x)).float().mean() < 0.002


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16])
def test_swiglu_rounds_ties_to_even(device, source):
    up = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(source)
    up = up[up.float().abs() > 1e-30]
    gate = torch.full_like(up, 96)  # its own SiLU
    assert_same_bits([moesaic.swiglu(torch.cat([gate, up]))], [gate * up])


def test_swiglu_of_very_negative_gates_is_zero_with_zero_gradient(device, dtype):
    x = torch.tensor([-200.0, -6e4, 1, 1], device=device, dtype=dtype)
    (y,), gradients = evaluate(moesaic.swiglu, {"x": x}, ["x"])
    assert_near(torch.cat([y, gradients["x"]]), [0] * 6, absolute=1e-30)


def gate_and_up(gate, up, hidden, device):
    return torch.tensor([gate, up], device=device, dtype=torch.bfloat16).repeat_interleave(hidden)[None]


def test_groups_left_over_from_a_block_are_quantized(device):
    q, scales = moesaic.swiglu_quantize(gate_and_up(32, 14, 4224, device))
    assert_near(scales, [[1.0] * 33], absolute=1e-7)
    assert (q.float() == 448).all()


def test_the_limit_applies_when_fused(device):
    q, scales = moesaic.swiglu_quantize(gate_and_up(20, 30, 128, device), limit=10)
    assert_near(scales, [[0.22321]], absolute=1e-5)
    assert (q.float() == 448).all()


@gpu_only
@pytest.mark.large
def test_experts_two_to_the_31_elements_apart(device):
    x = torch.empty(2, 2**31 // (2 * 4224) + 1, 2 * 4224, device=device, dtype=torch.bfloat16)
    x[:, 0] = gate_and_up(32, 14, 4224, device)
    q, scales = moesaic.swiglu_quantize(x, counts=torch.tensor([1, 1], device=device))
    assert_near(scales[:, 0], [[1.0] * 33] * 2, absolute=1e-7)
    assert (q[:, 0].float() == 448).all()


def test_int8_rounds_to_nearest_even_unless_told_otherwise(device):
    x = functional.pad(torch.tensor([127, 0.75, -0.75, 1.5, 2.5], device=device), (0, 123))
    assert moesaic.quantize(x, dtype=torch.int8)[0][:5].tolist() == [127, 1, -1, 2, 2]
    assert moesaic.quantize(x, dtype=torch.int8, rounding="toward_zero")[0][:5].tolist() == [127, 0, 0, 1, 2]


@pytest.mark.parametrize("counts", [None, [5, 2]])
@pytest.mark.parametrize("layout", ["tma", "packed"])
@pytest.mark.parametrize("name", ["quantize", "swiglu_quantize"])
def test_the_padding_of_scales_is_zero(device, name, layout, counts):
    """DeepGEMM reads whole groups of four rows, and asserts that each value is a power of two or zero."""
    x = activations(*([2] if counts else []), 5, 2048, device=device)
    options = {"scale_layout": layout, "pow2": True, "counts": counts and torch.tensor(counts, device=device)}
    q, scales = getattr(moesaic, name)(x, **options)
    for _ in range(2):
        columns = scales.as_strided((scales.numel() // 5, 8), (8, 1))
        assert not columns[:, 5:].view(torch.int32).any()
        columns.fill_(-1)
        getattr(moesaic, name)(x, out=(q, scales), **options)


@gpu_only
def test_a_graph_follows_changing_counts(device):
    x, counts = activations(6, 300, 512, device=device), torch.zeros(6, device=device, dtype=torch.int32)
    graph, result = capture(lambda: moesaic.swiglu_quantize(x, scale_layout="tma", counts=counts))
    for load in ("extreme", "balanced", "imbalanced"):
        counts.copy_(expert_loads(load, 900, 6, 300))
        x.copy_(activations(6, 300, 512, device=device))
        graph.replay()
        assert_same_bits(written(result, counts), written(moesaic.swiglu_quantize(x), counts))


@gpu_only
def test_column_scales_feed_scaled_mm(device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch's block-wise fp8 matmul needs Hopper")
    q, scales = moesaic.quantize(activations(260, 1024, device=device), scale_layout="column")
    weight, weight_scales = normal(256, 1024, device=device, dtype=FP8), uniform(2, 8, device=device, low=0.5)
    product = functional.scaled_mm(
        q,
        weight.T,
        scales,
        functional.ScalingType.BlockWise1x128,
        weight_scales.T,
        functional.ScalingType.BlockWise128x128,
        output_dtype=torch.bfloat16,
    )
    wide_weight = weight.double() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    exact = moesaic.dequantize(q, scales, dtype=torch.float32).double() @ wide_weight.T
    # fp8 tensor cores keep about 13 bits of each partial sum.
    assert_near(product, exact, absolute=2e-3 * exact.abs().max().item())


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({}, {}),
        ({"eps": 50.0}, {"eps": 50.0}),
        ({"scale_ue8m0": True}, {"pow2": True}),
        ({"column_major_scales": True}, {"scale_layout": "column"}),
        ({"column_major_scales": True, "scale_tma_aligned": True}, {"scale_layout": "tma"}),
        (
            {"column_major_scales": True, "scale_tma_aligned": True, "scale_ue8m0": True},
            {"scale_layout": "packed"},
        ),
    ],
)
def test_compat(device, flags, options):
    x = activations(2, 5, 512, device=device)
    variants = itertools.product(
        [CODES[0], CODES[2]], [False, True], [None, torch.tensor([5, 2], device=device)]
    )
    for code, fused, counts in variants:
        result = compat.per_token_group_quant_8bit(
            x, 64, code["dtype"], fuse_silu_and_mul=fused, masked_m=counts, **flags
        )
        # SGLang pads the scales of each batch, as we do with counts.
        if counts is None and flags.get("scale_tma_aligned"):
            counts = torch.tensor([5, 5], device=device)
        expected = reference.quantize(moesaic.swiglu(x) if fused else x, 64, counts=counts, **code, **options)
        assert_same_layout(result[1], expected[1])
        assert_same_bits(written(result, counts), written(expected, counts))


def test_compat_pads_the_scales_of_each_batch(device):
    x = activations(3, 6, 1024, device=device)
    q, scales = compat.per_token_group_quant_8bit(
        x, 128, FP8, column_major_scales=True, scale_tma_aligned=True
    )
    assert scales.stride() == (64, 1, 8)
    assert_same_bits((q, scales), reference.quantize(x))
