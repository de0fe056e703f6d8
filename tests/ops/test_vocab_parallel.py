"""A vocabulary split over real process groups gives the bits of the unsplit call."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from support.calls import evaluate
from support.compare import assert_near, assert_same_bits
from support.inputs import distinct_ids, integers, normal, uniform
from support.logits import hard_rows

import moesaic
from moesaic import compat

pytestmark = pytest.mark.slow

VOCAB = 2400
# Small and large k take different exchanges, as does top-p without k.
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 64, "top_p": 0.8, "min_p": 0.01},
    {"top_k": 65},
    {"top_k": 900, "top_p": 0.95, "temperature": 0.7},
    {"top_p": 0.9},
    {"top_k": 50, "top_p": 0.7, "order": "joint"},
    {"top_k": 900, "top_p": 0.7, "order": "joint"},
    {"min_p": 0.1},
    {"temperature": 0.0},
]


def even_edges(group, vocab=VOCAB):
    return [vocab // group.size() * rank for rank in range(group.size() + 1)]


def uneven_edges(group):
    """The first shard is narrower than a small k."""
    return [*[0, 3, 1504, 1601][: group.size()], VOCAB]


def check_shard(group, logits, targets, edges=None, name="log_probs_and_entropy", **options):
    """Splits at `edges`, or evenly with no `vocab_start`."""
    start, stop = (edges or even_edges(group, logits.shape[-1]))[group.rank() : group.rank() + 2]
    placement = {"vocab_start": start, "vocab_size": options.get("vocab_size", edges[-1])} if edges else {}
    whole = {"logits": logits, "targets": targets, **options}
    shard = whole | {"logits": logits[..., start:stop], "group": group, **placement}
    outputs, gradients = evaluate(getattr(moesaic, name), shard, ["logits"])
    expected, whole_gradients = evaluate(getattr(moesaic, name), whole, ["logits"])
    label = f"{logits.dtype}, edges {edges}, {options}"
    assert_same_bits(outputs, expected, f"outputs with {label}")
    assert_same_bits(
        gradients["logits"], whole_gradients["logits"][..., start:stop], f"gradient with {label}"
    )


def ranked_targets(logits):
    ranks = integers(0, 70, len(logits), 1, device=logits.device)
    return logits.topk(70).indices.gather(-1, ranks).squeeze(-1)


def check_filters(group, device, dtype):
    logits = hard_rows(VOCAB, dtype, device)
    targets = ranked_targets(logits)
    for options, ties in itertools.product(FILTERS, ["highest", "lowest", "all"]):
        check_shard(group, logits, targets, name="log_probs", ties=ties, **options)
        check_shard(group, logits, targets, uneven_edges(group), ties=ties, **options)


def check_other_options(group, device, dtype):
    logits = normal(9, VOCAB, device=device, dtype=dtype, std=3)
    targets = ranked_targets(logits[:, :1550])
    targets[2], logits[3, 5], logits[4, :2000], logits[5] = -100, math.nan, -math.inf, -math.inf
    per_token = {
        "top_k": integers(0, 120, 9, device=device),
        "top_p": uniform(9, device=device, low=0.4, high=1.1),
        "min_p": uniform(9, device=device, high=0.01),
        "temperature": integers(0, 4, 9, device=device) / 2,
    }
    kept = distinct_ids(9, 40, 1550, device=device, dropped=0.2)
    for options in (
        {},
        {"top_k": 10},
        {"top_p": 0.6},
        per_token,
        per_token | {"order": "joint"},
        {"kept": kept},
    ):
        check_shard(group, logits, targets, keep_target=True, **options)
        check_shard(group, logits, targets, uneven_edges(group), entropy="full", **options)
        check_shard(group, logits, targets, vocab_size=1550, **options)  # Some shards are all padding.


def check_token_counts(group, device):
    for tokens, vocab in [(0, 120), (1, 151932), (9001, 120)]:
        logits = normal(tokens, vocab, device=device, dtype=torch.bfloat16, std=2)
        for options in ({}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.9}):
            check_shard(group, logits, ranked_targets(logits), **options)


def check_ties_at_the_top_p_edge(group, device):
    start, stop = [*range(group.size()), 4][group.rank() : group.rank() + 2]
    shard, targets = torch.zeros(4, stop - start, device=device), torch.arange(4, device=device)
    log_probs = moesaic.log_probs(shard, targets, top_p=0.5, group=group, vocab_start=start, vocab_size=4)
    assert_near(log_probs, [-math.inf, -math.inf, -0.6931, -0.6931], absolute=1e-4)


def check_bad_values(group, device):
    """After each fault a good call still works, which shows that no rank left a collective behind."""
    shard, good = normal(2, 100, device=device), torch.tensor([1, 2], device=device)
    vocab = 100 * group.size()
    faults = [
        ("targets", {"targets": torch.tensor([1, vocab], device=device)}),
        ("temperature", {"temperature": torch.tensor([1.0, -1.0], device=device)}),
        ("vocab_s", {"vocab_start": 100 * group.rank() + (group.rank() == 0), "vocab_size": vocab}),
    ]
    for (name, fault), options in itertools.product(faults, [{}, {"top_k": 5}, {"top_p": 0.9}]):
        arguments = {"logits": shard, "targets": good, "group": group, **options}
        if device == "cpu":
            with pytest.raises(ValueError, match=name):
                moesaic.log_probs(**arguments | fault)
        else:
            assert moesaic.log_probs(**arguments | fault)[1].isnan(), f"{name} with {options}"
        with pytest.raises(ValueError, match="min_p"):
            moesaic.log_probs(**arguments, min_p=-1.0)
        assert not moesaic.log_probs(**arguments).isnan().any()


def check_ranks_that_disagree(group, device):
    shard, first = normal(2, 100, device=device), group.rank() == 0

    def per_token(*values):
        return torch.tensor(values, device=device)

    disagreements = [
        {"targets": per_token(1, 2 if first else 103)},
        {"temperature": 1.0 if first else 0.02},
        {"temperature": per_token(1.0, 1.0 if first else 0.02)},
        {"min_p": per_token(0.01, 0.01 if first else 0.2)},
        {"ties": "highest" if first else "lowest"},
        {"keep_target": first},
    ]
    cases = [*itertools.product(disagreements, [{}, {"top_k": 5}, {"top_p": 0.99}])]
    cases += [
        ({"kept": per_token([1, 2], [2, 3 if first else 4])}, {}),
        ({"top_p": 0.9 if first else 0.8}, {}),
    ]
    for fault, options in cases:
        arguments = {"logits": shard, "targets": per_token(1, 2), "group": group, **options}
        if device == "cpu":
            with pytest.raises(ValueError, match="all ranks"):
                moesaic.log_probs(**arguments | fault)
        else:
            assert moesaic.log_probs(**arguments | fault)[1].isnan(), f"{fault} with {options}"
        assert not moesaic.log_probs(**arguments).isnan().any()


def check_an_unregistered_group(group, device):
    """As vLLM builds its groups: torch.distributed does not know it, and it has no name."""
    store = dist.PrefixStore(f"unregistered {group.size()}", dist.distributed_c10d._get_default_store())
    own = dist.ProcessGroup(store, group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    own._set_default_backend(gloo)
    own._register_backend(
        torch.device(device), gloo, dist.ProcessGroupGloo(store, group.rank(), group.size())
    )
    logits = normal(5, VOCAB, device=device)
    for options in FILTERS:
        check_shard(own, logits, ranked_targets(logits), **options)
    losses = (
        evaluate(moesaic.z_loss, {"logits": logits, "group": each}, ["logits"]) for each in (own, group)
    )
    assert_same_bits(*losses)


def check_compat(group, device):
    logits = normal(1, 5, VOCAB, device=device, dtype=torch.bfloat16, std=3)
    targets, (start, stop) = logits.argmax(-1), even_edges(group)[group.rank() : group.rank() + 2]
    tp_group = None if group is dist.group.WORLD else group
    for chunk_size in (1, 3, 100):
        result = compat.vocab_parallel_log_probs(
            logits[..., start:stop], targets, tp_group, 50, 0.9, chunk_size
        )
        assert_same_bits(result, moesaic.log_probs(logits, targets, top_k=50, top_p=0.9))


def check_no_wait_for_the_device(group, device):
    logits = normal(5, VOCAB, device=device, dtype=torch.bfloat16)
    arguments = {"logits": logits, "targets": logits.argmax(-1), "group": group}
    torch.cuda.set_sync_debug_mode("error")
    results = [evaluate(moesaic.log_probs, arguments | options, ["logits"]) for options in FILTERS]
    torch.cuda.set_sync_debug_mode("default")
    assert not any(log_probs.isnan().any() for (log_probs,), _ in results)


@pytest.mark.parametrize("ranks", ["cuda-nccl-1"], indirect=True)
def test_the_stages_do_not_wait_for_the_device(ranks):
    ranks.run(check_no_wait_for_the_device)


def test_every_filter_and_tie_rule(ranks, dtype):
    ranks.run(check_filters, dtype)


def test_every_other_option(ranks):
    for dtype in (torch.bfloat16, torch.float32):
        ranks.run(check_other_options, dtype)


def test_token_counts_known_ties_and_compat(ranks):
    for check in (check_token_counts, check_ties_at_the_top_p_edge, check_compat):
        ranks.run(check)


def test_a_bad_value_strands_no_rank(ranks):
    ranks.run(check_bad_values)


@pytest.mark.parametrize("ranks", ["cpu-gloo-2", "cpu-gloo-3", "cuda-gloo-2"], indirect=True)
def test_ranks_that_disagree_are_loud(ranks):
    ranks.run(check_ranks_that_disagree)


@pytest.mark.parametrize("ranks", ["cpu-gloo-2", "cuda-gloo-2"], indirect=True)
def test_an_unregistered_group_works(ranks):
    ranks.run(check_an_unregistered_group)
