"""`moesaic.patch` on every mixture-of-experts architecture in the installed transformers.

The tables of models in the manual are what these tests find. Running this file as a script rewrites them.
"""

import copy
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from every_model import architectures, batch, build, model_classes
from forced_routing import forced_routing
from tiny_models import assert_same_outputs, counting, gradients, kernel_calls
from transformers.loss.loss_utils import ForCausalLMLoss

import moesaic

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/models.md"
FLAG = {"output_router_logits": True}

# The start of the message with which each of these refuses `routing=`.
NO_REPLAY = {
    "diffusion_gemma": "expected shape",
    "inkling2_loop": "the ids of .* must reach a router once",
    "jetmoe": "JetMoE's layers have two routers each",
    "phimoe": ".* cannot replay ids, because patch skipped it",
}
LATE_INTERFACE = {"aria", "longcat_flash", "step3p7"}


def step(model, inputs):
    """Returns the output, and leaves the gradients in the model."""
    model.zero_grad()
    torch.manual_seed(1)  # for dropout
    output = model(**inputs)
    (output.loss if "labels" in inputs else output.logits.square().mean()).backward()
    return output


def assert_same_step(plain, expected, patched, inputs):
    assert_same_outputs(step(patched, inputs), expected)
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=1e-3, atol=1e-5)


def has_balance_loss(model, inputs):
    """Whether the unpatched model calls transformers' loss, and has router logits to give it."""
    if "load_balancing_loss_func" not in inspect.getsource(type(model)):
        return False
    return isinstance(model(**inputs | FLAG | {"labels": None}).aux_loss, torch.Tensor)


def calls_of(model, names, inputs):
    """(name, args, kwargs) for each call of the named modules in one forward pass."""
    calls = []
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, *call, name=name: calls.append((name, *call)), with_kwargs=True
        )
        for name in names
    ]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return calls


def check_autocast(plain, patched, name, args, kwargs):
    """The trial covers the dtypes of a model in bf16, but not those under autocast."""
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected, actual = (model.get_submodule(name)(*args, **kwargs) for model in (plain, patched))
    assert [getattr(each, "dtype", None) for each in actual] == [
        getattr(each, "dtype", None) for each in expected
    ]


def check_replay(plain, patched, routers, inputs):
    """Under checkpointing, against the unpatched model whose top-k is overruled."""
    with forced_routing(plain.train(), routers) as forced:
        expected = step(plain, inputs)
    patched.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert not torch.allclose(step(patched, inputs).logits, expected.logits, rtol=1e-4, atol=2e-5)
    assert_same_step(
        plain, expected, patched, inputs | {"routing": forced.routing(inputs["input_ids"].shape)}
    )


def check_no_replay(patched, routers, inputs, message):
    layers = {re.match(r".*?\.\d+", name)[0] for name in routers}
    with pytest.raises(ValueError, match=f"^routing: {message}"):
        patched(**inputs, routing=torch.full((*inputs["input_ids"].shape, len(layers), 2), -1))


def examine(architecture, model_class):
    """Checks one model. Returns what became of its routers, of its balance loss, and of `routing=`."""
    torch.manual_seed(0)
    plain = build(model_class)
    patched, inputs = copy.deepcopy(plain), batch(plain)
    try:
        report = moesaic.patch(patched)
    except ValueError as error:
        reason = re.search(r"can be swapped; skipped .*? \((.*)\)$|expected a transformers model", str(error))
        return f"no: {reason[1] or 'it has none'}", "no", "no"

    routers = report.swapped.get("router", [])
    skipped = [name for name in report.skipped if name]
    assert not (routers and skipped), report
    with_loss = has_balance_loss(plain, inputs)
    assert ("balance loss" in report.swapped) == with_loss, report
    inputs |= FLAG if with_loss else {}

    calls = calls_of(plain, routers, inputs)
    with kernel_calls() as kernels:
        patched(**inputs)
    assert kernels["route"] >= len(calls) >= bool(routers) and kernels["loss"] == with_loss
    assert_same_step(plain, step(plain, inputs), patched, inputs)
    if calls and not hasattr(plain.get_submodule(routers[0]), "route_tokens_to_experts"):  # not a whole block
        check_autocast(plain, patched, *calls[-1])

    if architecture in NO_REPLAY:
        check_no_replay(patched, routers + skipped, inputs, NO_REPLAY[architecture])
    else:
        check_replay(plain, patched, routers, inputs)
    return (
        "yes" if routers else f"no: {report.reasons[skipped[0]]}",
        "yes" if with_loss else "no",
        "no" if architecture in NO_REPLAY else "yes",
    )


def is_plain_norm(norm):
    """Whether it takes one input, normalises whole rows, and then applies one vector of weights."""
    return (
        [name for name, _ in norm.named_parameters()] == ["weight"]
        and len(inspect.signature(norm.forward).parameters) == 1
        and getattr(norm, "group_size", None) is None
        and "InputScaled" not in type(norm).__name__
    )


