"""`sample`."""

import math

import pytest
import torch
from support.calls import capture, cpu_only, evaluate, gpu_only
from support.compare import assert_near, assert_same_bits
from support.inputs import normal, uniform
from support.logits import gpt2_logits, hard_rows, kept_bounds, rows_of

import moesaic
from moesaic import reference

FILTERS = [
    {},
    {"temperature": 0.6},
    {"temperature": 0.0},
    {"top_k": 7},
    {"top_k": 7, "ties": "lowest"},
    {"top_p": 0.9},
    {"top_p": 0.5, "ties": "lowest"},
    {"top_p": 0.9, "ties": "all"},
    {"min_p": 0.05},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.001, "temperature": 1.3},
    {"top_k": 40, "top_p": 0.95, "ties": "lowest"},
    {"top_k": 50, "top_p": 0.6, "order": "joint"},
]


def evenly_spaced(count, device):
    return (torch.arange(count, device=device, dtype=torch.float64) + 0.5) / count


def members(kept, vocab):
    return kept.new_zeros(len(kept), vocab + 1, dtype=torch.bool).scatter(-1, kept.long(), True)[:, :vocab]


def sampled_set(logits, options):
    """Which tokens the sampler keeps, once that is shown to be the float64 set, up to its edge."""
    vocab = logits.shape[-1]
    kept = moesaic.sample(logits, max_kept=vocab, **options)[2]
    own = members(kept.where(kept >= 0, vocab), vocab)
    narrow, wide = kept_bounds(rows_of(logits, **options), **options)
    assert (
        not (own & ~(wide & (logits > -math.inf))).any() and not (narrow & (logits > -math.inf) & ~own).any()
    )
    return own


def check_proportions(logits, options, draws):
    """Each run of ids is drawn within one time of its float64 share, so each single token within two."""
    probabilities = rows_of(logits, **options).log_softmax(sampled_set(logits, options)).exp()
    for row, expected in zip(logits, probabilities, strict=True):
        repeated = row.expand(draws, -1)
        tokens, log_probs = moesaic.sample(repeated, uniform=evenly_spaced(draws, row.device), **options)
        assert (expected[tokens] > 0).all()
        assert (tokens.bincount(minlength=len(row)) - draws * expected).cumsum(0).abs().max() <= 0.501
        assert_same_bits(log_probs, moesaic.log_probs(repeated, tokens, **options))


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize(("vocab", "draws"), [(5, 1000), (1100, 500), (9001, 60)])
def test_tokens_are_drawn_in_proportion_on_hard_rows(device, dtype, options, vocab, draws):
    check_proportions(hard_rows(vocab, dtype, device), options, draws)


