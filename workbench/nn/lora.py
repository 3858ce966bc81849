"""Puts LoRA adapters on a transformers model, through peft.

A LoRA layer computes W x + (alpha / rank) B A x, and trains only the thin matrices A and B (Hu et al. 2021,
arXiv:2106.09685). peft is imported inside the functions, since a run without an adapter should not wait
for it.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from workbench.config.schema import Lora
from workbench.errors import WorkbenchError
from workbench.library_errors import is_out_of_memory
from workbench.models.adapters import ADAPTER_WEIGHTS, BASE_DIGEST, saved_vocabulary_size
from workbench.models.experts import PEFT_ADAPTS_EXPERTS
from workbench.models.hub import split_revision
from workbench.models.identity import weights_digest
from workbench.nn import tokens
from workbench.nn.adapter_targets import adaptable_layers as adaptable_layers
from workbench.nn.adapter_targets import adapts_towers, new_config
from workbench.nn.merging import merge_and_round

# The names of the adapters inside a PEFT model.
TRAINED_ADAPTER = "default"
_REFERENCE_ADAPTER = "reference"


@contextmanager
def _explaining(action: str, where: str, fix: str) -> Iterator[None]:
    """Silence peft's warnings in the block, and turn what it raises into a `WorkbenchError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about GPT-2's transposed weights, and tied ones
            yield
    except WorkbenchError:
        raise
    except Exception as error:  # peft raises many kinds
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise WorkbenchError(f"peft cannot {action}: {cause}", where=where, fix=fix) from None


def _is_sharded(model: Any) -> bool:
    return any(hasattr(weight, "ds_id") for weight in model.parameters())


@contextmanager
def _peft_gathering(model: Any) -> Iterator[None]:
    """Within this context, peft gathers each sharded matrix from which DoRA or PiSSA starts an adapter.

    It does so itself only while transformers is told to shard, when its trainable tokens would need CUDA.
    """
    from peft.utils import integrations

    own_check, is_sharded = integrations.check_deepspeed_zero3_enabled, _is_sharded(model)
    integrations.check_deepspeed_zero3_enabled = lambda: is_sharded
    try:
        yield
    finally:
        integrations.check_deepspeed_zero3_enabled = own_check


def _wrap(model: Any, config: Any) -> Any:
    import peft

    is_classifier = model.get_output_embeddings() is None
    config.task_type = "SEQ_CLS" if is_classifier else "CAUSAL_LM"  # SEQ_CLS also trains and saves `score`
    config.inference_mode = False
    head_width = getattr(model.get_output_embeddings(), "out_features", None)
    config.base_model_name_or_path = model.name_or_path or None  # or peft would warn that it has changed
    with _peft_gathering(model):
        wrapped = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    if model.name_or_path:
        config.base_model_name_or_path, config.revision = split_revision(model.name_or_path)
    if head_width:  # some of peft's wrappers lack it, and one swaps it with `in_features`
        model.get_output_embeddings().out_features = head_width
    for mixer in model.modules():
        # In training mode a Mamba layer hands `out_proj.weight` to a fused kernel, past the adapter.
        if hasattr(mixer, "conv1d") and hasattr(getattr(mixer, "out_proj", None), "lora_A"):
            mixer.register_forward_pre_hook(lambda layer, _: setattr(layer, "training", False))
    if model.config.model_type in PEFT_ADAPTS_EXPERTS:
        # peft shortens the names, and on loading would take a shared expert's `down_proj` for all experts'.
        config.target_modules = set(wrapped.base_model.targeted_module_names)
    wrapped.base_digest = weights_digest(model.name_or_path)
    wrapped.replaced_weights = {}
    return wrapped


def _gather_as_one(wrapped: Any) -> None:
    """Under ZeRO-3, make each unusual adapted layer gather all of its parts' weights while it runs.

    ZeRO-3 gathers a module's weights when that module is called. DoRA, and the adapters of embeddings and of
    experts, read their parts' weights without calling them.
    """
    if not _is_sharded(wrapped):
        return
    import deepspeed
    from peft.tuners import lora
    from peft.utils.other import TrainableTokensWrapper

    head = wrapped.get_base_model().get_output_embeddings()
    for layer in wrapped.modules():
        is_plain = type(layer) is lora.Linear and not layer.lora_variant
        if layer is head or (isinstance(layer, lora.LoraLayer | TrainableTokensWrapper) and not is_plain):
            for part in list(layer.modules())[1:]:
                for weight in part.parameters(recurse=False):
                    deepspeed.zero.register_external_parameter(layer, weight)


