"""Loads a `StoredModel` as a transformers model on the CPU.

A Hugging Face folder or an adapter goes through `nn.loading`. This module adds DeepSpeed's checkpoints.
"""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from workbench.ds.plan import Plan, make_plan
from workbench.errors import WorkbenchError
from workbench.files import scratch_folder
from workbench.hardware import detect
from workbench.inference.checkpoints import open_masters, refuse_damaged_model
from workbench.inference.stored_model import StoredModel
from workbench.library_errors import is_out_of_memory
from workbench.models.adapters import (
    ADAPTER_CONFIG,
    adapter_config,
    base_entries,
    base_of,
    saved_vocabulary_size,
)
from workbench.models.hub import from_pretrained
from workbench.nn.adapted import load_model
from workbench.nn.loading import (
    LoadAs,
    are_text_only,
    auto_class,
    load_base,
    read_config,
    torch_dtype,
    towers,
    uses_hub_kernels,
    with_head_exposed,
)
from workbench.nn.lora import saved_beside_matrices, with_saved_adapter
from workbench.nn.merging import compute_in_fp32, lossless_dtype
from workbench.nn.quantized import take_quantization
from workbench.nn.tokens import make_room, set_vocabulary_size
from workbench.tensors.checkpoint import Tensor

CHUNK_ELEMENTS = 1 << 18
"""How many elements of a checkpoint's tensor are read at a time."""


def plan_for(source: StoredModel) -> Plan:
    """Decide the device, dtype and micro-batch size for running the model in one process."""
    hardware = detect()
    hardware.require_usable()
    plan, _ = make_plan(source.project.changed({"launch.nproc": 1}), hardware)
    return plan


def is_shape_mismatch(error: Exception) -> bool:
    """Whether from_pretrained refused weights whose shapes are not those that the config gives.

    It raises a plain RuntimeError, so only the text tells. A test provokes the real error.
    """
    return "ignore_mismatched_sizes" in str(error)


@contextmanager
def explaining(action: str, where: object) -> Iterator[None]:
    """Turn any error of torch or Hugging Face's libraries into `where: cannot ACTION: cause`.

    It also silences their warnings and progress bars.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (WorkbenchError, BrokenPipeError):
        raise
    except Exception as error:
        if is_shape_mismatch(error):
            cause = "its weights do not have the shapes that its config.json gives"
        else:
            cause = " ".join(str(error).split())[:400] or type(error).__name__
        fix = "Use a 16-bit --dtype, or a machine with more memory." if is_out_of_memory(error) else ""
        raise WorkbenchError(f"cannot {action}: {cause}", where=where, fix=fix) from None


def _read_tensor(tensor: Tensor, float_dtype: torch.dtype) -> torch.Tensor:
    """Read and cast a tensor in chunks, so that no full copy exists in the checkpoint's own dtype."""
    dtype = float_dtype if tensor.element.is_float else getattr(torch, tensor.element.name)
    flat = torch.empty(tensor.count, dtype=dtype)
    for start in range(0, tensor.count, CHUNK_ELEMENTS):
        stop = min(start + CHUNK_ELEMENTS, tensor.count)
        flat[start:stop] = torch.from_numpy(tensor.values(start, stop))
    return flat.view(tensor.shape)


def modules_kept_in_fp32(model: Any) -> set[str]:
    """Return the routers, norms and the like that transformers may keep in fp32 in a 16-bit model.

    It has no public way to ask.
    """
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def use_published_weight_names(model: Any, renamings: Any = None) -> None:
    """Make save_pretrained write the names of the family's published files, which other programs expect.

    transformers undoes the renamings that it made while loading, and a checkpoint needed none. With no
    record of them it undoes the family's usual ones. `renamings` is the record of the model that the run
    began from, if that was loaded. transformers has no public way to ask for either.
    """
    model._weight_conversions = renamings


def _read_state_dict(checkpoint: Path, dtype: str, fp32_modules: set[str]) -> dict[str, torch.Tensor]:
    tensors = open_masters(checkpoint).tensors
    name_of = {tensor: name for name, tensor in tensors.items()}  # so that a tied tensor is read only once
    loaded = {}
    for tensor, name in name_of.items():
        stays_fp32 = any(module in name for module in fp32_modules)
        loaded[tensor] = _read_tensor(tensor, torch.float32 if stays_fp32 else torch_dtype(dtype))
    return {name: loaded[tensor] for name, tensor in tensors.items()}


def _frozen_towers(
    source: StoredModel, left_out: set[str], dtype: str, head: LoadAs
) -> tuple[dict[str, torch.Tensor], Any]:
    """Read the tensors `left_out` from `source.model`. Also return the renamings that loading it took."""
    if not left_out:
        return {}, None
    # Only from_pretrained knows what becomes of each tensor in the files. The text model is freed on return.
    whole = load_base(source.model, dtype, "lm" if head == "lm" else "score", unpack=True)
    weights = whole.state_dict()
    return {name: weights[name] for name in left_out}, getattr(whole, "_weight_conversions", None)


