"""Fast mode on transformers' FP8 models, against the same checkpoint dequantized by transformers."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers
from exact_models import prompts, training_log_probs
from safetensors.torch import load_file, save_file
from support.calls import cotangent
from support.compare import assert_same_bits
from tiny_models import batch, build, counts, gradients, kernels_of, with_lora
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import moesaic
from moesaic.integrations.transformers import register

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_device")]

EXPERTS, QUERY = "model.layers.0.mlp.experts", "model.layers.0.self_attn.q_proj"
LORA = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 64, "output_router_logits": False}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Laid out as Qwen3's FP8 releases are: codes and scales for each expert's three matrices."""
    torch.manual_seed(0)
    folder, model = tmp_path_factory.mktemp("fp8"), build("qwen3_moe", **SIZES)
    model.config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        # Blocks of other sizes make a misplaced scale show.
        sizes = torch.empty(len(tensors[name]) // 128, tensors[name].shape[1] // 128).uniform_(0.5, 2)
        weight = tensors[name] * sizes.kron(torch.ones(128, 128))
        tensors[name], tensors[f"{name}_scale_inv"] = moesaic.quantize_weight(weight)[:2]
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def load(checkpoint, **options):
    """This check is what makes transformers dequantize where there is no GPU."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **options)


def load_patched(checkpoint, **options):
    model = load(checkpoint, **options)
    assert not moesaic.patch(model, "fast").skipped
    return model


def load_dequantized(checkpoint):
    config = transformers.FineGrainedFP8Config(dequantize=True)
    return load(checkpoint, quantization_config=config, experts_implementation="eager").float()


def assert_within_fp8_rounding(actual, expected):
    """Only one side rounds its inputs to e4m3, which moves each by under 2^-4 of itself."""
    assert (actual - expected).norm() < 2**-4 * expected.norm()


def expert_inputs(experts, size=1):
    weights, ids = torch.rand(24, experts.num_experts).topk(2)
    return size * torch.randn(24, 256), ids, weights


def test_a_checkpoint_loads_and_computes_what_its_dequantized_form_does(checkpoint):
    model, plain = load(checkpoint), load_dequantized(checkpoint)
    report = moesaic.patch(model, "fast")
    assert counts(report).items() >= {"experts": 2, "linear": 8}.items() and not report.skipped
    assert model.get_submodule(EXPERTS).down_proj.dtype == torch.float8_e4m3fn
    assert kernels_of(model, batch())["experts"] == 2
    inputs = expert_inputs(model.get_submodule(EXPERTS))
    for name, given in ((EXPERTS, inputs), (QUERY, inputs[:1])):
        assert_within_fp8_rounding(*(each.get_submodule(name)(*given) for each in (model, plain)))
    inputs = batch()
    torch.testing.assert_close(model(**inputs).loss, plain(**inputs).loss, rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "autocast"])
def test_exact_mode_samples_and_trains_with_equal_bits(checkpoint, device, dtype):
    model = load(checkpoint, dtype=dtype)
    moesaic.patch(model, "exact")
    for each in (lambda: model, lambda: with_lora(model, **LORA)):
        policy = each()
        with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32):
            result = moesaic.rl.rollout(policy, *prompts(), max_new_tokens=6, top_p=0.9)
            trained = training_log_probs(policy, result, top_p=0.9)
        assert_same_bits(trained, result.log_probs)
    trained.sum().backward()
    assert all(each.any() for each in gradients(policy).values()) and gradients(policy)
    assert model.get_submodule(EXPERTS).get_base_layer().down_proj.dtype == torch.float8_e4m3fn


def test_codes_that_were_cast_raise(checkpoint):
    model = torch.nn.Module.to(load_patched(checkpoint), torch.bfloat16)
    with pytest.raises(ValueError, match="FP8 codes of weight have been cast"):
        model(**batch())


def test_lora_has_the_results_and_gradients_of_peft_on_the_dequantized_experts(checkpoint):
    models = with_lora(load_patched(checkpoint), **LORA), with_lora(load_dequantized(checkpoint), **LORA)
    peft.set_peft_model_state_dict(models[0], peft.get_peft_model_state_dict(models[1]))
    ours, theirs = (model.get_submodule(f"base_model.model.{EXPERTS}") for model in models)
    inputs = expert_inputs(ours)
    results = [layer(*inputs) for layer in (ours, theirs)]
    assert_within_fp8_rounding(*results)
    torch.autograd.backward(results, [cotangent(results[0])] * 2)
    assert len(gradients(theirs)) == 4 and gradients(ours).keys() == gradients(theirs).keys()
    for name, expected in gradients(theirs).items():
        assert_within_fp8_rounding(gradients(ours)[name], expected)
    with models[0].disable_adapter():  # The adapters matter by more than twice that bound.
        assert (ours(*inputs) - results[1]).norm() > 2**-3 * results[1].norm()


@pytest.mark.parametrize(("patch_first", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_lora_lowers_the_loss_and_is_saved_and_loaded(checkpoint, tmp_path, patch_first, dtype):
    model, inputs = (load_patched if patch_first else load)(checkpoint, dtype=dtype), batch()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **LORA | {"target_modules": []}))
    if not patch_first:
        moesaic.patch(model, "fast")
    frozen = {name: p.clone() for name, p in model.named_parameters() if not p.requires_grad}
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(8):
        losses.append(model(**inputs).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]
    assert_same_bits({name: model.get_parameter(name) for name in frozen}, frozen)
    with model.disable_adapter():
        assert_same_bits(model(**inputs).loss, losses[0])
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(load_patched(checkpoint, dtype=dtype), tmp_path)
    assert_same_bits(loaded(**inputs).logits, model(**inputs).logits)
    loaded.load_adapter(tmp_path, "second")
    loaded.set_adapter("second")
    assert_same_bits(loaded(**inputs).logits, model(**inputs).logits)


def test_an_adapter_is_never_added_to_the_codes(checkpoint):
    model = with_lora(load_patched(checkpoint), **LORA | {"target_modules": []})
    inputs = batch()
    expected = model(**inputs).logits
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="Float8"):
            model.base_model.merge_adapter(safe_merge=safe_merge)
    assert_same_bits(model(**inputs).logits, expected)
    register()
    experts = load(checkpoint, experts_implementation="moesaic").get_submodule(EXPERTS)
    block = with_lora(torch.nn.ModuleDict({"experts": experts}), **LORA | {"target_modules": []})
    with pytest.raises(ValueError, match="ignores their scales"):
        block.experts(*expert_inputs(experts))


def test_an_adapter_that_was_rounded_to_fp8_is_refused(checkpoint):
    model = peft.get_peft_model(
        load_patched(checkpoint),
        peft.LoraConfig(**LORA | {"target_modules": []}),
        autocast_adapter_dtype=False,
    )
    with pytest.raises(ValueError, match="autocast_adapter_dtype"):
        model(**batch())


def test_it_stays_patched_when_another_model_is_loaded_and_in_copies(checkpoint, tmp_path):
    model, inputs = load_patched(checkpoint), batch()
    expected = model(**inputs).logits
    load(checkpoint)
    torch.save(model, tmp_path / "model.pt")
    for each in (model, copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert_same_bits(each(**inputs).logits, expected)


def test_a_layer_compiles_to_one_graph(checkpoint):
    torch.compiler.reset()
    block, x = load_patched(checkpoint).model.layers[0].mlp, torch.randn(1, 5, 256)
    load(checkpoint)
    assert_same_bits(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


def converted(changes=None, **scheme):
    """A model with FP8 modules, whose tensors are on the meta device."""
    model = build("qwen3_moe", num_hidden_layers=1, **SIZES | (changes or {}))
    config = transformers.FineGrainedFP8Config(**scheme)
    return finegrained_fp8.replace_with_fp8_linear(model, ["lm_head"], quantization_config=config)


def fill(module, name, scale_dtype=torch.float32):
    """Gives the module random codes and scales, and returns the weight that they stand for."""
    pow2, shape = scale_dtype == torch.float8_e8m0fnu, getattr(module, name).shape
    codes, scales, *_ = moesaic.quantize_weight(torch.randn(shape) * shape[-1] ** -0.5, pow2=pow2)
    setattr(module, name, torch.nn.Parameter(codes))
    setattr(module, f"{name}_scale_inv", torch.nn.Parameter(scales.to(scale_dtype)))
    return moesaic.QuantizedWeight(codes, scales.to(scale_dtype).float(), pow2=pow2)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_scales_are_widened_and_e8m0_implies_pow2(scale_dtype, limit):
    model = converted({"swiglu_limit": limit})
    experts, query = model.get_submodule(EXPERTS), model.get_submodule(QUERY)
    projections = [fill(experts, name, scale_dtype) for name in ("gate_up_proj", "down_proj")]
    weight, inputs = fill(query, "weight", scale_dtype), expert_inputs(experts)
    moesaic.patch(model, "fast")
    assert_same_bits(experts(*inputs), moesaic.experts(*inputs, *projections, limit=limit))
    assert_same_bits(query(inputs[0]), moesaic.linear(inputs[0], weight))


@pytest.mark.parametrize("changes", [{"hidden_act": "gelu"}, {"swiglu_alpha": 1.702, "swiglu_limit": 0.5}])
@pytest.mark.parametrize("patched", [True, False], ids=["patch", "register"])
def test_other_activations_are_the_modules_own(changes, patched):
    model = converted(changes)
    experts = model.get_submodule(EXPERTS)
    gate_up, down = (fill(experts, name) for name in ("gate_up_proj", "down_proj"))
    if patched:
        moesaic.patch(model, "fast")
    else:
        register()
        experts.config._experts_implementation = "moesaic"
    x, ids, weights = expert_inputs(experts)
    plan = moesaic.plan_dispatch(ids, experts.num_experts)
    rows = experts._apply_gate(moesaic.grouped_linear(moesaic.dispatch(x, plan), gate_up, plan.offsets))
    expected = moesaic.combine(moesaic.grouped_linear(rows, down, plan.offsets), weights, plan)
    assert_same_bits(experts(x, ids, weights), expected)


def test_a_block_diagonal_layer_gives_each_group_its_rows():
    model, x = converted(), torch.randn(2, 5, 3, 256)
    model.grouped = layer = finegrained_fp8.FP8GroupedLinear(256, 384, 3, (128, 128), has_bias=True)
    model.ragged = finegrained_fp8.FP8GroupedLinear(256, 384, 2, (128, 128))
    codes, scales, *_ = fill(layer, "weight")
    torch.nn.init.normal_(layer.bias)
    assert moesaic.patch(model, "fast").reasons == {"ragged": "its groups share blocks of the weight"}
    groups = zip(x.unbind(-2), codes.split(128), scales.split(1), layer.bias.split(128), strict=True)
    expected = [moesaic.linear(own, moesaic.QuantizedWeight(*parts), bias) for own, *parts, bias in groups]
    assert_same_bits(layer(x), torch.stack(expected, -2))


@pytest.mark.parametrize(
    ("changes", "scheme", "reason"),
    [
        ({}, {"activation_scheme": "static"}, "the scales of its inputs are static, not dynamic"),
        ({}, {"weight_block_size": (1, 32)}, "each of its scales covers 1 x 32, not 128 x 128"),
        ({}, {"weight_block_size": None}, "each of its scales covers a whole matrix, not 128 x 128"),
        ({"hidden_size": 192}, {}, "has 192 inputs, which is not a multiple of 128"),
    ],
    ids=["static", "mxfp8", "per-tensor", "ragged"],
)
def test_other_schemes_are_skipped_with_the_reason(changes, scheme, reason):
    model = converted(changes, **scheme)
    report = moesaic.patch(model, "fast")
    assert reason in report.reasons[EXPERTS] and reason in report.reasons[QUERY]
    register()
    experts = model.get_submodule(EXPERTS)
    experts.config._experts_implementation = "moesaic"
    with pytest.raises(ValueError, match=reason):
        experts(*expert_inputs(experts))


def test_fp4_experts_are_skipped_and_their_fp8_neighbours_swapped():
    """transformers has moved this setting from the model's config to the scheme's."""
    report = moesaic.patch(converted({"expert_dtype": "fp4"}, expert_dtype="fp4"), "fast")
    assert report.reasons == {EXPERTS: "its weights are packed into 4 bits, not e4m3"}
    assert QUERY in report.swapped["linear"]
