"""Agreement with the routers, loss and hyper-connections of Hugging Face transformers, and GPT-2's logits."""

import importlib
from types import SimpleNamespace

import pytest
from support.calls import evaluate
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import normal, uniform
from support.logits import check_kept_set, gpt2_logits

import moesaic

pytestmark = pytest.mark.slow

HIDDEN = 64
# model: (router class, experts, top_k, our options)
ROUTERS = {
    "mixtral": ("MixtralTopKRouter", 8, 2, {}),
    "qwen3_moe": ("Qwen3MoeTopKRouter", 128, 8, {}),
    "gpt_oss": ("GptOssTopKRouter", 128, 4, {}),
    "ernie4_5_moe": ("Ernie4_5_MoeTopKRouter", 64, 6, {}),
    "deepseek_v2": (
        "DeepseekV2TopkRouter",
        160,
        6,
        {"num_groups": 8, "top_groups": 3, "group_score": "max", "scale": 16.0, "renormalize": False},
    ),
    "deepseek_v3": (
        "DeepseekV3TopkRouter",
        256,
        8,
        {"score": "sigmoid", "num_groups": 8, "top_groups": 4, "scale": 2.5},
    ),
    "deepseek_v4": ("DeepseekV4TopKRouter", 256, 6, {"score": "sqrt_softplus", "scale": 1.5}),
}


def modeling(model):
    pytest.importorskip("transformers")
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def randomized(module, device):
    for name, tensor in module.state_dict().items():
        tensor.normal_(std=0.02 if "correction" in name else tensor.shape[-1] ** -0.5)
    return module.to(device).requires_grad_(False)


def by_expert(weights, ids):
    """Some routers return their picks in no particular order."""
    ids, order = ids.long().sort(-1)
    return weights.gather(-1, order), ids


@pytest.mark.parametrize("model", ROUTERS)
def test_routers(device, model):
    router_class, experts, top_k, options = ROUTERS[model]
    config = SimpleNamespace(
        hidden_size=HIDDEN,
        num_experts=experts,
        num_local_experts=experts,
        num_experts_per_tok=top_k,
        norm_topk_prob=True,
        n_group=options.get("num_groups"),
        topk_group=options.get("top_groups"),
        topk_method="group_limited_greedy",
        routed_scaling_factor=options.get("scale"),
        scoring_func="sqrtsoftplus",
        moe_norm_min=1e-12,
    )
    router = randomized(getattr(modeling(model), router_class)(config), device)
    bias = next(
        (value.flatten() for name, value in router.state_dict().items() if "correction" in name), None
    )
    logits, *theirs = router(normal(50, HIDDEN, device=device))

    weights, ids = by_expert(*moesaic.route(logits, top_k, bias=bias, **options))
    expected_weights, expected_ids = by_expert(*theirs)
    assert_same_bits(ids, expected_ids, "ids")
    assert_near(weights, expected_weights, relative=1e-5, name="weights")


@pytest.mark.parametrize("masked", [False, True])
def test_load_balancing_loss(device, masked):
    logits = tuple(normal(60, 16, device=device) + normal(16, device=device) for _ in range(3))
    mask = (uniform(4, 15, device=device) < 0.7).long() if masked else None
    theirs = modeling("mixtral").load_balancing_loss_func
    (expected,), expected_gradients = evaluate(
        lambda logits: theirs(logits, 16, 2, mask), {"logits": logits}, ["logits"]
    )
    (loss,), gradients = evaluate(
        moesaic.balance_loss, {"logits": logits, "top_k": 2, "mask": mask}, ["logits"]
    )
    assert_near(loss, expected, relative=5e-6)
    for actual, wanted in zip(gradients["logits"], expected_gradients["logits"], strict=True):
        assert_near(actual, wanted, absolute=1e-5 * peak(wanted))


def test_hyper_connections(device, dtype):
    config = SimpleNamespace(hidden_size=512, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6)
    connection = randomized(modeling("deepseek_v4").DeepseekV4HyperConnection(config), device)
    head = randomized(modeling("deepseek_v4").DeepseekV4HyperHead(config), device)
    residual = normal(2, 9, 4, 512, device=device, dtype=dtype)

    layer_input, post, comb = moesaic.mhc_pre(residual, connection.fn, connection.scale, connection.base)
    hidden = moesaic.mhc_head(residual, head.hc_fn, head.hc_scale, head.hc_base)
    expected = (*connection(residual.float()), head(residual.float()))
    for actual, wanted in zip((post.squeeze(-1), comb, layer_input, hidden), expected, strict=True):
        assert_near(actual, wanted, absolute=1e-4)


def test_kept_set_of_gpt2_logits(device, dtype):
    for options in ({"top_k": 50}, {"top_p": 0.9}, {"top_k": 500, "top_p": 0.95, "temperature": 0.7}):
        check_kept_set(gpt2_logits().to(device, dtype), **options)