@gpu_only
@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[4], FILTERS[5], FILTERS[9]])
@pytest.mark.parametrize(("vocab", "draws"), [(151936, 7), (50257, 200), (2**21, 2)])
def test_tokens_are_drawn_in_proportion_at_real_vocabularies(device, dtype, options, vocab, draws):
    check_proportions(hard_rows(vocab, dtype, device)[:: 1 + vocab // 2**19], options, draws)


@gpu_only
@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("max_kept", [None, 300])
def test_a_row_has_the_same_results_among_few_and_many(device, dtype, options, max_kept):
    """A cluster of 8, 4 or 2 blocks shares each of few rows. The odd length gives a row every alignment."""
    logits = hard_rows(70001, dtype, device).repeat(13, 1)
    uniforms = uniform(len(logits), device=device)
    whole = moesaic.sample(logits, uniform=uniforms, max_kept=max_kept, **options)
    for rows in (slice(0, 11), slice(11, 22), slice(3, 25), slice(5, 65), slice(7, 107)):
        part = moesaic.sample(logits[rows].clone(), uniform=uniforms[rows], max_kept=max_kept, **options)
        assert_same_bits(part, [each[rows] for each in whole])


@gpu_only
@pytest.mark.parametrize("vocab", [1, 7, 9, 15, 263, 2055, 8201, 32001, 151937, 300001])
@pytest.mark.parametrize("rows", [9, 27, 66, 440])
def test_no_filter_has_the_results_of_the_kernels_that_filter(device, dtype, vocab, rows):
    """A temperature for each row could be a filter. The odd lengths give a row every alignment."""
    logits = hard_rows(vocab, dtype, device).repeat(20, 1)[:rows]
    temperatures = torch.full((rows,), 0.75, device=device)
    for uniforms in (
        uniform(rows, device=device),
        *torch.tensor([[0.0], [1.0]], device=device).expand(2, rows),
    ):
        assert_same_bits(
            moesaic.sample(logits, uniform=uniforms, temperature=0.75),
            moesaic.sample(logits, uniform=uniforms, temperature=temperatures),
        )


@pytest.mark.parametrize("vocab", [3, 23, 271, 4099])
def test_equal_logits_give_each_token_its_own_run_of_uniforms(device, dtype, vocab):
    logits = torch.zeros(vocab + 1, device=device, dtype=dtype)[1:].expand(vocab, -1)
    assert moesaic.sample(logits, uniform=evenly_spaced(vocab, device))[0].tolist() == list(range(vocab))


@pytest.mark.slow
@pytest.mark.parametrize("options", [FILTERS[0], FILTERS[5], FILTERS[9]])
def test_tokens_are_drawn_in_proportion_on_gpt2(device, dtype, options):
    check_proportions(gpt2_logits()[:6].to(device, dtype), options, 500)


@pytest.mark.parametrize("options", FILTERS)
def test_the_set_is_exactly_that_of_log_probs(device, dtype, options):
    logits = hard_rows(150, dtype, device)
    every_token = torch.arange(150, device=device).expand(len(logits), -1)
    scores = moesaic.log_probs(logits[:, None].expand(-1, 150, -1), every_token, **options)
    own = sampled_set(logits, options)
    # A kept token is scored -inf too if its distance from the best overflows.
    overflows = (logits.float() - logits.float().amax(-1, keepdim=True)) / (options.get("temperature") or 1)
    assert torch.equal(own & overflows.isfinite(), scores.isfinite() & overflows.isfinite())


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("max_kept", [1, 20, 400])
def test_a_cut_set_is_the_best_of_the_whole_and_replays(device, dtype, options, max_kept):
    logits = hard_rows(9001, dtype, device)
    given = options | {"uniform": uniform(len(logits), device=device)}
    tokens, log_probs, kept = moesaic.sample(logits, max_kept=max_kept, **given)
    best = reference.sample(logits.double(), max_kept=max_kept, ties=options.get("ties", "highest"))[2]
    own, whole = members(kept.where(kept >= 0, 9001), 9001), sampled_set(logits, options)
    assert torch.equal(own, whole & members(best.where(best >= 0, 9001), 9001))
    assert own.gather(-1, tokens[:, None]).all() and torch.equal((kept >= 0).sum(-1), own.sum(-1))
    temperature = options.get("temperature")
    assert_same_bits(log_probs, moesaic.log_probs(logits, tokens, kept=kept, temperature=temperature))
    uncut = whole.sum(-1) <= max_kept
    assert_same_bits(
        [each[uncut] for each in moesaic.sample(logits, **given)], [tokens[uncut], log_probs[uncut]]
    )


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize("max_kept", [None, 9])
def test_the_gradient_is_that_of_log_probs(device, dtype, options, max_kept):
    logits = (normal(12, 300, device=device) * 4).round().div(2).to(dtype)
    given = options | {"logits": logits, "uniform": uniform(12, device=device), "max_kept": max_kept}
    (tokens, _, *kept), gradient = evaluate(moesaic.sample, given, ["logits"])
    scored = options | {"logits": logits, "targets": tokens, "kept": kept[0] if kept else None}
    assert_same_bits(gradient, evaluate(moesaic.log_probs, scored, ["logits"])[1])


@pytest.mark.parametrize("uniform_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_k": 4, "ties": "lowest"}, {"top_p": 0.99}])
def test_a_uniform_of_0_or_1_draws_a_token_of_the_set(device, dtype, uniform_dtype, options):
    logits = torch.tensor([-math.inf, -200, 1, 2, -200, -math.inf], device=device, dtype=dtype).expand(2, -1)
    ends = torch.tensor([0, 1], device=device, dtype=uniform_dtype)
    assert moesaic.sample(logits, uniform=ends, **options)[0].tolist() == [2, 3]


