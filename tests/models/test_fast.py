"""`moesaic.patch(model, "fast")` and `register()`: the experts, the norms and the language-model loss."""

import copy
import pickle
import re
import subprocess
import sys

import accelerate
import exact_models
import pytest
import torch
import transformers
from every_model import build as build_any
from every_model import model_classes
from forced_routing import forced_step
from support.memory import largest_allocation, saved_for_backward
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
    counting,
    counts,
    gradients,
    kernels_of,
    large_results,
    pair,
)
from transformers.loss import loss_utils

import moesaic
from moesaic.integrations.transformers import register

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_device")]

EXPERTS, NORM = "model.layers.0.mlp.experts", "model.norm"
MIXTRAL = KERNELS["mixtral"] | {"experts": 2, "rms_norm": 5, "log_probs": 1}


def fast_pair(architecture="mixtral", **changes):
    return pair(architecture, mode="fast", **changes)


def test_the_report_and_the_kernels():
    model = build("mixtral")
    report = moesaic.patch(model, mode="fast")
    assert (counts(report), report.skipped) == (SWAPPED["mixtral"] | {"experts": 2, "norm": 5, "loss": 1}, [])
    assert kernels_of(model, batch()) == MIXTRAL


@pytest.mark.parametrize("restore", ["undo", "unpatch"])
def test_the_mode_changes_only_after_unpatch(restore):
    model = build("mixtral")
    report = moesaic.patch(model, "fast")
    with pytest.raises(ValueError, match="already patched"):
        moesaic.patch(model, "routing")
    report.undo() if restore == "undo" else moesaic.unpatch(model)
    assert b"moesaic" not in pickle.dumps(model) and not kernels_of(model, batch())
    moesaic.patch(model, "fast")
    report.undo()  # What a later call swapped is not this report's to restore.
    assert kernels_of(model, batch()) == MIXTRAL


def test_a_model_that_shares_the_config_is_unchanged():
    model = build("mixtral")
    other, settings = type(model)(model.config), copy.deepcopy(vars(model.config))
    moesaic.patch(model, "fast")
    assert vars(model.config) == settings and not kernels_of(other, batch())


def test_a_dense_model_has_norms_and_a_loss():
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**COMMON, **DENSE))
    patched = copy.deepcopy(plain)
    assert counts(moesaic.patch(patched, "fast")) == {"norm": 5, "loss": 1}
    assert_same_step(plain, patched, batch())


def test_it_reads_no_weights_and_leaves_the_generator_alone():
    model = build("qwen3_moe", "meta")
    state = torch.get_rng_state()
    assert not moesaic.patch(model, "fast").skipped
    assert torch.equal(torch.get_rng_state(), state)


def test_offloaded_weights(device):
    plain, patched = fast_pair()
    inputs = batch()
    accelerate.cpu_offload(patched, device)
    assert_same_outputs(patched(**inputs), plain(**inputs))
    assert kernels_of(patched, inputs) == MIXTRAL


