"""`moesaic.patch` swaps a module only after a trial run, which must work anywhere and disturb nothing."""

import contextlib
import copy
import functools
import sys

import pytest
import torch
import transformers
from tiny_models import (
    CONFIGS,
    KERNELS,
    SWAPPED,
    assert_same_outputs,
    assert_same_step,
    batch,
    build,
    counts,
    kernels_of,
    modeling_file,
)
from torch._subclasses import FakeTensorMode

import moesaic

pytestmark = pytest.mark.slow

ROUTERS = ["model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
LAYERS = ["model.layers.0", "model.layers.1"]
CONNECTIONS = [f"{layer}.{name}" for layer in LAYERS for name in ("attn_hc", "ffn_hc")]


def as_in_another_release(monkeypatch, model, owner, name, expression):
    """Makes a function of the modeling file return `expression` of its `result`, with no sign of a patch."""
    source = f"lambda stock: lambda *args, **kwargs: (lambda result: {expression})(stock(*args, **kwargs))"
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, functools.wraps(stock)(eval(source, vars(modeling_file(model)))(stock)))


def test_an_old_transformers_is_an_error_that_names_its_version(monkeypatch):
    model = build("ernie4_5_moe")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0")
    with pytest.raises(ValueError, match=r"5\.17 or later, got transformers 5\.0\.0"):
        moesaic.patch(model)
    assert not kernels_of(model, batch())


def test_a_router_that_returns_another_order_is_not_trusted_by_its_name(monkeypatch):
    """In transformers 5.0, ERNIE's router returns (logits, ids, weights)."""
    model = build("ernie4_5_moe")
    router, hidden_states = model.get_submodule(ROUTERS[0]), torch.randn(5, 32)
    as_in_another_release(monkeypatch, model, type(router), "forward", "(result[0], result[2], result[1])")
    expected = router(hidden_states)
    report = moesaic.patch(model)
    torch.testing.assert_close(router(hidden_states), expected)
    assert report.skipped == ROUTERS and all("trial run" in report.reasons[name] for name in ROUTERS)


OTHER_WEIGHTS = "(result[0], 1.001 * result[1], result[2])"


@pytest.mark.parametrize(
    ("architecture", "names", "expression", "reason"),
    [
        *((architecture, ROUTERS, OTHER_WEIGHTS, "other weights") for architecture in list(CONFIGS)[:4]),
        ("deepseek_v4", ROUTERS[:1], OTHER_WEIGHTS, "other weights"),
        ("deepseek_v4", ROUTERS[1:], "(result[0], result[1], result[2].roll(1, 0))", "other ids"),
        ("mixtral", ROUTERS, "(result[0], result[1].to(result[0].dtype), result[2])", "other weights"),
        ("mixtral", ROUTERS, "(result[0].softmax(-1), *result[1:])", "other logits"),
        ("deepseek_v4", CONNECTIONS, "(result[0], result[1].mT, result[2])", "other comb weights"),
        ("deepseek_v4", ["model.hc_head"], "1.001 * result", "other hidden states"),
        ("deepseek_v4", LAYERS, "1.001 * result", "other streams"),
    ],
)
def test_a_module_that_computes_something_else_is_skipped(
    architecture, names, expression, reason, monkeypatch
):
    plain = build(architecture)
    as_in_another_release(monkeypatch, plain, type(plain.get_submodule(names[0])), "forward", expression)
    patched = copy.deepcopy(plain)
    if architecture == "deepseek_v3":  # Its routers are all that is swapped.
        with pytest.raises(ValueError, match=f"no module .* can be swapped; skipped {names[0]}.*{reason}"):
            moesaic.patch(patched)
    else:
        report = moesaic.patch(patched)
        assert report.skipped == list(report.reasons) == names
        assert all(reason in text for text in report.reasons.values())
    assert_same_step(plain, patched, batch())


def test_another_balance_loss_is_skipped(monkeypatch):
    plain = build("mixtral")
    as_in_another_release(monkeypatch, plain, modeling_file(plain), "load_balancing_loss_func", "result / 2")
    patched = copy.deepcopy(plain)
    report = moesaic.patch(patched)
    assert_same_step(plain, patched, batch())
    reason = "its replacement gave other loss in a trial run"
    assert report.reasons == {"": reason}
    assert str(report) == f"moesaic swapped router x 2; skipped the model itself ({reason})"


