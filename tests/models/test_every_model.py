"""`moesaic.patch` on every mixture-of-experts architecture in the installed transformers.

The table of models in the manual is what these tests find. Running this file as a script rewrites it.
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

import moesaic

pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/transformers.md"
TABLE = re.compile(r"(?<=\| Architectures \|\n\| --- \| --- \| --- \| --- \|\n)(\|.*\n)*")
FLAG = {"output_router_logits": True}

# The start of the message with which each of these refuses `routing=`.
NO_REPLAY = {
    "diffusion_gemma": "expected shape",
    "inkling2_loop": "the ids of .* must reach a router once",
    "jetmoe": "JetMoE's layers have two routers each",
    "phimoe": ".* cannot replay ids, because patch skipped it",
}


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


def router_calls(model, routers, inputs):
    """(name, args, kwargs) for each call of a router in one forward pass."""
    calls = []
    hooks = [
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, *call, name=name: calls.append((name, *call)), with_kwargs=True
        )
        for name in routers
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

    calls = router_calls(plain, routers, inputs)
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


def outcome(architecture):
    """An architecture's models have the same routers, but not always the same loss."""
    routers, losses, replays = zip(
        *(examine(architecture, cls) for cls in model_classes(architecture)), strict=True
    )
    assert len(set(routers)) == len(set(replays)) == 1
    return routers[0], "yes" if "yes" in losses else "no", replays[0]


def outcomes_in_the_manual():
    rows = [line.strip("| ").split(" | ") for line in TABLE.search(MANUAL.read_text())[0].splitlines()]
    return {name: tuple(cells) for *cells, names in rows for name in re.findall(r"`(\w+)`", names)}


def rewrite_the_manual():
    rows = {}
    for architecture in architectures():
        rows.setdefault(outcome(architecture), []).append(f"`{architecture}`")
    lines = [f"| {' | '.join(cells)} | {', '.join(rows[cells])} |\n" for cells in sorted(rows, reverse=True)]
    MANUAL.write_text(TABLE.sub("".join(lines), MANUAL.read_text()))


def is_newest():
    """Whether the manual's table is for the installed version."""
    return f"This table is for transformers {transformers.__version__}" in MANUAL.read_text()


@pytest.mark.parametrize("architecture", architectures())
def test_it_matches_the_unpatched_model_and_the_manual(architecture):
    found, listed = outcome(architecture), outcomes_in_the_manual()[architecture]
    if not is_newest() and found[1] == "no":  # `examine` has seen that this version computes no such loss.
        listed = (listed[0], "no", listed[2])
    assert found == listed


def test_the_manual_lists_the_installed_architectures():
    listed, installed = set(outcomes_in_the_manual()), set(architectures())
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
    rewrite_the_manual()
