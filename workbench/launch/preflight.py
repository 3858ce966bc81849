"""The checks that a launch must pass before a run is made: of its settings, its models and its data.

`prepare.resolve_inputs` calls them in that order and stops at the first error. `check_project` collects the
errors of those that need neither weights nor data, for `wb config check`.
"""

import json
import os
import shutil
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from workbench.config.objective_settings import DistillSettings, RolloutSettings
from workbench.config.project import Project
from workbench.data import hub
from workbench.data.dataset import Dataset, Examples
from workbench.data.sources import find_source
from workbench.data.teacher import check_teacher
from workbench.data.tokenizer import chosen_template
from workbench.ds.plan import make_plan
from workbench.ds.render import assemble
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware
from workbench.launch.eval_checks import check_eval_data, check_eval_settings, eval_remarks
from workbench.launch.optimizer_checks import check_optimizer
from workbench.models.adapters import adapter_config, base_of
from workbench.models.config import model_config
from workbench.models.kinds import class_names, is_classifier
from workbench.models.locate import locate_model
from workbench.models.packing import why_padded
from workbench.models.quantization import (
    BITSANDBYTES,
    MERGE_INTO_ORIGINAL,
    UNPACKABLE,
    USE_ORIGINAL,
    require_packages,
    stays_quantized,
    stored_format,
)
from workbench.models.shape import hidden_size_of
from workbench.objectives import OBJECTIVES, REWARD_MODEL, TEACHER, ObjectiveSpec, Refusal, Role
from workbench.runs.layout import Run
from workbench.scoring.checks import check_scorers, reference_warnings, require_references
from workbench.tensors.opening import open_file
from workbench.tensors.shards import WEIGHT_FILES, weight_map

_MONITOR_FIXES = {
    "tensorboard": "Run `pip install tensorboard`, or set it to false.",
    "wandb": "Run `pip install wandb`, or set it to null. That package takes the name `wb`: use `workbench`.",
}


def check_project(project: Project, hardware: Hardware, world_size: int | None = None) -> list[Finding]:
    """List all that can be said against a project without loading a model or reading its data.

    With `world_size`, the project is checked for that many ranks instead of this machine's.
    """
    findings: list[Finding] = []

    @contextmanager
    def collecting_errors() -> Iterator[None]:
        try:
            yield
        except WorkbenchError as error:
            findings.extend(error.findings)

    if not world_size:
        with collecting_errors():
            hardware.require_usable()
    with collecting_errors():
        if world_size:  # planned as that many nodes of one rank each
            plan, choices = make_plan(project.changed({"launch.nproc": 1}), hardware, nodes=world_size)
        else:
            plan, choices = make_plan(project, hardware)
        for choice in choices:
            findings.append(Finding.at(choice.level, project.where(choice.where), choice.message, choice.fix))
        _, deepspeed_findings = assemble(project, plan, hidden_size=hidden_size_of(project))
        findings += deepspeed_findings
    with collecting_errors():
        check_settings(project)
    for key in ["model", *project.settings.named_models]:
        with collecting_errors():
            locate_model(project, key)
    with collecting_errors():
        chosen_template(project)

    data = project.settings.data
    train_names = [data.train] if isinstance(data.train, str) else [source.path for source in data.train]
    sources = [("data.train", name) for name in train_names]
    if data.eval:
        sources.append(("data.eval", data.eval))
    for key, name in sources:
        with collecting_errors():
            if not hub.is_data_set(project, name):
                find_source(project, key, name, {})
    return findings


# Settings


