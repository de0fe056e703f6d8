"""The table of supported models. A class's name only proposes a replacement; a trial run decides."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from . import _balance_loss as losses
from . import _experts as experts
from . import _fp8, _hyper_connections, _lora, _norms
from . import _routers as routers
from . import _special_routers as special
from ._replacement import Replacement, refused

_OLDEST_VERSION = (5, 17)

_DROPS_TOKENS = refused("router", "it drops the tokens that exceed an expert's capacity")

# Each folder of `transformers.models`, with the replacement for each of its classes. A class that has changed
# between releases has several, the newest first. Norms, and most experts, need no entry.
_MODELS: dict[str, dict[str, Replacement | tuple[Replacement, ...]]] = {
    "afmoe": {"AfmoeTokenChoiceRouter": routers.AFMOE},
    "aria": {"AriaTextTopKRouter": routers.ARIA, "AriaExperts": special.ARIA_BLOCK},
    "axk1": {"AXK1TopkRouter": routers.DEEPSEEK_V3},
    "axk2": {"AXK2TopkRouter": routers.AXK2},
    "bailing_hybrid": {"BailingHybridTopkRouter": routers.DEEPSEEK_V3},
    "beam": {"BeamTopKRouter": routers.BEAM},
    "cohere2_moe": {"Cohere2MoeTopKRouter": routers.COHERE2},
    "dbrx": {"DbrxFFN": special.DBRX_BLOCK, "DbrxForCausalLM": losses.DBRX},
    "deepseek_ocr2": {"DeepseekOcr2TextTopkRouter": routers.DEEPSEEK_V2},
    "deepseek_v2": {"DeepseekV2TopkRouter": routers.DEEPSEEK_V2},
    "deepseek_v3": {"DeepseekV3TopkRouter": routers.DEEPSEEK_V3},
    "deepseek_v32": {"DeepseekV32TopkRouter": routers.DEEPSEEK_V3},
    "deepseek_v4": {
        "DeepseekV4TopKRouter": routers.DEEPSEEK_V4,
        "DeepseekV4HashRouter": routers.DEEPSEEK_V4_HASH,
        "DeepseekV4Experts": experts.DEEPSEEK_V4,
        "DeepseekV4HyperConnection": _hyper_connections.CONNECTION,
        "DeepseekV4HyperHead": _hyper_connections.HEAD,
        "DeepseekV4DecoderLayer": _hyper_connections.DECODER_LAYER,
        "DeepseekV4ForCausalLM": losses.MIXTRAL,
    },
    "diffusion_gemma": {"DiffusionGemmaTextRouter": special.GEMMA4},
    "doge": {"DogeCDMoE": refused("router", "it ranks pairs of keys, and has no logit for each expert")},
    "dots1": {"Dots1TopkRouter": routers.DEEPSEEK_V3},
    "dots3_note": {
        "Dots3NoteTextTopkRouter": routers.DEEPSEEK_V3,
        "Dots3NoteVisionTopKRouter": routers.DOTS3_VISION,
    },
    "ergo": {"ErgoTopkRouter": routers.ERGO},
    "ernie4_5_moe": {"Ernie4_5_MoeTopKRouter": routers.ERNIE, "Ernie4_5_MoeForCausalLM": losses.MIXTRAL},
    "ernie4_5_vl_moe": {
        "Ernie4_5_VLMoeMoeTopKRouter": routers.ERNIE,
        "Ernie4_5_VLMoeForConditionalGeneration": losses.MIXTRAL,
    },
    "exaone_moe": {"ExaoneMoeTopkRouter": routers.DEEPSEEK_V3},
    "flex_olmo": {"FlexOlmoTopKRouter": routers.QWEN2, "FlexOlmoForCausalLM": losses.MIXTRAL},
    "flint": {"FlintTopKRouter": routers.FLINT, "FlintForCausalLM": losses.MIXTRAL},
    "gemma4": {"Gemma4TextRouter": special.GEMMA4},
    "glm4_moe": {"Glm4MoeTopkRouter": routers.DEEPSEEK_V3},
    "glm4_moe_lite": {"Glm4MoeLiteTopkRouter": routers.DEEPSEEK_V3},
    "glm4v_moe": {
        "Glm4vMoeTextTopkRouter": routers.DEEPSEEK_V3,
        "Glm4vMoeForConditionalGeneration": losses.GLM4V,
    },
    "glm5_next": {
        "Glm5NextTextTopkRouter": routers.DEEPSEEK_V3,
        "Glm5NextTextExperts": experts.GLM5,
        "Glm5NextForConditionalGeneration": losses.MIXTRAL,
    },
    "glm_moe_dsa": {"GlmMoeDsaTopkRouter": routers.DEEPSEEK_V3},
    "gpt_oss": {"GptOssTopKRouter": routers.GPT_OSS, "GptOssForCausalLM": losses.MIXTRAL},
    "granitemoe": {"GraniteMoeTopKRouter": routers.GRANITE, "GraniteMoeForCausalLM": losses.MIXTRAL},
    "granitemoe_swa": {
        "GraniteMoeSWATopKRouter": routers.GRANITE,
        "GraniteMoeSWAForCausalLM": losses.MIXTRAL,
    },
    "granitemoehybrid": {
        "GraniteMoeHybridTopKRouter": routers.GRANITE,
        "GraniteMoeHybridForCausalLM": losses.MIXTRAL,
    },
    "granitemoeshared": {
        "GraniteMoeSharedTopKRouter": routers.GRANITE,
        "GraniteMoeSharedForCausalLM": losses.MIXTRAL,
    },
    "hunyuan_v1_moe": {"HunYuanMoEV1Gate": routers.HUNYUAN},
    "hy_v3": {"HYV3TopKRouter": routers.HY_V3},
    "hy_v4": {"HYV4TopkRouter": routers.DEEPSEEK_V3, "HYV4Experts": experts.GLM5},
    "hy_v4_vl": {"HYV4VLTopkRouter": routers.DEEPSEEK_V3, "HYV4VLExperts": experts.GLM5},
    "inkling": {"InklingTopkRouter": special.INKLING},
    "inkling2": {"Inkling2TopKRouter": routers.INKLING2},
    "inkling2_loop": {"Inkling2LoopTopKRouter": routers.INKLING2},
    "jamba": {
        "JambaTopKRouter": routers.JAMBA,
        "JambaSparseMoeBlock": special.JAMBA_BLOCK,
        "JambaForCausalLM": losses.MIXTRAL,
    },
    "jetmoe": {"JetMoeTopKGating": special.JETMOE, "JetMoeForCausalLM": losses.JETMOE},
    "kimi_linear": {"KimiLinearTopkRouter": routers.DEEPSEEK_V3},
    "kolibri1": {"Kolibri1TopKRouter": routers.KOLIBRI},
    "kolibri1_1": {"Kolibri1_1TopKRouter": routers.KOLIBRI},
    "laguna": {"LagunaTopKRouter": routers.LAGUNA, "LagunaForCausalLM": losses.MIXTRAL},
    "lara_mini": {"LaraMiniTopKRouter": routers.LARA, "LaraMiniForCausalLM": losses.MIXTRAL},
    "lfm2_moe": {"Lfm2MoeTopKRouter": routers.LFM2},
    "llama4": {"Llama4Router": special.LLAMA4},
    "longcat_flash": {"LongcatFlashTopkRouter": routers.LONGCAT},
    "mellum": {"MellumTopKRouter": routers.QWEN2, "MellumForCausalLM": losses.MIXTRAL},
    "mimo_v2_flash": {"MiMoV2FlashTopkRouter": routers.DEEPSEEK_V3},
    "minicpm5_moe": {"MiniCPM5MoeTopkRouter": routers.MINICPM5},
    "minimax": {"MiniMaxTopKRouter": routers.MIXTRAL, "MiniMaxForCausalLM": losses.MIXTRAL},
    "minimax_m2": {"MiniMaxM2TopKRouter": routers.MINIMAX_M2, "MiniMaxM2ForCausalLM": losses.MIXTRAL},
    "minimax_m3_vl": {
        "MiniMaxM3VLTopKRouter": routers.MINIMAX_M3,
        "MiniMaxM3VLForCausalLM": losses.MIXTRAL,
        "MiniMaxM3SparseForConditionalGeneration": losses.QWEN3_VL,
    },
    "mistral4": {"Mistral4TopkRouter": routers.MISTRAL4},
    "mistral_large4": {"MistralLarge4TextTopkRouter": routers.MISTRAL_LARGE4},
    "mixtral": {"MixtralTopKRouter": routers.MIXTRAL, "MixtralForCausalLM": losses.MIXTRAL},
    "muse_spark": {"MuseSparkTopkRouter": routers.MUSE_SPARK},
    "nemotron_h": {"NemotronHTopkRouter": routers.DEEPSEEK_V3},
    "nllb_moe": {"NllbMoeTop2Router": _DROPS_TOKENS},
    "olmoe": {"OlmoeTopKRouter": routers.QWEN2, "OlmoeForCausalLM": losses.MIXTRAL},
    "openai_privacy_filter": {"OpenAIPrivacyFilterTopKRouter": routers.PRIVACY_FILTER},
    "phimoe": {
        "PhimoeTopKRouter": refused(
            "router", "it picks by SparseMixer, which has a softmax for each pick and its own gradient"
        ),
        "PhimoeForCausalLM": losses.MIXTRAL,
    },
    "qwen2_moe": {"Qwen2MoeTopKRouter": routers.QWEN2, "Qwen2MoeForCausalLM": losses.MIXTRAL},
    "qwen3_5_moe": {
        "Qwen3_5MoeTopKRouter": routers.QWEN3_VL,
        "Qwen3_5MoeForCausalLM": losses.MIXTRAL,
        "Qwen3_5MoeForConditionalGeneration": losses.QWEN3_VL,
    },
    "qwen3_moe": {"Qwen3MoeTopKRouter": routers.QWEN2, "Qwen3MoeForCausalLM": losses.MIXTRAL},
    "qwen3_next": {"Qwen3NextTopKRouter": routers.QWEN2, "Qwen3NextForCausalLM": losses.MIXTRAL},
    "qwen3_omni_moe": {
        "Qwen3OmniMoeThinkerTextTopKRouter": routers.QWEN2,
        "Qwen3OmniMoeTalkerTextTopKRouter": routers.QWEN2,
        "Qwen3OmniMoeTextTopKRouter": routers.QWEN3_VL,
        "Qwen3OmniMoeThinkerForConditionalGeneration": losses.QWEN3_OMNI,
    },
    "qwen3_vl_moe": {
        "Qwen3VLMoeTextTopKRouter": routers.QWEN3_VL,
        "Qwen3VLMoeForConditionalGeneration": losses.QWEN3_VL,
    },
    "qwen4_exp": {
        "Qwen4ExpTextTopKRouter": routers.QWEN2,
        "Qwen4ExpForCausalLM": losses.MIXTRAL,
        "Qwen4ExpForConditionalGeneration": losses.QWEN3_VL,
    },
    "qwen4_moe": {
        "Qwen4MoeTextTopKRouter": routers.QWEN2,
        "Qwen4MoeForCausalLM": losses.MIXTRAL,
        "Qwen4MoeForConditionalGeneration": losses.QWEN3_VL,
    },
    "solar_open": {"SolarOpenTopkRouter": routers.DEEPSEEK_V3},
    "step3p7": {"Step3p7TopKRouter": routers.MINIMAX_M3},
    "switch_transformers": {"SwitchTransformersTop1Router": _DROPS_TOKENS},
    "unlimited_ocr": {"UnlimitedOcrTextTopkRouter": routers.DEEPSEEK_V2},
    "zaya": {"ZayaRouter": special.ZAYA},
}

# Remote code reuses the class names with other contents, so the defining module counts too.
_REPLACEMENTS = {
    (f"transformers.models.{folder}.modeling_{folder}", name): entry if isinstance(entry, tuple) else (entry,)
    for folder, classes in _MODELS.items()
    for name, entry in classes.items()
}


def known_class(cls: type) -> Any:
    """The class in the table that `cls` is or derives from, or None."""
    for base in cls.__mro__:
        if (base.__module__, base.__name__) in _REPLACEMENTS:
            return base
    return None


def replacements_for(cls: type) -> Sequence[Replacement]:
    """The candidates, which are all of one kind."""
    return _listed(cls) or _unlisted(cls)


def _unlisted(cls: type) -> Sequence[Replacement]:
    """The candidates for the kinds that are named alike in all modeling files."""
    if _lora.is_wrapper_class(cls):
        return [_lora.WRAPPER]
    if _lora.is_linear_wrapper_class(cls):
        return [_lora.LINEAR_WRAPPER]
    for base in cls.__mro__:
        file, name = base.__module__, base.__name__
        if file == _fp8.FILE and name == "FP8Experts":
            return [experts.FP8_SWIGLU, experts.FP8_COMPOSED]
        if file == _fp8.FILE and name in _fp8.LINEAR_LAYERS:
            return [_fp8.LINEAR_LAYERS[name]]
        if file.startswith("transformers.integrations.") and name.endswith("Experts"):
            return [experts.QUANTIZED]
        if not file.startswith("transformers.models."):
            continue
        if name.endswith("Experts") and hasattr(cls, "_apply_gate"):
            return [experts.SWIGLU, experts.COMPOSED]
        if name.endswith("Experts") and not name.endswith("SharedExperts"):
            return [experts.WITHOUT_INTERFACE]
        if "RMSNorm" in name:
            return _norms.FORMS_WITH_HELPER if hasattr(cls, "_norm") else _norms.FORMS
    return []


def _listed(cls: type) -> list[Replacement]:
    """A block has none once its routing has moved from a method to a module of its own."""
    known = known_class(cls)
    if known is None:
        return []
    listed = _REPLACEMENTS[known.__module__, known.__name__]
    return [each for each in listed if all(hasattr(known, name) for name in each.inlined_methods)]


def routes_tokens(cls: type) -> bool:
    """Whether such a module is a router that replay concerns, be it swapped or not."""
    replacements = _listed(cls)
    return len(replacements) > 0 and replacements[0].routes_tokens


def check_version() -> None:
    """There is no upper limit, since each module gets a trial run."""
    if "transformers" not in sys.modules:
        return  # Then no model of transformers exists, and `patch` says so.
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_VERSION:
        oldest = ".".join(map(str, _OLDEST_VERSION))
        raise ValueError(f"moesaic.patch needs transformers {oldest} or later, got transformers {version}")
