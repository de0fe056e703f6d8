"""`moesaic.nn`."""

import pytest
import torch
from support.calls import cotangent, evaluate
from support.compare import assert_near, assert_same_bits
from torch.utils.checkpoint import checkpoint

import moesaic
from moesaic import reference
from moesaic.nn import HyperConnection, HyperHead, Router

GROUPED = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5}


def test_router_is_a_gate_and_route(device):
    router = Router(24, 16, 3, bias=True, **GROUPED, device=device)
    router.bias.normal_(std=0.1)
    x = torch.randn(2, 9, 24, device=device)
    weights, ids, logits = router(x)
    expected, expected_ids = reference.route(x @ router.weight.T, 3, bias=router.bias, **GROUPED)
    assert torch.equal(ids, expected_ids)
    torch.testing.assert_close((weights, logits), (expected, x @ router.weight.T))
    gradients = (torch.autograd.grad(w.square().sum(), router.weight) for w in (weights, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_router_counts_live_picks_in_training_only(device):
    router = Router(8, 4, 2, device=device)
    x, mask = torch.randn(50, 8, device=device), torch.arange(50, device=device) < 30
    ids = torch.cat([router(x, mask=mask)[1][:30], router(x)[1]])
    router.eval()(x)
    assert torch.equal(router.counts, ids.flatten().bincount(minlength=4))


def test_bias_updates_even_out_the_load(device):
    router = Router(16, 8, 2, score="sigmoid", bias=True, device=device)
    x = torch.randn(2000, 16, device=device) + 1
    spreads = []
    for _ in range(150):
        router(x)
        spreads.append(router.counts.max() - router.counts.min())
        router.update_bias(0.005)
    assert not router.counts.any()
    assert spreads[-1] < spreads[0] / 5


@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), torch.nn.Module.half])
def test_the_bias_survives_casts_of_a_parent(device, cast):
    router = Router(8, 4, 2, bias=True)
    bias = router.bias.normal_().clone()
    cast(torch.nn.Sequential(router).to(device))
    assert router.weight.element_size() == 2
    torch.testing.assert_close(router.bias, bias.to(device), rtol=0, atol=0)
    assert list(router.state_dict()) == ["weight", "bias"]


def test_the_bias_survives_a_cast_of_its_memory(device):
    """FSDP's `buffer_dtype` casts buffers like this."""
    router = Router(8, 4, 2, bias=True).to(device)
    expected = router.bias.normal_().clone()
    for use in (
        lambda: router(torch.randn(3, 8, device=device)),
        router.state_dict,
        lambda: router.update_bias(0.0),
    ):
        router.bias.data = router.bias.to(torch.bfloat16)
        use()
        assert_same_bits(router.bias, expected)


@pytest.mark.parametrize("assign", [False, True])
def test_a_narrow_checkpoint_gives_an_fp32_bias(device, assign):
    router = Router(8, 4, 2, bias=True, device=device)
    state = {name: torch.randn_like(value).bfloat16() for name, value in router.state_dict().items()}
    router.load_state_dict(state, assign=assign)
    assert_same_bits(router.bias, state["bias"].float())


@pytest.mark.parametrize("autocast", [False, True])
def test_the_gate_is_not_rounded(device, autocast):
    router = Router(2, 2, 1, device=device, dtype=torch.float32 if autocast else torch.bfloat16)
    router.weight.data.copy_(torch.tensor([[2, 0], [2, 2**-8]]))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        _, ids, logits = router(torch.ones(1, 2, device=device, dtype=torch.bfloat16))
    assert (ids.tolist(), logits.dtype, logits.tolist()) == ([[1]], torch.float32, [[2, 2 + 2**-8]])


def test_the_gate_and_its_gradients_in_every_dtype(device, dtype):
    router = Router(64, 16, 2, device=device, dtype=dtype)
    x = torch.randn(3, 9, 64, device=device, dtype=dtype, requires_grad=True)
    exact = [each.detach().double().requires_grad_() for each in (x, router.weight)]
    logits, expected = router(x)[2], exact[0] @ exact[1].T
    assert_near(logits, expected, absolute=1e-5)
    for each in (logits, expected):
        each.backward(cotangent(each))
    for actual, wide in zip((x, router.weight), exact, strict=True):
        assert_near(actual.grad, wide.grad, absolute=1e-5)


def test_the_gate_keeps_no_widened_copy_and_takes_no_other_dtype(device):
    x, saved = torch.randn(64, 32, device=device, dtype=torch.bfloat16, requires_grad=True), []
    for dtype in (torch.bfloat16, torch.float32):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            Router(32, 4, 2, device=device, dtype=dtype)(x)[2].sum().backward()
    assert {each.dtype for each in saved if each.shape == x.shape} == {torch.bfloat16}
    with pytest.raises(ValueError, match="float64"):
        Router(32, 4, 2, device=device, dtype=torch.float64)(x.double())