def with_new_adapter(
    model: Any, settings: Lora, token_ids: Sequence[int] = (), checkpoint: Path | None = None
) -> Any:
    """Wrap `model` in a PEFT model with an untrained adapter. Refuse a target that matches no layer.

    `model` may be on the meta device. The rows of `token_ids` are trained too. `checkpoint` is the one that
    the run resumes from.
    """
    import peft

    with _explaining("build this adapter", "lora", "Change the lora settings."):
        stored = peft.PeftConfig.from_pretrained(str(checkpoint)) if checkpoint else None
        # A run that began with idle adapters on the towers has them in its optimizer's state.
        keeps_form = stored and adapts_towers(model, stored)
        wrapped = _wrap(model, stored if keeps_form else new_config(model, settings, token_ids))
    _gather_as_one(wrapped)
    return wrapped


def _fit_vocabulary(model: Any, config: Any, folder: str) -> None:
    """Give `model` as many tokens as the adapter was trained with."""
    size = saved_vocabulary_size(folder, tokens.row_count(model))
    if size != tokens.row_count(model) or config.trainable_token_indices:  # whose rows peft must see whole
        tokens.resize(model, size)
    if isinstance(config.trainable_token_indices, dict) and model.get_output_embeddings() is None:
        config.trainable_token_indices.pop("lm_head", None)


def _refuse_missing(names: list[str], folder: str) -> None:
    if names:
        message = f"{len(names)} of the adapter's weights are missing, such as {names[0]}"
        raise WorkbenchError(message, where=folder, fix="Restore it from a copy.")


def with_saved_adapter(
    model: Any, folder: str, keep_reference: bool = False, dropout: float = 0.0, in_fp32: bool = False
) -> Any:
    """Wrap `model` in a PEFT model with the adapter from `folder`, ready to be trained further.

    `model` may have a scoring head though the adapter was trained without one. With `keep_reference`, a
    frozen copy of the adapter is added, for `as_reference`. With `in_fp32`, whatever the adapter holds is
    loaded in fp32, and not in the model's dtype.
    """
    import peft

    with _explaining("load this adapter", folder, "Check that it belongs to its base model."):
        config = peft.PeftConfig.from_pretrained(folder)
        config.lora_dropout = dropout
        saved = peft.load_peft_weights(folder, device="cpu")
        has_new_head = config.task_type != "SEQ_CLS"
        _fit_vocabulary(model, config, folder)
        wrapped = _wrap(model, config)
        _replicate_layer_types(model.config, config.layer_replication)
        if in_fp32:
            for name, weight in wrapped.named_parameters(remove_duplicate=False):
                if weight.requires_grad or name in saved or ".lora_" in name:
                    weight.data = weight.data.float()

        # peft may rename LoRA's own matrices as it loads them, so those are checked afterwards.
        initial = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
        not_saved = {name: it for name, it in initial.items() if name not in saved and ".lora_" not in name}
        # A checkpoint holds no buffers.
        buffers = [
            name.replace(f".modules_to_save.{TRAINED_ADAPTER}", "") for name, _ in wrapped.named_buffers()
        ]
        optional = {*buffers, *(name for name in not_saved if has_new_head and ".score." in name)}
        _refuse_missing([name for name in not_saved if name not in optional], folder)
        weights = saved | not_saved
        _refuse_missing(_set_weights(wrapped, weights, TRAINED_ADAPTER), folder)
        frozen = {
            name for name, it in wrapped.named_parameters(remove_duplicate=False) if not it.requires_grad
        }
        wrapped.replaced_weights = {name: weight for name, weight in saved.items() if name in frozen}
        if keep_reference:
            _add_reference(wrapped, config, weights)
    _gather_as_one(wrapped)
    return wrapped


def saved_beside_matrices(folder: str) -> dict[str, torch.Tensor]:
    """Read what an adapter's file holds besides LoRA's own matrices, such as whole embeddings."""
    import peft

    saved = peft.load_peft_weights(folder, device="cpu")
    return {name: weight.clone() for name, weight in saved.items() if ".lora_" not in name}


def _replicate_layer_types(config: Any, ranges: list[tuple[int, int]] | None) -> None:
    """Bring the config's list of layer types in line with the layers that peft has replicated."""
    if ranges and getattr(config, "layer_types", None):
        config.layer_types = [kind for start, stop in ranges for kind in config.layer_types[start:stop]]


