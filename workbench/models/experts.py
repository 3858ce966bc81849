"""Says, without building the model, whether a new adapter covers the experts of a mixture of experts."""

from workbench.config.schema import Lora, Settings

PEFT_ADAPTS_EXPERTS = frozenset({
    "afmoe", "beam", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe",
    "exaone_moe", "flex_olmo", "glm4_moe", "glm4_moe_lite", "glm4v_moe", "glm_moe_dsa", "hunyuan_v1_moe",
    "longcat_flash", "mellum", "minimax", "minimax_m2", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe",
    "qwen3_next", "qwen3_omni_moe", "qwen3_omni_moe_text", "qwen3_omni_moe_thinker",
    "sarvam_mla", "solar_open",
})  # fmt: skip
"""The families in which peft, unasked, reads `all-linear` or `down_proj` as the fused experts too."""

EXPERT_TARGETS = {
    "gate_proj": ("gate_up_proj",),
    "up_proj": ("gate_up_proj",),
    "gate_up_proj": ("gate_up_proj",),
    "down_proj": ("down_proj",),
    "w1": ("gate_up_proj",),
    "w3": ("gate_up_proj",),
    "w2": ("down_proj",),
}
"""By the name of an expert's layer: the fused parameters that can hold it."""


def lora_in_effect(settings: Settings) -> Lora:
    """Return the `lora` settings as they apply. Dropout would set the policy apart from its reference."""
    return settings.lora.model_copy(update={"dropout": 0.0}) if settings.spec.has_reference else settings.lora


def wants_experts(settings: Lora) -> bool | None:
    """Return whether the settings adapt the experts, or None if the targets and the family decide."""
    if settings.experts != "auto":
        return settings.experts
    # peft adds an expert's adapter to its matrix, which leaves no input to drop and no layer to normalise.
    return False if settings.dora or settings.dropout else None
