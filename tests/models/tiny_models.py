"""Tiny transformers models of each architecture that `moesaic.patch` supports, and ways to watch them."""

import collections
import contextlib
import copy
import functools
import sys

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import moesaic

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
WITH_LOSS = [architecture for architecture, kinds in SWAPPED.items() if "balance loss" in kinds]
# What one forward pass of a patched model calls. DeepSeek-V4 has three calls a layer, and one for the head.
KERNELS = {
    "mixtral": {"route": 2, "loss": 1},
    "qwen3_moe": {"route": 2, "loss": 1},
    "ernie4_5_moe": {"route": 2, "loss": 1},
    "deepseek_v3": {"route": 2},
    "deepseek_v4": {"route": 2, "loss": 1, "mhc": 7},
}
_FAMILIES = ("route", "loss", "mhc", "experts", "grouped_linear", "rms_norm", "log_probs", "rope")


def build(architecture, device=None, **changes):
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


def pair(architecture, device=None, mode="routing", **changes):
    """(unpatched, patched) with equal weights."""
    plain = build(architecture, device, **changes)
    patched = copy.deepcopy(plain)
    moesaic.patch(patched, mode)
    return plain, patched


def batch(device=None):
    """Arithmetic progressions, which a small model can learn, with the first row padded."""
    tokens = (torch.randint(VOCABULARY, (4, 1)) + 3 * torch.arange(12)) % (VOCABULARY - 1) + 1
    mask = torch.ones_like(tokens)
    mask[0, 8:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_outputs(actual, expected):
    assert list(actual) == list(expected)
    for name in {"logits", "loss", "aux_loss", "router_logits"} & expected.keys():
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-4, atol=2e-5)


def assert_same_step(plain, patched, inputs):
    expected, actual = plain(**inputs), patched(**inputs)
    assert_same_outputs(actual, expected)
    expected.loss.backward()
    actual.loss.backward()
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=1e-3, atol=1e-5)


def counts(report):
    return {kind: len(names) for kind, names in report.swapped.items()}


def modeling_file(model):
    return sys.modules[type(model.model).__module__]


class _KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_moesaic":
            self.calls.update(family for family in _FAMILIES if family in func.__name__)
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def kernel_calls():
    """Counts the calls of moesaic's operations, by family."""
    with _KernelCalls() as mode:
        yield mode.calls


class _LargeResults(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size, self.dtypes = size, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        if not any(each.alias_info for each in func._schema.returns):
            tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
            is_new = func is not torch.ops.aten._unsafe_view.default
            self.dtypes += [each.dtype for each in tensors if is_new and each.numel() >= self.size]
        return results


def large_results(size, call):
    """The dtypes of the new tensors with at least `size` elements that the operations of `call()` return."""
    with _LargeResults(size) as mode:
        call()
    return mode.dtypes


def kernels_of(model, inputs):
    with kernel_calls() as calls:
        model(**inputs)
    return dict(calls)


def counting(function, calls):
    """A wrapper, such as a profiler would add, that appends to `calls`."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        calls.append(function)
        return function(*args, **kwargs)

    return wrapper


def with_lora(model, **settings):
    """The same random adapters each time. B starts at zero otherwise, which would hide a wrong A."""
    import peft

    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "init_lora_weights": False} | settings)
    )


def tokenizer():
    """Reads the numbers from 3 to `VOCABULARY` - 1, with spaces between them, as those ids."""
    import tokenizers

    names = ["<pad>", "<unk>", "<eos>", *map(str, range(3, VOCABULARY))]
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
