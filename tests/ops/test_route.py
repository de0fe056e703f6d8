"""`route` against the float64 reference."""

import math

import pytest
import torch
from support.calls import evaluate, in_float64
from support.compare import assert_near, assert_same_bits
from support.inputs import distinct_ids, integers, normal, uniform

import moesaic
from moesaic import compat, reference
from moesaic.reference._common import expert_scores

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]
# (experts, top_k): on and beside every size at which a kernel might change.
SIZES = [
    *[(1, 1), (2, 2), (3, 1), (8, 2), (8, 8), (9, 3), (16, 1), (17, 16), (32, 4), (33, 33), (60, 4), (64, 6)],
    *[(64, 64), (65, 8), (128, 8), (129, 17), (160, 6), (256, 8), (256, 32), (257, 9), (384, 8), (512, 10)],
    *[(12, 12), (13, 2), (24, 7), (25, 25), (48, 9), (49, 8), (72, 10), (96, 64), (97, 8)],
    *[(513, 64), (768, 12), (1000, 16), (1024, 33), (1025, 8), (2048, 1), (4095, 7), (4096, 64)],
]
# (experts, groups, top_groups, top_k)
GROUPINGS = [
    *[
        (4, 2, 1, 2),
        (8, 4, 4, 3),
        (21, 7, 2, 6),
        (60, 5, 3, 4),
        (64, 32, 5, 8),
        (128, 2, 1, 64),
        (160, 8, 3, 6),
        (192, 8, 4, 8),
        (288, 8, 4, 8),
        (12, 2, 1, 3),
        (24, 4, 2, 5),
        (32, 4, 3, 8),
        (36, 2, 1, 4),
        (48, 8, 3, 6),
        (96, 8, 4, 8),
        (896, 16, 5, 16),
        (3000, 30, 4, 8),
    ],
    *[
        (256, 8, 4, 8),
        (256, 16, 3, 20),
        (384, 3, 2, 8),
        (512, 8, 1, 8),
        (1000, 125, 70, 9),
        (4096, 2048, 40, 64),
    ],
]
# (experts, top_k, has a bias, options)
MODELS = {
    "mixtral": (8, 2, False, {}),
    "qwen2_moe": (60, 4, False, {"renormalize": False}),
    "qwen3_moe": (128, 8, False, {}),
    "qwen3_next": (512, 10, False, {}),
    "gpt_oss": (128, 4, False, {}),
    "ernie_4_5": (64, 6, True, {}),
    "longcat_flash": (768, 12, True, {"scale": 6.0, "renormalize": False}),
    "deepseek_v2": (
        160,
        6,
        False,
        {"num_groups": 8, "top_groups": 3, "group_score": "max", "scale": 16.0, "renormalize": False},
    ),
    "deepseek_v3": (256, 8, True, {"score": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5}),
    "deepseek_v4_flash": (256, 6, True, {"score": "sqrt_softplus", "scale": 1.5}),
    "deepseek_v4_pro": (384, 6, True, {"score": "sqrt_softplus", "scale": 1.5}),
    "kimi_k2": (384, 8, True, {"score": "sigmoid", "scale": 2.827}),
    "glm_4_5": (160, 8, True, {"score": "sigmoid", "scale": 2.5}),
    "llama_4": (16, 1, False, {"score": "sigmoid", "renormalize": False}),
}
# fp32 scores from hardware exp and reciprocal may order two experts this close, relatively, either way.
NEAR_TIE = 4e-6


def small_bias(experts, score, device):
    """As large as the gaps between scores, so that both it and the logits decide."""
    return normal(experts, device=device, std=1 / experts if score == "softmax" else 0.05)


def assert_distinct_and_in_range(ids, experts):
    assert ((ids >= 0) & (ids < experts)).all()
    assert (ids.sort(-1).values.diff(dim=-1) > 0).all()


def has_clear_group_choice(keys, num_groups=1, top_groups=1, group_score="top2", **_):
    if top_groups == num_groups:
        return torch.ones_like(keys[:, 0], dtype=torch.bool)
    leaders = keys.unflatten(-1, (num_groups, -1)).topk(2 if group_score == "top2" else 1).values
    ranked = leaders.sum(-1).sort(descending=True).values
    return ranked[:, top_groups - 1] - ranked[:, top_groups] > 2 * NEAR_TIE * keys.abs().amax(-1)


def check_ids(ids, logits, top_k, **options):
    expected = reference.route(logits.double(), top_k, **options)[1]
    if options.get("bias") is None and "num_groups" not in options:
        assert_same_bits(ids, expected, "ids")
        return
    assert_distinct_and_in_range(ids, logits.shape[-1])
    keys = expert_scores(logits.double(), options.get("score", "softmax"))
    keys = keys if options.get("bias") is None else keys + options["bias"]
    clear = has_clear_group_choice(keys, **options)
    assert clear.float().mean() > 0.4, "too many near ties for the test to mean much"
    gaps = (keys.gather(-1, ids.long()) - keys.gather(-1, expected.long())).abs()
    assert (gaps <= NEAR_TIE * keys.abs().amax(-1, keepdim=True))[clear].all()


