"""LoRA on the experts of a model in fast mode, against PEFT's own way on the unpatched model."""

import copy
import pickle

import peft
import pytest
import torch
from every_model import batch as any_batch
from every_model import build as build_any
from every_model import model_classes
from peft.tuners.lora import ParamWrapper
from tiny_models import (
    assert_same_outputs,
    assert_same_step,
    batch,
    build,
    counting,
    counts,
    kernels_of,
    large_results,
    with_lora,
)

import moesaic

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_device")]

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = "base_model.model.model.layers.0.mlp.experts"


def lora_pair(patch_first=True, model=None, **settings):
    """(unpatched, patched) with equal adapters, by default on both projections of the experts."""
    plain = model or build("qwen3_moe", output_router_logits=False, use_cache=False)
    patched = copy.deepcopy(plain)
    if patch_first:
        moesaic.patch(patched, "fast")
    settings = {"target_modules": [], "target_parameters": BOTH} | settings
    plain, patched = (with_lora(each, **settings) for each in (plain, patched))
    if not patch_first:
        assert not moesaic.patch(patched, "fast").skipped
    return plain, patched


def products(model):
    """Calls of (`experts`, `grouped_linear`). An adapter adds two of the latter to a layer's own two."""
    kernels = kernels_of(model, batch())
    return kernels.get("experts", 0), kernels.get("grouped_linear", 0)


def assert_same_logits(plain, patched):
    inputs = batch()
    assert_same_outputs(patched(**inputs), plain(**inputs))


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    ("settings", "calls"),
    [
        ({}, (0, 12)),
        ({"target_modules": "all-linear", "target_parameters": None}, (0, 12)),
        ({"target_parameters": BOTH[:1], "use_rslora": True}, (0, 8)),
        ({"target_parameters": BOTH[1:], "modules_to_save": ["norm"]}, (0, 8)),
        ({"target_parameters": None, "target_modules": ["q_proj"]}, (2, 0)),
    ],
    ids=["both", "all-linear", "gate_up", "down", "attention"],
)
def test_it_matches_peft(settings, calls, patch_first):
    plain, patched = lora_pair(patch_first, **settings)
    assert_same_step(plain, patched, batch())
    assert products(patched) == calls


@pytest.mark.parametrize(
    ("architecture", "changes", "first"),
    [
        ("gpt_oss", {}, "gate_up_proj"),
        ("deepseek_v4", {"swiglu_limit": 0.3}, "gate_up_proj"),
        ("nemotron_h", {}, "up_proj"),
        ("phimoe", {}, "gate_up_proj"),
    ],
)
def test_other_forms_of_experts(architecture, changes, first):
    model = build_any(model_classes(architecture)[0], **changes)
    layers, inputs = sum(hasattr(each, "has_gate") for each in model.modules()), any_batch(model)
    plain, patched = lora_pair(model=model, target_parameters=[f"experts.{first}", "experts.down_proj"])
    assert_same_step(plain, patched, inputs)
    assert kernels_of(patched, inputs)["grouped_linear"] == 6 * layers


def test_no_tensor_of_a_weights_size_is_made():
    plain, patched = lora_pair(model=build("qwen3_moe", hidden_size=64, moe_intermediate_size=64))
    inputs = {name: tensor[1:2, :4] for name, tensor in batch().items()}

    def made_by(model):
        return large_results(8 * 64 * 64, lambda: model(**inputs).loss.backward())

    assert made_by(plain) and not made_by(patched)


def test_fp32_adapters_on_bf16_weights():
    """Every token picks all experts, so that rounding cannot change the routing."""
    model = build("mixtral", num_experts_per_tok=4, output_router_logits=False).bfloat16()
    plain, patched = lora_pair(model=model)
    exact, inputs, results = copy.deepcopy(plain).float(), batch(), []
    for model in (exact, plain, patched):
        model(**inputs).loss.backward()
        results.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
    wanted, theirs, ours = results
    assert ours.dtype == torch.float32 and (ours - wanted).norm() < 1.5 * (theirs - wanted).norm()


def test_switching_off_and_merging():
    plain, patched = lora_pair()
    with plain.disable_adapter(), patched.disable_adapter():
        assert_same_logits(plain, patched)
        assert products(patched) == (2, 0)
    patched.merge_adapter()
    assert_same_logits(plain, patched)
    assert products(patched) == (2, 0)
    patched.unmerge_adapter()
    assert_same_logits(plain, patched)
    assert products(patched) == (0, 12)
    merged = patched.merge_and_unload()
    assert_same_logits(plain, merged)
    assert products(merged) == (2, 0)


