"""`log_probs` and `log_probs_and_entropy` on one rank, against the float64 reference."""

import math

import pytest
import torch
from support.calls import cpu_only, evaluate, gpu_only, in_float64
from support.compare import assert_near, assert_same_bits
from support.inputs import distinct_ids, integers, normal, uniform
from support.logits import ERROR, check_kept_set, hard_rows

import moesaic
from moesaic import reference

TIES = ["highest", "lowest", "all"]
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 700},
    {"top_p": 0.9},
    {"top_p": 0.03, "temperature": 1.7},
    {"min_p": 0.05},
    {"top_k": 50, "top_p": 0.8},
    {"top_k": 300, "top_p": 0.97, "min_p": 0.001, "temperature": 0.6},
    {"top_k": 50, "top_p": 0.8, "order": "joint"},
    {"top_k": 300, "top_p": 0.4, "min_p": 0.001, "temperature": 0.6, "order": "joint"},
]
EXTREME_FILTERS = [
    {"top_k": 2**31 + 1},
    {"top_k": -1, "top_p": 1.5},
    {"top_k": 600, "top_p": 0.3, "temperature": 2.0},  # Of 1000, the 600th is among the tiny values.
    {"top_p": 0.0},
    {"top_p": 0.99999},
    {"min_p": 1.0},
    {"temperature": 0.0},
    {"temperature": 1e-3, "top_p": 0.6},
    {"temperature": 1e3, "top_p": 0.6},
]
# More than the GPU can list.
LARGE_K_FILTERS = [
    {"top_k": 7000},
    {"top_k": 9000, "top_p": 0.9},
    {"top_k": 7000, "top_p": 0.9995, "temperature": 3.0},
    {"top_k": 7000, "top_p": 0.7, "temperature": 2.0, "order": "joint"},
    {"top_k": 12000, "min_p": 1e-5},
    {"top_k": 30000},
]
VOCABULARIES = [32000, 50257, 129280, 151936, 262144]


def likely_targets(logits):
    """Mostly tokens that survive the filters, and some that do not."""
    ranks = torch.rand(*logits.shape[:-1], 1).pow(4).mul(min(80, logits.shape[-1])).long().to(logits.device)
    return logits.topk(min(80, logits.shape[-1])).indices.gather(-1, ranks).squeeze(-1)


def check_with_gradient(logits, targets, name="log_probs_and_entropy", **options):
    arguments = {"logits": logits, "targets": targets, **options}
    outputs, gradients = evaluate(getattr(moesaic, name), arguments, ["logits"])
    exact, exact_gradients = evaluate(getattr(reference, name), in_float64(arguments), ["logits"])
    for label, actual, expected in zip(["log-prob", "entropy"], outputs, exact, strict=False):
        assert actual.dtype == torch.float32
        assert_near(actual, expected, **ERROR, name=label)
    assert_near(gradients["logits"], exact_gradients["logits"], relative=2e-5, absolute=4e-6, name="gradient")
    outside = exact_gradients["logits"] == 0
    assert_near(gradients["logits"][outside], exact_gradients["logits"][outside], absolute=1e-6)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("vocab", [1, 2, 7, 33, 257, 1000, 4099])
def test_kept_set_of_hard_rows(device, dtype, vocab, ties):
    logits = hard_rows(vocab, dtype, device)
    for options in FILTERS + EXTREME_FILTERS:
        check_kept_set(logits, ties=ties, **options)


@pytest.mark.parametrize("vocab", VOCABULARIES)
def test_kept_set_at_real_vocabularies(device, dtype, vocab):
    logits = hard_rows(vocab, dtype, device)
    for index, options in enumerate(FILTERS):
        # The reference's sorts are slow on the CPU, so each filter gets a different two rows there.
        rows = logits if device == "cuda" else logits[(index + vocab) % 8 :: 8]
        check_kept_set(rows, ties=TIES[index % 3], **options)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize("options", LARGE_K_FILTERS)
def test_a_large_top_k(device, dtype, options, ties):
    logits = hard_rows(20011, dtype, device)[: None if device == "cuda" else 2]
    check_kept_set(logits, ties=ties, **options)
    check_with_gradient(logits[:1], likely_targets(logits[:1]), ties=ties, **options)