def check_weights(logits, top_k, **options):
    """Checks weights and gradient for whichever experts were chosen, and returns those."""
    arguments = {"logits": logits, "top_k": top_k, **options}
    (weights, ids), gradients = evaluate(moesaic.route, arguments, ["logits"])
    (exact, _), exact_gradients = evaluate(reference.route, in_float64(arguments) | {"ids": ids}, ["logits"])
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert_near(weights, exact, relative=1e-5, name="weights")
    tolerance = 2e-6 * options.get("scale", 1.0)
    assert_near(
        gradients["logits"], exact_gradients["logits"], relative=1e-5, absolute=tolerance, name="gradient"
    )
    return ids


def check_route(logits, top_k, **options):
    check_ids(check_weights(logits, top_k, **options), logits, top_k, **options)


@pytest.mark.parametrize(("experts", "top_k"), SIZES)
def test_every_size_and_score(device, dtype, experts, top_k):
    logits = normal(37, experts, device=device, dtype=dtype, std=2)
    for score in SCORES:
        check_route(logits, top_k, score=score, renormalize=False, scale=2.5)
        check_route(logits, top_k, score=score, bias=small_bias(experts, score, device), ties="highest")


@pytest.mark.parametrize("group_score", ["top2", "max"])
@pytest.mark.parametrize(("experts", "groups", "top_groups", "top_k"), GROUPINGS)
def test_groups(device, experts, groups, top_groups, top_k, group_score):
    logits = normal(67, experts, device=device)
    grouping = {"num_groups": groups, "top_groups": top_groups, "group_score": group_score}
    for score in SCORES:
        check_route(logits, top_k, score=score, **grouping)
        check_route(logits, top_k, score=score, bias=small_bias(experts, score, device), **grouping)


@pytest.mark.parametrize("model", MODELS)
def test_real_models(device, dtype, model):
    experts, top_k, has_bias, options = MODELS[model]
    bias = small_bias(experts, options.get("score", "softmax"), device) if has_bias else None
    tokens = 9001 if device == "cuda" else 301
    check_route(normal(tokens, experts, device=device, dtype=dtype), top_k, bias=bias, **options)


@pytest.mark.parametrize("ties", ["lowest", "highest"])
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "top_k"), [(e, 1, None, k) for e, k in SIZES] + GROUPINGS
)
def test_ties_and_nan_follow_the_rule(device, experts, groups, top_groups, top_k, ties):
    logits = integers(0, 3, 24, experts, device=device, dtype=torch.float32)
    logits[0], logits[1, ::2], logits[1, 1::2], logits[2] = 1.0, 0.0, -0.0, math.nan
    logits[3:8].masked_fill_(uniform(5, experts, device=device) < 0.1, math.nan)
    logits[8:12].masked_fill_(uniform(4, experts, device=device) < 0.9, -math.nan)
    logits[10:14].masked_fill_(uniform(4, experts, device=device) < 0.5, -math.inf)
    options = {"score": "sigmoid", "num_groups": groups, "top_groups": top_groups, "ties": ties}
    for bias in (None, torch.full((experts,), -4.0, device=device)):
        expected = reference.route(logits.double(), top_k, bias=bias, **options)[1]
        assert_same_bits(moesaic.route(logits, top_k, bias=bias, **options)[1], expected, "ids")


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (60, 4), (256, 8), (1000, 64)])
def test_given_ids_are_weighed(device, experts, top_k, score, renormalize):
    logits = normal(41, experts, device=device)
    for index_dtype in (torch.int32, torch.int64):
        ids = distinct_ids(41, top_k, experts, device=device, dtype=index_dtype, dropped=0.3)
        ids[0], ids[1] = -1, 5  # A hash table may name one expert twice.
        assert_same_bits(
            check_weights(logits, top_k, ids=ids, score=score, renormalize=renormalize), ids.int()
        )


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float32])
@pytest.mark.parametrize("experts", [8, 256, 1000])
def test_masked_tokens_pick_nothing(device, experts, mask_dtype):
    logits, live = normal(3, 11, experts, device=device), uniform(3, 11, device=device) < 0.6
    logits[~live] = math.nan
    mask = (2 * live).to(mask_dtype)
    assert_same_bits(check_weights(logits, 4, mask=mask), reference.route(logits, 4, mask=mask)[1])


@pytest.mark.parametrize("experts", [8, 256, 1000])
def test_renormalised_softmax_weights_do_not_underflow(device, experts):
    logits, bias = torch.zeros(1, experts, device=device), torch.zeros(experts, device=device)
    logits[0, :2], bias[:2] = torch.tensor([-200.0, -201.0]), torch.tensor([3.0, 2.0])
    assert check_weights(logits, 2, bias=bias).tolist() == [[0, 1]]


@pytest.mark.parametrize("score", SCORES)
def test_extreme_logits(device, score):
    logits = torch.tensor([[-30.0, -25, -28, -60], [90, 100, 20, -100], [1e4, -1e4, 0, 1]], device=device)
    check_route(logits, 2, score=score)