def test_1_counts_as_the_largest_value_below_it(device):
    logits = torch.tensor([0, -20.0], device=device)
    ones = (torch.ones((), device=device, dtype=each) for each in (torch.float32, torch.float64))
    assert [moesaic.sample(logits, uniform=one)[0].item() for one in ones] == [0, 1]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.0}, {"top_k": 1}, {"top_p": 0.8}])
def test_four_equal_logits_are_each_drawn_a_quarter_of_the_time(device, dtype, options):
    logits = torch.ones(400, 4, device=device, dtype=dtype)
    tokens, log_probs = moesaic.sample(logits, uniform=evenly_spaced(400, device), **options)
    assert tokens.bincount().tolist() == [100] * 4
    assert_near(log_probs, torch.full((400,), -math.log(4)), absolute=1e-6)


def test_padding_is_never_drawn(device):
    logits = torch.tensor([0, 0, 50, math.nan], device=device).expand(10, -1)
    tokens, _, kept = moesaic.sample(logits, uniform=evenly_spaced(10, device), vocab_size=2, max_kept=3)
    assert tokens.tolist() == [0] * 5 + [1] * 5 and kept[0].tolist() == [0, 1, -1]


@pytest.mark.parametrize("row", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]], ids=str)
def test_a_row_without_a_distribution_gives_minus_1_and_nan(device, dtype, row):
    logits = torch.tensor([row, [0, -math.inf]], device=device, dtype=dtype)
    (tokens, log_probs, kept), gradient = evaluate(
        moesaic.sample, {"logits": logits, "max_kept": 2}, ["logits"]
    )
    assert tokens.tolist() == [-1, 0] and kept.tolist() == [[-1, -1], [0, -1]]
    assert_same_bits(log_probs, torch.tensor([math.nan, 0]))
    assert gradient["logits"][0].isnan().all() and not gradient["logits"][1].any()
    assert_same_bits(evaluate(moesaic.sample, {"logits": logits}, ["logits"])[0], [tokens, log_probs])


@gpu_only
@pytest.mark.parametrize("bad", [-1e-9, 1 + 1e-9, math.nan])
def test_a_bad_uniform_gives_minus_1_and_nan(device, dtype, bad):
    logits, uniforms = (
        torch.zeros(2, 2, device=device, dtype=dtype),
        torch.tensor([0.7, bad], dtype=torch.float64),
    )
    tokens, log_probs, kept = moesaic.sample(logits, uniform=uniforms.to(device), max_kept=2)
    assert tokens.tolist() == [1, -1] and kept.tolist() == [[0, 1], [-1, -1]]
    assert log_probs.isnan().tolist() == [False, True]
    assert_same_bits(moesaic.sample(logits, uniform=uniforms.to(device)), [tokens, log_probs])


@cpu_only
@pytest.mark.parametrize("bad", [-1e-9, 1 + 1e-9, math.nan])
def test_a_bad_uniform_is_refused(device, bad):
    with pytest.raises(ValueError, match="uniform"):
        moesaic.sample(normal(2, 5, device=device), uniform=torch.tensor([0.5, bad], dtype=torch.float64))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_draws_come_from_pytorchs_generator(device, compiled):
    sample = (
        torch.compile(moesaic.sample, backend="aot_eager", fullgraph=True) if compiled else moesaic.sample
    )
    logits = torch.tensor([0.5, 0.3, 0.2], device=device).log().expand(20000, -1)
    torch.manual_seed(5)
    first, second = sample(logits)[0], sample(logits)[0]
    assert not torch.equal(first, second)
    assert (first.bincount() / 20000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.015)
    state_of = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    state = state_of()
    assert torch.equal(moesaic.sample(logits, generator=torch.Generator(device).manual_seed(5))[0], first)
    assert torch.equal(state_of(), state)


@gpu_only
def test_each_replay_of_a_graph_draws_afresh(device):
    logits = torch.zeros(4, 50000, device=device, dtype=torch.bfloat16)
    graph, (tokens, _) = capture(lambda: moesaic.sample(logits, top_p=0.9))
    drawn = set()
    for _ in range(3):
        graph.replay()
        drawn.add(tuple(tokens.tolist()))
    assert len(drawn) == 3