@pytest.mark.parametrize("ties", TIES)
@pytest.mark.parametrize(
    "options", [{"top_k": 50}, {"top_k": 50, "top_p": 0.95}, {"top_k": 700}, {"top_k": 7000}]
)
def test_a_mask_that_allows_about_k_tokens_or_fewer(device, dtype, options, ties):
    vocab = 20011 if device == "cuda" else 7500
    masks = torch.tensor([-math.inf, torch.finfo(dtype).min, -1e4, -30.0], device=device).view(4, 1, 1)
    shares = torch.tensor([0.4, 1.0], device=device).view(2, 1) * options["top_k"] / vocab
    allowed = uniform(4, 2, vocab, device=device) < shares
    logits = normal(4, 2, vocab, device=device, std=3).where(allowed, masks).flatten(0, 1).to(dtype)
    check_kept_set(logits, ties=ties, **options)
    check_with_gradient(logits, logits.argmax(-1), ties=ties, **options)


@pytest.mark.parametrize("ties", TIES)
def test_one_logit_differs_from_all_others(device, dtype, ties):
    """Such a row must not pass for a constant one, wherever that logit lies in a vector or beside them."""
    columns = torch.tensor([0, 1, 2, 9000, 9001, 9002, 20001, 20002], device=device)
    logits = torch.ones(8, 20003, device=device, dtype=dtype).scatter(-1, columns[:, None], 0)
    check_kept_set(logits, top_k=50, ties=ties)
    assert (moesaic.log_probs(logits, columns, top_k=50, ties=ties) == -math.inf).all()


@pytest.mark.parametrize("vocab", [1, 13, 4099, 32000, 50257, 262144, 2**21])
def test_no_filter_has_the_same_bits_as_numbers_and_as_tensors(device, dtype, vocab):
    """On the GPU the numbers select a kernel of its own, whose blocks and memory depend on the length."""
    logits = hard_rows(vocab if device == "cuda" else min(vocab, 5000), dtype, device)
    targets = likely_targets(logits)
    for name in ("log_probs", "log_probs_and_entropy"):
        arguments = {"logits": logits, "targets": targets, "temperature": 0.7}
        as_tensors = arguments | {"top_k": torch.zeros_like(targets)}
        assert_same_bits(
            *(evaluate(getattr(moesaic, name), each, ["logits"]) for each in (arguments, as_tensors))
        )


@pytest.mark.parametrize("options", [*FILTERS, *EXTREME_FILTERS, {"top_k": 50, "entropy": "full"}])
def test_the_cpu_gives_the_same_bits_whether_or_not_it_counts_values(options):
    """Long bf16 rows go through a histogram. Their fp32 copies are summed and listed logit by logit."""
    logits = hard_rows(70001, torch.bfloat16, "cpu")
    targets = likely_targets(logits)
    assert_same_bits(
        *(moesaic.log_probs_and_entropy(each, targets, **options) for each in (logits, logits.float()))
    )


def test_the_cpu_finds_a_top_p_edge_among_masses_that_round_up():
    """Each logit of -29 has 0.56 units of mass, rounded to 1, so an estimate of the edge misses it."""
    vocab = 70001
    logits = torch.full((2, vocab), -29.0).index_fill(1, torch.tensor(0), 0.0)
    targets = torch.tensor([vocab - 1, 1])
    top_p = 1 - 0.75 * vocab * 2.0**-41
    counted, listed = (moesaic.log_probs(each, targets, top_p=top_p) for each in (logits.bfloat16(), logits))
    assert listed.isfinite().tolist() == [True, False]
    assert_same_bits(listed, counted)


@pytest.mark.parametrize("order", ["top_k_first", "joint"])
@pytest.mark.parametrize("ties", TIES)
def test_kept_set_with_options_for_each_token(device, dtype, ties, order):
    logits = hard_rows(1500, dtype, device).repeat(12, 1)

    def drawn(*choices, dtype):
        return torch.tensor(choices, dtype=dtype)[torch.randint(len(choices), (len(logits),))].to(device)

    for integer, real in [(torch.int32, torch.float32), (torch.int64, torch.float64)]:
        check_kept_set(
            logits,
            top_k=drawn(0, -1, 1, 5, 64, 65, 900, 2000, dtype=integer),
            top_p=drawn(1.0, 1.0, 0.0, 0.3, 0.9, 0.999, dtype=real),
            min_p=drawn(0.0, 0.0, 0.01, 0.4, dtype=real),
            temperature=drawn(0.0, 0.5, 1.0, 2.0, dtype=real),
            ties=ties,
            order=order,
        )


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("vocab", [32000, 50257, 151936])
def test_a_row_has_the_same_bits_among_few_and_many(device, dtype, vocab, options):
    """On the GPU few rows are split over 2, 4 or 8 blocks each, by their length."""
    vocab, copies = (vocab, 40) if device == "cuda" else (vocab // 16, 4)
    logits = hard_rows(vocab, dtype, device)
    targets = likely_targets(logits)
    many = moesaic.log_probs_and_entropy(logits.expand(copies, -1, -1), targets.expand(copies, -1), **options)
    assert_same_bits(moesaic.log_probs_and_entropy(logits, targets, **options), [part[-1] for part in many])
    for row in (0, 1, 9):
        alone = moesaic.log_probs_and_entropy(logits[row], targets[row], **options)
        assert_same_bits(alone, [part[0, row] for part in many])
    assert_same_bits(moesaic.log_probs(logits, targets, **options), many[0][0])


@pytest.mark.parametrize("options", [*FILTERS, {"temperature": 0.0}])
@pytest.mark.parametrize("ties", TIES)
def test_entropy_and_gradients(device, dtype, ties, options):
    logits = normal(2, 6, 1003, device=device, dtype=dtype, std=3)
    logits[0, 0], logits[0, 1, ::2] = logits[0, 0].round(), -math.inf
    logits[0, 2] -= 100
    targets, options = likely_targets(logits), options | {"ties": ties}
    check_with_gradient(logits, targets, "log_probs", **options)
    check_with_gradient(logits, targets, **options)
    check_with_gradient(logits, targets, entropy="full", **options)
    check_with_gradient(logits, targets, keep_target=True, **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9}, {"top_p": 0.5, "temperature": 0.7}])