@pytest.mark.parametrize("architecture", CONFIGS)
def test_generate(architecture):
    prompt = batch()["input_ids"][1:, :4]
    expected, actual = (
        model.eval().generate(prompt, max_new_tokens=4, do_sample=False)
        for model in fast_pair(architecture, output_router_logits=False)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_replay_under_checkpointing(reentrant):
    plain, patched = fast_pair("qwen3_moe", use_cache=False, output_router_logits=False)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs, expected = forced_step(plain, batch())
    actual = patched(**inputs)
    assert_same_outputs(actual, expected)
    expected.loss.backward()
    actual.loss.backward()
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_in_16_bits_it_errs_no_more_than_transformers(device, precision):
    """Every token picks all experts, so that rounding cannot change the routing."""
    exact = build("mixtral", num_experts_per_tok=4).bfloat16().float()
    plain = copy.deepcopy(exact).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    patched, inputs, results = copy.deepcopy(plain), batch(), []
    moesaic.patch(patched, "fast")
    for model in (exact, plain, patched):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast" and model is not exact):
            output = model(**inputs)
        output.loss.backward()
        results.append((output.logits, torch.cat([each.flatten() for each in gradients(model).values()])))
    for wanted, theirs, ours in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype and (ours - wanted).norm() < 1.5 * (theirs - wanted).norm()


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v4"])
def test_it_compiles_as_one_graph(architecture):
    plain, patched = fast_pair(architecture, use_cache=False, output_router_logits=False)
    graphs = []
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    assert_same_step(plain, patched, batch())
    (graph,) = graphs
    assert all(re.search(rf"_moesaic\.{name}", graph) for name in ("experts", "rms_norm", "log_probs"))


def compiled_attention_masks(architecture, inputs, change=lambda model: None, **changes):
    """Whether each layer's attention gets a mask. The outputs must be those of the unpatched, eager model."""
    plain = exact_models.build(architecture, **changes)
    change(plain)
    patched, masks = copy.deepcopy(plain), []

    def backend(graph, _):
        nodes = [node for node in graph.graph.nodes if "scaled_dot_product_attention" in str(node.target)]
        masks.extend(node.kwargs["attn_mask"] is not None for node in nodes)
        return graph.forward

    moesaic.patch(patched, "fast")
    torch.compiler.reset()
    # transformers breaks the graph when it first hooks the layers for their hidden states.
    patched.compile(fullgraph="output_hidden_states" not in inputs, backend=backend)
    tokens = torch.randint(2, 20, (2, 6))
    expected, got = (model(tokens, use_cache=False, **inputs).to_tuple() for model in (plain, patched))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    return masks


@pytest.mark.parametrize("architecture", sorted(exact_models.ARCHITECTURES.keys() - {"llama", "qwen3"}))
def test_compiled_attention_gets_no_mask_that_is_only_causal(architecture):
    assert compiled_attention_masks(architecture, {}) == [False, False]


def test_a_compiled_model_without_a_mask_still_records_its_layers():
    masks = compiled_attention_masks("mixtral", {"output_hidden_states": True})
    assert masks and not any(masks)


@pytest.mark.parametrize("cause", ["attention_mask", "position_ids", "sliding_window"])
def test_compiled_attention_keeps_any_other_mask(cause):
    values = {"attention_mask": [[0, 0, 1, 1, 1, 1]] * 2, "position_ids": [[0, 1, 2, 0, 1, 2]] * 2}
    inputs, changes = ({cause: torch.tensor(values[cause])}, {}) if cause in values else ({}, {cause: 3})
    assert compiled_attention_masks("mixtral", inputs, **changes) == [True, True]


@pytest.mark.parametrize("source", ["hook", "subclass", "function"])
def test_compiled_attention_keeps_a_mask_from_other_code(source, monkeypatch):
    window = torch.ones(1, 1, 6, 6, dtype=torch.bool).tril().triu(-1)
    mixtral = transformers.models.mixtral.modeling_mixtral

    class Windowed(mixtral.MixtralModel):
        def forward(self, input_ids, attention_mask, **others):
            return super().forward(input_ids, window, **others)

    def give_window(layer, args, kwargs):
        assert not any("moesaic" in name for name in kwargs)
        return args, kwargs | {"attention_mask": window}

    def change(model):
        if source == "hook":
            for layer in model.model.layers:
                layer.register_forward_pre_hook(give_window, with_kwargs=True)
        elif source == "subclass":
            model.model.__class__ = Windowed
        else:
            moesaic.patch(copy.deepcopy(model))  # which makes our classes while the function is stock
            monkeypatch.setattr(mixtral, "create_causal_mask", lambda **_: window)

    assert compiled_attention_masks("mixtral", {}, change) == [True, True]


IN_A_NEW_PROCESS = """
import pathlib, pickle, sys, torch

model, inputs, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
with torch.autograd.profiler.profile() as profile:
    torch.testing.assert_close(model(**inputs).loss, expected)
print(*{event.name for event in profile.function_events})
"""


def test_copies_and_pickles_are_patched_and_checkpoints_are_not(tmp_path):
    plain, patched = fast_pair(output_router_logits=False)
    inputs = batch()
    (tmp_path / "job").write_bytes(pickle.dumps((patched, inputs, plain(**inputs).loss.detach())))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path / "job"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert all(f"_moesaic::{name}" in output for name in ("experts", "rms_norm", "log_probs"))

    twin = copy.deepcopy(patched)
    assert kernels_of(twin, inputs) == kernels_of(patched, inputs)
    moesaic.unpatch(twin)
    assert not kernels_of(twin, inputs)

    patched.save_pretrained(tmp_path / "saved")
    assert not any(b"moesaic" in file.read_bytes() for file in (tmp_path / "saved").iterdir())


# The experts


@pytest.mark.parametrize(
    ("architecture", "changes", "kernel"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "grouped_linear"),
        ("deepseek_v4", {"swiglu_limit": 0.3}, "experts"),
        ("deepseek_v4", {"swiglu_limit": 0.3, "hidden_act": "gelu"}, "grouped_linear"),
    ],
)
def test_the_activation_is_the_configs(architecture, changes, kernel):
    plain, patched = fast_pair(architecture, **changes)
    assert_same_step(plain, patched, batch())
    assert kernels_of(patched, batch()).keys() & {"experts", "grouped_linear"} == {kernel}


