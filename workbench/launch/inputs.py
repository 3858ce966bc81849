"""What a launch would train on, and the digests by which a resume recognises it again."""

from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, cast

from workbench.config.document import Key
from workbench.config.project import Project
from workbench.config.schema import Data
from workbench.data.cache import digest_file
from workbench.data.dataset import Dataset
from workbench.data.encoding import Progress
from workbench.data.prepare import prepare
from workbench.data.tool_schemas import tool_functions
from workbench.ds.plan import Plan
from workbench.findings import Finding, Place
from workbench.models.adapters import adapter_config, base_of
from workbench.models.config import model_folder
from workbench.models.identity import weights_digest
from workbench.models.kinds import has_towers, reward_class
from workbench.objectives import REWARD_MODEL, learning_from
from workbench.runs.job import EnvironmentRecord, Extras, WeightsIdentity


@dataclass(frozen=True)
class RunInputs:
    """A project's settings, with every `auto` decided, every model located and the data tokenized."""

    project: Project
    plan: Plan
    model: str
    """The policy's starting weights: an absolute folder or a Hugging Face name."""
    model_digest: str
    """The digest of that model's config.json."""
    dataset: Dataset
    deepspeed: dict[str, Any]
    """The JSON that DeepSpeed is given."""
    extras: Extras
    environment: EnvironmentRecord
    findings: list[Finding]
    is_for_other_machine: bool = False
    """Whether `plan` and `environment` only stand in for those of the nodes that Slurm has yet to choose."""


def config_digest(project: Project, model: str) -> str:
    """Return the digest of a model's config.json, or of its base's if it is an adapter."""
    return sha256((model_folder(project, base_of(model)) / "config.json").read_bytes()).hexdigest()


def gather_extras(
    project: Project, models: dict[str, str], dataset: Dataset, progress: Progress | None
) -> Extras:
    """Build `Job.extras`. `models` maps `model` and each key of `Settings.named_models` to its model."""
    settings = project.settings
    extras: Extras = {"files": _file_digests(project)}

    # A checkpoint holds trained weights only. The reference, an adapter's base and a multimodal
    # model's towers are read from `model`.
    frozen_keys = [key for key, role in settings.named_models.items() if not role.is_trained]
    if settings.spec.has_reference or settings.lora.rank or has_towers(project, models["model"]):
        frozen_keys.insert(0, "model")
    if frozen_keys:
        extras["frozen"] = {key: _weights_identity(project, models[key]) for key in frozen_keys}

    if settings.spec.samples:
        extras["stop_token_ids"] = dataset.stop_token_ids
    for key, role in settings.named_models.items():
        # The table of objectives gives these keys, so the TypedDict cannot list them all.
        cast(dict[str, Any], extras)[str(role.setting)] = models[key]
        if role is REWARD_MODEL:
            extras["reward_class"] = reward_class(project, models[key])

    setting = settings.spec.mixed_text_setting
    if setting and settings.of_objective(setting):
        text_project = _mixed_text_project(project, settings.spec.key(setting), dataset)
        extras["pretrain"] = dict(prepare(text_project, models["model"], progress).manifest)
    return extras


def _file_digests(project: Project) -> dict[str, str]:
    """Digest the templates and the files of the user's scorers and tools, which every attempt reads again."""
    settings = project.settings
    names = [settings.data.chat_template, settings.deepspeed.template]
    scorers = [*settings.eval.metrics, *(settings.rollouts.rewards if settings.rollouts else [])]
    names += [scorer.function.rpartition(":")[0] for scorer in scorers if scorer.function]
    names += [function.rpartition(":")[0] for function in tool_functions(project).values()]
    # The name of a built-in chat template is no file.
    return {name: digest_file(project.path(name)) for name in names if name and project.path(name).is_file()}


def _weights_identity(project: Project, model: str) -> WeightsIdentity:
    base = base_of(model)
    is_local = Path(base).is_absolute()
    return {
        "weights": weights_digest(base),
        "adapter": weights_digest(model) if adapter_config(model) else None,
        # Hugging Face's cache names a snapshot's folder after its revision.
        "revision": None if is_local else model_folder(project, base).name,
    }


def _mixed_text_project(project: Project, key: str, dataset: Dataset) -> Project:
    """Make a project that reads the plain text named by `key`, in as many steps as `dataset` has."""
    settings = project.settings
    data = Data(
        train=project.value(key),
        eval_fraction=0,
        block_size=dataset.block_size,
        encoding=settings.data.encoding,
        add_tokens=settings.data.add_tokens,
    )
    changes = {
        "objective": learning_from("text")[0].name,
        "data": data,
        "train": settings.train.model_copy(update={"steps": dataset.steps}),
    }
    # An error in the text points at `key`, and not at the run's own data.train.
    origins: dict[Key, Place] = {("data", "train"): project.where(key)}
    return replace(project, settings=settings.model_copy(update=changes), origins=origins)
