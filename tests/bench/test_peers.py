"""What surrounds the peers' kernels, which need a GPU and their own packages."""

import functools
import types

import pytest
import torch

import moesaic
from moesaic.bench import runner
from moesaic.bench.agreement import Mismatch
from moesaic.bench.case import Case
from moesaic.bench.families._layers import Fp8Layer, Layer, Training
from moesaic.bench.families.log_probs import LogProbs
from moesaic.bench.families.mhc import Post, PostCollapse
from moesaic.bench.families.routing import PlanDispatch
from moesaic.bench.families.sampling import Sample
from moesaic.bench.peers import PEERS, composed, flashinfer, quack, tile_kernels, torch_topk
from moesaic.bench.peers.peer import Form, Peer
from moesaic.bench.results import Run
from moesaic.bench.workload import Backward


def check(form, workload):
    inputs = workload.inputs()
    form.require_agreement(workload, inputs, form.bind(inputs))


def test_every_form_names_an_operation_and_differs_from_its_siblings():
    for peer in PEERS:
        assert len({(form.op, form.name) for form in peer.forms}) == len(peer.forms)
        for op in (*(form.op for form in peer.forms), *peer.differentiable):
            assert op in moesaic.__all__


def test_the_fastest_right_form_counts_and_a_wrong_one_is_reported(monkeypatch):
    def post(repeats, factor, **inputs):
        return lambda: [moesaic.mhc_post(**inputs) * factor for _ in range(repeats)][-1]

    ways = {"slow": (20, 1), "fast": (1, 1), "wrong": (1, 2)}
    forms = tuple(Form("mhc_post", functools.partial(post, *way), name) for name, way in ways.items())
    monkeypatch.setattr(runner, "PEERS", [Peer("Other", "torch", forms, device_type="cpu")])
    run = Run("", "", 1.0, {"Other": "1"})
    [result] = runner.measure_all(run, [Case(Post(4, 256))], torch.device("cpu"), "none")
    assert set(result.forms) == {"Other (slow)", "Other (fast)"}
    assert result.peers == {"Other": min(result.forms.values())}
    assert list(result.contender_errors) == ["Other (wrong)"]


def test_losses_are_compared_with_their_sign_changed():
    def losses(logits, targets, **_):
        return lambda: torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")

    check(Form("log_probs", losses, negated=True), LogProbs(8, 1000))
    with pytest.raises(Mismatch):
        check(Form("log_probs", losses), LogProbs(8, 1000))


@pytest.mark.parametrize("rows", ["", "masked", "max 300"])
@pytest.mark.parametrize("top_p", [1.0, 0.95])
def test_top_k_first_gives_our_log_probs(top_p, rows):
    torch.manual_seed(0)
    check(torch_topk.PEER.forms[0], LogProbs(64, 8000, top_k=50, top_p=top_p, rows=rows))


def test_a_plan_may_order_the_rows_of_an_expert_differently():
    def backwards(ids, num_experts):
        counts, offsets, slots, picks = moesaic.plan_dispatch(ids.flatten().flip(0).view_as(ids), num_experts)
        return lambda: (counts, offsets[:-1], slots.flatten().flip(0).view_as(ids), ids.numel() - 1 - picks)

    check(Form("plan_dispatch", backwards), PlanDispatch(64, 256))


class CollapseInPlace(torch.autograd.Function):
    """Adds the residual's gradient to the one left on its storage, as TileKernels does."""

    @staticmethod
    def forward(context, residual, pre):
        context.save_for_backward(residual, pre)
        return (pre * residual).sum(-2).to(residual.dtype)

    @staticmethod
    def backward(context, gradient):
        residual, pre = context.saved_tensors
        residual.untyped_storage().grad_from_mhc_post.add_(pre * gradient[:, None])
        return None, (residual.float() * gradient[:, None]).sum(-1, keepdim=True)


def test_a_peer_may_accumulate_into_the_gradient_of_the_residual(monkeypatch):
    ops = types.SimpleNamespace(mhc_post=moesaic.mhc_post, mhc_pre_apply_mix=CollapseInPlace.apply)
    monkeypatch.setattr(tile_kernels, "_ops", lambda: ops)
    workload = Backward(PostCollapse(8, 256, norm=True))
    [form] = tile_kernels.PEER.forms_of(workload)
    check(form, workload)


def test_a_backward_pass_has_no_peers_where_its_forward_pass_has_none():
    assert not list(tile_kernels.PEER.forms_of(Backward(Post(8, 256, dtype=torch.float16))))


@pytest.mark.parametrize("workload", [Layer(40, 128, 32, 16), Training(Layer(40, 128, 32, 16))])
def test_a_peers_experts_follow_our_router(workload):
    [form] = composed.PEER.forms_of(workload)
    check(form, workload)


def test_a_peer_without_fp8_is_left_out_of_those_cases():
    layer = Fp8Layer(4, 128, 128, 16)
    for workload in (layer, Training(layer)):
        [form] = composed.PEER.forms_of(workload)
        assert form.bind(workload.inputs()) is None


def test_a_sampler_with_its_own_random_numbers_must_draw_from_our_distribution():
    def sampler(draw):
        return flashinfer.Draw("sample", lambda uniform, **inputs: functools.partial(draw, **inputs))

    torch.manual_seed(0)
    workload = Sample(256, 8000, top_k=50, top_p=0.95)
    check(sampler(lambda logits, **filters: moesaic.sample(logits, **filters)[0]), workload)
    with pytest.raises(Mismatch, match="outside"):
        check(sampler(lambda logits, **_: logits.argmin(-1)), workload)
    with pytest.raises(Mismatch, match="log-prob"):
        check(sampler(lambda logits, **_: logits.argmax(-1)), workload)


def test_quacks_cluster_is_halved_only_where_a_block_would_be_empty():
    assert quack._leaves_a_block_empty(2 * 151936, blocks=16)
    assert not quack._leaves_a_block_empty(2 * 151936, blocks=8)
    assert not quack._leaves_a_block_empty(2 * 262144, blocks=16)
