"""A source as a transformers model."""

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
from workbench.hardware import detect
from workbench.inference.checkpoints import open_masters, refuse_damaged
from workbench.inference.stored_model import StoredModel
from workbench.library_errors import is_out_of_memory
from workbench.models.adapters import ADAPTER_CONFIG, adapter_config, base_of
from workbench.nn.loading import LoadAs, auto_class, load_base, load_model, read_config, torch_dtype
from workbench.nn.lora import with_saved_adapter
from workbench.tensors.checkpoint import Tensor

CHUNK = 1 << 18


def plan_for(source: StoredModel) -> Plan:
    return make_plan(source.project.changed({"launch.nproc": 1}), detect())[0]


@contextmanager
def explaining(what: str, where: object) -> Iterator[None]:
    """Hugging Face's libraries and torch raise many kinds of error, and say much that is not one."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (WorkbenchError, BrokenPipeError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        if "ignore_mismatched_sizes" in cause:
            cause = "its weights do not have the shapes that its config.json gives"
        fix = "Use a 16-bit --dtype, or a machine with more memory." if is_out_of_memory(error) else ""
        raise WorkbenchError(f"cannot {what}: {cause}", where=where, fix=fix) from None


def _read(tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A piece at a time, so that only the result is ever whole."""
    whole = torch.empty(
        tensor.count, dtype=dtype if tensor.element.is_float else getattr(torch, tensor.element.name)
    )
    for start in range(0, tensor.count, CHUNK):
        stop = min(start + CHUNK, tensor.count)
        whole[start:stop] = torch.from_numpy(tensor.values(start, stop))
    return whole.view(tensor.shape)


def _from_shards(source: StoredModel, folder: Path, dtype: str, options: dict[str, Any]) -> Any:
    config = read_config(source.model)
    if source.job and source.is_classifier:
        config.num_labels = 1
    auto = auto_class("classifier" if source.is_classifier else "lm")
    with torch.device("meta"):
        empty = auto.from_config(config, trust_remote_code=False)
    # Some routers and norms stay in fp32 when transformers loads a model in 16 bits.
    kept = {*(empty._keep_in_fp32_modules or ()), *(empty._keep_in_fp32_modules_strict or ())}
    tensors = open_masters(folder).tensors
    once = {tensor: name for name, tensor in tensors.items()}  # a tied tensor has two names
    read = {
        tensor: _read(tensor, torch.float32 if any(part in name for part in kept) else torch_dtype(dtype))
        for tensor, name in once.items()
    }
    model, loading = type(empty).from_pretrained(
        None,
        config=config if isinstance(config, type(empty).config_class) else empty.config,
        state_dict={name: read[tensor] for name, tensor in tensors.items()},
        dtype=torch_dtype(dtype),
        ignore_mismatched_sizes=True,  # or its error would not name the tensor
        output_loading_info=True,
        **options,
    )
    # With none noted, saving gives the names of the family's published files, which other programs expect.
    model._weight_conversions = None
    misfits = {
        "it lacks": loading["missing_keys"],
        "the model has no": loading["unexpected_keys"],
        "the model has another shape for": [name for name, *_ in loading["mismatched_keys"]],
    }
    for fault, names in misfits.items():
        if names:
            message = f"does not fit {source.model}: {fault} {min(names)}"
            raise WorkbenchError(message, where=source.name, fix="Use the model that it was trained from.")
    return model


def _from_folder(name: str, dtype: str, head: LoadAs, merged: bool, options: dict[str, Any]) -> Any:
    for folder in {name, base_of(name)}:
        refuse_damaged(Path(folder))
    if merged or not adapter_config(name):
        return load_model(name, dtype, head, **options)
    return with_saved_adapter(load_base(name, dtype, head, **options), name).get_base_model()


def load(source: StoredModel, dtype: str, merged: bool = True, **options: Any) -> Any:
    """On the CPU. An adapter that is not merged stays beside its base, as in training."""
    head: LoadAs = "classifier" if source.is_classifier else "lm"
    with explaining("load it", source.name):
        if source.checkpoint is None:
            model = _from_folder(source.model, dtype, head, merged, options)
        elif (source.checkpoint / ADAPTER_CONFIG).is_file():
            with tempfile.TemporaryDirectory() as scratch:
                _write_adapter(source.checkpoint, base_of(source.model), Path(scratch))
                model = _from_folder(scratch, dtype, head, merged, options)
        else:
            model = _from_shards(source, source.checkpoint, dtype, options)
        if head == "lm" and (source.checkpoint or adapter_config(source.model)):
            with suppress(OSError):  # it has none
                model.generation_config = transformers.GenerationConfig.from_pretrained(source.model)
    return model.eval().requires_grad_(False)


def _write_adapter(checkpoint: Path, base: str, folder: Path) -> None:
    config = json.loads((checkpoint / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": base}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    weights = {
        name: _read(tensor, torch.float32) for name, tensor in open_masters(checkpoint).tensors.items()
    }
    save_file(weights, folder / "adapter_model.safetensors")
