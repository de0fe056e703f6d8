"""`balance_loss` and `z_loss` against the float64 reference, on one rank and several."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.calls import evaluate, in_float64
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import distinct_ids, integers, normal, uniform

import moesaic
from moesaic import compat, reference

SCOPES = ["pooled", "layer", "sequence"]
LOSSES = [("balance_loss", {"top_k": 2, "scope": scope}) for scope in SCOPES] + [("z_loss", {})]
SIZES = [
    *[(1, 1), (2, 1), (8, 2), (8, 8), (16, 1), (17, 3), (32, 4), (60, 4), (64, 64), (128, 8), (129, 17)],
    *[(12, 5), (24, 24), (48, 8), (72, 10), (96, 8), (2048, 8)],
    *[(160, 6), (256, 8), (384, 6), (512, 10), (768, 12), (1000, 33), (1025, 8), (4096, 64)],
]


def layers(count, *shape, device, dtype=torch.float32):
    """Each layer favours some experts, since a balanced load has next to no gradient."""
    return [
        (normal(*shape, device=device) + normal(shape[-1], device=device)).to(dtype) for _ in range(count)
    ]


def assert_gradients_near(gradients, exact_gradients):
    actual, exact = (torch.cat([layer.flatten() for layer in each]) for each in (gradients, exact_gradients))
    # With every expert picked the exact gradient is 0, and what remains is fp32 rounding of terms near 1.
    error = 1e-5 * peak(exact) if peak(exact) > 1e-12 else torch.finfo(torch.float32).eps
    assert_near(actual, exact, relative=1e-5, absolute=error, name="gradient")


def check_loss(name, logits, **options):
    arguments = {"logits": logits, **options}
    (loss,), gradients = evaluate(getattr(moesaic, name), arguments, ["logits"])
    (exact,), exact_gradients = evaluate(getattr(reference, name), in_float64(arguments), ["logits"])
    assert loss.dtype == torch.float32
    assert_near(loss, exact, relative=5e-6, name=name)
    assert_gradients_near(gradients["logits"], exact_gradients["logits"])


@pytest.mark.parametrize(("experts", "top_k"), SIZES)
def test_every_size_and_score(device, dtype, experts, top_k):
    logits, mask = layers(2, 3, 43, experts, device=device, dtype=dtype), uniform(3, 43, device=device) < 0.8
    for score, scope in zip(["softmax", "sigmoid", "sqrt_softplus"], SCOPES, strict=True):
        check_loss("balance_loss", logits, top_k=top_k, mask=mask, score=score, scope=scope)
    check_loss("balance_loss", logits, top_k=top_k)
    check_loss("z_loss", logits, mask=mask)


@pytest.mark.parametrize(("name", "options"), LOSSES)
@pytest.mark.parametrize(
    ("count", "sequences", "length"), [(1, 1, 1), (48, 2, 9), (300, 1, 3), (2, 700, 2), (2, 3, 5003)]
)
def test_layer_and_token_counts(device, name, options, count, sequences, length):
    check_loss(
        name, tuple(layers(count, sequences, length, 32, device=device, dtype=torch.bfloat16)), **options
    )


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_one_tensor_is_one_layer(device, name, options):
    (logits,), loss = layers(1, 2, 9, 16, device=device), getattr(moesaic, name)
    assert_same_bits(loss(logits, **options), loss([logits], **options))


@pytest.mark.parametrize(("name", "options"), [loss for loss in LOSSES if loss[1].get("scope") != "sequence"])
def test_layers_may_differ_in_token_count(device, name, options):
    check_loss(name, [layers(1, tokens, 60, device=device)[0] for tokens in (5, 900, 1, 64)], **options)


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_mask_weighs_rows_and_hides_nan(device, name, options):
    mask = uniform(4, 25, device=device, high=3) * (uniform(4, 25, device=device) < 0.7)
    mask[2] = 0
    logits = [
        layer.masked_fill(mask.view(-1, 1) == 0, math.nan) for layer in layers(3, 100, 64, device=device)
    ]
    check_loss(name, logits, mask=mask, **options)
    check_loss(name, logits, mask=mask * 1e-3, **options)


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_the_dtype_of_the_mask_does_not_matter(device, name, options):
    logits, loss = layers(2, 320, 8, device=device), getattr(moesaic, name)
    live = (torch.arange(320, device=device) < 300).view(1, 320)
    check_loss(name, logits, mask=live, **options)
    for mask_dtype in (torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        assert_same_bits(
            loss(logits, mask=live.to(mask_dtype), **options), loss(logits, mask=live, **options)
        )


@pytest.mark.parametrize(("name", "options"), LOSSES)
@pytest.mark.parametrize("length", [0, 5])
def test_no_live_row_gives_zero(device, name, options, length):
    logits, mask = torch.full((2, length, 8), math.nan, device=device), torch.zeros(2, length, device=device)
    (loss,), gradients = evaluate(
        getattr(moesaic, name), {"logits": logits, "mask": mask, **options}, ["logits"]
    )
    assert loss.item() == 0
    assert (gradients["logits"] == 0).all()


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_nan_in_a_live_row_shows(device, name, options):
    (logits,) = layers(1, 2, 9, 16, device=device)
    logits[1, 3, 5] = math.nan
    assert getattr(moesaic, name)(logits, **options).isnan()


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_huge_and_minus_infinite_logits(device, name, options):
    logits = [layer + 300 for layer in layers(2, 2, 20, 32, device=device)]
    logits[0][..., ::3] = -math.inf
    check_loss(name, logits, **options)


@pytest.mark.parametrize(("experts", "top_k"), SIZES)
def test_ties_go_to_the_lowest_index(device, dtype, experts, top_k):
    logits = integers(-1, 2, 200, experts, device=device, dtype=dtype)
    logits[0], logits[1, ::2], logits[1, 1::2] = 1.0, -0.0, 0.0
    check_loss("balance_loss", [logits], top_k=top_k)


def test_picks_follow_the_last_bit_of_fp32(device):
    logits = 1 + integers(0, 128, 100, 128, device=device) * 2.0**-23
    check_loss("balance_loss", [logits], top_k=8)


def test_pooling_hides_the_imbalance_of_layers(device):
    first = torch.tensor([[20.0, 0.0]] * 6, device=device)
    assert_near(moesaic.balance_loss([first, first.flip(1)], 1), 1.0, absolute=1e-6)
    assert_near(moesaic.balance_loss([first, first.flip(1)], 1, scope="layer"), 2.0, absolute=1e-6)


def test_sequence_scope_needs_a_sequence_length(device):
    with pytest.raises(ValueError, match="scope"):
        moesaic.balance_loss(normal(6, 8, device=device), 2, scope="sequence")


@pytest.mark.parametrize(("sequences", "experts"), [(70, 128), (3001, 8), (5, 4096)])
def test_many_short_sequences(device, sequences, experts):
    mask = uniform(sequences, 3, device=device) < 0.5
    check_loss(
        "balance_loss", layers(3, sequences, 3, experts, device=device), top_k=2, mask=mask, scope="sequence"
    )


def test_perfect_balance_gives_top_k(device):
    logits = torch.stack([torch.arange(8.0, device=device).roll(shift) for shift in range(8)])
    assert_near(moesaic.balance_loss(logits, 3), 3.0, relative=2e-6)


def test_given_ids_are_counted_instead_of_the_best_logits(device):
    logits = torch.tensor([[0.8, 0.2]] * 2, device=device).logit()
    _, ids = moesaic.route(logits, 1, score="sigmoid", bias=torch.tensor([0.0, 1.0], device=device))
    assert_near(moesaic.balance_loss(logits, 1, score="sigmoid"), 1.6, relative=5e-6)
    assert_near(moesaic.balance_loss(logits, 1, score="sigmoid", ids=ids), 0.4, relative=5e-6)


@pytest.mark.parametrize("scope", ["pooled", "layer", "sequence"])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (160, 6), (896, 16), (4096, 64)])
def test_given_ids_in_every_scope(device, experts, top_k, scope):
    logits, mask = layers(3, 4, 37, experts, device=device), uniform(4, 37, device=device) < 0.8
    ids = [distinct_ids(148, top_k, experts, device=device, dropped=0.1).view(4, 37, top_k) for _ in logits]
    check_loss("balance_loss", logits, top_k=top_k, mask=mask, scope=scope, ids=ids)


@pytest.mark.parametrize(("name", "options"), LOSSES)
def test_a_mask_must_have_the_tokens_shape_unless_one_is_flat(device, name, options):
    function, logits = getattr(moesaic, name), normal(5, 2, 16, device=device)
    mask = uniform(5, 2, device=device)
    with pytest.raises(ValueError, match="mask"):
        function(logits, mask=mask.T.contiguous(), **options)
    expected = function(logits, mask=mask, **options)
    assert_same_bits(function(logits.flatten(0, 1), mask=mask, **options), expected)
    assert_same_bits(function(logits, mask=mask.flatten(), **options), expected)


def test_only_some_layers_may_need_gradients(device):
    frozen, trained = layers(2, 30, 16, device=device)
    _, gradients = evaluate(moesaic.balance_loss, {"logits": [frozen, trained], "top_k": 2}, ["logits"])
    _, partial = evaluate(
        lambda layer: moesaic.balance_loss([frozen, layer], 2), {"layer": trained}, ["layer"]
    )
    assert_same_bits(partial["layer"], gradients["logits"][1])


def test_compat(device):
    logits, mask = layers(3, 40, 8, device=device, dtype=torch.float16), uniform(4, 10, device=device) < 0.7
    exact = reference.balance_loss(in_float64(logits), 2, mask=mask)
    assert_near(compat.load_balancing_loss_func(tuple(logits), 8, attention_mask=mask), exact, relative=5e-6)
    assert_near(compat.load_balancing_loss_func(logits, None, 2, mask), exact, relative=5e-6)
    assert compat.load_balancing_loss_func(None) == 0
    assert compat.load_balancing_loss_func(()) == 0
    with pytest.raises(ValueError, match="num_experts"):
        compat.load_balancing_loss_func(logits, 9)


def check_sharded_loss(group, device, name, options, lengths):
    """Ranks hold runs of the same sequences. With several ranks, the first one's run is all padding."""
    lengths = lengths[: group.size()]
    own = slice(sum(lengths[: group.rank()]), sum(lengths[: group.rank() + 1]))
    logits, mask = (
        layers(3, 4, sum(lengths), 60, device=device),
        uniform(4, sum(lengths), device=device) < 0.8,
    )
    mask[:, : lengths[0]] &= group.size() == 1
    whole = {"logits": in_float64(logits), "mask": mask, **options}
    (exact,), exact_gradients = evaluate(getattr(reference, name), whole, ["logits"])

    shard = {"logits": [layer[:, own] for layer in logits], "mask": mask[:, own], "group": group, **options}
    for share in (False, True):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            (loss,), gradients = evaluate(getattr(moesaic, name), shard | {"share": share}, ["logits"])
        assert all_reduce.call_count == (1 if share else 2), "one in forward, and one of a scalar in backward"
        if share:
            dist.all_reduce(loss, group=group)
        assert_near(loss, exact, relative=5e-6)
        # The gradient is that of the sum of the ranks' results.
        copies = 1 if share else group.size()
        expected = [copies * layer[:, own] for layer in exact_gradients["logits"]]
        assert_gradients_near(gradients["logits"], expected)


