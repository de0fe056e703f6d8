"""`routing=` on a patched model, against the unpatched model whose routers are made to pick those experts."""

import copy
import functools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import accelerate
import peft
import pytest
import torch
import transformers
from forced_routing import forced_step
from tiny_models import assert_same_outputs, batch, build, counting, gradients, pair
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper

import moesaic

pytestmark = pytest.mark.slow

GATE = "model.layers.1.mlp.gate"


def assert_same_gradients(patched, plain):
    actual = {
        name.replace("._checkpoint_wrapped_module", ""): each for name, each in gradients(patched).items()
    }
    torch.testing.assert_close(actual, gradients(plain), rtol=1e-3, atol=1e-5)


def assert_replays(plain, patched, device="cpu"):
    inputs, expected = forced_step(plain, batch(device))
    actual = patched(**inputs)
    assert_same_outputs(actual, expected)
    expected.loss.backward()
    actual.loss.backward()
    assert_same_gradients(patched, plain)


def picks(model, inputs):
    """The ids that the routers return, in the shape of `routing`."""
    ids = []
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda module, args, output: ids.append(output[2]))
        for layer in model.model.layers
    ]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return torch.stack(ids, 1).unflatten(0, inputs["input_ids"].shape)


def by_transformers(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def by_pytorch(suffix, model, reentrant):
    kinds = checkpoint_wrapper.CheckpointImpl
    wrap = functools.partial(
        checkpoint_wrapper.checkpoint_wrapper,
        checkpoint_impl=kinds.REENTRANT if reentrant else kinds.NO_REENTRANT,
    )
    for name in [name for name, _ in model.named_modules() if name.endswith(suffix)]:
        model.set_submodule(name, wrap(model.get_submodule(name)))


CHECKPOINTING = {
    "transformers": by_transformers,
    "layers": functools.partial(by_pytorch, ("layers.0", "layers.1")),
    "blocks": functools.partial(by_pytorch, ".mlp"),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v4"])
def test_each_rerun_gets_the_ids_of_its_own_forward_pass(
    architecture, checkpointing, when, reentrant, device
):
    """Three passes precede one backward. Two use the same tensor, and the one in between has no ids."""
    plain, runs = build(architecture, device, use_cache=False, output_router_logits=False), []
    patched = copy.deepcopy(plain)
    patched.get_submodule(GATE).register_forward_pre_hook(lambda *_: runs.append(1))
    steps = [lambda: CHECKPOINTING[checkpointing](patched, reentrant), lambda: moesaic.patch(patched)]
    for step in steps if when == "before" else reversed(steps):
        step()

    buffer, losses = torch.empty(4, 12, 2, 2, dtype=torch.int64, device=device), []
    for replay in (True, False, True):
        inputs = batch(device)
        inputs, expected = forced_step(plain, inputs) if replay else (inputs, plain(**inputs))
        expected.loss.backward()
        if replay:
            inputs["routing"] = buffer.copy_(inputs["routing"])
        losses.append(patched(**inputs).loss)
    buffer.zero_()
    sum(losses).backward()
    assert len(runs) == 6
    assert_same_gradients(patched, plain)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3", "deepseek_v4"])
def test_a_models_own_picks_and_minus_one_change_nothing(architecture, device):
    model, inputs = pair(architecture, device)[1], batch(device)
    expected, own = model(**inputs).logits, picks(model, inputs)
    for routing in (own, torch.full_like(own, -1), None):
        assert torch.equal(model(**inputs, routing=routing).logits, expected)


def test_minus_one_takes_the_best_pick_that_the_token_does_not_have(device):
    model, inputs = pair("qwen3_moe", device, num_experts_per_tok=3)[1], batch(device)
    own = picks(model, inputs)[:, :, 0].flatten(0, 1).tolist()
    routing = torch.rand(4, 12, 2, 8).argsort()[..., :3].masked_fill(torch.rand(4, 12, 2, 3) < 0.5, -1)
    expected = []
    for given, best_first in zip(routing[:, :, 0].flatten(0, 1).tolist(), own, strict=True):
        spare = (expert for expert in best_first if expert not in given)
        expected.append([next(spare) if expert == -1 else expert for expert in given])
    assert picks(model, inputs | {"routing": routing.to(device)})[:, :, 0].flatten(0, 1).tolist() == expected


def test_ids_take_the_place_of_a_hash_table(device):
    plain, patched = pair("deepseek_v4", device)
    table = plain.model.layers[0].mlp.gate.tid2eid
    table.copy_((table + 3) % 8)
    inputs, expected = forced_step(plain, batch(device))
    inputs["routing"][:, :, 0] = table[inputs["input_ids"]]
    assert_same_outputs(patched(**inputs), expected)


FORMS = {
    **{
        str(dtype): lambda ids, dtype=dtype: ids.to(dtype)
        for dtype in (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint32, torch.int64)
    },
    "another order": lambda ids: ids.flip(-1),
    "layers first": lambda ids: ids.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "on the host": lambda ids: ids.cpu(),
    "from inference mode": torch.inference_mode()(torch.clone),
}


@pytest.mark.parametrize("form", FORMS)
def test_ids_recorded_by_another_engine(form, device):
    plain, patched = pair("deepseek_v3", device)
    inputs, expected = forced_step(plain, batch(device))
    actual = patched(**inputs | {"routing": FORMS[form](inputs["routing"])})
    assert_same_outputs(actual, expected)
    actual.loss.backward()


def test_the_backbone_takes_ids_and_a_cache_needs_only_the_new_ones(device):
    plain, patched = pair("qwen3_moe", device)
    inputs, expected = forced_step(plain, {"input_ids": batch(device)["input_ids"]})
    cache = transformers.DynamicCache(config=patched.config)
    for part in (slice(0, 11), slice(11, 12)):
        output = patched.model(
            inputs["input_ids"][:, part], None, None, cache, routing=inputs["routing"][:, part]
        )
        logits = patched.lm_head(output.last_hidden_state)
        torch.testing.assert_close(logits, expected.logits[:, part], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("options", [{"modules_to_save": ["gate"]}, {"target_parameters": ["gate.weight"]}])
def test_under_peft(options, when, device):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, target_modules=["o_proj"], init_lora_weights=False, **options
        )
        return peft.get_peft_model(model, config)

    plain = build("qwen3_moe", device, use_cache=False)
    patched = copy.deepcopy(plain)
    if when == "after":
        moesaic.patch(patched)
    patched = with_lora(patched)
    if when == "before":
        moesaic.patch(patched)
    by_transformers(patched, reentrant=False)
    assert_replays(with_lora(plain), patched, device)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_replay(duplicate):
    plain, patched = pair("deepseek_v3")
    assert_replays(plain, duplicate(patched))


def test_with_offloaded_weights():
    plain, patched = pair("ernie4_5_moe")
    accelerate.cpu_offload(patched, torch.device("cpu"), offload_buffers=True)
    inputs, expected = forced_step(plain, batch())
    assert_same_outputs(patched(**inputs), expected)


def test_a_model_whose_forward_was_wrapped_before_patch():
    plain = build("qwen3_moe")
    patched = copy.deepcopy(plain)
    patched.forward = counting(patched.forward, [])
    assert moesaic.patch(patched).skipped == [""]
    assert_replays(plain, patched)


def test_a_layer_of_a_subclass_keeps_its_forward_and_its_state():
    plain = build("qwen3_moe")
    patched = copy.deepcopy(plain)

    class Doubled(type(plain.model.layers[0])):
        def forward(self, *args, **kwargs):
            self.has_run = True
            return 2 * super().forward(*args, **kwargs)

    for model in (plain, patched):
        model.model.layers[0].__class__ = Doubled
    moesaic.patch(patched)
    assert_replays(plain, patched)
    assert patched.model.layers[0].has_run


def test_calls_that_overlap_keep_their_own_ids():
    plain, patched = pair("deepseek_v3")
    steps, barrier = [forced_step(plain, batch()) for _ in range(2)], threading.Barrier(2, timeout=60)

    def wait_for_the_other_call(*_):
        barrier.wait()

    patched.get_submodule(GATE).register_forward_pre_hook(wait_for_the_other_call)
    with ThreadPoolExecutor(2) as threads:
        outputs = threads.map(lambda step: patched(**step[0]), steps)
    for actual, (_, expected) in zip(outputs, steps, strict=True):
        assert_same_outputs(actual, expected)


def test_no_value_is_read_on_the_host():
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    model = pair("qwen3_moe", "meta", use_cache=False, _attn_implementation="eager")[1]
    model.set_experts_implementation("batched_mm")
    tokens, routing = (
        torch.zeros(4, 12, dtype=torch.int64, device="meta"),
        torch.zeros(4, 12, 2, 2, dtype=torch.int32, device="meta"),
    )
    mask = torch.zeros(4, 1, 12, 12, device="meta")
    assert model(tokens, mask, routing=routing).logits.shape[:2] == (4, 12)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v4"])
def test_one_compiled_graph_serves_all_ids(architecture):
    plain, patched = pair(architecture, use_cache=False, output_router_logits=False)
    patched.set_experts_implementation("batched_mm")
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for _ in range(2):
        inputs, expected = forced_step(plain, batch())
        assert_same_outputs(compiled(**inputs), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("unit", ["model", "layers"])
def test_compiled_and_checkpointed(unit):
    plain, patched = pair("qwen3_moe", use_cache=False, output_router_logits=False)
    patched.set_experts_implementation("batched_mm")
    by_transformers(patched, reentrant=False)
    torch.compiler.reset()
    for module in [patched] if unit == "model" else patched.model.layers:
        module.compile(backend="aot_eager")
    for _ in range(2):
        assert_replays(plain, patched)


def ids_of_shape(*shape, dtype=torch.int32):
    return torch.full(shape, -1, dtype=dtype)


@pytest.mark.parametrize(
    ("routing", "error", "message"),
    [
        (ids_of_shape(48, 2, 2), ValueError, r"\[batch, length, 2, k\] for 2 MoE layers, got \[48, 2, 2\]"),
        (ids_of_shape(4, 12, 3, 2), ValueError, r"for 2 MoE layers, got \[4, 12, 3, 2\]"),
        (ids_of_shape(12, 4, 2, 2), ValueError, r"expected shape \[4, 12, 2, 2\] .* got \[12, 4, 2, 2\]"),
        (ids_of_shape(1, 12, 2, 2), ValueError, r"expected shape \[4, 12, 2, 2\]"),
        (ids_of_shape(4, 12, 2, 1), ValueError, "expected 2 ids for each .* got 1"),
        (ids_of_shape(4, 12, 2, 2, dtype=torch.float32), ValueError, "integer expert ids, got torch.float32"),
        (ids_of_shape(4, 12, 2, 2).bool(), ValueError, "integer expert ids, got torch.bool"),
        (ids_of_shape(4, 12, 2, 2).tolist(), TypeError, "expected a tensor, got list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_shapes_and_types(routing, error, message):
    with pytest.raises(error, match=f"^routing: .*{message}"):
        pair("qwen3_moe")[1](**batch(), routing=routing)


@pytest.mark.parametrize("bad", [8, -2, 2**32 + 1])
def test_an_id_out_of_range(bad):
    routing = ids_of_shape(4, 12, 2, 2, dtype=torch.int64)
    routing[3, 5, 1, 0] = bad
    with pytest.raises(ValueError, match="ids"):
        pair("qwen3_moe")[1](**batch(), routing=routing)


@pytest.mark.parametrize("name", [GATE, "model.layers.1.mlp", "model.layers.1"])
def test_a_module_that_patch_could_not_swap_refuses(name):
    model = build("deepseek_v3")
    module = model.get_submodule(name)
    module.forward = counting(module.forward, [])
    moesaic.patch(model)
    with pytest.raises(ValueError, match=f"routing: {name} cannot replay ids, because patch skipped it"):
        model(**batch(), routing=ids_of_shape(4, 12, 2, 2))


def test_a_router_that_runs_transformers_code_for_now_refuses():
    plain, patched = pair("deepseek_v4")
    hook = patched.get_submodule(GATE).score_fn.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(ValueError, match=f"routing: {GATE} cannot replay ids, because .* hooked"):
        patched(**batch(), routing=ids_of_shape(4, 12, 2, 2))
    assert_replays(plain, patched)


@pytest.mark.parametrize("name", [GATE, "model.layers.1.mlp", "model.layers.1"])
def test_ids_that_a_wrapper_drops_are_noticed(name):
    model = pair("deepseek_v3")[1]
    inner = model.get_submodule(name).forward
    model.get_submodule(name).forward = lambda *args, routing=None, **kwargs: inner(*args, **kwargs)
    with pytest.raises(
        ValueError, match=r"ids of model\.layers\.1 must reach a router once, but did so 0 times"
    ):
        model(**batch(), routing=ids_of_shape(4, 12, 2, 2))


def test_only_the_model_and_its_backbone_take_ids():
    model, routing = pair("qwen3_moe")[1], ids_of_shape(4, 12, 2, 2)
    with pytest.raises(ValueError, match="routing: expected in a call of the model"):
        model.get_submodule(GATE)(torch.randn(48, 32), routing=routing)
    with pytest.raises(ValueError, match="routing: generate cannot replay"):
        model.generate(batch()["input_ids"], max_new_tokens=2, routing=routing)


def test_dense_layers_have_no_ids_and_keep_the_class_of_the_others():
    plain, patched = pair("deepseek_v3", num_hidden_layers=3, first_k_dense_replace=1)
    assert len({type(layer) for layer in patched.model.layers}) == 1
    assert_replays(plain, patched)