@pytest.mark.parametrize("way", ["patch", "register"])
def test_a_hook_on_the_activation_takes_effect(way):
    plain, patched = fast_pair()
    if way == "register":
        moesaic.unpatch(patched)
        register()
        patched.set_experts_implementation("moesaic")
    for model in (plain, patched):
        model.get_submodule(EXPERTS).act_fn.register_forward_hook(lambda _, args, output: 2 * output)
    assert_same_step(plain, patched, batch())


class Packed(torch.Tensor):
    """As torchao's weights are: a subclass that reports the dtype of the original."""


@pytest.mark.parametrize("quantize", [lambda w: w.to(torch.float8_e4m3fn), lambda w: w.as_subclass(Packed)])
def test_weights_that_were_quantized_in_place_are_skipped(quantize):
    model = build("mixtral")
    experts = model.get_submodule(EXPERTS)
    experts.down_proj = torch.nn.Parameter(quantize(experts.down_proj.data), requires_grad=False)
    assert moesaic.patch(model, "fast").reasons == {EXPERTS: "its weights are quantized"}


def test_experts_that_belie_their_declaration_are_skipped():
    model = build("mixtral")
    model.get_submodule(EXPERTS).has_bias = True
    assert "gave other hidden states in a trial run" in moesaic.patch(model, "fast").reasons[EXPERTS]


def test_register_serves_from_pretrained(tmp_path):
    plain = build("qwen3_moe", output_router_logits=False)
    plain.save_pretrained(tmp_path)
    register()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moesaic")
    assert_same_step(plain, model, batch())
    assert kernels_of(model, batch()) == {"experts": 2} and not kernels_of(plain, batch())


# The norms


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "qwen3_next"])
def test_a_norm_rounds_where_the_original_does(architecture):
    """Rounding at the wrong step changes a quarter of the values. The order of the sum changes very few."""
    plain = build_any(model_classes(architecture)[0]).bfloat16()
    plain.get_submodule(NORM).weight.data.normal_()
    patched, x = copy.deepcopy(plain), torch.randn(100, 32).bfloat16()
    assert NORM in moesaic.patch(patched, "fast").swapped["norm"]
    assert (patched.get_submodule(NORM)(x) != plain.get_submodule(NORM)(x)).float().mean() < 0.01


def test_a_norm_whose_epsilon_is_ambiguous_is_skipped():
    model = build_any(model_classes("qwen3_next")[0])
    norm = model.get_submodule(NORM)
    norm.variance_epsilon = 2 * norm.eps
    assert "gave other hidden states in a trial run" in moesaic.patch(model, "fast").reasons[NORM]


def test_a_norm_takes_its_input_by_name():
    x = torch.randn(3, 32)
    expected, actual = (model.get_submodule(NORM)(hidden_states=x) for model in fast_pair())
    torch.testing.assert_close(actual, expected)