@pytest.mark.parametrize("score", SCORES)
def test_minus_infinity_bars_an_expert(device, score):
    logits = normal(9, 64, device=device)
    barred = logits.index_fill(1, torch.arange(32, 64, device=device), -math.inf)
    (weights, ids), gradients = evaluate(
        moesaic.route, {"logits": barred, "top_k": 4, "score": score}, ["logits"]
    )
    exact, expected_ids = reference.route(logits[:, :32].double(), 4, score=score)
    assert_same_bits(ids, expected_ids)
    assert_near(weights, exact, relative=1e-5)
    assert gradients["logits"].isfinite().all()


def test_bias_is_not_narrowed_and_gets_no_gradient(device):
    logits = torch.zeros(1, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    bias = (8 + 1e-4 * torch.arange(8, device=device)).requires_grad_()
    weights, ids = moesaic.route(logits, 2, score="sigmoid", bias=bias)
    weights[0, 0].backward()
    assert ids.tolist() == [[7, 6]]
    assert bias.grad is None


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "num_groups": 8, "top_groups": 4}])
def test_a_row_of_nan_gives_distinct_ids(device, options):
    for bias in (None, normal(128, device=device)):
        ids = moesaic.route(torch.full((1, 128), math.nan, device=device), 8, bias=bias, **options)[1]
        assert_distinct_and_in_range(ids, 128)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("experts", [8, 60, 160, 256, 896])
def test_a_narrow_bias_counts_as_its_fp32_value(device, narrow, experts):
    logits, bias = (
        normal(50, experts, device=device),
        normal(experts + 1, device=device, dtype=narrow, std=0.05),
    )
    for given in (bias[:-1], bias[1:]):
        assert_same_bits(
            *(moesaic.route(logits, 4, score="sigmoid", bias=each) for each in (given, given.float()))
        )


@pytest.mark.parametrize("ties", ["lowest", "highest"])
@pytest.mark.parametrize(
    ("experts", "top_k"), [(8, 4), (16, 9), (60, 11), (256, 8), (896, 16), (2000, 33), (4096, 64)]
)
def test_logits_that_differ_in_their_last_bits(device, experts, top_k, ties):
    """Runs of close values, the best of them near the k-th or far above it, on either side of zero."""
    centres = torch.tensor([1.5, -1.5, 1e-3, 300.0], device=device)[
        integers(0, 4, 64, experts, device=device)
    ]
    centres[:16], centres[16:32] = 1.5, -1.5
    centres[32:48] = torch.where(uniform(16, experts, device=device) < 3 / experts, 300.0, 1e-3)
    steps = integers(0, 600, 64, experts, device=device, dtype=torch.int32)
    close = (centres.view(torch.int32) + steps).view(torch.float32)
    for logits in (close, normal(64, experts, device=device, dtype=torch.bfloat16).float()):
        ids = moesaic.route(logits, top_k, ties=ties)[1]
        assert_same_bits(ids, reference.route(logits.double(), top_k, ties=ties)[1])


@pytest.mark.parametrize(("experts", "top_k"), [(33, 8), (47, 1), (1000, 8), (4096, 16), (4096, 64)])
def test_best_logits_where_the_cpus_bound_is_loose(experts, top_k):
    """The bound comes from the maxima of interleaved columns, and overlooks the last few experts."""
    index = torch.arange(experts)
    for favoured in (index % 16 == 3, index >= experts - 7):
        logits = normal(32, experts, device="cpu") + 10 * favoured
        assert_same_bits(moesaic.route(logits, top_k)[1], reference.route(logits.double(), top_k)[1])


def test_weights_are_not_recovered_from_biased_scores(device):
    logits, bias = torch.tensor([[-17.0, -18, -30, -30], [12, 12, 0, 0]], device=device)
    weights, ids = moesaic.route(logits, 2, score="sigmoid", bias=bias)
    assert ids.tolist() == [0, 1]
    assert_near(weights, [0.7311, 0.2689], absolute=1e-4)


def test_dropped_groups_lose_to_negative_scores(device):
    logits, bias = torch.tensor([[0, 0, 0, 0], [-1, -1.1, -2, -2.1]], device=device)
    weights, ids = moesaic.route(logits, 2, score="sigmoid", bias=bias, num_groups=2, top_groups=1)
    assert ids.tolist() == [0, 1]
    assert_near(weights, [0.5, 0.5], absolute=1e-6)


@pytest.mark.parametrize("normalize", [True, False])
def test_compat_returns_ids_first_and_prefers_the_highest(device, normalize):
    logits = integers(0, 3, 15, 256, device=device, dtype=torch.float32)
    for bias in (None, integers(0, 2, 256, device=device, dtype=torch.float32)):
        ids, weights = compat.moe_topk_select(logits, bias, 8, normalize)
        exact, expected_ids = reference.route(
            logits.double(), 8, bias=bias, renormalize=normalize, ties="highest"
        )
        assert_same_bits(ids, expected_ids)
        assert_near(weights, exact, relative=1e-5)
