"""The checks and notes of a launch that concern LoRA: a new adapter's settings, and a saved adapter."""

from collections.abc import Iterator
from typing import Any

from workbench.config.project import Project
from workbench.config.schema import Lora
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.models.adapters import adapter_config, base_of, recorded_base_digest
from workbench.models.added_tokens import added_token_ids
from workbench.models.config import explaining_load_errors, model_config
from workbench.models.experts import EXPERT_TARGETS, PEFT_ADAPTS_EXPERTS, lora_in_effect, wants_experts
from workbench.models.identity import weights_digest
from workbench.models.quantization import BITSANDBYTES, stored_format

_EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_TRAIN_ALL_OR_EXPORT = "Set lora.rank to 0 to train all weights, or start from a `wb export` of it."


def check_adapters(project: Project, models: dict[str, str], is_under_way: bool = False) -> None:
    """Refuse an adapter whose base was replaced, and one that cannot be trained with these settings.

    `models` maps `model` and each key of `Settings.named_models` to its located model. A run that
    `is_under_way` has a checkpoint and cannot change these settings any more, so it may go on as it began.
    """
    for key, model in models.items():
        if adapter_config(model):
            _check_base(project, key, model)
    settings = project.settings
    if not settings.lora.rank or is_under_way:
        return
    if adapter := adapter_config(models["model"]):
        _check_training_further(project, models["model"], adapter)
    elif settings.lora.experts is True and _has_experts(model_config(project, models["model"])):
        for name in ("dora", "dropout"):
            if getattr(lora_in_effect(settings), name):
                message = "peft cannot apply it to an adapter of experts"
                fix = "Remove it, or set lora.experts to false."
                raise WorkbenchError(message, where=project.where(f"lora.{name}"), fix=fix)


def _check_base(project: Project, key: str, adapter: str) -> None:
    base, recorded = base_of(adapter), recorded_base_digest(adapter)
    if recorded and weights_digest(base) not in (None, recorded):
        raise WorkbenchError(
            f"the weights of {base} differ from those that the adapter {project.value(key)} was trained on",
            where=project.where(key),
            fix="Put them back, or start from the result of `wb export ADAPTER OUT --model BASE`.",
        )


def _check_training_further(project: Project, model: str, adapter: dict[str, Any]) -> None:
    settings, where = project.settings, project.where("model")
    if adapter.get("bias", "none") != "none" and settings.spec.has_reference:
        message = "the adapter trains the base's own biases, which would move the reference too"
        raise WorkbenchError(message, where=where, fix=_TRAIN_ALL_OR_EXPORT)
    is_tied = model_config(project, model).get("tie_word_embeddings", True)
    if (
        is_tied
        and adapter.get("ensure_weight_tying")
        and "embed_tokens" in str(adapter.get("target_modules"))
    ):
        message = (
            "the adapter's head shares memory with that of its embeddings, and DeepSpeed would part them"
        )
        raise WorkbenchError(message, where=where, fix=_TRAIN_ALL_OR_EXPORT)
    if lora_in_effect(settings).dropout and adapter.get("target_parameters"):
        message = "peft cannot apply it to an adapter of experts"
        raise WorkbenchError(message, where=project.where("lora.dropout"), fix="Remove it.")
    if settings.data.add_tokens:
        with explaining_load_errors(project, model, "tokenizer"):
            new_ids, _ = added_token_ids(model, settings.data.add_tokens)
        if new_ids:
            message = f"the adapter {settings.model} is trained further, and has no rows for new tokens"
            raise WorkbenchError(message, where=project.where("data.add_tokens"), fix=_TRAIN_ALL_OR_EXPORT)


def check_coming_adapter(project: Project, maker: Project, model: str) -> list[Finding]:
    """Refuse dropout on an adapter of experts that the stage `maker` has yet to put on the located `model`.

    Return a warning if it is not yet certain that the adapter will cover experts.
    """
    config = model_config(maker, model)
    is_new_with_dropout = lora_in_effect(project.settings).dropout and not adapter_config(model)
    if not is_new_with_dropout or not _has_experts(config) or _has_layers_for_each_expert(config):
        return []
    where = project.where("lora.dropout")
    fix = f"Remove it, or set lora.experts to false in stage {maker.stage}."
    adapts_experts = _adapts_experts(lora_in_effect(maker.settings), config)
    if adapts_experts:
        message = f"peft cannot apply it to an adapter of experts, which stage {maker.stage} makes"
        raise WorkbenchError(message, where=where, fix=fix)
    if adapts_experts is None:
        message = (
            f"stage {project.stage} will be refused if the adapter of stage {maker.stage} covers experts"
        )
        return [Finding.at("warning", where, message, fix)]
    return []


