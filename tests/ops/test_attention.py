"""The private attention and RoPE of exact mode."""

import pytest
import torch
from support.calls import capture, cpu_only, evaluate, gpu_only, in_float64
from support.compare import assert_near, assert_same_bits
from support.inputs import normal
from torch.nn import functional

from moesaic._ops import attention as ops
from moesaic._ops import flash
from moesaic._ops.spans import Spans

NARROW = [torch.bfloat16, torch.float16]
every_format = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *((device, dtype) for device in ("cpu", "cuda") for dtype in NARROW)],
    indirect=["device"],
)


def attention(q, k, v, spans, scale):
    return ops.attention(q, k, v, Spans(spans.to(q.device), k.shape[2]), scale)


def reference(q, k, v, spans, scale):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    keys, spans = torch.arange(k.shape[2], device=k.device), spans.to(k.device)
    sees = ((spans[..., :1] <= keys) & (keys < spans[..., 1:]))[:, None]
    weights = (scale * q @ k.mT).masked_fill(~sees, -1e300).softmax(-1) * sees
    return (weights @ v).transpose(1, 2)


def causal(length, begin=0, past=0):
    ends = torch.arange(past, past + length) + 1
    return torch.stack([torch.full_like(ends, begin), ends], -1) * (ends > begin)[:, None]


def inputs(device, dtype, batch, queries, keys, heads=6, key_heads=2, width=24, value_width=None):
    """Laid out as a model's projections are."""
    sizes = {
        "q": (queries, heads, width),
        "k": (keys, key_heads, width),
        "v": (keys, key_heads, value_width or width),
    }
    return {
        name: normal(batch, *size, device=device, dtype=dtype).transpose(1, 2) for name, size in sizes.items()
    }


def assert_matches_float64(arguments):
    (y,), gradients = evaluate(attention, arguments, ["q", "k", "v"])
    (exact,), exact_gradients = evaluate(reference, in_float64(arguments), ["q", "k", "v"])
    epsilon = torch.finfo(y.dtype).eps
    # On tensor cores the weights are rounded too, each by up to half an epsilon of itself.
    assert_near(y, exact, absolute=1e-5 + y.is_cuda * epsilon / 2 * arguments["v"].abs().max().item())
    # y and the gradients are rounded, and on tensor cores also the weights and the scores' gradients.
    bound = (4 if y.is_cuda else 2) * epsilon / 2 + 2e-6
    for name, exact in exact_gradients.items():
        assert (gradients[name] - exact).norm() <= bound * exact.norm(), name


@every_format
@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "value_width"),
    [(1, 1, 1, 1), (6, 2, 23, 23), (2, 2, 192, 128), (7, 1, 65, 256)],
)
@pytest.mark.parametrize("past", [0, 70])
def test_matches_float64(device, dtype, heads, key_heads, width, value_width, past):
    """The rows are whole, padded on the left, and packed with padding on the right."""
    packed = torch.cat([causal(3, 0, past), causal(130, past + 3, past + 3), torch.zeros(6, 2).long()])
    spans = torch.stack([causal(139, 0, past), causal(139, 9, past), packed])
    arguments = inputs(device, dtype, 3, 139, past + 141, heads, key_heads, width, value_width)
    assert_matches_float64(arguments | {"spans": spans, "scale": 2 / width**0.5})


@every_format
@pytest.mark.parametrize(
    ("length", "key_heads", "width"), [(1, 2, 64), (2, 6, 8), (139, 2, 128), (256, 6, 64), (70, 1, 192)]
)
def test_whole_rows_match_float64(device, dtype, length, key_heads, width):
    """On CUDA, these have another backward pass. A single key gives q and k no gradient to compare."""
    past = 5 * (length == 1)
    arguments = inputs(device, dtype, 3, length, past + length, key_heads=key_heads, width=width)
    assert_matches_float64(
        arguments | {"spans": causal(length, 0, past).expand(3, -1, -1), "scale": width**-0.5}
    )


@pytest.mark.parametrize("length", [1, 5])
def test_padding_gives_zeros(device, length):
    arguments = inputs(device, torch.bfloat16, 2, length, 9)
    arguments |= {"spans": torch.zeros(2, length, 2).long(), "scale": 1.0}
    (y,), gradients = evaluate(attention, arguments, ["q", "k", "v"])
    assert not any(each.any() for each in (y, attention(**arguments), *gradients.values()))


@every_format
@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("width", [5, 64, 80, 128, 192, 256])
def test_a_query_has_the_same_bits_decoded_and_at_any_offset(device, dtype, key_heads, width):
    q, k, v = inputs(device, dtype, 1, 200, 200, key_heads=key_heads, width=width).values()
    whole = attention(q, k, v, causal(200)[None], 0.3)
    for first, end in ((0, 1), (1, 2), (63, 64), (64, 65), (65, 66), (128, 129), (199, 200), (61, 195)):
        for offset in (0, 1, 77):
            cache = [q.new_full((1, key_heads, 300, width), torch.nan) for _ in "kv"]
            for slots, values in zip(cache, (k, v), strict=True):
                slots[:, :, offset : offset + end] = values[:, :, :end]
            y = attention(q[:, :, first:end], *cache, causal(end - first, offset, offset + first)[None], 0.3)
            assert_same_bits(y, whole[:, first:end])