def check_bad_values_over_ranks(group, device):
    logits, first = normal(6, 8, device=device), group.rank() == 0
    bad_mask = torch.full((6,), -1.0 if first else 1.0, device=device)
    ids = distinct_ids(6, 2, 8, device=device) if first else None
    for name, value in {"top_k": 2 + first, "share": first, "ids": ids, "mask": bad_mask}.items():
        fault = {"top_k": 2, name: value}
        if device == "cpu" and (first or name != "mask"):
            with pytest.raises(ValueError, match=name):
                moesaic.balance_loss(logits, group=group, **fault)
        else:
            assert moesaic.balance_loss(logits, group=group, **fault).isnan(), name
        assert moesaic.balance_loss(logits, 2, group=group).isfinite()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["cpu-gloo-2", "cuda-gloo-2"], indirect=True)
def test_a_fault_of_one_rank_is_loud_and_strands_no_other(ranks):
    ranks.run(check_bad_values_over_ranks)


def check_compat_returns_the_share(group, device):
    logits = layers(group.size(), 20, 8, device=device)
    share = compat.load_balancing_loss_func((logits[group.rank()],), 8, 2, None, group)
    dist.all_reduce(share, group=group)
    assert_near(share, reference.balance_loss(in_float64(logits), 2), relative=5e-6)


@pytest.mark.slow
def test_sharded_tokens_give_the_unsharded_loss_and_gradient(ranks):
    for name, options in LOSSES:
        ranks.run(check_sharded_loss, name, options, [5, 301, 0, 1])
    ranks.run(check_compat_returns_the_share)
