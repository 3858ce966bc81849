"""Loads a Hugging Face model, and refuses one whose weights would partly be random.

`name` is always a Hub name or a folder. If it is an adapter, only its base is loaded here, and
`adapted.py` puts the two together. A multimodal model is loaded whole, as the class it was published as.
"""

import inspect
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from workbench.config.schema import Train
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.models import hub
from workbench.models.adapters import adapter_config, base_of, read_adapter_config
from workbench.models.kinds import names_classifier
from workbench.nn import four_bit, quantized
from workbench.nn.attention import PACKED
from workbench.nn.score_head import lacks_classifier, lacks_score_class, score_class
from workbench.tensors.opening import open_checkpoint

LoadAs = Literal["lm", "score", "classifier"]
"""The head to load a model with.

`lm`: next-token logits. `score`: one number from a decoder, with a new head if the model has none.
`classifier`: the head that it was trained with, on a decoder or an encoder.
"""

_IMAGE_CLASSIFIER = "shieldgemma2"
"""transformers lists it among the language models, but can load its weights only to classify images."""


def torch_dtype(dtype: str) -> torch.dtype:
    """Return the torch dtype for a name such as `bf16`."""
    return getattr(torch, DTYPES[dtype].torch_name)


def uses_hub_kernels() -> bool:
    """Whether transformers may replace layers by code that it downloads, which it does on a GPU by default.

    wb allows that only if the user has turned transformers' own switch on.
    """
    return os.environ.get("USE_HUB_KERNELS", "").upper() in transformers.utils.ENV_VARS_TRUE_VALUES


def read_config(name: str) -> Any:
    """Return the transformers config of a model, or of an adapter's base."""
    return hub.from_pretrained(transformers.AutoConfig, base_of(name), trust_remote_code=False)


def dropout_rates(config: Any) -> Iterator[tuple[Any, str, float]]:
    """Yield every dropout rate of a config and its nested configs, as (that config, key, rate)."""
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from dropout_rates(value)
        elif re.search("dropout|pdrop", key) and type(value) in (int, float):
            yield config, key, value


def has_dropout(config: Any) -> bool:
    """Whether any dropout rate of a config, or of its nested configs, is above zero."""
    return any(rate for _, _, rate in dropout_rates(config))


def is_multimodal(config: Any) -> bool:
    """Whether the config is of a language model with towers, which encode images or sound for it."""
    has_text_model = config.get_text_config() is not config and not config.is_encoder_decoder
    return has_text_model and type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING


def towers(model: Any) -> set[str]:
    """Name every module, parameter and buffer of a transformers model that text never reaches.

    Those are the encoders of images and sound, and their projectors. A text model has none.
    """
    if not is_multimodal(model.config):
        return set()
    decoder = model.get_decoder()
    parts = [decoder, model.get_input_embeddings(), model.get_output_embeddings()]
    text = [name for name, module in model.named_modules() if module in parts or name == "score"]
    names = {name for name, _ in model.named_modules()} | set(model.state_dict())
    # Mllama's decoder has layers that attend to the image, and skips them if there is none.
    numbers = getattr(decoder.config, "cross_attention_layers", None) or []
    skipped = [decoder.layers[number] for number in numbers if number < len(decoder.layers)]
    cross_attention = [name for name, module in model.named_modules() if module in skipped]

    def is_within(name: str, part: str) -> bool:
        return not part or f"{name}.".startswith(f"{part}.")

    return {
        name
        for name in names
        if not any(is_within(name, part) or is_within(part, name) for part in text)
        or any(is_within(name, part) for part in cross_attention)
    }


def with_head_exposed(model: Any, head: LoadAs) -> Any:
    """Make a language model's `get_output_embeddings` find the head, also inside a nested language model.

    Nemotron-H Omni's returns None, by which wb would take the model for a classifier.
    """
    if head == "lm" and model.get_output_embeddings() is None:
        model.get_output_embeddings = model.get_decoder().get_output_embeddings
    return model


def _takes_text_alone(config: Any) -> bool:
    """Whether transformers has a class that predicts this family's next token from tokens alone."""
    if config.model_type == _IMAGE_CLASSIFIER:
        return False
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return True
    if type(config) not in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return False
    kind = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    arguments = inspect.signature(kind.forward).parameters
    required = {name for name, argument in arguments.items() if argument.default is argument.empty}
    needs_more = not required <= {"self", "input_ids", "kwargs", "lm_kwargs"}
    is_language_model = is_multimodal(config) or kind.__name__.endswith("ForCausalLM")
    return is_language_model and "input_ids" in arguments and not needs_more