def calls_the_next_token_loss(model, inputs):
    spy, calls = copy.copy(model), []
    spy.loss_function = counting(model.loss_function, calls)
    with torch.no_grad():
        spy(**inputs)
    return calls == [ForCausalLMLoss]


def check_fast_kernels(plain, patched, inputs, experts, norms, with_loss):
    """Each call of a module is one of a kernel, or two for experts that are composed."""
    with kernel_calls() as kernels:
        patched(**inputs)
    expert_calls, norm_calls = (len(calls_of(plain, names, inputs)) for names in (experts, norms))
    assert kernels["experts"] + kernels["grouped_linear"] / 2 == expert_calls >= bool(experts)
    assert (kernels["rms_norm"], kernels["log_probs"]) == (norm_calls, with_loss)


def examine_fast_mode(model_class):
    """Checks one model. Returns what became of its experts, of its RMSNorms, and of its loss."""
    torch.manual_seed(0)
    # In the oldest supported version, Doge's MoE layer fails unpatched.
    plain = build(model_class, **{"is_moe": is_newest()} if "Doge" in model_class.__name__ else {})
    patched, registered, inputs = copy.deepcopy(plain), copy.deepcopy(plain), batch(plain)
    modules = dict(plain.named_modules())
    experts = [name for name, module in modules.items() if hasattr(module, "has_gate")]
    all_norms = [name for name, module in modules.items() if "RMSNorm" in type(module).__name__]
    norms = [name for name in all_norms if is_plain_norm(modules[name])]
    with_loss = model_class.main_input_name == "input_ids" and calls_the_next_token_loss(plain, inputs)
    if not (experts or norms or with_loss):
        with pytest.raises(ValueError, match=r"^model: "):
            moesaic.patch(patched, "fast")
        return "no", "none", "no"

    swapped = moesaic.patch(patched, "fast").swapped
    assert (swapped.get("experts", []), swapped.get("norm", [])) == (experts, norms)
    assert ("" in swapped.get("loss", [])) == with_loss
    inputs |= FLAG if "balance loss" in swapped else {}
    expected = step(plain, inputs)
    check_fast_kernels(plain, patched, inputs, experts, norms, with_loss)
    assert_same_step(plain, expected, patched, inputs)

    moesaic.integrations.transformers.register()
    registered.set_experts_implementation("moesaic")
    check_fast_kernels(plain, registered, inputs, experts, [], with_loss=False)
    assert_same_step(plain, expected, registered, inputs)
    return (
        "yes" if experts else "no",
        "none" if not norms else "all" if norms == all_norms else "the plain ones",
        "yes" if with_loss else "no",
    )


def routing_outcome(architecture):
    """An architecture's models have the same routers, but not always the same loss."""
    routers, losses, replays = zip(
        *(examine(architecture, cls) for cls in model_classes(architecture)), strict=True
    )
    assert len(set(routers)) == len(set(replays)) == 1
    return routers[0], "yes" if "yes" in losses else "no", replays[0]


def fast_outcome(architecture):
    """A vision or audio tower may add norms of another form."""
    experts, norms, losses = zip(*map(examine_fast_mode, model_classes(architecture)), strict=True)
    assert len(set(experts)) == len(set(losses)) == 1
    return experts[0], max(norms), losses[0]


def table(first_column):
    """Matches the rows of one of the manual's tables."""
    return re.search(rf"^\| {first_column} \|.*\n\| --- .*\n((?:\|.*\n)*)", MANUAL.read_text(), re.MULTILINE)


def outcomes_in_the_manual(first_column):
    rows = [line.strip("| ").split(" | ") for line in table(first_column)[1].splitlines()]
    return {name: tuple(cells) for *cells, names in rows for name in re.findall(r"`(\w+)`", names)}


def rewrite_table(first_column, outcome):
    rows = {}
    for architecture in architectures():
        rows.setdefault(outcome(architecture), []).append(f"`{architecture}`")
    lines = [f"| {' | '.join(cells)} | {', '.join(rows[cells])} |\n" for cells in sorted(rows, reverse=True)]
    old = table(first_column)
    MANUAL.write_text("".join([old.string[: old.start(1)], *lines, old.string[old.end(1) :]]))


def is_newest():
    """Whether the manual's tables are for the installed version."""
    return f"The tables are for transformers {transformers.__version__}" in MANUAL.read_text()


@pytest.mark.parametrize("architecture", architectures())
def test_it_matches_the_unpatched_model_and_the_manual(architecture):
    found, listed = routing_outcome(architecture), outcomes_in_the_manual("Routers")[architecture]
    if not is_newest() and found[1] == "no":  # `examine` has seen that this version computes no such loss.
        listed = (listed[0], "no", listed[2])
    assert found == listed


@pytest.mark.parametrize("architecture", architectures())
def test_fast_mode_matches_the_unpatched_model_and_the_manual(architecture):
    found, listed = fast_outcome(architecture), outcomes_in_the_manual("Experts")[architecture]
    if is_newest():
        assert found == listed
    else:  # Some models got the experts interface, or other norms, after the oldest supported version.
        assert (found[0], found[2]) == ("no" if architecture in LATE_INTERFACE else listed[0], listed[2])