@pytest.mark.parametrize(
    ("changes", "names", "reason"),
    [
        ({"scoring_func": "silu"}, ROUTERS, "scoring_func"),
        ({"hc_mult": 9}, [*LAYERS, *CONNECTIONS, "model.hc_head"], "streams"),
    ],
)
def test_settings_beyond_the_kernels_are_skipped(changes, names, reason):
    plain = build("deepseek_v4", **changes)
    patched = copy.deepcopy(plain)
    report = moesaic.patch(patched)
    assert_same_step(plain, patched, batch())
    assert sorted(report.skipped) == sorted(names)
    assert all(reason in text for text in report.reasons.values())


def test_remote_code_with_a_known_name_is_refused():
    stock = type(build("mixtral").get_submodule(ROUTERS[0]))
    namespace = {"__module__": "transformers_modules.modeling_mixtral", "forward": stock.forward}
    with pytest.raises(ValueError, match=r"got MixtralTopKRouter$"):
        moesaic.patch(type(stock.__name__, (torch.nn.Module,), namespace)())


def test_a_patch_that_fails_midway_changes_nothing():
    class Final(type(build("mixtral").get_submodule(ROUTERS[0]))):
        def __init_subclass__(cls):
            raise TypeError("Final cannot be subclassed")

    model = build("mixtral")
    model.get_submodule(ROUTERS[1]).__class__ = Final
    with pytest.raises(TypeError, match="Final"):
        moesaic.patch(model)
    assert not kernels_of(model, batch())


@pytest.mark.parametrize("architecture", CONFIGS)
def test_full_size_models_on_the_meta_device(architecture):
    """Each has its default config, apart from the depth."""
    layers = {"deepseek_v3": {"first_k_dense_replace": 0}, "ernie4_5_moe": {"moe_layer_start_index": 0}}
    config = transformers.AutoConfig.for_model(
        architecture, num_hidden_layers=2, **layers.get(architecture, {})
    )
    with torch.device("meta"):
        report = moesaic.patch(transformers.AutoModelForCausalLM.from_config(config))
    assert (counts(report), report.skipped) == (SWAPPED[architecture], [])


@pytest.mark.parametrize("architecture", CONFIGS)
def test_weights_may_arrive_after_the_patch(architecture, device):
    plain = build(architecture, device, tie_word_embeddings=False)
    patched = copy.deepcopy(plain).to("meta")
    moesaic.patch(patched)
    patched.to_empty(device=device).load_state_dict(plain.state_dict())
    for ours, theirs in zip(patched.buffers(), plain.buffers(), strict=True):
        ours.copy_(theirs)
    assert_same_step(plain, patched, batch(device))
    assert kernels_of(patched, batch(device)) == KERNELS[architecture]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn])
@pytest.mark.parametrize("architecture", ["ernie4_5_moe", "deepseek_v4"])
def test_the_weights_may_have_any_dtype(architecture, dtype):
    assert counts(moesaic.patch(build(architecture).to(dtype))) == SWAPPED[architecture]


@contextlib.contextmanager
def setting(get, put, value):
    before = get()
    put(value)
    try:
        yield
    finally:
        put(before)


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference_mode": torch.inference_mode,
    "fake_tensors": FakeTensorMode,
    "default_dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_callers_modes_do_not_reach_the_trial(context):
    model = build("deepseek_v4")
    with CONTEXTS[context]():
        report = moesaic.patch(model)
    assert counts(report) == SWAPPED["deepseek_v4"]


@pytest.mark.parametrize("architecture", CONFIGS)
def test_the_trial_leaves_no_trace(architecture, device):
    model, inputs, fired = build(architecture, device), batch(device), []
    expected, state = model(**inputs), copy.deepcopy(model.state_dict())
    generators = [torch.get_rng_state, *([torch.cuda.get_rng_state] if device == "cuda" else [])]
    before = [state_of() for state_of in generators]
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(torch.nn.modules.module.register_module_forward_hook(lambda *_: fired.append(1)))
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: fired.append(1)))
        report = moesaic.patch(model)
    assert counts(report) == SWAPPED[architecture] and not fired
    assert all(torch.equal(state_of(), old) for state_of, old in zip(generators, before, strict=True))
    assert torch.backends.mkldnn.enabled
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert_same_outputs(model(**inputs), expected)