@pytest.mark.parametrize(("rows", "vocab"), [(2, 50257), (2, 151936), (700, 300)])
def test_gradients_of_long_rows_and_many_rows(device, dtype, rows, vocab, options):
    logits = normal(rows, vocab, device=device, dtype=dtype, std=3)
    check_with_gradient(logits, likely_targets(logits), **options)


def test_gradients_with_options_for_each_token(device, dtype):
    logits = normal(3, 5, 600, device=device, dtype=dtype, std=2)
    check_with_gradient(
        logits,
        likely_targets(logits).int(),
        top_k=integers(0, 200, 3, 5, device=device),
        top_p=uniform(3, 5, device=device, low=0.5, high=1.1),
        min_p=uniform(3, 5, device=device, high=0.02),
        temperature=integers(0, 4, 3, 5, device=device) / 2,
    )


def test_gradient_of_the_entropy_alone(device):
    logits = normal(4, 300, device=device, std=2)
    arguments = {"logits": logits, "targets": logits.argmin(-1), "top_k": 20}
    actual, exact = (
        evaluate(lambda m=module, **given: m.log_probs_and_entropy(**given)[1], inputs, ["logits"])[1][
            "logits"
        ]
        for module, inputs in [(moesaic, arguments), (reference, in_float64(arguments))]
    )
    assert_near(actual, exact, absolute=2e-6)


@pytest.mark.parametrize("keep_target", [False, True])
@pytest.mark.parametrize("entropy", ["filtered", "full"])
@pytest.mark.parametrize("count", [1, 20, 700])
def test_replay_of_a_kept_set(device, dtype, count, entropy, keep_target):
    logits = normal(12, 2001, device=device, dtype=dtype, std=2)
    kept = distinct_ids(12, count, 2000, device=device, dropped=0.3)
    kept[:, 0], logits[::3, 2000] = 2000, 5.0
    logits[1, 1999], kept[1] = (
        300.0,
        kept[1].where(kept[1] != 1999, -1),
    )  # The best token, far outside the set.
    targets = torch.where(torch.arange(12, device=device) % 4 == 0, 7, kept.amax(-1))
    options = {"temperature": 0.8, "entropy": entropy, "keep_target": keep_target}
    check_with_gradient(logits, targets, kept=kept, **options)
    check_with_gradient(logits, targets, kept=kept.long(), top_k=1, top_p=0.1, **options)


def test_keep_target_far_below_the_set(device, dtype):
    logits = torch.tensor([[300.0, 299, 0, -300]], device=device, dtype=dtype)
    check_with_gradient(logits, torch.tensor([3], device=device), top_k=2, keep_target=True)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.9}, {"keep_target": True, "top_k": 5}])
def test_a_target_at_minus_infinity_is_outside_the_set(device, options):
    logits = normal(2, 40, device=device)
    logits[:, 3] = -math.inf
    check_with_gradient(logits, torch.tensor([3, 3], device=device), **options)


