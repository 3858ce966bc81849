"""Counts a model's parameters by loading it as a run does, on the meta device, where tensors hold no data."""

import io
import re
import warnings
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.memory.counts import Counts
from workbench.memory.workload import Network
from workbench.models.adapters import adapter_config
from workbench.models.config import tokenizer_source
from workbench.nn import adapted, loading


def counted(network: Network, settings: Settings) -> Network:
    """Return `network`, an estimate from config.json, with the counts of what transformers and peft build.

    It stays an estimate if they cannot build it without its weights or its own code. What a run would refuse
    of a new adapter or of the family, such as a LoRA target that matches no layer, is refused.
    """
    try:
        model = _without_weights(network, settings)
    except Exception as error:  # each family validates its config in its own way
        if isinstance(error, WorkbenchError) and not adapter_config(network.source):
            raise
        cause = re.split(r"\.\s|\n", str(error).strip())[0][:200] or type(error).__name__
        return replace(network, why_inexact=f"it is sized as a Llama, since building it failed. {cause}")
    adapters = set(model.peft_config) if network.lora_rank else set()
    if adapters:
        model = model.get_base_model()
    elif network.is_trained:
        towers = loading.towers(model)
        for name, weight in model.named_parameters():
            if name in towers:
                weight.requires_grad_(False)
    else:
        model.requires_grad_(False)
    counts, why_inexact = _counts(model, adapters), None
    if settings.data.add_tokens and not network.is_classifier and _lacks_tokenizer(network.source):
        counts = replace(counts, exact=False)
        why_inexact = "it has no tokenizer to say whether data.add_tokens needs new rows"
    is_eager = network.is_eager or _lacks_sdpa(model)
    return replace(network, counts=counts, is_eager=is_eager, why_inexact=why_inexact)


def _lacks_tokenizer(model: str) -> bool:
    """Whether this is a folder without one, for which transformers would make up an empty tokenizer."""
    folder = Path(tokenizer_source(model))
    return folder.is_absolute() and not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab.*"))


def _without_weights(network: Network, settings: Settings) -> Any:
    head: loading.LoadAs = "classifier" if network.is_classifier else network.head
    with (
        torch.device("meta"),
        loading.without_warnings(),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),  # peft may import DeepSpeed, which would log into the plan's JSON
    ):
        has_adapter = network.lora_rank > 0
        return adapted.load_for_run(
            network.source, "fp32", head, settings, network.is_packed, has_adapter, without_weights=True
        )


def _lacks_sdpa(model: Any) -> bool:
    decoder = model.get_decoder()
    text_model = decoder if isinstance(decoder, PreTrainedModel) else model
    has_attention = hasattr(text_model.config, "num_attention_heads")
    return has_attention and text_model.get_correct_attn_implementation(None) == "eager"


def _is_of_base(name: str, adapters: set[str]) -> bool:
    """peft keeps all that it adds to a model under the name of an adapter."""
    return adapters.isdisjoint(name.split("."))


def _quantizable(model: Any, adapters: set[str]) -> int:
    """Count the weights that bitsandbytes would hold: those of linear layers, and so no fused experts."""
    head = model.get_output_embeddings() or getattr(model, "score", None)
    in_head = set(head.modules()) if head else set()
    stored = getattr(model.config, "quantization_config", None) or {}
    skipped = stored.get("llm_int8_skip_modules") or stored.get("modules_to_not_convert")
    return sum(
        layer.weight.numel()
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, Conv1D)
        and layer not in in_head
        and _is_of_base(name, adapters)
        and should_convert_module(name.removesuffix(".base_layer"), skipped)
    )


def _counts(model: Any, adapters: set[str]) -> Counts:
    """Count a transformers model that has the layers of the named adapters inside it."""
    weights = dict(model.named_parameters())
    trained = [weight for weight in weights.values() if weight.requires_grad]
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    large = [weight for weight in trained if weight.ndim == 3 or weight.shape[:1] == (vocabulary,)]
    wrappers = [layer for layer in model.modules() if getattr(layer, "lora_A", None)]
    # peft wraps a bare parameter, such as fused experts, in a layer that has `get_param`.
    bare = [layer.get_param() for layer in wrappers if hasattr(layer, "get_param")]
    widths = [layer.out_features for layer in wrappers if not hasattr(layer, "get_param")]
    return Counts(
        base=sum(weight.numel() for name, weight in weights.items() if _is_of_base(name, adapters)),
        trained=sum(weight.numel() for weight in trained),
        held=sum(weight.numel() for weight in weights.values()),
        exact=True,
        largest_gradient=max((weight.numel() for weight in large), default=0),
        linear=_quantizable(model, adapters),
        adapted_outputs=sum(width for width in widths if width != vocabulary),  # the head runs in chunks
        adapted_experts=sum(weight.numel() for weight in bare if weight.ndim == 3),
    )
