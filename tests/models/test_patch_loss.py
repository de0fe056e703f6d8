"""The balance loss of a patched model: how it is asked for, and which tokens it counts."""

import inspect
import sys

import pytest
import torch
import transformers
from tiny_models import WITH_LOSS, assert_same_outputs, batch, kernel_calls, modeling_file, pair
from torch.nn.attention.flex_attention import create_block_mask

pytestmark = pytest.mark.slow


@pytest.fixture(params=WITH_LOSS)
def architecture(request):
    return request.param


def assert_counts_only(live, output, model):
    """The loss is transformers' own over just the live rows, picked out here."""
    rows = tuple(layer[live.flatten().bool()] for layer in output.router_logits)
    expected = modeling_file(model).load_balancing_loss_func(rows, model.num_experts, 2)
    torch.testing.assert_close(output.aux_loss, expected)


def padded(device):
    """Tokens and their mask, with padding on the left, in the middle and on the right."""
    tokens = batch(device)["input_ids"]
    mask = torch.ones_like(tokens)
    mask[0, 10:] = mask[1, :3] = mask[2, 7:9] = 0
    return tokens, mask


def cache_argument(model, cache):
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def test_the_loss_of_transformers_is_not_computed_as_well(architecture):
    def functions_called_by(model):
        seen = set()
        sys.setprofile(lambda frame, event, argument: seen.add(frame.f_code.co_name))
        try:
            model(**batch())
        finally:
            sys.setprofile(None)
        return seen

    plain, patched = pair(architecture)
    assert "load_balancing_loss_func" in functions_called_by(plain) - functions_called_by(patched)


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize("flag", [{}, *({"output_router_logits": value} for value in (None, False, True))])
@pytest.mark.parametrize("labels", [False, True])
def test_the_flag_and_the_labels_decide_the_fields(in_config, flag, labels):
    plain, patched = pair("mixtral", output_router_logits=in_config)
    inputs = batch() | flag | ({} if labels else {"labels": None})
    assert_same_outputs(patched(**inputs), plain(**inputs))


def test_tuple_outputs():
    plain, patched = pair("mixtral")
    inputs = batch() | {"return_dict": False, "use_cache": False, "output_hidden_states": True}
    expected, actual = plain(**inputs), patched(**inputs)
    assert isinstance(actual, tuple)
    torch.testing.assert_close(actual, expected)


def test_arguments_by_position():
    plain, patched = pair("mixtral", output_router_logits=False)
    call = inspect.signature(plain.forward).bind(**batch(), output_router_logits=True)
    call.apply_defaults()
    kwargs = {name: value for name, value in call.kwargs.items() if value is not None}
    assert_same_outputs(patched(*call.args, **kwargs), plain(*call.args, **kwargs))


def test_hooks_on_the_backbone_see_the_router_logits():
    patched, seen = pair("mixtral")[1], []
    patched.model.register_forward_hook(lambda module, args, output: seen.append(output))
    assert patched(**batch()).router_logits is seen[0].router_logits


def test_router_logits_that_were_not_recorded_are_not_passed_over():
    """transformers looks up what to record by the backbone's class name, which FSDP2 changes."""
    patched = pair("mixtral")[1]
    patched.model.__class__ = type("FSDPMixtralModel", (type(patched.model),), {})
    with pytest.raises(RuntimeError, match="recorded no router logits"):
        patched(**batch())


@pytest.mark.parametrize(
    ("name", "kind", "changes"),
    [
        *((architecture, "dynamic", {}) for architecture in WITH_LOSS),
        ("mixtral", "dynamic", {"sliding_window": 4}),
        ("mixtral", "static", {}),
    ],
)
def test_with_a_cache_the_new_live_tokens_count(name, kind, changes, device):
    model = pair(name, device, **changes)[1].eval()
    tokens, mask = padded(device)
    if kind == "static":  # The mask spans the capacity, so the new tokens are not its last columns.
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        capacity = torch.nn.functional.pad(mask, (0, 4))
    else:
        cache = transformers.DynamicCache(config=model.config)
    for start, end in [(0, 6), (6, 11), (11, 12)]:
        given = capacity if kind == "static" else mask[:, :end]
        with torch.no_grad():
            output = model(tokens[:, start:end], given, **cache_argument(model, cache))
        assert_counts_only(mask[:, start:end], output, model)