def _add_reference(wrapped: Any, config: Any, weights: dict[str, torch.Tensor]) -> None:
    frozen = copy.deepcopy(config)
    # PiSSA and its kin subtract the adapter from the base. That, and replication, must happen only once.
    frozen.init_lora_weights = False
    frozen.layer_replication = None
    with _peft_gathering(wrapped):
        wrapped.add_adapter(_REFERENCE_ADAPTER, frozen, autocast_adapter_dtype=False)
    _set_weights(wrapped, weights, _REFERENCE_ADAPTER)
    wrapped.set_adapter(TRAINED_ADAPTER)


def _set_weights(wrapped: Any, weights: dict[str, torch.Tensor], adapter: str) -> list[str]:
    """Load `weights` into one adapter and the base, and name those of its matrices that they lack."""
    import peft

    sharded = {
        weight: None
        for name, weight in wrapped.named_parameters(remove_duplicate=False)
        if hasattr(weight, "ds_id") and (weight.requires_grad or name in weights)
    }
    gathering: AbstractContextManager[Any] = nullcontext()
    if sharded:
        import deepspeed

        gathering = deepspeed.zero.GatheredParameters(list(sharded), modifier_rank=0)
    with gathering:
        missing = peft.set_peft_model_state_dict(wrapped, weights, adapter).missing_keys
    trained = {name for name, weight in wrapped.named_parameters() if weight.requires_grad}
    return [name.replace(f".{adapter}", "") for name in missing if name in trained and ".lora_" in name]


def _unshare(model: Any, modules: list[Any]) -> None:
    """Give each of `modules` its own copy of the weights that it shares with another part of `model`."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    for module in modules:
        for name, weight in list(module.named_parameters(recurse=False)):
            if uses[weight] > 1:
                uses[weight] -= 1
                setattr(module, name, torch.nn.Parameter(weight.data.clone(), weight.requires_grad))


def merged(wrapped: Any, folder: str, dtype: torch.dtype | None = None) -> Any:
    """Return the plain model that computes what the PEFT model from `folder` does, which is used up.

    With a `dtype`, each layer is merged in fp32 and then rounded to it.
    A tied head stays tied only if the adapter has left it equal to the embeddings.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = wrapped.get_base_model()
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    # peft merges in place, which would also change every layer that shares the matrix.
    adapted = [layer.get_base_layer() for layer in model.modules() if isinstance(layer, BaseTunerLayer)]
    _unshare(model, list(model.modules()) if wrapped.active_peft_config.layer_replication else adapted)
    with _explaining("merge this adapter", folder, "Use an adapter without that option."):
        if dtype:
            merge_and_round(model, dtype)
        model = wrapped.merge_and_unload()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied and head is not None:
        head.out_features, head.in_features = head.weight.shape
        if head.weight.is_meta:  # the memory plan's model has no values to compare
            config = wrapped.active_peft_config
            changed_alike = config.ensure_weight_tying or config.trainable_token_indices
            is_tied = head.weight is embeddings.weight or bool(changed_alike)
        else:
            is_tied = torch.equal(head.weight, embeddings.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = is_tied
        if is_tied:
            head.weight = embeddings.weight
    return model


def save_adapter(wrapped: Any, folder: Path, weights: dict[str, torch.Tensor] | None) -> None:
    """Write the trained adapter into `folder`, with the base's weights that it came with in its own file.

    `weights` is an unsharded state dict to save in place of the module's own, or None.
    """
    wrapped.save_pretrained(
        str(folder), state_dict=weights, selected_adapters=[TRAINED_ADAPTER], save_embedding_layers=False
    )
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty form
    tensors = wrapped.replaced_weights | load_file(folder / ADAPTER_WEIGHTS)
    metadata = {"format": "pt"} | ({BASE_DIGEST: wrapped.base_digest} if wrapped.base_digest else {})
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}  # none may share memory
    save_file(copies, folder / ADAPTER_WEIGHTS, metadata)


@contextmanager
def as_reference(wrapped: Any) -> Iterator[None]:
    """Within this context, the PEFT model computes what it did before step 1.

    That is the base alone if the run began with a new adapter, and otherwise the base with the frozen copy
    of the adapter that it began with.
    """
    if _REFERENCE_ADAPTER not in wrapped.peft_config:
        with wrapped.disable_adapter():
            yield
        return
    wrapped.set_adapter(_REFERENCE_ADAPTER, inference_mode=True)
    try:
        yield
    finally:
        wrapped.set_adapter(TRAINED_ADAPTER)