def refusals_of(spec: ObjectiveSpec) -> list[Refusal]:
    """List the combinations of settings that an objective cannot train: the shared ones, then its own."""
    shared = [
        Refusal(
            applies=lambda settings: settings.lora.base_4bit and not settings.lora.rank,
            key="lora.base_4bit",
            why="4-bit weights cannot be trained, only an adapter on them",
            fix="Set lora.rank to 16, or lora.base_4bit to false.",
        ),
        Refusal(
            applies=lambda settings: settings.lora.base_4bit and settings.deepspeed.zero_stage == 3,
            key="lora.base_4bit",
            why="ZeRO-3 cannot shard 4-bit weights",
            fix="Set deepspeed.zero_stage to 2, or lora.base_4bit to false.",
        ),
        Refusal(
            applies=lambda settings: settings.lora.base_4bit and not find_spec("bitsandbytes"),
            key="lora.base_4bit",
            why="bitsandbytes is not installed",
            fix="Run `pip install bitsandbytes`, or set lora.base_4bit to false.",
        ),
        Refusal(
            applies=lambda settings: (
                settings.train.compile and (settings.deepspeed.zero_stage == 3 or settings.lora.base_4bit)
            ),
            key="train.compile",
            why="compiled layers cannot gather ZeRO-3's weights or unpack 4-bit ones",
            fix="Set train.compile to false.",
        ),
        Refusal(
            applies=lambda settings: (
                settings.train.compile and not shutil.which(os.environ.get("CXX", "g++"))
            ),
            key="train.compile",
            why="torch.compile needs a C++ compiler, and none was found",
            fix="Install g++, or set train.compile to false.",
        ),
        Refusal(
            applies=lambda settings: (
                settings.rollouts and not (settings.rollouts.reward_model or settings.rollouts.rewards)
            ),
            key=spec.key("reward_model"),
            why="nothing rewards the completions",
            fix="Name a reward run or a classifier, or list checks or a function under "
            f"{spec.key('rewards')}.",
        ),
        Refusal(
            applies=lambda settings: (
                spec.samples and settings.dtype == "fp16" and settings.train.attention == "eager"
            ),
            key="train.attention",
            why="in fp16, eager attention can turn the padding of sampled prompts into NaN",
            fix="Set train.attention to auto, or dtype to bf16.",
        ),
    ]
    return [*shared, *spec.refusals]


def check_settings(project: Project) -> None:
    """Refuse settings that cannot be trained, or that need a package or a function which is not there."""
    settings = project.settings
    for refusal in refusals_of(settings.spec):
        if refusal.applies(settings):
            raise WorkbenchError(refusal.why, where=project.where(refusal.key), fix=refusal.fix)
    check_optimizer(project)
    for package, fix in _MONITOR_FIXES.items():
        # Found by its metadata, since a folder of logs called wandb or tensorboard would pass for the module.
        if getattr(settings.monitor, package) and not any(distributions(name=package)):
            where = project.where(f"monitor.{package}")
            raise WorkbenchError(f"{package} is not installed", where=where, fix=fix)
    if settings.rollouts:
        check_scorers(project, settings.rollouts.rewards, project.where(settings.spec.key("rewards")))
    check_eval_settings(project)


def check_gpu_count(project: Project, hardware: Hardware, ranks_per_node: int) -> None:
    """Refuse more ranks on a node than it has GPUs. A node without GPUs may run any number."""
    if 0 < len(hardware.gpus) < ranks_per_node:
        raise WorkbenchError(
            f"each rank needs a GPU, and {len(hardware.gpus)} can be seen",
            where=project.where("launch.nproc"),
            fix="Lower it, or leave it at auto.",
        )


# Models


def check_model_files(project: Project, key: str, model: str) -> None:
    """Refuse a local model, or an adapter's local base, that has a missing or truncated file.

    Only the headers of the weights are read. A model on Hugging Face is left to `hub_models`.
    """
    if not os.path.isabs(model):
        return
    try:
        _check_folder(Path(model), is_adapter=adapter_config(model) is not None)
        base = base_of(model)
        if base != model and os.path.isabs(base):
            _check_folder(Path(base), is_adapter=False)
    except WorkbenchError as error:
        raise WorkbenchError(str(error), where=project.where(key), fix=error.fix) from None


def _missing(path: Path) -> WorkbenchError:
    return WorkbenchError("is missing", where=path, fix="Restore it from a copy, or name another model.")


