"""`patch(mode="exact")`: a token's logits have the same bits however it is run, or the call raises."""

import copy
import functools
import io

import peft
import pytest
import torch
import transformers
from exact_models import ARCHITECTURES, build, every_precision, exact, prompts
from support.calls import cpu_only
from support.compare import assert_same_bits
from tiny_models import (
    VOCABULARY,
    assert_same_outputs,
    batch,
    counting,
    counts,
    gradients,
    kernels_of,
    modeling_file,
    with_lora,
)
from torch.nn import functional

import moesaic

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # The oldest release has no other.
]

every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)
LENGTH = 70  # more than a tile of keys


def decoded(model, tokens, cache, chunks):
    with torch.no_grad():
        return torch.cat(
            [model(part, past_key_values=cache).logits[0] for part in tokens[None].split(chunks, 1)]
        )


def other_ways(model, tokens):
    """The logits of one sequence, by name of the way in which it was run."""
    length, others = len(tokens), torch.randint(VOCABULARY, (3, len(tokens) + 11))
    chunks = [3, 1, 1, length - 9, 1, 1, 2]
    yield "dynamic cache", decoded(model, tokens, transformers.DynamicCache(), chunks)
    if not torch.is_autocast_enabled(tokens.device.type):  # transformers' static cache fails under autocast.
        yield (
            "static cache",
            decoded(model, tokens, transformers.StaticCache(model.config, length + 5), chunks),
        )
    for left in (0, 4, 11):
        ids, mask = others.clone(), torch.ones_like(others)
        ids[1, left : left + length], mask[1] = tokens, functional.pad(torch.ones(length), (left, 11 - left))
        yield f"after {left} of padding", model(ids, attention_mask=mask).logits[1, left : left + length]
    hidden = model.get_decoder()(ids, attention_mask=mask).last_hidden_state[1, 11:]
    yield "backbone", model.lm_head(hidden) / getattr(model.config, "logits_scaling", 1)
    packed = torch.cat([others[0, :7], tokens, others[0, :2]])[None]
    positions = torch.cat([torch.arange(each) for each in (7, length, 2)])[None]
    for mask in (None, torch.ones_like(packed)):
        yield "packed", model(packed, attention_mask=mask, position_ids=positions).logits[0, 7:-2]
    model.gradient_checkpointing_enable()
    yield "checkpointed", model.train()(tokens[None]).logits[0]


def assert_exact(model):
    tokens = torch.randint(VOCABULARY, (LENGTH,))
    alone = model(tokens[None], use_cache=False).logits[0]
    assert alone.isfinite().all()
    for name, logits in other_ways(model, tokens):
        assert_same_bits(logits, alone, name)


@every_architecture
@every_precision
def test_same_bits(architecture, device, precision):
    model = exact(architecture, torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        assert_exact(model)


@every_architecture
def test_the_same_check_fails_without_the_patch(architecture):
    with pytest.raises(AssertionError, match="dynamic cache"):
        assert_exact(build(architecture))


@every_architecture
def test_same_bits_with_lora_that_is_added_later(architecture):
    model = exact(architecture, torch.bfloat16)
    assert_exact(with_lora(model, target_modules="all-linear"))


def test_same_bits_in_fp16_and_with_lora_from_before():
    model = with_lora(build("qwen3_moe", torch.float16), target_modules="all-linear")
    moesaic.patch(model, "exact")
    assert_exact(model)


@cpu_only
@every_architecture
def test_matches_the_unpatched_model(architecture):
    """In fp32, where no router's choice is near enough to a tie to change."""
    plain, inputs = build(architecture, use_cache=False), batch()
    model = copy.deepcopy(plain)
    moesaic.patch(model, "exact")
    model.gradient_checkpointing_enable()
    outputs = [each(**inputs) for each in (model, plain)]
    for output in outputs:
        output.loss.backward()
        output.logits = output.logits[inputs["attention_mask"] == 1]
    assert_same_outputs(*outputs)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-3, atol=1e-5)


