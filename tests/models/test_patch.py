"""`moesaic.patch` on small transformers models, against the same models unpatched."""

import copy
import gc
import inspect
import re
import weakref

import pytest
import torch
import transformers
from tiny_models import (
    COMMON,
    CONFIGS,
    DENSE,
    KERNELS,
    SWAPPED,
    assert_same_outputs,
    assert_same_step,
    batch,
    build,
    counts,
    gradients,
    kernels_of,
    modeling_file,
    pair,
)

import moesaic

pytestmark = pytest.mark.slow


@pytest.fixture(params=CONFIGS)
def architecture(request):
    return request.param


def test_logits_loss_and_gradients_match(architecture, device):
    assert_same_step(*pair(architecture, device), batch(device))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("deepseek_v3", {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
        ("deepseek_v4", {"scoring_func": "sigmoid", "hc_mult": 2, "hc_sinkhorn_iters": 3, "hc_eps": 1e-2}),
        ("deepseek_v4", {"rms_norm_eps": 1e-2}),
    ],
)
def test_the_config_is_followed(name, changes):
    assert_same_step(*pair(name, **changes), batch())


@pytest.mark.parametrize(("norm_min", "logit_scale"), [(0.9, 1), (1e-12, 30)])
def test_ernie_weights_fall_short_below_moe_norm_min(norm_min, logit_scale, device):
    """The default floor matters too, when the bias picks experts that the gate all but rules out."""
    models = pair("ernie4_5_moe", device, moe_norm_min=norm_min)
    hidden_states, weights = logit_scale * torch.randn(64, 32, device=device), []
    for model in models:
        router = model.model.layers[0].mlp.gate
        router.moe_statics.e_score_correction_bias[0, :2] += torch.tensor([3.0, 2.0], device=device)
        weights.append(router(hidden_states)[1])
    expected, actual = weights
    assert (expected.sum(-1) < 0.5).any()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_each_layer(architecture, device, reentrant):
    plain, patched = pair(architecture, device, use_cache=False)
    runs = []
    for model in (plain, patched):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for index, layer in enumerate(patched.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    assert_same_step(plain, patched, batch(device))
    assert runs == [0, 1, 1, 0]


def test_follows_the_loss_curve_for_50_steps(architecture, device):
    batches = [batch(device) for _ in range(50)]
    curves = []
    for model in pair(architecture, device):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = []
        for inputs in batches:
            loss = model(**inputs).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        curves.append(torch.stack(losses))
    plain, patched = curves
    assert plain[-5:].mean() < 0.8 * plain[0]
    torch.testing.assert_close(patched, plain, rtol=1e-2, atol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_half_precision_keeps_dtypes_and_loss(architecture, device, precision):
    inputs, outputs = batch(device), []
    for model in pair(architecture, device):
        if precision == "bfloat16":
            model.bfloat16()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            outputs.append(model(**inputs))
        outputs[-1].loss.backward()
        assert all(gradient.isfinite().all() for gradient in gradients(model).values())
    expected, actual = outputs
    assert actual.logits.dtype == expected.logits.dtype
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-2, atol=0)


def test_generate(architecture, device):
    prompt = batch(device)["input_ids"]
    plain, patched = (model.eval() for model in pair(architecture, device, output_router_logits=False))
    expected, actual = (
        model.generate(prompt, max_new_tokens=6, do_sample=False) for model in (plain, patched)
    )
    assert torch.equal(actual, expected)


def test_names_and_signatures_stay(architecture):
    plain, patched = pair(architecture)
    assert repr(patched) == repr(plain)
    for ours, theirs in zip(patched.modules(), plain.modules(), strict=True):
        assert isinstance(ours, type(theirs)) and str(type(ours)) == str(type(theirs))
        for new, old in ((ours.forward, theirs.forward), (type(ours).forward, type(theirs).forward)):
            signature = inspect.signature(new)
            kept = dict(signature.parameters)
            assert bool(kept.pop("routing", None)) == isinstance(ours, transformers.PreTrainedModel)
            assert signature.replace(parameters=kept.values()) == inspect.signature(old)


def test_a_decoder_layer_takes_its_arguments_by_position():
    plain, patched = pair("deepseek_v4")
    calls = []
    plain.model.layers[0].register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    plain(**batch(), use_cache=False)
    ((args, kwargs),) = calls
    call = inspect.signature(plain.model.layers[0].forward).bind(*args, **kwargs)
    call.apply_defaults()
    kwargs = {name: value for name, value in call.kwargs.items() if value is not None or name in kwargs}
    expected, actual = (model.model.layers[0](*call.args, **kwargs) for model in (plain, patched))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    with pytest.raises(TypeError, match="hidden_states"):
        patched.model.layers[0](*args, hidden_states=args[0])


def test_a_checkpoint_saved_patched_loads_unpatched(architecture, tmp_path):
    plain, patched = pair(architecture)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert loaded.config.architectures == [type(plain).__name__]
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    inputs = batch()
    torch.testing.assert_close(loaded(**inputs).logits, plain(**inputs).logits)
    assert not kernels_of(loaded, inputs)


@pytest.mark.parametrize("way", ["undo", "unpatch"])
def test_the_report_tells_what_runs_until_it_is_restored(architecture, device, way):
    model, inputs = build(architecture, device), batch(device)
    expected, parameters = model(**inputs), list(model.parameters())
    layout = [(type(module), set(vars(module))) for module in model.modules()]
    report = moesaic.patch(model)
    assert counts(report) == SWAPPED[architecture]
    assert (report.skipped, report.reasons) == ([], {})
    assert "router x 2" in str(report)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert kernels_of(model, inputs) == KERNELS[architecture]

    for _ in range(2):
        report.undo() if way == "undo" else moesaic.unpatch(model)
    assert_same_outputs(model(**inputs), expected)
    assert not kernels_of(model, inputs)
    assert [(type(module), set(vars(module))) for module in model.modules()] == layout


def test_an_old_report_leaves_a_later_patch_alone():
    model = build("mixtral")
    report = moesaic.patch(model)
    moesaic.unpatch(model)
    moesaic.patch(model)
    report.undo()
    assert kernels_of(model, batch()) == KERNELS["mixtral"]


def test_undo_outlives_the_wrapper_that_was_patched():
    model = build("mixtral")
    report = moesaic.patch(torch.nn.Sequential(model))
    assert report.swapped["balance loss"] == ["0"]
    report.undo()
    assert not kernels_of(model, batch())


def test_other_models_are_untouched_even_if_they_share_the_config(architecture):
    model = build(architecture)
    plain = type(model)(model.config)
    namespaces = [vars(modeling_file(model)), vars(model.config), *(vars(type(m)) for m in model.modules())]
    before = [dict(namespace) for namespace in namespaces]
    moesaic.patch(model)
    model(**batch())
    for other in (plain, type(model)(model.config)):
        assert not kernels_of(other, batch())
    for namespace, earlier in zip(namespaces, before, strict=True):
        assert all(namespace[name] is value for name, value in earlier.items())


def test_a_deep_copy_is_patched_and_uses_its_own_weights(architecture):
    plain, patched = pair(architecture)
    twin = copy.deepcopy(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    assert_same_step(plain, twin, batch())
    moesaic.unpatch(patched)
    assert kernels_of(twin, batch()) == KERNELS[architecture]
    moesaic.unpatch(twin)
    assert not kernels_of(twin, batch())


def test_a_deleted_model_is_freed_at_once(architecture, device):
    model = build(architecture, device)
    model(**batch(device))  # Imports on first use can leave garbage that refers to the caller's frames.
    gc.collect()
    gc.disable()
    try:
        report = moesaic.patch(model)
        model(**batch(device)).loss.backward()
        references = [weakref.ref(part) for part in (*model.modules(), *model.parameters())]
        del model
        assert [reference() for reference in references if reference() is not None] == []
    finally:
        gc.enable()
    report.undo()


def replicate(module, weights):
    """What `nn.DataParallel` makes for another device, here with the parameters of the module `weights`."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate(child, weights._modules[name])
    for name, parameter in weights._parameters.items():
        setattr(replica, name, None if parameter is None else parameter.clone())
    return replica


def test_data_parallel_replicas_use_their_own_weights(architecture, device):
    plain, patched = pair(architecture, device)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    replica, inputs = replicate(patched, weights=plain), batch(device)
    assert_same_outputs(replica(**inputs), plain(**inputs))
    assert kernels_of(replica, inputs) == KERNELS[architecture]


def compiled_graphs(graphs):
    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph.forward

    torch.compiler.reset()
    return {"backend": backend, "fullgraph": True}


@pytest.mark.parametrize("name", ["mixtral", "ernie4_5_moe", "deepseek_v4"])
def test_compiles_as_one_graph_with_our_operations(name):
    plain, patched = pair(name, use_cache=False)
    patched.set_experts_implementation("batched_mm")
    inputs, graphs = batch(), []
    patched(**inputs)  # transformers installs its output hooks under a lock, once
    compiled = torch.compile(patched, **compiled_graphs(graphs))
    assert_same_outputs(compiled(**inputs), plain(**inputs))
    (graph,) = graphs
    for family in KERNELS[name]:
        assert re.search(rf"_moesaic\.\w*{family}", graph)


def test_compiled_modules_share_a_graph_and_notice_unpatch():
    model, graphs = pair("mixtral")[1], []
    options, hidden_states = compiled_graphs(graphs), torch.randn(5, 32)
    routers = [torch.compile(layer.mlp.gate, **options) for layer in model.model.layers]
    for router in routers:
        router(hidden_states)
    assert ["_moesaic" in graph for graph in graphs] == [True]
    moesaic.unpatch(model)
    torch.compile(model.model.layers[0].mlp.gate, **options)(hidden_states)
    assert ["_moesaic" in graph for graph in graphs] == [True, False]


def test_refusals():
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**COMMON, **DENSE))
    with pytest.raises(ValueError, match=r"model: expected .*Mixtral.* got LlamaForCausalLM"):
        moesaic.patch(dense)
    with pytest.raises(ValueError, match="already patched"):
        moesaic.patch(pair("mixtral")[1])
    for function in (moesaic.patch, moesaic.unpatch):
        with pytest.raises(TypeError, match="model"):
            function("mixtral")


@pytest.mark.parametrize("mode", ["fastest", "Routing", None])
def test_an_unknown_mode_changes_nothing(mode):
    model = build("mixtral")
    with pytest.raises(ValueError, match=f"mode: expected 'routing', 'fast' or 'exact', got {mode!r}"):
        moesaic.patch(model, mode)
    assert counts(moesaic.patch(model, mode="routing")) == SWAPPED["mixtral"]