def is_causal(config: Any) -> bool:
    """Whether the config is of a decoder-only model, in which no token sees those after it."""
    # transformers also loads BERT and its kin as causal models, though their attention goes both ways.
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_masked_lm |= config.model_type in ("bert-generation", "cpmant", "prophetnet", "xlnet")  # not listed
    sees_ahead = config.is_encoder_decoder or (is_masked_lm and not getattr(config, "is_decoder", False))
    # EmbeddingGemma and PaliGemma. The value "vision" concerns only the tokens of an image.
    both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    return not sees_ahead and not both_ways and _takes_text_alone(config)


def attention_for(train: Train, is_packed: bool) -> str | None:
    """Return the `attn_implementation` to load a model with. None leaves the choice to transformers."""
    if is_packed:
        return PACKED
    return None if train.attention == "auto" else train.attention


def _refuse_unfit(config: Any, name: str, head: LoadAs) -> None:
    if head != "classifier" and not is_causal(config):
        on_text = " on text alone" if is_multimodal(config) else ""
        problem = f"is not a causal language model{on_text}"
        has_towers = type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        if has_towers and not on_text and not config.is_encoder_decoder:  # such as Chameleon
            problem = "has no text model that its config keeps apart from its towers"
        if config.model_type == _IMAGE_CLASSIFIER:
            problem = "classifies images, and is no language model"
        raise WorkbenchError(
            f"{config.model_type} {problem}",
            where=name,
            fix="Set `model` to a decoder-only one, such as a Llama, Qwen or GPT-2.",
        )
    if head != "lm" and lacks_classifier(config) and not is_causal(config):
        message = f"transformers has no scoring head for {config.model_type} models, and they are not causal"
        raise WorkbenchError(message, where=name, fix="Use another model, such as a Llama, Qwen or GPT-2.")


def _needs_new_head(config: Any, name: str, head: LoadAs) -> bool:
    """Whether the stored weights lack the scoring head that the model is loaded with."""
    if head == "lm" or names_classifier(config.architectures):
        return False
    # A classifier that is an adapter on a language model keeps its head in the adapter.
    return head == "score" or bool(adapter_config(name))


def _without_layer_number(key: str) -> str:
    """`model.layers.7.mlp.up_proj.weight` becomes `*.mlp.up_proj.weight`."""
    return re.sub(r"^.*?\.\d+\.", "*.", key)


def _refuse_mismatched_weights(
    model: Any, report: dict[str, Any], name: str, head: LoadAs, has_new_head: bool
) -> None:
    """Raise on what from_pretrained only warns about. `report` is its `output_loading_info`."""
    missing = sorted(key for key in report["missing_keys"] if not (has_new_head and key.startswith("score.")))
    if missing:
        kind = "causal language model" if head == "lm" else "classifier"
        raise WorkbenchError(
            f"{len(missing)} of its weights are missing and would start at random, such as {missing[0]}",
            where=name,
            fix=f"Use a complete checkpoint of a {kind}.",
        )
    layer_weights = {_without_layer_number(key) for key in model.state_dict()}
    extra = sorted(key for key in report["unexpected_keys"] if _without_layer_number(key) in layer_weights)
    if extra:
        message = f"it has weights for more layers than its config.json states, such as {extra[0]}"
        raise WorkbenchError(message, where=name, fix="Put back the config.json that belongs to them.")
    if report["error_msgs"]:
        raise WorkbenchError(report["error_msgs"][0], where=name, fix="Its weights and config.json disagree.")


def _forget_unused_renamings(model: Any) -> None:
    """Make save_pretrained write the names that the tensors were stored under.

    It undoes each renaming on its private record. Under ZeRO-3 that lists all of the family's, used or not.
    """
    if recorded := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [renaming for renaming in recorded if renaming.was_used()]


@contextmanager
def without_warnings() -> Iterator[None]:
    """Within this context, transformers logs only errors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _text_only_class(config: Any) -> Any:
    """Return the class that loads a multimodal model without its towers, if its family has one."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return kind if kind and is_multimodal(config) and kind.config_class is not type(config) else None