@every_architecture
@pytest.mark.parametrize("is_padded", [False, True], ids=["whole", "padded"])
def test_in_16_bits_it_errs_no_more_than_transformers(architecture, is_padded):
    """Both are compared with fp32, and all three are made to pick the same experts."""
    wide = build(architecture, torch.bfloat16, use_cache=False).float()
    plain, patched = copy.deepcopy(wide).bfloat16(), copy.deepcopy(wide).bfloat16()
    inputs = {name: tensor[0 if is_padded else 1 :] for name, tensor in batch().items()}
    moesaic.patch(patched, "exact")
    if architecture not in ("llama", "qwen3"):
        moesaic.patch(wide), moesaic.patch(plain)
        layers = sum(name.endswith(".experts") for name, _ in wide.named_modules())
        inputs["routing"] = torch.rand(*inputs["input_ids"].shape, layers, 7).topk(3).indices
    results = []
    for model in (wide, plain, patched):
        output = model(**inputs)
        output.loss.backward()
        grads = torch.cat([each.flatten() for each in gradients(model).values()])
        results.append((output.logits[inputs["attention_mask"] == 1], grads))
    for wanted, theirs, ours in zip(*results, strict=True):
        assert (ours - wanted).norm() < 1.5 * (theirs - wanted).norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("architecture", ["qwen3_moe", "qwen3", "deepseek_v3"])
def test_generate_has_the_bits_of_a_training_pass(architecture, implementation, cache):
    model, (ids, mask) = exact(architecture).eval(), prompts()
    model.set_attn_implementation(implementation)
    options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=mask, max_new_tokens=4, **options)
    logits = model(result.sequences, attention_mask=functional.pad(mask, (0, 4), value=1)).logits
    assert_same_bits(torch.stack(result.logits, 1), logits[:, -5:-1].float())


def test_a_packed_row_goes_on_from_its_cache():
    model, tokens = exact("llama"), torch.randint(VOCABULARY, (1, 9))
    cache = model(tokens[:, :8], position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])).past_key_values
    step = model(tokens[:, 8:], position_ids=torch.tensor([[5]]), past_key_values=cache)
    assert_same_bits(step.logits[0, 0], model(tokens[:, 3:]).logits[0, -1])


def test_a_block_diagonal_mask_packs():
    model, tokens = exact("llama"), torch.randint(VOCABULARY, (1, 7))
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(4, 4)).tril().bool()[None, None]
    assert_same_bits(model(tokens, attention_mask=mask).logits[:, 3:], model(tokens[:, 3:]).logits)


def test_a_compiled_model_keeps_its_bits():
    model, inputs, graphs = exact("qwen3_moe", torch.bfloat16), batch(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_bits(compiled(**inputs).logits, model(**inputs).logits)
    assert not graphs


def test_report_and_undo():
    model = build("qwen2_moe", torch.bfloat16)
    sibling, inputs = type(model)(model.config), batch()
    classes, before = [type(module) for module in model.modules()], sibling(**inputs).logits
    report = moesaic.patch(model, "exact")
    assert counts(report) == (
        {"balance loss": 1, "loss": 1, "router": 2, "experts": 2, "norm": 5}
        | {"linear": 17, "attention": 2, "activation": 4}
    )
    assert_same_bits(sibling(**inputs).logits, before)  # It shares the config.
    adapted = with_lora(model, target_modules=["q_proj"])
    adapted(**inputs)
    report.undo()
    assert not any(hasattr(type(module), "_moesaic_base") for module in adapted.modules())
    assert [type(module) for module in adapted.unload().modules()] == classes


def test_copies_and_pickles_stay_exact():
    model, file = exact("qwen2_moe"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_exact(twin)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12)), "got gpt2"),
        (lambda: build("llama", **DYNAMIC_ROPE), "rotary_emb: its dynamic RoPE depends on the length"),
        (lambda: build("llama", hidden_act="gelu"), "mlp: its activation is not SiLU"),
        (lambda: build("mixtral", hidden_act="gelu"), "experts: it is not a plain SwiGLU"),
        (lambda: with_lora(build("llama"), target_modules=["q_proj"], use_dora=True), "DoRA"),
        (lambda: with_lora(build("llama"), target_modules=["embed_tokens"]), "embed_tokens"),
        (lambda: peft.get_peft_model(build("llama"), peft.IA3Config()), "only LoRA"),
    ],
    ids=["architecture", "rope", "mlp", "experts", "dora", "embedding", "ia3"],
)
def test_patch_names_the_cause_and_changes_nothing(make, cause):
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=cause):
        moesaic.patch(model, "exact")
    assert [type(module) for module in model.modules()] == classes


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: exact("llama", attention_dropout=0.1), "self_attn: it applies dropout"),
        (lambda: exact("mixtral", router_jitter_noise=0.1), "mlp: it applies router jitter"),
        (lambda: with_lora(exact("llama"), lora_dropout=0.1), "lora_dropout.default: it applies dropout"),
    ],
    ids=["dropout", "jitter", "lora"],
)
def test_randomness_raises_in_training_only(make, cause):
    model = make()
    model.eval()(**batch())
    with pytest.raises(ValueError, match=cause):
        model.train()(**batch())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding inside a sequence"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, "custom attention mask"),
        ({"attention_mask": torch.full((1, 1, 4, 4), -1.0).triu(1)}, "custom attention mask"),
        ({"attention_mask": torch.ones(1, 3)}, "must cover all 4 tokens"),
        ({"position_ids": torch.tensor([[1, 2, 1, 2]])}, "must rise by 1 or restart at 0"),
        ({"position_ids": torch.tensor([[0, 1, 5, 6]])}, "must rise by 1 or restart at 0"),
        ({"position_ids": torch.tensor([[-2, -1, 0, 1]])}, "must not be negative"),
        ({"is_causal": False}, "not causal"),
    ],
    ids=["hole", "bidirectional", "bias", "short", "restart", "jump", "negative", "is_causal"],
)
def test_a_call_names_the_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        exact("llama")(torch.ones(1, 4, dtype=torch.int64), **arguments)


