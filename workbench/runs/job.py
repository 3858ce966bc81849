"""The Job: all that a worker needs to know, fixed when an attempt is launched and stored as its job.json.

The Job's dictionaries are TypedDicts, so that they are stored as they are. Their keys are optional, because a
run that another trainer records through `workbench.integrations` has only some of them.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Any, TypeAlias, TypedDict

from workbench.files import write_text
from workbench.objectives import Role
from workbench.runs.layout import Attempt, read_json

EXTERNAL_OBJECTIVE = "external"
"""The `objective` of a run that another trainer recorded, through `workbench.integrations`."""

SettingsDump: TypeAlias = dict[str, Any]
"""`Settings.model_dump()`, which `Settings.model_validate` turns back into typed settings.

In a run of another trainer it holds that trainer's own arguments, and `objective` is `EXTERNAL_OBJECTIVE`.
"""


class PlanRecord(TypedDict, total=False):
    """The fields of `ds.plan.Plan`, which describes each: what every `auto` was decided to be."""

    device: str
    dtype: str
    emulated: bool
    world_size: int
    zero_stage: int
    micro_batch_size: int
    accumulation_steps: int
    pass_tokens: int | None
    shared_tokens: int
    eval_completions: int
    tiled_mlp: bool
    offload_activations: bool
    reduce_once: bool
    live_parameters: int
    gather_to_sample: bool


class SourceRecord(TypedDict, total=False):
    """One tokenized source of data."""

    name: str
    folder: str
    """Its tokens' folder, relative to the project's cache."""
    weight: float | None
    """For a training source, its `weight` setting."""


class DataRecord(TypedDict, total=False):
    """The manifest from which `data.dataset.open_dataset` reopens tokenized data."""

    fingerprint: str
    """A digest of all the tokens, by which a resume recognises the data."""
    block_size: int
    train: list[SourceRecord]
    eval: list[SourceRecord]
    tokenizer: str
    """The saved tokenizer's file, relative to the project's cache."""
    day: str
    """The date that a chat template writes, in ISO format."""
    short_floats: bool
    """As `Project.short_floats`."""
    as_prompted: bool
    """As `Project.as_prompted`."""
    detects_labels: bool
    """As `Project.detects_labels`."""
    corrects_rows: bool
    """As `Project.corrects_rows`."""
    # The rest are the settings of these names, which decide the examples of each step.
    seed: int
    slice: list[float]
    eval_fraction: float
    global_sample_mapping: bool
    epochs: int
    steps: int | None
    batch_size: int


class EnvironmentRecord(TypedDict, total=False):
    """The machine that launched an attempt, as `hardware.environment` describes it."""

    versions: dict[str, str | None]
    """Of Python and the main libraries. None: not installed."""
    host: str
    platform: str
    cpus: int | None
    memory_bytes: int
    gpus: list[str]


class SlurmRecord(TypedDict):
    """The Slurm job that launched an attempt. Outside Slurm both values are None."""

    job_id: str | None
    restart_count: str | None
    """How often the job has been requeued. None on its first start."""


class ClusterRecord(TypedDict, total=False):
    """The nodes that an attempt runs on."""

    nodes: int
    endpoint: str | None
    """The rendezvous address as the user gave it."""
    slurm: SlurmRecord
    host: str
    """With several nodes, the host on which torchrun listens."""
    port: int


class WeightsIdentity(TypedDict, total=False):
    """What identifies weights that no checkpoint holds, and that every attempt therefore reads again."""

    weights: str | None
    """The digest of the model's weights, or of an adapter's base. None for a model on Hugging Face."""
    adapter: str | None
    """The digest of the adapter's own weights, if the model is an adapter."""
    revision: str | None
    """The revision of a model on Hugging Face."""


class Extras(TypedDict, total=False):
    """What only some runs need.

    Each role that a setting names also has a key here: the name of that setting, with the located model as
    its value. `reward_model` is one such key, and `Job.model_of` reads any of them.
    """

    files: dict[str, str]
    """The digests of the templates and reward functions, by file name."""
    frozen: dict[str, WeightsIdentity]
    """The frozen models, by the dotted key that names each."""
    stop_token_ids: list[int]
    """The tokens that end a sampled completion."""
    reward_model: str
    reward_class: int
    """The index of the reward model's class whose log-odds are the reward."""
    pretrain: dict[str, Any]
    """The manifest of the plain text whose next-token loss is mixed in, laid out like `Job.data`."""


@dataclass(frozen=True)
class Job:
    """One attempt's instructions. A new field needs a default, so that stored jobs keep opening."""

    settings: SettingsDump
    """wb.yaml with the command line applied and every default filled in."""
    plan: PlanRecord
    model: str
    """The policy's starting weights: an absolute folder, or a Hugging Face name with @ and its commit."""
    data: DataRecord
    steps: int
    """The number of optimizer steps in the whole run."""
    notes: list[str]
    """The launch's warnings and notes, as they were printed."""
    model_digest: str = ""
    """The digest of the model's config.json. Its weights need none where a checkpoint replaces them."""
    refusals: dict[str, str] = field(default_factory=dict)
    """The actions of `runs.requests` that this run cannot serve, each with the reason."""
    project: str = ""
    """The project's folder at the launch."""
    file_settings: SettingsDump = field(default_factory=dict)
    """wb.yaml without the command line, so that a resume can tell what was edited since."""
    environment: EnvironmentRecord = field(default_factory=EnvironmentRecord)
    cluster: ClusterRecord = field(default_factory=ClusterRecord)
    start_step: int = 0
    """The step of the checkpoint that the attempt starts from, or 0."""
    extras: Extras = field(default_factory=Extras)
    has_warnings: bool = False
    """Whether any of the `notes` is a warning."""
    stop_step: int | None = None
    """The step after which the attempt evaluates, saves and stops, without a change to the run's schedule."""
    masked_examples: list[int] = field(default_factory=list)
    """The training examples, by index, that keep their place in the order but have no loss."""

    @property
    def is_external(self) -> bool:
        """Whether another trainer recorded the run."""
        return self.settings["objective"] == EXTERNAL_OBJECTIVE

    @property
    def revision(self) -> str | None:
        """The commit of the starting model, if that is on Hugging Face."""
        return None if os.path.isabs(self.model) else self.model.partition("@")[2] or None

    @property
    def nodes(self) -> int:
        """The number of nodes that the attempt runs on."""
        return self.cluster.get("nodes", 1)

    def model_of(self, role: Role) -> str | None:
        """Return the located model that a setting named for `role`, or None if no setting did."""
        located = self.extras.get(role.setting or "")
        return located if isinstance(located, str) else None

    def write(self, attempt: Attempt) -> None:
        """Write the attempt's job.json atomically."""
        write_text(attempt.job, json.dumps(asdict(self), indent=2))

    @classmethod
    def read(cls, attempt: Attempt) -> "Job":
        """Read the attempt's job.json."""
        return read_json(attempt.job, lambda content: cls(**content))