def are_text_only(config: Any, tensor_names: Collection[str]) -> bool:
    """Whether a checkpoint's or an adapter's tensors were trained in a multimodal model's text-only class.

    AutoModelForCausalLM loads Qwen3.5 and a few others so, and their tensors then have other names.
    """
    is_text_name = re.compile(r"(base_model\.model\.)?model\.(layers|embed_tokens)\.").match
    return bool(_text_only_class(config)) and any(map(is_text_name, tensor_names))


def auto_class(head: LoadAs, config: Any = None, text_only: bool = False) -> Any:
    """Return the transformers class that builds a model with this head and config.

    With `text_only`, a multimodal model is built without its towers.
    """
    if head != "lm":
        if config is None or not (lacks_score_class(config) and is_causal(config)):
            return transformers.AutoModelForSequenceClassification
        kind = transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING.get(type(config), None)
        return score_class(kind or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    if config is None or text_only or type(config) not in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    kind = _text_only_class(config)
    if kind and kind.__name__ in (config.architectures or []):  # it was saved without its towers
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForMultimodalLM


def load_base(
    name: str,
    dtype: str,
    head: LoadAs = "lm",
    dropout: float | None = None,
    text_only: bool = False,
    without_weights: bool = False,
    unpack: bool = False,
    **options: Any,
) -> Any:
    """Load a model or, if `name` is an adapter, only its base, in the class that the adapter fits.

    `dropout` replaces all of the model's dropout rates. `text_only` is as in `auto_class`. `options` go to
    from_pretrained. With `without_weights`, the model is only built, on the meta device, to be counted. With
    `unpack`, weights that are stored quantised become ordinary ones, to be trained, merged with or sharded.
    """
    config = read_config(name)
    _refuse_unfit(config, name, head)
    if _text_only_class(config) and adapter_config(name):
        text_only = are_text_only(config, open_checkpoint(Path(name)).tensors)
    has_new_head = _needs_new_head(config, name, head)
    if has_new_head:
        config.num_labels = 1
    if dropout is not None:
        for holder, key, _ in list(dropout_rates(config)):
            vars(holder)[key] = dropout  # setattr would refuse a float where the default is the integer 0
    if without_weights:
        with torch.device("meta"):
            model = auto_class(head, config, text_only).from_config(
                config, trust_remote_code=False, **options
            )
        return with_head_exposed(model, head)
    # from_pretrained hands an adapter that lies beside the weights to peft, so it needs the same checks.
    base = base_of(name)
    repository, revision = hub.split_revision(base)
    if beside := transformers.utils.find_adapter_config_file(repository, revision=revision):
        read_adapter_config(Path(beside).parent)
    if is_multimodal(config) and not os.path.isdir(base):
        hub.download_optional(base, hub.PROCESSOR_FILES)  # so that saving needs no network
    must_unpack = quantized.prepare(config, name, unpack)
    if must_unpack and not is_deepspeed_zero3_enabled():
        options.setdefault("device_map", {"": "cpu"})  # transformers would choose a GPU, and may fill it
    with without_warnings():  # it would warn of the new head
        model, report = hub.from_pretrained(
            auto_class(head, config, text_only),
            base,
            config=config,
            dtype=torch_dtype(dtype),
            trust_remote_code=False,
            output_loading_info=True,
            use_kernels=uses_hub_kernels(),
            **options,
        )
    model.name_or_path = base  # with its revision, which saving reads
    _refuse_mismatched_weights(model, report, name, head, has_new_head)
    _forget_unused_renamings(model)
    if getattr(model, "is_loaded_in_4bit", False):
        four_bit.mend_cpu_unpacking()
    if must_unpack:
        model = quantized.unpack(model)
    quantized.keep_backward_pass(model)
    if head == "score" and not hasattr(model, "score"):
        message = f"it is a {type(model).__name__}, whose head cannot score every position"
        raise WorkbenchError(message, where=name, fix="Start from the language model that it was made from.")
    if has_new_head:
        # Zeros are the same on any number of ranks, and leave no noise to unlearn.
        for weight in model.score.parameters():
            getattr(weight, "ds_tensor", weight).data.zero_()  # `ds_tensor` is the shard under ZeRO-3
    return with_head_exposed(model, head)