def adapter_notes(project: Project, model: str) -> Iterator[Finding]:
    """Say what becomes of a saved adapter, of dropout and of the experts."""
    settings, adapter = project.settings, adapter_config(model)
    if not settings.lora.rank:
        if adapter:
            message = "its adapter is merged into the base, and all weights are trained"
            fix = f"To train the adapter alone, set lora.rank to {adapter.get('r')}."
            yield Finding.at("note", project.where("model"), message, fix)
        return
    saved_dropout = adapter.get("lora_dropout") if adapter else None
    where = project.where("lora.dropout")
    if settings.spec.has_reference:
        if settings.lora.dropout or saved_dropout:
            message = (
                f"the adapter's dropout is off under {settings.objective}, "
                "or the model would differ from its own reference"
            )
            yield Finding.at("note", where, message)
    elif saved_dropout and saved_dropout != settings.lora.dropout:
        message = f"the adapter was trained with dropout {saved_dropout}, and now has {settings.lora.dropout}"
        yield Finding.at("note", where, message, f"To keep it, set lora.dropout to {saved_dropout}.")
    if adapter:
        yield from _overruled_settings(project, adapter)
    elif settings.lora.experts == "auto" and _has_experts(config := model_config(project, model)):
        message = _what_becomes_of_experts(project, config)
        yield Finding.at(
            "note", project.where("lora.experts"), message, "To choose, set it to true or false."
        )


def _overruled_settings(project: Project, adapter: dict[str, Any]) -> Iterator[Finding]:
    options = {"dora": "use_dora", "rslora": "use_rslora", "modules_to_save": "modules_to_save"}
    for name, option in options.items():
        asked = getattr(project.settings.lora, name)
        has = set(asked) <= set(adapter.get(option) or ()) if isinstance(asked, list) else adapter.get(option)
        if asked and not has:
            message = "has no effect, since a saved adapter keeps the form that it has"
            fix = "For a new adapter, start from a `wb export` of it."
            yield Finding.at("warning", project.where(f"lora.{name}"), message, fix)


def _has_experts(config: dict[str, Any]) -> bool:
    text_config = config.get("text_config") or config
    counts = [text_config.get(key) for key in _EXPERT_COUNT_KEYS]
    return any(isinstance(count, int) and count > 1 for count in counts)


def _adapts_experts(lora: Lora, config: dict[str, Any]) -> bool | None:
    """Whether a new adapter covers a model's routed experts. None if only the built model can tell."""
    if (choice := wants_experts(lora)) is not None:
        return choice
    are_named = any(target.rpartition(".")[2] in EXPERT_TARGETS for target in lora.targets)
    # To spare a multimodal model's towers, peft is given each layer's full name, and then adds no experts.
    is_left_to_peft = config.get("model_type") in PEFT_ADAPTS_EXPERTS and "vision_config" not in config
    if (is_left_to_peft or _has_layers_for_each_expert(config)) and (are_named or not lora.targets):
        return True
    return None if are_named else False


def _has_layers_for_each_expert(config: dict[str, Any]) -> bool:
    """Whether the experts are linear layers, and so targets like any others, as in a quantised Llama 4."""
    return "llama4" in str(config.get("model_type")) and stored_format(config) == BITSANDBYTES


def _what_becomes_of_experts(project: Project, config: dict[str, Any]) -> str:
    lora = lora_in_effect(project.settings)
    if wants_experts(lora) is False:
        return "the routed experts get no adapter, since peft cannot give theirs dropout or DoRA"
    return {
        True: "every expert gets an adapter too, which takes far more memory than the other layers'",
        None: "the routed experts get an adapter only if a target names no layer outside them",
        False: "the routed experts get no adapter",
    }[_adapts_experts(lora, config)]