@pytest.mark.parametrize("options", [{}, {"top_k": 50}, {"top_p": 0.9}])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_rows_and_padding_columns_are_not_read(device, dtype, ignore_index, options):
    logits = normal(6, 1024, device=device, dtype=dtype, std=2)
    targets = likely_targets(logits[:, :1001])
    targets[::2], logits[::2], logits[:, 1001:], logits[:, 1010:] = ignore_index, math.nan, math.nan, math.inf
    check_with_gradient(logits, targets, ignore_index=ignore_index, vocab_size=1001, **options)


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("vocab", [9, 40001])
def test_faulty_rows_give_nan(device, dtype, vocab, options):
    logits = normal(5, vocab, device=device, dtype=dtype)
    logits[0, -1], logits[1, 4], logits[2, 5], logits[3] = math.nan, -math.nan, math.inf, -math.inf
    for part in moesaic.log_probs_and_entropy(
        logits, torch.zeros(5, dtype=torch.long, device=device), **options
    ):
        assert part.isnan().tolist() == [True] * 4 + [False]


BAD_VALUES = [
    {"targets": [1, 10]},
    {"targets": [1, -1]},
    {"targets": [1, 2**32]},
    {"temperature": [1.0, -1.0]},
    {"temperature": [1.0, math.nan]},
    {"top_p": [0.9, -0.1]},
    {"top_p": [0.9, math.nan]},
    {"min_p": [0.0, -0.1]},
    {"min_p": [0.0, math.nan]},
    {"kept": [[1, 2], [1, 10]]},
    {"kept": [[1, 2, -1], [1, 1, 1]]},
    {"kept": [[1, 2, 3], [3, 1, 3]]},
]


def call_with_bad_second_token(bad, device):
    arguments = {
        name: torch.tensor(values, device=device) for name, values in ({"targets": [1, 1]} | bad).items()
    }
    return moesaic.log_probs(normal(2, 12, device=device), vocab_size=10, **arguments)


@cpu_only
@pytest.mark.parametrize("bad", BAD_VALUES)
def test_a_bad_value_raises(device, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        call_with_bad_second_token(bad, device)


@gpu_only
@pytest.mark.parametrize("bad", BAD_VALUES)
def test_a_bad_value_gives_nan(device, bad):
    assert call_with_bad_second_token(bad, device).isnan().tolist() == [False, True]


@pytest.mark.parametrize("options", [{}, {"top_k": 50, "top_p": 0.9}])
def test_backward_saves_a_few_numbers_a_token(device, options):
    logits, saved = normal(8, 4000, device=device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        moesaic.log_probs_and_entropy(logits, logits.argmax(-1), **options)
    assert 0 < sum(x.nbytes for x in saved if x.data_ptr() != logits.data_ptr()) <= 8 * 128


def score(logits, target, device, **options):
    return moesaic.log_probs(
        torch.tensor(logits, device=device), torch.tensor(target, device=device), **options
    )


def test_top_p_normalises_over_the_kept_set(device):
    logits = [math.log(probability) for probability in (0.5, 0.3, 0.15, 0.05)]
    assert_near(score(logits, 0, device, top_p=0.7), -0.4700, absolute=1e-4)


def test_the_joint_order_measures_top_p_on_the_whole_row(device):
    logits = [math.log(probability) for probability in (0.45, 0.25, 0.2, 0.1)]
    assert score(logits, 1, device, top_k=2, top_p=0.6) == -math.inf
    assert_near(score(logits, 1, device, top_k=2, top_p=0.6, order="joint"), -1.0296, absolute=1e-4)


def test_a_dropped_target_has_zero_gradient(device):
    logits = torch.tensor([3.0, 2, 1], device=device, requires_grad=True)
    log_prob = moesaic.log_probs(logits, torch.tensor(2, device=device), top_k=2)
    log_prob.backward()
    assert log_prob.item() == -math.inf
    assert logits.grad.tolist() == [0, 0, 0]
    assert_near(score([3.0, 2, 1], 2, device, top_k=2, keep_target=True), -2.4076, absolute=1e-4)


@pytest.mark.parametrize(("ties", "expected"), [("highest", -0.7437), ("lowest", -0.3133), ("all", -0.7437)])
def test_ties_at_the_top_k_edge(device, ties, expected):
    assert_near(score([2.0, 1, 1, 1, 0], 0, device, top_k=2, ties=ties), expected, absolute=1e-4)


@pytest.mark.parametrize(
    ("ties", "probabilities"),
    [("highest", [0, 0, 0.5, 0.5]), ("lowest", [0.5, 0.5, 0, 0]), ("all", [0.25] * 4)],
)
def test_ties_at_the_top_p_edge(device, ties, probabilities):
    log_probs = score([[0.0] * 4] * 4, [0, 1, 2, 3], device, top_p=0.5, ties=ties)
    assert_near(log_probs, torch.tensor(probabilities, dtype=torch.float64).log(), absolute=1e-6)