@pytest.mark.slow
def test_an_exported_router_has_the_gradient(device, dtype):
    router, x = (
        Router(8, 4, 2, bias=True, device=device, dtype=dtype),
        torch.randn(5, 8, device=device, dtype=dtype),
    )
    program = torch.export.export(router, (x,)).run_decompositions().module()
    results = (evaluate(lambda x, each=each: each(x), {"x": x}, ["x"]) for each in (program, router))
    assert_same_bits(*results)


def picks_three_and_one(device):
    router = Router(2, 2, 1, bias=True, device=device)
    router.weight.data.copy_(torch.eye(2))
    return router, torch.eye(2, device=device)[[0, 0, 0, 1]].requires_grad_()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_recomputed_forward_is_counted_once(device, reentrant, compiled):
    router, x = picks_three_and_one(device)
    module = torch.compile(router, backend="aot_eager", fullgraph=True) if compiled else router
    checkpoint(lambda x: module(x)[2].exp().exp(), x, use_reentrant=reentrant).sum().backward()
    assert router.counts.tolist() == [3, 1]


@pytest.mark.parametrize("assign", [False, True])
def test_loading_into_a_router_from_meta_gives_zero_counts(device, assign):
    source, x = picks_three_and_one(device)
    router = Router(2, 2, 1, bias=True, device="meta")
    if not assign:
        router.to_empty(device=device).counts.fill_(77)  # as uninitialised memory may be
    router.load_state_dict(source.state_dict(), assign=assign)
    assert router.counts.tolist() == [0, 0]
    router(x)
    router.load_state_dict({}, strict=False)
    router.update_bias(0.5)
    assert router.bias.tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("module", [HyperConnection, HyperHead])
@pytest.mark.parametrize("wrong", [{"streams": 9}, {"streams": 0}, {"hidden_size": 0}, {"hc_eps": -1.0}])
def test_a_wrong_connection_is_refused_when_it_is_made(module, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        module(**{"hidden_size": 16} | wrong)


def test_router_refusals():
    with pytest.raises(ValueError, match="score"):
        Router(8, 4, 2, score="tanh")
    with pytest.raises(ValueError, match="bias=True"):
        Router(8, 4, 2).update_bias(0.1)


@pytest.mark.parametrize("norm", [False, True])
def test_a_chain_of_connections_is_the_reference(device, norm):
    first, second = (HyperConnection(48, norm=norm, device=device) for _ in range(2))
    head = HyperHead(48, norm=norm, device=device)
    parameters = [p for module in (first, second, head) for p in module.parameters()]
    for parameter in parameters:
        parameter.detach().add_(torch.randn_like(parameter) / 4)
    residual = torch.randn(2, 5, 4, 48, device=device)

    streams = first(residual)
    streams = second(streams, streams.layer_input.sin())
    actual = head(streams, streams.layer_input.sin())

    for m in (first, second):
        x, post, comb = reference.mhc_pre(residual, m.fn, m.scale, m.base, norm_weight=m.norm_weight)
        residual = reference.mhc_post(x.sin(), residual, post, comb)
    expected = reference.mhc_head(residual, head.fn, head.scale, head.base, norm_weight=head.norm_weight)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(y.cos().sum(), parameters) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("n", [1, 2, 4, 8])
def test_starts_as_a_plain_residual_connection(n):
    x, output = torch.randn(2, 20, 64)
    streams = HyperConnection(64, n)(x.unsqueeze(-2).expand(-1, n, -1))
    torch.testing.assert_close(streams.layer_input, x, rtol=0.03, atol=0)
    torch.testing.assert_close(HyperHead(64, n)(streams, output), x + output, rtol=0.03, atol=0.05)


def test_a_narrower_output_is_widened_to_the_residual():
    connection = HyperConnection(16)
    streams = connection(torch.randn(3, 4, 16))
    output = torch.randn(3, 16, dtype=torch.bfloat16)
    expected = moesaic.mhc_post(output.float(), streams.residual, streams.post, streams.comb)
    assert torch.equal(connection(streams, output).residual, expected)


def test_an_output_is_never_dropped():
    connection, residual = HyperConnection(16), torch.randn(3, 4, 16)
    for module in (connection, HyperHead(16)):
        with pytest.raises(TypeError, match="streams"):
            module(residual, residual[:, 0])
        with pytest.raises(TypeError, match="output"):
            module(connection(residual))


@pytest.mark.parametrize("make", [lambda: Router(8, 4, 2, bias=True), lambda: HyperConnection(8, norm=True)])
def test_initialisation_from_the_meta_device(make):
    with torch.device("meta"):
        module = make()
    module.to_empty(device="cpu")
    torch.manual_seed(1)
    module.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(module.state_dict(), make().state_dict(), rtol=0, atol=0)