def test_saving_and_loading(tmp_path):
    base = build("qwen3_moe", output_router_logits=False)
    plain, patched = lora_pair(model=copy.deepcopy(base))
    patched.save_pretrained(tmp_path)
    assert_same_logits(plain, peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path))

    moesaic.patch(base, "fast")
    by_transformers = copy.deepcopy(base)
    by_transformers.load_adapter(str(tmp_path))
    for loaded in (peft.PeftModel.from_pretrained(base, tmp_path), by_transformers):
        assert_same_logits(plain, loaded)
        assert products(loaded) == (0, 12)


@pytest.mark.parametrize(("active", "calls"), [(["other"], 12), (["default", "other"], 20)])
def test_several_adapters(active, calls):
    plain, patched = lora_pair()
    for model in (plain, patched):
        torch.manual_seed(2)
        config = peft.LoraConfig(r=3, target_modules=[], target_parameters=BOTH, init_lora_weights=False)
        model.add_adapter("other", config)
        model.base_model.set_adapter(active)
    assert_same_step(plain, patched, batch())
    assert products(patched) == (0, calls)


def test_mixed_batches_are_refused_as_by_peft():
    for model in lora_pair():
        with pytest.raises(ValueError, match="mixed"):
            model.eval()(**batch(), adapter_names=["default", "__base__"] * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    plain, patched = lora_pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.enable_input_require_grads()
    assert_same_step(plain, patched.train(), batch())


def test_it_compiles_as_one_graph():
    plain, patched = lora_pair(target_modules=["q_proj"])
    torch.compiler.reset()
    patched.get_base_model().model.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(plain, patched, batch())


def test_copies_and_pickles():
    plain, patched = lora_pair()
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_logits(plain, twin)
        assert products(twin) == (0, 12)


def test_undo_restores_the_wrappers_that_came_later():
    model = build("qwen3_moe")
    report = moesaic.patch(model, "fast")
    model = with_lora(model, target_modules=[], target_parameters=BOTH)
    report.undo()
    assert type(model.get_submodule(EXPERTS)) is ParamWrapper and b"moesaic" not in pickle.dumps(model)
    assert counts(moesaic.patch(model, "fast")) == counts(report)


def test_experts_that_run_transformers_code_for_now_still_get_their_adapters():
    plain, patched = lora_pair()
    for model in (plain, patched):
        activation = model.get_submodule(EXPERTS).get_base_layer().act_fn
        activation.register_forward_hook(lambda _, args, output: 2 * output)
    assert_same_step(plain, patched, batch())
    assert products(patched) == (0, 6)


def test_a_wrapper_that_cannot_be_swapped_is_named_and_still_right(monkeypatch):
    calls, reason = [], "another library has replaced its class's forward"
    monkeypatch.setattr(ParamWrapper, "forward", counting(ParamWrapper.forward, calls))
    with pytest.warns(UserWarning, match=f"leaves a LoRA adapter of the experts to PEFT: .*{reason}"):
        plain, patched = lora_pair()
    assert_same_step(plain, patched, batch())
    assert len(calls) == 8 and products(patched) == (2, 0)
    assert reason in moesaic.patch(plain, "fast").reasons[EXPERTS]


QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
DENSE = {"target_parameters": None, "target_modules": ["q_proj", "o_proj"]}


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_linear_layers_adapter_is_swapped_and_restored(patch_first):
    plain, patched = lora_pair(patch_first, model=build("qwen3_moe").bfloat16(), **DENSE)
    x = torch.randn(64, 32).bfloat16()

    def wide_results(model):
        return large_results(x.numel(), lambda: model.get_submodule(QUERY)(x)).count(torch.float32)

    assert wide_results(plain) and not wide_results(patched)
    assert not wide_results(pickle.loads(pickle.dumps(patched)))
    moesaic.unpatch(patched)
    assert wide_results(patched) and b"moesaic" not in pickle.dumps(patched)


def test_routing_mode_leaves_linear_layers_to_peft():
    model = build("qwen3_moe")
    moesaic.patch(model)
    assert (
        type(with_lora(model, target_modules=["lm_head"]).base_model.model.lm_head) is peft.tuners.lora.Linear
    )


@pytest.mark.parametrize("settings", [{"lora_dropout": 0.5}, {"lora_bias": True}, {"use_dora": True}])
def test_adapters_that_are_more_than_two_factors(settings):
    models = lora_pair(model=build("qwen3_moe", attention_bias=True), **DENSE | settings)
    inputs, outputs = batch(), []
    for model in models:
        torch.manual_seed(0)
        outputs.append(model.train()(**inputs))
    assert_same_outputs(*outputs)


def test_a_hook_on_a_factor_takes_effect():
    models = lora_pair(**DENSE)
    for model in models:
        model.get_submodule(f"{QUERY}.lora_B.default").register_forward_hook(lambda _, args, y: 2 * y)
    assert_same_step(*models, batch())