def _check_folder(folder: Path, is_adapter: bool) -> None:
    if not folder.is_dir():
        raise _missing(folder)
    if is_adapter:
        candidates = [name for name in WEIGHT_FILES if name.startswith("adapter_")]
    else:
        if not (folder / "config.json").is_file():
            holds_adapter_weights = any(folder.glob("adapter_model.*"))
            raise _missing(folder / ("adapter_config.json" if holds_adapter_weights else "config.json"))
        # config.json may give the weights a file name of their own.
        own_name = _read_object(folder / "config.json").get("transformers_weights")
        candidates = [own_name] if isinstance(own_name, str) else list(WEIGHT_FILES)
    _check_json_files(folder)

    found = next((folder / name for name in candidates if (folder / name).is_file()), None)
    if found is None:
        has_shards = any(folder.glob("model-*-of-*.safetensors"))
        raise _missing(folder / ("model.safetensors.index.json" if has_shards else candidates[0]))
    if found.suffix == ".json":
        for shard in sorted(set(weight_map(found).values())):
            _check_weights_file(folder / shard)
    else:
        _check_weights_file(found)


def _check_json_files(folder: Path) -> None:
    """Parse the tokenizer's files. Where one is missing, transformers may build another tokenizer unasked."""
    run = Run(folder.parent)
    is_written_by_wb = folder == run.model and run.marker.is_file()
    for path in (folder / "tokenizer_config.json", folder / "tokenizer.json"):
        if path.is_file():
            _read_object(path)
        elif is_written_by_wb:  # any other folder may keep its tokenizer in other files, or have none
            raise _missing(path)
    if is_written_by_wb and (folder / "generation_config.json").is_file():
        _read_object(folder / "generation_config.json")