def _refuse_other_architecture(source: StoredModel, report: dict[str, Any]) -> None:
    """Raise unless the checkpoint has exactly the model's tensors. `report` is `output_loading_info`."""
    mismatches = {
        "it lacks": report["missing_keys"],
        "the model has no": report["unexpected_keys"],
        "the model has another shape for": [name for name, *_ in report["mismatched_keys"]],
    }
    for phrase, names in mismatches.items():
        if names:
            message = f"does not fit {source.model}: {phrase} {min(names)}"
            raise WorkbenchError(message, where=source.name, fix="Use the model that it was trained from.")


def _from_checkpoint(
    source: StoredModel, checkpoint: Path, dtype: str, head: LoadAs, options: dict[str, Any]
) -> Any:
    config = read_config(source.model)
    if source.job and source.is_classifier:  # the config may be that of the language model it began as
        config.num_labels = 1
    # The run may have begun by merging an adapter that has more tokens than its base.
    if adapter_config(source.model):
        set_vocabulary_size(config, saved_vocabulary_size(source.model, config.get_text_config().vocab_size))
    make_room(config, source.model, source.project.settings.data.add_tokens)
    take_quantization(config)  # a quantised model is unpacked before all its weights are trained
    saved = set(open_masters(checkpoint).tensors)
    text_only = are_text_only(config, saved)
    # An Auto class cannot load from a state dict, so find the model's own class by building it empty.
    with torch.device("meta"):
        skeleton = auto_class(head, config, text_only).from_config(config, trust_remote_code=False)
    model_class = type(skeleton)
    if not isinstance(config, model_class.config_class):  # a multimodal config holds the text model's
        config = skeleton.config
    left_out = towers(skeleton).intersection(dict(skeleton.named_parameters())) - saved
    if left_out:
        left_out |= towers(skeleton).intersection(skeleton.state_dict())  # buffers too, as they are stored
    weights, renamings = _frozen_towers(source, left_out, dtype, head)
    weights = _read_state_dict(checkpoint, dtype, modules_kept_in_fp32(skeleton)) | weights
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch_dtype(dtype),
        ignore_mismatched_sizes=True,  # its own error would not name the tensor
        output_loading_info=True,
        use_kernels=uses_hub_kernels(),
        **options,
    )
    _refuse_other_architecture(source, report)
    use_published_weight_names(model, renamings)
    model.name_or_path = base_of(source.model)  # where saving finds its processor's files
    return with_head_exposed(model, head)


def _from_folder(
    name: str, dtype: str, head: LoadAs, merged: bool, widen: bool, options: dict[str, Any]
) -> Any:
    for part in {name, base_of(name)}:
        refuse_damaged_model(part)
    if merged or not adapter_config(name):
        return load_model(name, dtype, head, **options)
    if widen and (stored := lossless_dtype(name)) != "fp32":
        wrapped = with_saved_adapter(load_base(name, stored, head, **options), name, in_fp32=True)
        return compute_in_fp32(wrapped.get_base_model())
    return with_saved_adapter(load_base(name, dtype, head, **options), name).get_base_model()


def _write_adapter(checkpoint: Path, model: str, folder: Path) -> None:
    """Write a LoRA run's checkpoint into `folder` as a PEFT adapter in fp32, for the base of `model`."""
    base = base_of(model)
    config = json.loads((checkpoint / ADAPTER_CONFIG).read_bytes()) | base_entries(base)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    tensors = open_masters(checkpoint).tensors
    weights = {name: _read_tensor(tensor, torch.float32) for name, tensor in tensors.items()}
    if adapter_config(model):  # it may replace frozen weights of the base, which no checkpoint holds
        weights = saved_beside_matrices(model) | weights
    save_file(weights, folder / "adapter_model.safetensors")


def load(
    source: StoredModel,
    dtype: str,
    merged: bool = True,
    unpack: bool = False,
    widen: bool = False,
    **options: Any,
) -> Any:
    """Load the model on the CPU, frozen and in evaluation mode. `options` go to from_pretrained.

    With `merged=False`, or on a base that cannot be unpacked, an adapter's layers stay beside the base's, as
    they were in training. With `unpack`, weights that are stored quantised become ordinary ones, as they
    always do when an adapter is merged. `widen` is for an unmerged adapter in fp32: a 16-bit base is then
    held as it is stored and widened a layer at a time, which is slower and takes half the memory.
    """
    head: LoadAs = "classifier" if source.is_classifier else "lm"
    with explaining("load it", source.name):
        if source.checkpoint is None:
            model = _from_folder(source.model, dtype, head, merged, widen, options | {"unpack": unpack})
        elif (source.checkpoint / ADAPTER_CONFIG).is_file():
            with scratch_folder(Path(tempfile.gettempdir()).absolute()) as scratch:
                _write_adapter(source.checkpoint, source.model, scratch)
                model = _from_folder(str(scratch), dtype, head, merged, widen, options | {"unpack": unpack})
        else:
            model = _from_checkpoint(source, source.checkpoint, dtype, head, options)
        # In these two cases from_pretrained has not read the stop tokens that are in `source.model`.
        if head == "lm" and (source.checkpoint or adapter_config(source.model)):
            for name in dict.fromkeys([base_of(source.model), source.model]):  # an adapter's own file wins
                with suppress(OSError):  # it has no generation_config.json
                    model.generation_config = from_pretrained(transformers.GenerationConfig, name)
    return model.eval().requires_grad_(False)
