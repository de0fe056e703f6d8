"""`moesaic.patch` on small transformers models, against the same models unpatched."""

import copy
import inspect
import pickle
import sys

import pytest
import torch

import moesaic

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DENSE = {"intermediate_size": 32, "num_key_value_heads": 2}
CONFIGS = {
    "mixtral": {**DENSE, "num_local_experts": 4},
    "qwen3_moe": {**DENSE, "num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "ernie4_5_moe": {
        **DENSE,
        "moe_num_experts": 8,
        "moe_k": 2,
        "moe_intermediate_size": 16,
        "moe_layer_start_index": 0,
    },
    "deepseek_v3": {
        **DENSE,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 0,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "deepseek_v4": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "mlp_layer_types": ["hash_moe", "moe"],
        "head_dim": 32,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
    },
}
SWAPPED = {
    "mixtral": {"balance loss": 1, "router": 2},
    "qwen3_moe": {"balance loss": 1, "router": 2},
    "ernie4_5_moe": {"balance loss": 1, "router": 2},
    "deepseek_v3": {"router": 2},
    "deepseek_v4": {"balance loss": 1, "router": 2, "hyper-connection": 5, "stream mixing": 2},
}
OPERATIONS = {
    "router": {"route"},
    "balance loss": {"balance_loss"},
    "hyper-connection": {"mhc_pre", "mhc_post_pre", "mhc_head"},
    "stream mixing": {"mhc_post"},
}


@pytest.fixture(params=CONFIGS)
def architecture(request):
    return request.param


@pytest.fixture
def called(monkeypatch):
    """The names of the operations called so far."""
    names = set()

    def record(name, operation):
        return lambda *args, **kwargs: (names.add(name), operation(*args, **kwargs))[1]

    for name in set().union(*OPERATIONS.values()):
        monkeypatch.setattr(moesaic._ops, name, record(name, getattr(moesaic, name)))
    return names


def build(architecture, device="cpu", **changes):
    """A model whose gates, biases and hash table, often zero at initialisation, have an effect."""
    settings = COMMON | CONFIGS[architecture] | changes
    if "balance loss" in SWAPPED[architecture]:
        settings = {"output_router_logits": True, "router_aux_loss_coef": 0.1} | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "hc.base", "hc_base")):
            tensor.normal_(std=0.05)
        if name.endswith("gate.weight"):
            tensor.normal_(std=0.2)
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(2).indices)
    return model.to(device)


def pair(architecture, device="cpu", **changes):
    """(unpatched, patched) with equal weights."""
    plain = build(architecture, device, **changes)
    patched = copy.deepcopy(plain)
    moesaic.patch(patched)
    return plain, patched


def batch(device="cpu"):
    """Arithmetic progressions, which a small model can learn, with the first row padded."""
    tokens = (torch.randint(VOCABULARY, (4, 1)) + 3 * torch.arange(12)) % (VOCABULARY - 1) + 1
    mask = torch.ones_like(tokens)
    mask[0, 8:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(plain, patched, inputs):
    expected, actual = plain(**inputs), patched(**inputs)
    assert actual.keys() == expected.keys()
    for name in {"logits", "loss", "aux_loss", "router_logits"} & expected.keys():
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=2e-5)
    expected.loss.backward()
    actual.loss.backward()
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=1e-3, atol=1e-5)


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


def test_gradient_checkpointing(architecture, device):
    models = pair(architecture, device, use_cache=False)
    for model in models:
        model.gradient_checkpointing_enable()
    assert_same_step(*models, batch(device))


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
    assert inspect.signature(patched.forward) == inspect.signature(plain.forward)


def test_a_checkpoint_saved_patched_loads_unpatched(architecture, tmp_path, called):
    plain, patched = pair(architecture)
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)
    inputs = batch()
    torch.testing.assert_close(loaded(**inputs).logits, plain(**inputs).logits)
    assert not called


def test_the_report_tells_what_runs_and_undoes_it(architecture, called):
    model, inputs = build(architecture), batch()
    before, parameters = model(**inputs).loss, list(model.parameters())
    report = moesaic.patch(model)
    assert {kind: len(names) for kind, names in report.swapped.items()} == SWAPPED[architecture]
    assert "router x 2" in str(report)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(**inputs)
    assert called == set().union(*(OPERATIONS[kind] for kind in report.swapped))

    report.undo()
    report.undo()
    called.clear()
    assert torch.equal(model(**inputs).loss, before)
    assert not called
    assert not any("forward" in vars(module) for module in model.modules())


def test_other_models_are_untouched(architecture, called):
    plain = build(architecture)
    modeling = vars(sys.modules[type(plain).__module__])
    before = dict(modeling)
    patched = copy.deepcopy(plain)
    moesaic.patch(patched)
    patched(**batch())
    called.clear()
    plain(**batch())
    assert not called
    assert all(modeling[name] is value for name, value in before.items())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(duplicate, called):
    plain, patched = pair("deepseek_v4")
    twin = duplicate(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    assert_same_step(plain, twin, batch())
    assert "balance_loss" in called


def test_compiles_as_one_graph_with_our_operations():
    plain, patched = pair("mixtral")
    patched.set_experts_implementation("batched_mm")
    patched.model(batch()["input_ids"])  # transformers installs its output hooks under a lock, once
    code = []

    def record(graph, inputs):
        code.append(graph.print_readable(print_output=False))
        return graph.forward

    inputs = batch()
    torch.testing.assert_close(
        torch.compile(patched, backend=record, fullgraph=True)(**inputs).loss, plain(**inputs).loss
    )
    assert "_moesaic.route" in code[0] and "_moesaic.loss" in code[0]


def test_tuple_outputs():
    plain, patched = pair("mixtral")
    inputs = batch()
    expected, actual = (model(**inputs, return_dict=False, use_cache=False) for model in (plain, patched))
    assert isinstance(actual, tuple)
    torch.testing.assert_close(actual, expected)


def test_weights_offloaded_by_accelerate(called):
    accelerate = pytest.importorskip("accelerate")
    model, inputs = build("deepseek_v4").eval(), batch()
    expected = model(**inputs).loss
    accelerate.cpu_offload(model, torch.device("cpu"))
    report = moesaic.patch(model)
    torch.testing.assert_close(model(**inputs).loss, expected)
    assert called == set().union(*OPERATIONS.values())
    report.undo()
    called.clear()
    torch.testing.assert_close(model(**inputs).loss, expected)
    assert not called


def test_a_forward_replaced_by_others_is_skipped():
    plain = build("deepseek_v4")
    patched = copy.deepcopy(plain)
    connection = patched.model.layers[0].ffn_hc
    connection.forward = lambda streams: type(connection).forward(connection, streams)
    assert moesaic.patch(patched).skipped == ["model.layers.0", "model.layers.0.ffn_hc"]
    assert_same_step(plain, patched, batch())


def test_refusals():
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**COMMON, **DENSE))
    with pytest.raises(ValueError, match=r"model: expected .*Mixtral.* got LlamaForCausalLM"):
        moesaic.patch(dense)
    with pytest.raises(ValueError, match="already patched"):
        moesaic.patch(pair("mixtral")[1])
    with pytest.raises(TypeError, match="model"):
        moesaic.patch("mixtral")
