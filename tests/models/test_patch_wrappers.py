"""`moesaic.patch` beside other code that wraps, hooks or copies a model: accelerate, PEFT, TRL and users."""

import copy
import functools
import inspect
import types

import accelerate
import peft
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState
from tiny_models import (
    CONFIGS,
    KERNELS,
    SWAPPED,
    assert_same_outputs,
    assert_same_step,
    batch,
    build,
    counting,
    counts,
    kernel_calls,
    kernels_of,
    modeling_file,
    pair,
)
from torch.nn.utils import parametrizations, parametrize

import moesaic

pytestmark = pytest.mark.slow

LAYER = "model.layers.1"
# One module of each class that is swapped.
SWAPPED_MODULES = [
    *((architecture, f"{LAYER}.mlp.gate") for architecture in CONFIGS if architecture != "deepseek_v3"),
    ("mixtral", ""),
    ("deepseek_v4", ""),
    ("deepseek_v4", "model.layers.0.mlp.gate"),
    ("deepseek_v4", LAYER),
    ("deepseek_v4", f"{LAYER}.ffn_hc"),
    ("deepseek_v4", "model.hc_head"),
]
# The submodules whose work a replacement does itself.
INLINED_MODULES = [
    ("ernie4_5_moe", f"{LAYER}.mlp.gate.moe_statics"),
    ("deepseek_v4", f"{LAYER}.mlp.gate.score_fn"),
    ("deepseek_v4", f"{LAYER}.attn_hc.input_norm"),
    ("deepseek_v4", f"{LAYER}.ffn_hc.input_norm"),
    ("deepseek_v4", "model.hc_head.input_norm"),
]


@pytest.fixture(params=CONFIGS)
def architecture(request):
    return request.param


@pytest.fixture(params=["before", "after"])
def when(request):
    """When the other code acts: before or after `patch`."""
    return request.param


def patch_with(other, model, when):
    if when == "before":
        other()
    report = moesaic.patch(model)
    if when == "after":
        other()
    return report


def assert_runs_as_often(plain, patched, calls):
    """Both models give the same outputs, and append equally often to `calls`."""
    inputs = batch()
    expected, expected_calls = plain(**inputs), len(calls)
    assert_same_outputs(patched(**inputs), expected)
    assert len(calls) == 2 * expected_calls > 0


@pytest.mark.parametrize(("architecture", "name"), SWAPPED_MODULES + INLINED_MODULES)
def test_a_patch_of_the_class_is_kept(architecture, name, when, monkeypatch):
    plain, calls = build(architecture), []
    patched, cls = copy.deepcopy(plain), type(plain.get_submodule(name))
    report = patch_with(
        lambda: monkeypatch.setattr(cls, "forward", counting(cls.forward, calls)), patched, when
    )
    assert_runs_as_often(plain, patched, calls)
    if when == "before":
        bypassing = name.rpartition(".")[0] if (architecture, name) in INLINED_MODULES else name
        assert "forward" in report.reasons[bypassing]
    else:
        monkeypatch.undo()
        assert kernels_of(patched, batch()) == KERNELS[architecture]


def test_a_patch_of_the_loss_function_is_kept(when, monkeypatch):
    plain, calls = build("mixtral"), []
    patched, modeling, name = copy.deepcopy(plain), modeling_file(plain), "load_balancing_loss_func"
    wrapper = counting(getattr(modeling, name), calls)
    report = patch_with(lambda: monkeypatch.setattr(modeling, name, wrapper), patched, when)
    assert_runs_as_often(plain, patched, calls)
    assert report.skipped == ([""] if when == "before" else [])


def test_a_patch_through_the_type_of_a_patched_module_is_kept(monkeypatch):
    (plain, patched), calls = pair("deepseek_v4"), []
    cls = type(patched.get_submodule(f"{LAYER}.ffn_hc"))
    inner = cls.forward
    monkeypatch.setattr(cls, "forward", counting(lambda self, streams: inner(self, streams), calls))
    assert_same_step(plain, patched, batch())
    moesaic.unpatch(patched)
    assert not kernels_of(patched, batch()) and len(calls) == 8


@pytest.mark.parametrize(("architecture", "name"), SWAPPED_MODULES + INLINED_MODULES)
def test_a_wrapper_on_the_instance_is_kept_and_survives_undo(architecture, name, when):
    plain, calls = build(architecture), []
    patched = copy.deepcopy(plain)

    def wrap():
        for module in (plain.get_submodule(name), patched.get_submodule(name)):
            module.forward = counting(module.forward, calls)

    report = patch_with(wrap, patched, when)
    assert len(report.skipped) == (when == "before")
    assert_runs_as_often(plain, patched, calls)
    report.undo()
    calls.clear()
    assert_runs_as_often(plain, patched, calls)
    assert not kernels_of(patched, batch())


