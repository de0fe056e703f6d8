"""Finds every mixture-of-experts architecture in the installed transformers, and builds tiny models of it."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers

VOCABULARY, TOP_K = 96, 2
BATCH, LENGTH = 2, 8
_MAX_PARAMETERS = 20_000_000

_MOE_CLASS = re.compile(r"^class \w+(Experts|Mo[Ee]|Mo[Ee]MLP|Mo[Ee]Block|TopKGating)\(", re.MULTILINE)
_HEAD = re.compile(r"For(CausalLM|ConditionalGeneration|BlockDiffusion)$")


def _settings(table):
    return {name: value for value, names in table for name in names.split()}


def _mrope(*sections):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}


# Any config gets those of these settings that it has. Four layers hold each kind in most hybrid models.
_SMALL = _settings(
    [
        (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base"),
        (
            32,
            """hidden_size d_model out_hidden_size text_hidden_size output_dim output_proj_dims
            adapter_in_dim adapter_out_dim adapter_input_size vision_output_dim projector_input_dim
            projector_output_dim projector_hidden_size projection_hidden_dim thinker_hidden_size
            moe_hidden_size""",
        ),
        (
            16,
            """intermediate_size moe_intermediate_size shared_intermediate_size
            shared_expert_intermediate_size shared_experts_intermediate_size
            moe_shared_expert_intermediate_size dense_intermediate_size first_dense_intermediate_size
            intermediate_size_mlp mlp_only_intermediate_size ffn_hidden_size expert_ffn_hidden_size
            projection_intermediate_size share_expert_dim d_ff encoder_ffn_dim mlp_dim decoder_ffn_dim
            downsample_hidden_size output_channels router_hidden_size hc_lowrank head_dim swa_head_dim
            global_head_dim kv_channels d_kv v_head_dim index_head_dim indexer_head_dim linear_head_dim
            linear_key_head_dim linear_value_head_dim mamba_head_dim kv_lora_rank q_lora_rank o_lora_rank
            hidden_size_per_layer_input position_embedding_size""",
        ),
        (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (
            8,
            """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size mamba_chunk_size
            chunk_size""",
        ),
        (TOP_K, "num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k"),
        (4, "num_hidden_layers n_layers n_group mamba_n_heads mamba_num_heads"),
        (
            2,
            """num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads
            num_heads n_heads kv_n_heads index_n_heads index_num_heads indexer_n_heads linear_num_heads
            linear_num_key_heads linear_num_value_heads encoder_attention_heads decoder_attention_heads
            topk_group o_groups n_groups num_layers encoder_layers decoder_layers num_decoder_layers depth
            zero_expert_num""",
        ),
        (1, "first_k_dense_replace num_dense_layers"),
        (256, "max_position_embeddings"),
        (0, "pad_token_id"),
        (1, "bos_token_id"),
        (2, "eos_token_id"),
        (0.1, "initializer_range router_aux_loss_coef aux_loss_coef"),
    ]
)

# What an architecture needs besides, by the `model_type` of a config or of one of its parts.
_MLP_TYPES = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_SPECIAL = {
    "axk2": {"n_group": None, "topk_group": None},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32, "moe_num_experts": 8, "moe_top_k": TOP_K},
    },
    "deepseek_ocr2_text": _MLP_TYPES,
    "diffusion_gemma": {
        "vision_config": {
            "model_type": "gemma4_vision",
            **_settings([(16, "hidden_size head_dim intermediate_size")]),
        }
    },
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "use_sliding_window": False},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 4, 8]},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16], "rope_parameters": _mrope(3, 3, 2)},
    "gemma4_text": {"enable_moe_block": True},
    "glm4v_moe_text": {"rope_parameters": _mrope(2, 1, 1)},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "hy_v4_vl_text": {"rope_parameters": _mrope(2, 1, 1)},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling_vision": {"patch_size": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 8, 8)},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "openai_privacy_filter": {"num_labels": VOCABULARY},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 2},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 8, "indexer_compress_ratio": 2},
    "step3p5": {"sliding_window": 4},
    "switch_transformers": {"decoder_start_token_id": 0, "num_sparse_encoder_layers": 1},
    "vitpose_backbone": {"num_experts": 2, "part_features": 8},
    "zaya": {"num_experts_per_tok": 1},
}

# The classes to build, where their names do not tell.
_CLASSES = {
    "ernie4_5_vl_moe": ["Ernie4_5_VLMoeForConditionalGeneration"],
    "openai_privacy_filter": ["OpenAIPrivacyFilterForTokenClassification"],
    "qwen3_omni_moe": ["Qwen3OmniMoeThinkerForConditionalGeneration"],
    "vitpose_backbone": ["VitPoseBackbone"],
}


def architectures():
    """Folders of `transformers.models`, found in the source so that only these have to be imported."""
    files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    return [file.parent.name for file in files if _MOE_CLASS.search(file.read_text())]


def model_classes(architecture):
    """Its language models, with and without vision or audio, or else the model with another head."""
    modeling = importlib.import_module(f"transformers.models.{architecture}.modeling_{architecture}")
    names = _CLASSES.get(architecture) or [name for name in modeling.__all__ if _HEAD.search(name)]
    return [getattr(modeling, name) for name in names]


def _small_settings(config_class):
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {name: value for name, value in _SMALL.items() if name in fields}
    default = config_class() if config_class.sub_configs else None
    for name in config_class.sub_configs:
        if (part := getattr(default, name)) is not None:
            settings[name] = {"model_type": part.model_type} | _small_settings(type(part))
    return copy.deepcopy(
        settings | _SPECIAL.get(config_class.model_type, {})
    )  # Configs edit their arguments.


def build(model_class, **changes):
    """A model in fp32 whose routers, many of which start with zeros, have an effect."""
    config = model_class.config_class(**_small_settings(model_class.config_class) | changes)
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    assert size < _MAX_PARAMETERS, f"{model_class.__name__} has {size} parameters; add its sizes to _SMALL"
    model = model_class._from_config(config, experts_implementation="eager", attn_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(VOCABULARY, 8).topk(TOP_K).indices)
        elif tensor.is_floating_point():
            tensor.add_(0.05 * torch.randn_like(tensor))
    return model.float().eval()


def batch(model):
    tokens = torch.randint(3, VOCABULARY, (BATCH, LENGTH))
    mask = torch.ones_like(tokens)
    mask[0, -2:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if model.config.model_type == "diffusion_gemma":
        return inputs | {"decoder_input_ids": tokens[:, :4]}
    return inputs | {"labels": tokens.masked_fill(mask == 0, -100), "use_cache": False}