def test_a_sliding_window_raises_once_it_is_exceeded():
    model, tokens = exact("mixtral", sliding_window=6), torch.randint(VOCABULARY, (1, 7))
    cache = transformers.DynamicCache(config=model.config)
    assert_same_bits(decoded(model, tokens[0, :6], cache, 1), model(tokens[:, :6]).logits[0])
    for call in (lambda: model(tokens), lambda: model(tokens[:, 6:], past_key_values=cache)):
        with pytest.raises(ValueError, match="7 tokens exceed its sliding window of 6"):
            call()


def test_padding_does_not_count_against_the_window_of_a_rollout():
    result = moesaic.rl.rollout(
        exact("mixtral", sliding_window=6),
        *(functional.pad(each, (8, 0)) for each in prompts((3,))),
        max_new_tokens=4,
    )
    assert result.tokens.shape == (1, 4)


@pytest.mark.parametrize("name", ["model", "model.layers.1", "model.layers.1.mlp"])
def test_a_skipped_module_around_a_router_raises(name):
    model = build("qwen3_moe")
    module = model.get_submodule(name)

    class Custom(type(module)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    module.__class__ = Custom
    with pytest.raises(ValueError, match=f"of {name}: a subclass"):
        moesaic.patch(model, "exact")


def test_a_new_head_is_swapped_under_a_forward_that_was_wrapped_first():
    model = build("llama", torch.bfloat16)
    model.forward = functools.partial(model.forward)
    moesaic.patch(model, "exact")
    model.lm_head = torch.nn.Linear(60, VOCABULARY, dtype=model.dtype)
    assert_exact(model)
    moesaic.unpatch(model)
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("architecture", ["llama", "ernie4_5_moe"])
def test_rope_ignores_the_matmul_precision(architecture):
    """Large products would then round the positions, to tf32 or to bf16."""
    tables, x = exact(architecture).model.rotary_emb, torch.zeros(1)
    positions = torch.arange(1 << 16).view(4, -1)
    expected = tables(x, positions)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same_bits(tables(x, positions), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@every_architecture
def test_rope_is_one_kernel_where_it_is_llamas(architecture):
    calls = kernels_of(exact(architecture), batch()).get("rope", 0)
    assert calls == (0 if architecture in ("deepseek_v3", "ernie4_5_moe", "glm4_moe", "olmoe") else 2)


def test_a_rope_that_someone_has_replaced_is_called(monkeypatch):
    model, calls = build("llama", torch.bfloat16), []
    file = modeling_file(model)
    monkeypatch.setattr(file, "apply_rotary_pos_emb", counting(file.apply_rotary_pos_emb, calls))
    moesaic.patch(model, "exact")
    assert "rope" not in kernels_of(model, batch()) and len(calls) == 2


def test_later_changes_raise(monkeypatch):
    model, inputs = exact("llama"), batch()
    layer = model.model.layers[0]
    with layer.mlp.act_fn.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="hooked"):
        model(**inputs)
    for owner, name, value, cause in [
        (
            vars(layer.input_layernorm),
            "forward",
            lambda x: x,
            "input_layernorm: its forward has been replaced",
        ),
        (layer._modules, "mlp", torch.nn.LayerNorm(60), "this LayerNorm is not known"),
        (torch.nn.Linear, "forward", lambda self, x: x, "has been replaced or hooked"),
    ]:
        with monkeypatch.context() as changes, pytest.raises(ValueError, match=cause):
            (changes.setitem if isinstance(owner, dict) else changes.setattr)(owner, name, value)
            model(**inputs)
    model(**inputs)