@pytest.mark.parametrize("first_column", ["Routers", "Experts"])
def test_the_manual_lists_the_installed_architectures(first_column):
    listed, installed = set(outcomes_in_the_manual(first_column)), set(architectures())
    assert listed == installed if is_newest() else listed >= installed > {"mixtral"}


def patched_pair(architecture, **changes):
    plain = build(model_classes(architecture)[0], **changes)
    patched = copy.deepcopy(plain)
    return plain, patched, moesaic.patch(patched)


def dbrx_norm(order):
    sizes = {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": 2}
    return {"ffn_config": sizes | {"moe_normalize_expert_weights": order}}


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("axk2", {"n_group": 2, "topk_group": 2, "norm_topk_prob": False}),
        ("cohere2_moe", {"expert_selection_fn": "softmax", "norm_topk_prob": False}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False}),
        ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": True}),
        ("dbrx", dbrx_norm(None)),
        ("dbrx", dbrx_norm(2.0)),
        (
            "deepseek_v2",
            {"topk_method": "group_limited_greedy", "topk_group": 1, "routed_scaling_factor": 3.0},
        ),
        ("laguna", {"moe_router_logit_softcapping": 0.5}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 3.0}),
        ("mistral4", {"norm_topk_prob": False, "routed_scaling_factor": 3.0}),
    ],
)
def test_the_config_is_followed(architecture, changes):
    plain, patched, report = patched_pair(architecture, **changes)
    assert "router" in report.swapped and not any(report.skipped)
    inputs = batch(plain)
    assert_same_step(plain, step(plain, inputs), patched, inputs)


def test_groups_that_do_not_keep_other_experts_out_are_refused():
    """A.X-K2 gives the other groups' experts a score of 0, which beats one that the bias made negative."""
    with pytest.raises(ValueError, match="an expert outside its best groups can win"):
        patched_pair("axk2", n_group=4, topk_group=2)


@pytest.mark.parametrize("architecture", sorted({"qwen3_vl_moe", "dots3_note"} & set(architectures())))
def test_with_an_image(architecture):
    """The vision tower of dots3-note has routers too, which take no ids."""
    (model_class,) = (cls for cls in model_classes(architecture) if "Conditional" in cls.__name__)
    plain = build(model_class, image_token_id=2)
    patched, inputs, vision = copy.deepcopy(plain), batch(plain) | FLAG, plain.config.vision_config
    routers = moesaic.patch(patched).swapped["router"]
    inputs["input_ids"][0, 1:5] = 2
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 2).int()
    inputs["pixel_values"] = torch.randn(
        16, 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    )
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    assert_same_step(plain, step(plain, inputs), patched, inputs)
    check_replay(plain, patched, [name for name in routers if "language_model" in name], inputs)


def test_routers_that_share_a_layers_tokens_match_but_refuse_ids():
    """ERNIE-4.5-VL sends text and image tokens to different routers."""
    plain, patched, _ = patched_pair("ernie4_5_vl_moe")
    tokens = batch(plain)["input_ids"]
    inputs = {"input_ids": tokens, "moe_mm_token_type_ids": tokens % 2}
    expected, actual = (model.model.language_model(**inputs).last_hidden_state for model in (plain, patched))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    with pytest.raises(ValueError, match="routing: expected 2 ids for each of a router's"):
        patched.model.language_model(**inputs, routing=torch.full((*tokens.shape, 3, 2), -1))


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("flag", [{}, {"output_router_logits": False}, FLAG])
@pytest.mark.parametrize("architecture", ["glm4v_moe", "qwen3_omni_moe"])
def test_a_multimodal_model_adds_its_loss_when_it_does_unpatched(architecture, flag, in_config):
    plain, patched, report = patched_pair(architecture)
    assert "balance loss" in report.swapped
    for model in (plain, patched):
        model.config.text_config.output_router_logits = in_config
    inputs = batch(plain) | flag
    assert_same_outputs(patched(**inputs), plain(**inputs))


@pytest.mark.parametrize("place", ["class", "instance"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("architecture", "router", "method"),
    [
        ("longcat_flash", "model.layers.0.mlp.router", "get_topk_indices"),
        ("dbrx", "transformer.blocks.0.ffn", "route_tokens_to_experts"),
    ],
)
def test_a_patch_of_a_method_that_the_kernel_would_bypass_is_kept(
    architecture, router, method, when, place, monkeypatch
):
    model, calls = build(model_classes(architecture)[0]), []
    module = model.get_submodule(router)
    owner = type(module) if place == "class" else module
    if when == "after":
        moesaic.patch(model)
    monkeypatch.setattr(owner, method, counting(getattr(owner, method), calls))
    if when == "before":
        try:
            reasons = str(moesaic.patch(model))
        except ValueError as error:  # A patch of the class can leave nothing to swap.
            reasons = str(error)
        assert f"its {method} is not transformers' own" in reasons
    model(**batch(model))
    assert calls


if __name__ == "__main__":
    rewrite_table("Routers", routing_outcome)
    rewrite_table("Experts", fast_outcome)