# The loss


@pytest.mark.parametrize(
    "options",
    [
        lambda labels: {"num_items_in_batch": 7},
        lambda labels: {"num_items_in_batch": torch.tensor(7)},
        lambda labels: {"shift_labels": labels.flip(1)},
        lambda labels: {"shift_labels": labels.flatten(), "num_items_in_batch": 100},
        lambda labels: {"labels": labels.clamp_min(5), "ignore_index": 5},
        lambda labels: {"labels": labels[:, -3:], "logits_to_keep": 3},
        lambda labels: {"labels": torch.full_like(labels, -100), "num_items_in_batch": 7},
    ],
    ids=["items", "items in a tensor", "shifted", "flat", "ignore_index", "last logits", "no labels"],
)
def test_the_arguments_of_the_loss(options):
    inputs = batch()
    assert_same_step(*fast_pair(), inputs | options(inputs["labels"]))


def test_the_mean_over_no_labels_is_nan_and_has_no_gradient_as_in_transformers():
    for model in fast_pair(output_router_logits=False):
        loss = model(**batch() | {"labels": torch.full((4, 12), -100)}).loss
        loss.backward()
        assert loss.isnan() and not any(gradient.any() for gradient in gradients(model).values())


def test_the_loss_makes_no_copy_of_the_logits(device):
    """They are the largest tensor of a training step. Their gradient is the only other one of their size."""
    plain, patched = (model.bfloat16() for model in fast_pair(vocab_size=4096))
    inputs = {name: tensor.repeat(32, 1) for name, tensor in batch().items()}  # Each thread has scratch rows.
    logits = patched(**inputs).logits.detach().requires_grad_()

    def copies(model):
        return large_results(logits.numel() // 2, lambda: model(**inputs).loss.backward())

    def loss():
        return patched.loss_function(logits, inputs["labels"], logits.shape[-1])

    assert copies(patched) == [torch.bfloat16] * 2 and torch.float32 in copies(plain)
    # Nor does the kernel make one in its workspace, or keep one.
    assert largest_allocation(device, loss) < logits.nbytes / 4
    largest = largest_allocation(device, lambda: loss().backward())
    assert largest == logits.nbytes or (device == "cuda" and largest < 1.01 * logits.nbytes)
    kept = [each for each in saved_for_backward(loss) if each.nbytes > logits.nbytes / 100]
    assert [each.data_ptr() for each in kept] == [logits.data_ptr()]


def test_a_loss_function_of_the_users_is_kept():
    model, calls = build("mixtral"), []
    model.loss_function = own = counting(model.loss_function, calls)
    assert moesaic.patch(model, "fast").reasons == {"": "it has a loss_function of its own"}
    assert "log_probs" not in kernels_of(model, batch()) and calls

    model = fast_pair()[1]
    model.loss_function = own
    moesaic.unpatch(model)
    assert model.loss_function is own


@pytest.mark.parametrize("when", ["before", "after", "before unpickling"])
@pytest.mark.parametrize("name", ["ForCausalLM", "fixed_cross_entropy"])
def test_a_patch_of_transformers_loss_is_kept(name, when, monkeypatch):
    model, calls = build("mixtral", output_router_logits=False), []
    if when != "before":
        moesaic.patch(model, "fast")
    names = loss_utils.LOSS_MAPPING if name == "ForCausalLM" else vars(loss_utils)
    monkeypatch.setitem(names, name, counting(names[name], calls))
    if when == "before":
        assert moesaic.patch(model, "fast").reasons == {"": "its loss_function is not transformers' own"}
    if when == "before unpickling":
        with pytest.warns(UserWarning, match="loss unpatched"):
            model = pickle.loads(pickle.dumps(model))
    assert "log_probs" not in kernels_of(model, batch()) and calls


def test_a_float64_model_is_refused():
    with pytest.raises(ValueError, match="no float64 kernels"):
        moesaic.patch(build("mixtral").double(), "fast")
