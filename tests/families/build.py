"""Builds a small random model of any causal or multimodal architecture, in its published class.

An architecture's default config is shrunk by the names of its settings, so that a new one usually needs no
entry here. Windows are short and weights large, so that a wrong mask moves the loss.
"""

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from workbench.models import tiny

VOCABULARY, WINDOW, MOST_PARAMETERS = 320, 12, 15_000_000
CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
"""By `model_type`, the name of the class that checkpoints are published in."""

POPULAR = """
    llama qwen2 qwen3 phi3 gemma2 gemma3_text gemma3n_text granite lfm2 olmo3 cohere2 opt qwen3_moe mixtral
    qwen3_next deepseek_v3 glm4_moe gpt_oss granitemoehybrid gemma3 gemma4 qwen3_5 qwen3_5_moe falcon_h1
    nemotron_h mistral3 qwen3_vl qwen2_5_vl llama4
""".split()  # noqa: SIM905
"""The families that people fine-tune most."""

_NAMES_BY_SIZE = {
    1: """num_expert_group n_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts
        num_shared_experts num_dense_layers""",
    2: """index_kpool index_num_heads num_key_value_heads num_kv_heads num_experts_per_tok
        num_experts_per_token top_k_experts moe_topk moe_k linear_num_key_heads swa_num_key_value_heads""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads linear_num_heads num_experts num_local_experts
        n_routed_experts moe_num_experts zero_expert_num swa_num_attention_heads""",
    8: """qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size
        hidden_size_per_layer_input laurel_rank""",
    WINDOW: """log_scaling_n_floor floor_scale sliding_window attention_chunk_size window_size
        attention_window_size sliding_window_size index_topk""",
    16: """o_lora_rank dim_head head_dim global_head_dim swa_head_dim kv_channels qk_nope_head_dim v_head_dim
        kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head
        mamba_head_dim mamba_chunk_size chunk_size query_pre_attn_scalar index_head_dim
        num_position_embeddings position_embedding_size""",
    32: """index_n_heads base_channels share_expert_dim shared_experts_intermediate_size latent_channels
        moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size
        shared_intermediate_size expert_ffn_hidden_size expert_intermediate_size block_multiple_of""",
    64: """adapter_input_size text_hidden_size audio_hidden_size encoder_hidden_size hidden_dim codebook_dim
        adapter_in_dim alignment_intermediate_size hidden_size n_embd d_model embed_dim emb_dim embedding_size
        embedding_dim word_embed_proj_dim lru_width out_hidden_size output_proj_dims projection_dim
        projector_hidden_size vision_output_dim projector_input_dim projector_output_dim""",
    96: """intermediate_size intermediate_size_mlp n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner
        ffn_hidden_size dense_intermediate_size mlp_dim""",
    128: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    0.1: "initializer_range init_std",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = (
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": list(sizes)}}


_MROPE = _sections(2, 3, 3)
_ROUTED = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
_IMAGE_TOKENS = ["<image>", "<|extra_200|>", "IMGIMGAAZ", "<|visual token 000000|>"]
_VOCABULARY_MAP = {"vocabulary_map": {token: 300 + number for number, token in enumerate(_IMAGE_TOKENS)}}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 3.0,
}
_LATENT = {"num_key_value_heads": 4}

_WITH_MROPE = """
    cosmos3_edge glm4v glm_ocr hunyuan_vl paddleocr_vl qwen2_5_omni qwen2_5_vl qwen2_vl qwen3_vl
""".split()  # noqa: SIM905

_OWN_SETTINGS = {
    **{f"{family}_text": _MROPE for family in _WITH_MROPE},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "ernie4_5_vl_moe_text": _sections(3, 3, 2) | {"moe_intermediate_size": [32, 32]},
    "molmo2_adapter": {"vision_feature_layer": [0, 1]},
    "molmo3_adapter": {"vision_feature_layer": [0, 1]},
    "qwen4_exp_text": {
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 2,
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 2,
    },
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    "gemma3n_text": _SHARED_KEYS
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KEYS,
    "granite": {"logits_scaling": 3.0},
    "granitemoehybrid": _layers("mamba", "attention") | {"logits_scaling": 3.0},
    "falcon_h1": {"lm_head_multiplier": 0.5},
    "lfm2": _layers("conv", "full_attention") | {"full_attn_idxs": None},
    "chameleon": _VOCABULARY_MAP,
    "emu3": _VOCABULARY_MAP,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _ROUTED,
    "deepseek_v4": {"head_dim": 32, "num_key_value_heads": 1},
    "deepseek_ocr2_text": _ROUTED | {"mlp_layer_types": ["dense", "sparse"]},
    "dots1": _ROUTED,
    "glm4v_moe_text": _sections(2, 1, 1),
    "glm5_next_text": _LATENT,
    "hy_v4_vl_text": _sections(2, 1, 1),
    "kolibri1_1": {"index_compression": 2, "index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "lfm2_moe": _layers("conv", "full_attention"),
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "nemotron3_5_transcribe_asr_audio": {"num_key_value_heads": 4},
    "nemotron3_diarization_audio": {"num_key_value_heads": 4},
    "nemotron3_5_transcribe_word_timestamp": {"num_key_value_heads": 4},
    "nemotron_h_omni": {"vision_hidden_size": 64},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "step3p5": {"sliding_window": WINDOW},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "dots3_note_text": {"head_dim": 24},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}
"""By the `model_type` of a config or a nested one: what shrinking gets wrong, and features to turn on."""


def _fewest_layers(stated, depth):
    """Settings for one layer of each kind, or for two layers if all are alike."""
    count = stated[depth]
    by_layer = {
        key: value for key, value in stated.items() if isinstance(value, list) and len(value) == count
    }
    kinds = [repr([values[layer] for values in by_layer.values()]) for layer in range(count)]
    layers = sorted({kinds.index(kind) for kind in kinds})[:4]
    layers = layers * 2 if len(layers) == 1 else layers
    return {depth: len(layers)} | {
        key: [values[layer] for layer in layers] for key, values in by_layer.items()
    }


def _shrunk(default):
    """The settings that make a small config of the same kind as `default`."""
    stated = vars(default)
    small = {
        key: _SIZES[key] for key, value in stated.items() if key in _SIZES and type(value) in (int, float)
    }
    small |= {key: _SIZES[key] for key in ("num_key_value_heads", "head_dim") if stated.get(key, 0) is None}
    if stated.get("qk_rope_head_dim"):
        small |= _LATENT
        small.pop("head_dim", None)
    for depth in _DEPTHS:
        if type(stated.get(depth)) is int and stated[depth]:
            small |= _fewest_layers(stated, depth)
    ids = [key for key, value in stated.items() if key.endswith(("token_id", "token_index")) and value]
    small |= {key: VOCABULARY - 1 - number for number, key in enumerate(ids)}  # beyond the tokenizer's own
    small |= {key: 256 for key in ("eos_token_id", "bos_token_id", "pad_token_id") if key in ids}
    for key, value in stated.items():
        if isinstance(value, transformers.PreTrainedConfig):
            small[key] = {"model_type": value.model_type} | _shrunk(value)
    return small | copy.deepcopy(_OWN_SETTINGS.get(default.model_type, {}))


def small_config(model_type, **text_settings):
    """`text_settings` go to the language model's config, which a multimodal one nests."""
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind())
    settings.get("text_config", settings).update(text_settings)
    return kind(**settings)


def small_model(model_type, seed=0, **text_settings):
    """A model in fp32 and in eval mode, with transformers' own choice of attention."""
    kind = getattr(transformers, CLASSES[model_type])
    with torch.device("meta"):
        count = kind(small_config(model_type, **text_settings)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"shrinking leaves {model_type} with {count:,} parameters")
    torch.manual_seed(seed)
    model = kind(small_config(model_type, **text_settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.numel() and weight.min() == weight.max():  # ones and zeros would hide their misuse
                weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def save_small(model_type, folder, seed=0, **text_settings):
    """Write such a model to `folder`, with the tokenizer and chat template of `tiny`. Return the folder."""
    small_model(model_type, seed, **text_settings).save_pretrained(folder)
    with tempfile.TemporaryDirectory() as cache:
        for path in tiny.materialise(Path(cache), 0).iterdir():
            if path.name.startswith(("tokenizer", "chat_template")):
                (folder / path.name).write_bytes(path.read_bytes())
    return folder