@gpu_only
def test_one_long_sequence_is_not_split(device):
    """That is where FlashAttention would share the keys between its idle multiprocessors."""
    q, k, v = inputs(device, torch.bfloat16, 1, 8192, 8192, width=128).values()
    spans = causal(8192)[None].to(device)
    whole = attention(q, k, v, spans, 0.1)
    graph, step = capture(lambda: attention(q[:, :, -1:], k, v, spans[:, -1:], 0.1))
    graph.replay()
    assert_same_bits(step, whole[:, -1:])
    assert_same_bits(attention(q[:, :, -1:].requires_grad_(), k, v, spans[:, -1:], 0.1), step)


@gpu_only
@pytest.mark.parametrize("length", [1, 2])
def test_more_sequences_than_a_grid_holds(device, length):
    arguments = inputs(device, torch.bfloat16, 70000, length, 3, heads=1, key_heads=1, width=8)
    arguments["spans"] = causal(length, 0, 1).expand(70000, -1, -1)
    last = {name: each[-9:] for name, each in arguments.items()}
    assert_same_bits(attention(**arguments, scale=1.0)[-9:], attention(**last, scale=1.0))


@gpu_only
def test_what_cuda_cannot_keep_exact_raises(device, monkeypatch):
    def call(dtype=torch.bfloat16, width=8):
        attention(**inputs(device, dtype, 1, 4, 4, width=width), spans=causal(4)[None], scale=1.0)

    with pytest.raises(ValueError, match="16-bit weights or autocast"):
        call(torch.float32)
    with pytest.raises(ValueError, match="head sizes up to 256"):
        call(width=257)
    with monkeypatch.context() as changes, pytest.raises(ValueError, match="FA3 is activated"):
        changes.setattr(torch.nn.attention, "current_flash_attention_impl", lambda: "FA3")
        call()

    def split_decode(q, k, v, spans, scale):
        sees = torch.arange(k.shape[2], device=device) < spans.bounds[:, None, :, 1:]
        return functional.scaled_dot_product_attention(q, k, v, sees, enable_gqa=True).transpose(1, 2)

    monkeypatch.setattr(flash, "_decode", split_decode)
    monkeypatch.setattr(flash, "_decodes_as_it_prefills", flash._decodes_as_it_prefills.__wrapped__)
    with pytest.raises(ValueError, match="other bits in decoding"):
        call()


def test_this_pytorch_takes_the_call_of_flash_attention():
    """It is private there. On the meta device, the arguments are checked without a GPU."""
    q = torch.empty(8, 2, 16, dtype=torch.bfloat16, device="meta")
    sequences = Spans(causal(8)[None], 8).sequences(q.device)
    y, log_sums = flash._unsplit(q, q, q, sequences, True, 1.0)
    assert y.shape == q.shape and log_sums.numel() == 16


@cpu_only
def test_a_later_nan_does_not_reach_earlier_queries(device):
    arguments = inputs(device, torch.float32, 1, 20, 20) | {"spans": causal(20)[None], "scale": 1.0}
    clean = attention(**arguments)
    arguments["v"][:, 0, 9] = arguments["k"][:, 1, 9] = torch.nan
    y = attention(**arguments)
    assert_same_bits(y[:, :9], clean[:, :9])
    assert y[:, 9:].isnan().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spans": causal(4, past=1)[None]}, "spans"),
        ({"spans": causal(4)[None] - 1}, "spans"),
        ({"spans": causal(3)[None]}, "spans must have shape"),
        ({"q": torch.zeros(1, 3, 4, 24)}, "multiple"),
        ({"k": torch.zeros(1, 2, 5, 24)}, "k must have shape"),
        ({"v": torch.zeros(2, 4, 24)}, "4 dimensions"),
    ],
    ids=range(6),
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        attention(**inputs("cpu", torch.float32, 1, 4, 4) | {"spans": causal(4)[None], "scale": 1.0} | change)


def rope_reference(q, k, cos, sin):
    def rotated(x):
        low, high = x.chunk(2, -1)
        return x * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]

    return rotated(q), rotated(k)


@pytest.mark.parametrize("width", [2, 14, 128, 200])
@pytest.mark.parametrize("layout", ["dense", "strided with one row of fp32 tables"])
def test_rope_matches_float64(device, dtype, width, layout):
    is_dense = layout == "dense"
    heads = normal(3, 37, 7, width + (not is_dense), device=device, dtype=dtype)[..., -width:]
    q, k = (each.contiguous() if is_dense else each for each in heads.split([5, 2], 2))
    cos, sin = normal(
        2, 3 if is_dense else 1, 37, width, device=device, dtype=dtype if is_dense else torch.float32
    )
    arguments = {"q": q, "k": k, "cos": cos, "sin": sin}
    outputs, gradients = evaluate(ops.rope, arguments, ["q", "k"])
    exact, exact_gradients = evaluate(rope_reference, in_float64(arguments), ["q", "k"])
    for pair in zip([*outputs, *gradients.values()], [*exact, *exact_gradients.values()], strict=True):
        assert_near(*pair, absolute=2e-6)