def queries_by_keys(mask):
    causal = torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()
    return (causal & mask.bool()[:, None, :])[:, None]


def additive(allowed, masked):
    return torch.zeros_like(allowed, dtype=torch.float32).masked_fill(~allowed, masked)


FOUR_DIMENSIONS = {
    "bool": queries_by_keys,
    "minimum": lambda mask: additive(queries_by_keys(mask), torch.finfo(torch.float32).min),
    "-1e4": lambda mask: additive(queries_by_keys(mask), -1e4),
    "a bias for each head": lambda mask: additive(queries_by_keys(mask), -1e9).repeat(1, 2, 1, 1) - 3,
    "keys only": lambda mask: additive(mask.bool()[:, None, None], -1e9),
}


@pytest.mark.parametrize("form", FOUR_DIMENSIONS)
@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "ernie4_5_moe"])
def test_with_a_4d_mask_the_live_tokens_count(name, form, device):
    model = pair(name, device, _attn_implementation="eager" if form != "bool" else "sdpa")[1]
    tokens, mask = padded(device)
    assert_counts_only(mask, model(tokens, FOUR_DIMENSIONS[form](mask)), model)


def test_deepseek_v4_with_a_4d_mask(device):
    model = pair("deepseek_v4", device, layer_types=["sliding_attention"] * 2)[1]
    tokens, mask = padded(device)
    assert_counts_only(mask, model(tokens, FOUR_DIMENSIONS["minimum"](mask)), model)


def test_with_a_block_mask_the_live_tokens_count(device):
    """Only FlexAttention could use the mask, after a long compilation, so a hook keeps it from the layers."""
    model = pair("mixtral", device)[1]
    tokens, mask = padded(device)
    model.model.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
    )
    blocks = create_block_mask(
        lambda b, h, q, k: (k <= q) & (mask[b, k] != 0), 4, None, 12, 12, device=device
    )
    assert_counts_only(mask, model(tokens, blocks), model)


@pytest.mark.parametrize(
    ("name", "cache", "changes"),
    [
        *((architecture, "dynamic", {}) for architecture in WITH_LOSS),
        ("qwen3_moe", "static", {}),
        ("mixtral", "static", {"sliding_window": 8}),
    ],
)
def test_in_generate_each_step_counts_its_live_tokens(name, cache, changes, device):
    plain, patched = (model.eval() for model in pair(name, device, **changes))
    plain.config.output_router_logits = False
    tokens, mask = (tensor[:, :7] for tensor in padded(device))
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    steps = []
    patched.register_forward_hook(lambda module, args, output: steps.append(output))
    with kernel_calls() as calls:
        generated = patched.generate(tokens, attention_mask=mask, **options)
    assert torch.equal(generated, plain.generate(tokens, attention_mask=mask, **options))
    assert calls["loss"] == len(steps) == 4
    for live, output in zip([mask, *[torch.ones_like(mask[:, :1])] * 3], steps, strict=True):
        assert_counts_only(live, output, patched)


def test_a_mask_that_is_too_short_is_refused():
    model = pair("mixtral")[1]
    tokens, mask = padded("cpu")
    with pytest.raises(ValueError, match="attention_mask must cover all 12 tokens, got 5"):
        model(tokens, mask[:, :5])


def test_a_batch_of_padding_has_a_loss_of_zero(device):
    tokens, mask = padded(device)
    assert pair("mixtral", device)[1](tokens, torch.zeros_like(mask)).aux_loss == 0
