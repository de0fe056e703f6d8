"""The private attention of exact mode."""

import pytest
import torch
from support.calls import cpu_only, evaluate, in_float64
from support.compare import assert_near, assert_same_bits
from support.inputs import normal

from moesaic._ops.attention import attention

pytestmark = [cpu_only, pytest.mark.usefixtures("device")]


def reference(q, k, v, spans, scale):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    keys = torch.arange(k.shape[2])
    sees = ((spans[..., :1] <= keys) & (keys < spans[..., 1:]))[:, None]
    weights = (scale * q @ k.mT).masked_fill(~sees, -1e300).softmax(-1) * sees
    return (weights @ v).transpose(1, 2)


def causal(length, begin=0, past=0):
    ends = torch.arange(past, past + length) + 1
    return torch.stack([torch.full_like(ends, begin), ends], -1) * (ends > begin)[:, None]


def inputs(dtype, batch, queries, keys, heads=6, key_heads=2, width=24, value_width=None):
    """Laid out as a model's projections are."""
    sizes = {
        "q": (queries, heads, width),
        "k": (keys, key_heads, width),
        "v": (keys, key_heads, value_width or width),
    }
    return {
        name: normal(batch, *size, device="cpu", dtype=dtype).transpose(1, 2) for name, size in sizes.items()
    }


@pytest.mark.parametrize(
    ("heads", "key_heads", "width", "value_width"),
    [(1, 1, 1, 1), (6, 2, 23, 23), (2, 2, 192, 128), (7, 1, 65, 300)],
)
@pytest.mark.parametrize("past", [0, 70])
def test_matches_float64(dtype, heads, key_heads, width, value_width, past):
    """The rows are whole, padded on the left, and packed with padding on the right."""
    packed = torch.cat([causal(3, 0, past), causal(130, past + 3, past + 3), torch.zeros(6, 2).long()])
    arguments = inputs(dtype, 3, 139, past + 141, heads, key_heads, width, value_width)
    arguments |= {
        "spans": torch.stack([causal(139, 0, past), causal(139, 9, past), packed]),
        "scale": 2 / width**0.5,
    }
    (y,), gradients = evaluate(attention, arguments, ["q", "k", "v"])
    (exact,), exact_gradients = evaluate(reference, in_float64(arguments), ["q", "k", "v"])
    assert_near(y, exact, absolute=1e-5)
    for name, exact in exact_gradients.items():  # Two roundings count: y's, and their own.
        assert (gradients[name] - exact).norm() <= (torch.finfo(dtype).eps + 2e-6) * exact.norm(), name


@pytest.mark.parametrize("width", [5, 64, 80])
def test_a_query_has_the_same_bits_decoded_and_at_any_offset(dtype, width):
    q, k, v = inputs(dtype, 1, 200, 200, width=width).values()
    whole = attention(q, k, v, causal(200)[None], 0.3)
    for position in (0, 1, 63, 64, 65, 128, 199):
        for offset in (0, 1, 77):
            cache = [torch.full((1, 2, 300, width), torch.nan, dtype=dtype) for _ in "kv"]
            for slots, values in zip(cache, (k, v), strict=True):
                slots[:, :, offset : offset + position + 1] = values[:, :, : position + 1]
            y = attention(q[:, :, position, None], *cache, causal(1, offset, offset + position)[None], 0.3)
            assert_same_bits(y[:, 0], whole[:, position])


def test_a_later_nan_does_not_reach_earlier_queries():
    arguments = inputs(torch.float32, 1, 20, 20) | {"spans": causal(20)[None], "scale": 1.0}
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
        attention(**inputs(torch.float32, 1, 4, 4) | {"spans": causal(4)[None], "scale": 1.0} | change)