def test_a_wrapped_layer_is_still_checkpointed_after_undo():
    model, runs = build("deepseek_v4", use_cache=False), []
    model.gradient_checkpointing_enable()
    report, layer = moesaic.patch(model), model.get_submodule(LAYER)
    layer.forward = counting(layer.forward, [])
    layer.self_attn.register_forward_pre_hook(lambda *_: runs.append(1))
    model(**batch()).loss.backward()
    report.undo()
    model(**batch()).loss.backward()
    assert len(runs) == 4


def test_a_subclass_is_swapped_unless_it_has_its_own_forward():
    plain = build("deepseek_v4")
    patched = copy.deepcopy(plain)

    class Renamed(type(plain.model.layers[0])):
        pass

    class Doubled(Renamed):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)

    for model in (plain, patched):
        model.model.layers[0].__class__, model.model.layers[1].__class__ = Renamed, Doubled
    report = moesaic.patch(patched)
    assert (report.swapped["stream mixing"], report.skipped) == (["model.layers.0"], [LAYER])
    assert_same_step(plain, patched, batch())
    report.undo()
    assert [type(layer) for layer in patched.model.layers] == [Renamed, Doubled]


def test_a_parametrized_gate(when):
    plain = build("mixtral")
    patched = copy.deepcopy(plain)
    gates = [model.get_submodule(f"{LAYER}.mlp.gate") for model in (plain, patched)]
    patch_with(lambda: [parametrizations.weight_norm(gate) for gate in gates], patched, when)
    assert_same_step(plain, patched, batch())
    for gate in gates:
        parametrize.remove_parametrizations(gate, "weight")
    assert kernels_of(patched, batch()) == KERNELS["mixtral"]
    moesaic.unpatch(patched)
    assert type(gates[1]) is type(gates[0])


def record_and_change(seen):
    def hook(module, args, kwargs, output):
        seen.append((args, kwargs, output))
        return (*output[:-1], 1.5 * output[-1]) if isinstance(output, tuple) else output.square()

    return hook


@pytest.mark.parametrize(("architecture", "name"), [("deepseek_v4", f"{LAYER}.ffn_hc"), *INLINED_MODULES])
def test_hooks_see_and_change_what_they_do_unpatched(architecture, name, device):
    models, seen = pair(architecture, device), ([], [])
    handles = [
        model.get_submodule(name).register_forward_hook(record_and_change(calls), with_kwargs=True)
        for model, calls in zip(models, seen, strict=True)
    ]
    assert_same_step(*models, batch(device))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=2e-5)
    handles[1].remove()
    assert kernels_of(models[1], batch(device)) == KERNELS[architecture]


def test_a_layer_calls_its_submodules_with_the_same_positions_and_keywords():
    models, seen = pair("deepseek_v4"), ([], [])
    for model, calls in zip(models, seen, strict=True):
        for child in model.get_submodule(LAYER).children():
            child.register_forward_pre_hook(
                lambda module, args, kwargs, calls=calls: calls.append((str(module), len(args), set(kwargs))),
                with_kwargs=True,
            )
        model(**batch())
    assert seen[1] == seen[0]


@pytest.mark.parametrize("kind", ["forward_pre", "full_backward", "global"])
def test_any_hook_on_ffn_hc_sees_one_input_and_changes_no_bits(kind):
    model, inputs, seen = pair("deepseek_v4")[1], batch(), []
    expected, connection = model(**inputs).logits, model.get_submodule(f"{LAYER}.ffn_hc")

    def hook(module, inputs, *_):
        if module is connection:
            seen.append(len(inputs))

    if kind == "global":
        handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)
    else:
        handle = getattr(connection, f"register_{kind}_hook")(hook)
    with handle:
        output = model(**inputs)
        output.loss.backward()
    assert seen == [1] and torch.equal(output.logits, expected)


def test_forward_is_a_method_that_can_be_bound_again(architecture):
    """TRL 1.9 reads `forward.__func__`, and accelerate binds it again."""
    plain, patched = pair(architecture)
    for module in patched.modules():
        module.forward = types.MethodType(module.forward.__func__, module)
    assert_same_step(plain, patched, batch())
    assert kernels_of(patched, batch()) == KERNELS[architecture]
    moesaic.unpatch(patched)
    assert not kernels_of(patched, batch())
    assert counts(moesaic.patch(patched)) == SWAPPED[architecture]


