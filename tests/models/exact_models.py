"""Tiny models of exact mode's architectures. Their sizes are odd, so that no row fills whole vectors."""

import itertools

import pytest
import torch
import transformers
from tiny_models import VOCABULARY

import moesaic

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 60,
    "intermediate_size": 37,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 19}
GROUPED = ROUTED | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
ARCHITECTURES = {
    "deepseek_v3": GROUPED
    | {"num_key_value_heads": 6, "q_lora_rank": 17, "kv_lora_rank": 13}
    | {"qk_rope_head_dim": 6, "qk_nope_head_dim": 9, "v_head_dim": 7},
    "ernie4_5_moe": {"moe_num_experts": 7, "moe_k": 3, "moe_intermediate_size": 19, "use_bias": True},
    "glm4_moe": GROUPED | {"head_dim": 12, "use_qk_norm": True},
    "granitemoe": {"num_local_experts": 7, "num_experts_per_tok": 3}
    | {"logits_scaling": 0.6, "residual_multiplier": 0.7, "attention_multiplier": 0.3},
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 7, "num_experts_per_tok": 3},
    "olmoe": {"num_experts": 7, "num_experts_per_tok": 3, "clip_qkv": 2.0},
    "qwen2_moe": ROUTED | {"num_experts": 7, "shared_expert_intermediate_size": 21},
    "qwen3": {"head_dim": 14},
    "qwen3_moe": ROUTED | {"num_experts": 7, "norm_topk_prob": True},
}
# CUDA has no exact attention in fp32.
PRECISIONS = [("cpu", "float32"), *itertools.product(("cpu", "cuda"), ("bfloat16", "autocast"))]
every_precision = pytest.mark.parametrize(("device", "precision"), PRECISIONS, indirect=["device"])


def build(architecture, dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(architecture, **COMMON | ARCHITECTURES[architecture] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "gate.weight", "router.weight")):
            tensor.normal_(std=0.2)
    return model


def exact(architecture, dtype=None, **changes):
    """By default in the widest dtype that exact mode takes on the default device."""
    widest = torch.bfloat16 if torch.get_default_device().type == "cuda" else torch.float32
    model = build(architecture, dtype or widest, **changes)
    moesaic.patch(model, "exact")
    return model


def prompts(lengths=(5, 1, 9)):
    """Ids and their mask, padded on the left."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return torch.randint(3, VOCABULARY, mask.shape) * mask, mask


def training_log_probs(model, result, routing=None, **filters):
    """What a training pass gives for a rollout's tokens, with 0 after a row's end."""
    count = result.tokens.shape[1]
    logits = model(result.sequences, attention_mask=result.attention_mask, routing=routing).logits
    targets = result.tokens.masked_fill(result.attention_mask[:, -count:] == 0, -100)
    return moesaic.log_probs(logits[:, -count - 1 : -1], targets, **filters)