def _read_object(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise WorkbenchError("is truncated, or is not JSON", where=path, fix="Restore it from a copy.")
    return content


def _check_weights_file(path: Path) -> None:
    if not path.is_file():
        raise _missing(path)
    with path.open("rb") as file:
        is_legacy_pickle = file.read(1) == b"\x80"
    # Of torch's two formats, a zip ends with its directory, and the older bare pickle states no length.
    if path.suffix != ".safetensors" and (is_legacy_pickle or zipfile.is_zipfile(path)):
        return
    open_file(path)  # raises with the cause, such as a size that disagrees with the header


def check_models(project: Project, models: dict[str, str], stand_ins: Collection[str] = ()) -> None:
    """Refuse a model whose head does not suit its use, or an adapter of another rank than `lora.rank`.

    `models` maps `model` and each key of `Settings.named_models` to its located model. A role whose key is in
    `stand_ins` is not checked, since the model that will fill it does not exist yet.
    """
    _check_policy(project, models["model"])
    check_stored_format(project, models["model"])
    # Not in `check_stored_format`, which `wb config plan` calls too: it may plan for another machine.
    for key, model in models.items():
        require_packages(stored_format(model_config(project, model)), project.where(key))
    for key, role in project.settings.named_models.items():
        if key not in stand_ins:
            _check_role(project, key, role, models[key])
        # A stand-in has the tokenizer of the model to come, but for the tokens that its stage adds.
        if role is TEACHER and not (key in stand_ins and project.settings.data.add_tokens):
            check_teacher(project, key, models[key], models["model"])


def _check_policy(project: Project, model: str) -> None:
    settings, where = project.settings, project.where("model")
    # A language model can be given a new score head, but a classifier has lost its next-token head.
    if is_classifier(project, model):
        if settings.spec.head == "lm":
            keys = _reward_model_keys([settings.spec]) or _reward_model_keys(OBJECTIVES.values())
            raise WorkbenchError(
                f"{settings.model} scores text and cannot write it",
                where=where,
                fix=f"Name a language model here; a reward model belongs in {' or '.join(keys)}.",
            )
        classes = len(class_names(project, model))
        if classes != 1:
            message = f"{settings.model} has {classes} classes, and a reward model has one score"
            raise WorkbenchError(message, where=where, fix="Start from a language model.")
    adapter = adapter_config(model)
    if adapter and settings.lora.rank not in (0, adapter.get("r")):
        raise WorkbenchError(
            f"the adapter {settings.model} is trained further, and its rank is {adapter.get('r')}",
            where=project.where("lora.rank"),
            fix="Use that rank, or 0 to train all weights; or start from a `wb export` of it.",
        )


def check_stored_format(project: Project, model: str) -> None:
    """Refuse what the weights of a quantised model do not allow."""
    method, lora = stored_format(model_config(project, model)), project.settings.lora
    if method is None:
        return
    where = project.where("model")
    if method != BITSANDBYTES and lora.base_4bit:
        message = f"the model is stored in {method}, which transformers cannot quantise again"
        raise WorkbenchError(message, where=project.where("lora.base_4bit"), fix="Set it to false.")
    if method not in UNPACKABLE and not stays_quantized(project.settings):
        raise WorkbenchError(
            f"its weights are stored in {method}, and cannot be unpacked to be trained, sharded or compiled",
            where=where,
            fix=USE_ORIGINAL,
        )


def _stored_format_remarks(project: Project, model: str) -> Iterator[Finding]:
    method, where = stored_format(model_config(project, model)), project.where("model")
    if method is None:
        return
    if method not in UNPACKABLE:
        message = (
            f"the adapter cannot be merged into weights stored in {method}, so `wb export` will refuse it, "
            "as will a run that needs it merged: one that trains all weights, uses ZeRO-3 or compiles"
        )
        yield Finding.at("warning", where, message, MERGE_INTO_ORIGINAL)
    elif method != BITSANDBYTES or not stays_quantized(project.settings):
        message = f"its weights are stored in {method}, and are unpacked to the run's dtype in memory"
        yield Finding.at("note", where, message)


def _reward_model_keys(specs: Collection[ObjectiveSpec]) -> list[str]:
    return [key for spec in specs for key, role in spec.model_keys.items() if role is REWARD_MODEL]


def _check_role(project: Project, key: str, role: Role, model: str) -> None:
    name, where = project.value(key), project.where(key)
    scores = is_classifier(project, model)
    if role.head == "score" and not scores:
        makers = " or ".join(spec.name for spec in OBJECTIVES.values() if spec.head == "score")
        message = f"{name} is not a reward model or a classifier"
        raise WorkbenchError(message, where=where, fix=f"Train one with objective: {makers}.")
    if role.head == "lm" and scores:
        fix = f"Name a language model as the {role.name}."
        raise WorkbenchError(f"{name} scores text and cannot write it", where=where, fix=fix)


# Data


def check_references(project: Project, dataset: Dataset) -> None:
    """Refuse data that lacks what the rewards or the `eval` section need, such as a reference answer."""
    if rollouts := project.settings.rollouts:
        stores = (*dataset.stores, *dataset.eval_stores)
        require_references(
            rollouts.rewards, (store[index] for store in stores for index in range(len(store)))
        )
    check_eval_data(project, dataset)


def remarks(project: Project, model: str, dataset: Dataset) -> list[Finding]:
    """List the notes and warnings about a launch that can train, but perhaps not as the user expects."""
    settings = project.settings
    findings = []
    if reason := why_padded(model_config(project, model), settings.train, dataset.block_size):
        findings.append(Finding("note", "", f"examples are padded, which is slower: {reason}"))
    if settings.spec.has_reference and settings.train.dropout != 0:
        message = (
            f"dropout is off under {settings.objective}, or the model would differ from its own reference"
        )
        findings.append(Finding.at("note", project.where("train.dropout"), message))
    if settings.lora.rank and adapter_config(model):
        message = "its adapter is trained further, with the alpha and targets that it has"
        findings.append(Finding.at("note", project.where("model"), message))
    findings += _stored_format_remarks(project, model)
    if settings.sampling:
        findings += _prompt_warnings(project, settings.sampling, dataset)
    return findings + eval_remarks(project, dataset)


def _prompt_warnings(
    project: Project, sampling: RolloutSettings | DistillSettings, dataset: Dataset
) -> Iterator[Finding]:
    """Warn of prompts that earn a low reward whatever the model does, which would look like a bad model."""
    parts = list(dataset.train.parts)
    for held_out in dataset.eval.values():
        parts += held_out.parts
    prompts = Examples(parts)

    prompt_lengths = np.concatenate([store.index["length"][indices] for store, indices in parts])
    room = dataset.block_size - prompt_lengths
    cramped = int((room < sampling.max_new_tokens).sum())
    if cramped:
        message = (
            f"the block size of {dataset.block_size:,} leaves {cramped:,} of {len(prompts):,} prompts "
            f"less room than this, and as few as {room.min():,} tokens"
        )
        where = project.where(project.settings.spec.key("max_new_tokens"))
        yield Finding.at("warning", where, message, "Raise data.block_size.")

    if rollouts := project.settings.rollouts:
        yield from reference_warnings(rollouts.rewards, prompts)