def test_the_wrapper_that_trl_adds_survives_undo():
    """TRL 1.20 binds a `forward` with the class's signature, which passes ordinary calls on."""
    patched = build("mixtral")
    report, inner = moesaic.patch(patched), patched.forward

    @functools.wraps(type(patched).forward)
    def forward(self, *args, fused_lm_head=False, **kwargs):
        return "fused" if fused_lm_head else inner(*args, **kwargs)

    patched.forward = types.MethodType(forward, patched)
    assert inspect.signature(patched.forward) == inspect.signature(inner)
    assert kernels_of(patched, batch()) == KERNELS["mixtral"]
    report.undo()
    assert patched(fused_lm_head=True) == "fused"
    assert not kernels_of(patched, batch())


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_accelerate_adds_and_removes_mixed_precision(accelerator):
    plain, patched = pair("mixtral")
    inputs = batch()
    prepared = accelerator.prepare(patched)
    assert kernels_of(prepared, inputs) == KERNELS["mixtral"]
    unwrapped = accelerator.unwrap_model(prepared, keep_fp32_wrapper=False)
    assert_same_outputs(unwrapped(**inputs), plain(**inputs))
    assert kernels_of(unwrapped, inputs) == KERNELS["mixtral"]


def test_a_model_that_accelerate_has_prepared_keeps_its_mixed_precision(accelerator):
    prepared, dtypes = accelerator.prepare(build("mixtral")), []
    report = moesaic.patch(prepared)
    assert report.reasons == {"": "its forward has been replaced or wrapped on the instance"}
    prepared.lm_head.register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    assert kernels_of(prepared, batch()) == {"route": 2} and dtypes == [torch.bfloat16]


def test_a_device_map_with_a_layer_on_disk(architecture, when, tmp_path):
    model, inputs = build(architecture).eval(), batch()
    expected = copy.deepcopy(model)(**inputs)
    parts = [f"model.{name}" for name, _ in model.model.named_children() if name != "layers"]
    device_map = dict.fromkeys([*parts, "model.layers.0", "lm_head"], "cpu") | {LAYER: "disk"}
    patch_with(lambda: accelerate.dispatch_model(model, device_map, "cpu", offload_dir=tmp_path), model, when)
    assert all(parameter.is_meta for parameter in model.get_submodule(LAYER).parameters())
    assert_same_outputs(model(**inputs), expected)
    assert kernels_of(model, inputs) == KERNELS[architecture]


def test_weights_offloaded_by_accelerate(architecture, device, when):
    model, inputs = build(architecture).eval(), batch(device)
    expected = copy.deepcopy(model).to(device)(**inputs)
    offload = functools.partial(accelerate.cpu_offload, model, torch.device(device), offload_buffers=True)
    report = patch_with(offload, model, when)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_same_outputs(model(**inputs), expected)
    assert kernels_of(model, inputs) == KERNELS[architecture]
    report.undo()
    assert_same_outputs(model(**inputs), expected)
    assert not kernels_of(model, inputs)


def test_accelerate_hooks_can_be_removed(when):
    plain = build("deepseek_v4")
    model = copy.deepcopy(plain)

    def offload_and_restore():
        remove_hook_from_module(accelerate.cpu_offload(model, torch.device("cpu")), recurse=True)

    patch_with(offload_and_restore, model, when)
    assert_same_step(plain, model, batch())
    assert kernels_of(model, batch()) == KERNELS["deepseek_v4"]
    moesaic.unpatch(model)
    assert not kernels_of(model, batch())


def with_lora(model, **options):
    """Adapters that have an effect, and are the same in every call."""
    torch.manual_seed(1)
    targets = ["o_b_proj"] if model.config.model_type == "deepseek_v4" else ["o_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("options", [{"modules_to_save": ["gate"]}, {"target_parameters": ["gate.weight"]}])
@pytest.mark.parametrize("name", ["mixtral", "ernie4_5_moe"])
def test_peft_trains_the_routers(name, options, when, device):
    plain = build(name, device)
    models = [copy.deepcopy(plain)]
    patch_with(lambda: models.append(with_lora(models[0], **options)), models[0], when)
    assert_same_step(with_lora(plain, **options), models[1], batch(device))
    assert kernels_of(models[1], batch(device)) == KERNELS[name]


@pytest.mark.parametrize("way", ["undo", "unpatch"])
def test_copies_made_by_peft_are_restored(architecture, way):
    model, inputs = build(architecture), batch()
    report = moesaic.patch(model)
    merged = with_lora(model, modules_to_save=["gate"]).merge_and_unload()
    with kernel_calls() as calls:
        expected = merged(**inputs)
    assert calls == KERNELS[architecture]
    report.undo() if way == "undo" else moesaic.unpatch(merged)
    assert not kernels_of(merged, inputs)
    assert_same_outputs(merged(**inputs), expected)
    assert counts(moesaic.patch(merged)) == SWAPPED[architecture]
