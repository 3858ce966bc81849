"""Every key of wb.yaml, with its type, default and meaning.

A field's docstring is its row in docs/settings.md, so it stays on one line; run docs/reference.py after a
change. The upper-case marks on a field are traits (see `traits`) and validators (see `values`). The sections
that belong to one objective are in `objective_settings`, and `eval` is in `scorer_settings`.
"""

from collections.abc import Iterator
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue

from workbench.config.objective_settings import (
    DistillSettings,
    ObjectiveSections,
    RolloutSettings,
    ToolSettings,
)
from workbench.config.scorer_settings import EvalSettings
from workbench.config.traits import (
    KEEPS_TOKENS,
    MAY_CHANGE_IN_FORK,
    MAY_CHANGE_ON_RESUME,
    PATH,
    SHAPES_TOKENS,
    Trait,
)
from workbench.config.values import (
    EMPTY_IS_MAPPING,
    LOWER_CASE,
    NOT_BOOLEAN,
    ONE_IS_LIST,
    Count,
    DtypeName,
    Name,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    should,
)
from workbench.objectives import DEFAULT_OBJECTIVE, OBJECTIVES, ObjectiveSpec, Role

Column = Literal[
    "text", "prompt", "input", "response", "system", "history", "messages", "tools", "chosen", "rejected",
    "reference", "chat_template_kwargs", "label",
]  # fmt: skip
"""The roles that a column of a data file can have."""
Columns = Annotated[dict[Column, str | PositiveCount | None], EMPTY_IS_MAPPING]
"""For each role, the column's name or number. None turns off a column that would be detected."""
Formats = Annotated[dict[Column, Name | None], EMPTY_IS_MAPPING]
"""For each role, a Jinja template over a row's columns."""


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise should("be a text encoding, such as utf-8, cp1252, utf-16 or gbk") from None
    return name


class SourceSettings(Section):
    """One entry of `data.train`, when that is a list of sources to mix."""

    path: Name
    """A file, folder, glob or Hugging Face data set."""
    weight: Positive | None = None
    """Its share of the mix, relative to the other sources. null: 1, or its size if no source has a weight."""
    columns: Columns = {}
    """Replaces data.columns and data.format for this source."""
    format: Formats = {}
    """Replaces data.format and data.columns for this source."""


def _bare_paths_as_sources(value: Any) -> Any:
    if isinstance(value, list):
        return [{"path": item} if isinstance(item, str) else item for item in value]
    return value


Sources = Annotated[list[SourceSettings], Field(min_length=1), BeforeValidator(_bare_paths_as_sources)]


def _check_slice(bounds: list[float]) -> list[float]:
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= 1:
        raise should("be [from, to] with 0 <= from < to <= 1")
    return bounds


_Slice = Annotated[list[Annotated[float, NOT_BOOLEAN]], AfterValidator(_check_slice)]


class Data(Section):
    """The data to train and evaluate on, and how it is tokenized."""

    # The files may move before a resume, since it compares the tokens and not the paths.
    train: Annotated[Name | Sources, PATH, KEEPS_TOKENS, MAY_CHANGE_ON_RESUME] = "data/train.jsonl"
    """A file, folder, glob or Hugging Face data set; or a list of {path, weight}."""
    slice: Annotated[_Slice, KEEPS_TOKENS] = [0.0, 1.0]
    """The part of data.train's shuffled rows to use. [0, 0.2] and [0.2, 0.6] never share a row."""
    eval: Annotated[Name | None, PATH, KEEPS_TOKENS, MAY_CHANGE_ON_RESUME] = None
    """The evaluation data. null: hold out eval_fraction of data.train."""
    eval_fraction: Annotated[NonNegative, Field(lt=1), KEEPS_TOKENS] = 0.05
    """The fraction of data.train to hold out for evaluation. 0: no evaluation."""
    columns: Annotated[Columns, SHAPES_TOKENS] = {}
    """Maps a field of an example, such as prompt, response, messages or chosen, to the name of a column or to
    its number from 1. Fields that are left out are detected from the column names."""
    format: Annotated[Formats, SHAPES_TOKENS] = {}
    """Makes a field of an example from a row's columns, with Jinja: {prompt: "Review: {{ sentence }}"}."""
    system: Annotated[str | None, SHAPES_TOKENS] = None
    """The system prompt of the rows that have none. Evaluation, prediction and chat use it too."""
    encoding: Annotated[Name, AfterValidator(_check_encoding), SHAPES_TOKENS] = "utf-8"
    """The text encoding of the data files."""
    skip_bad_rows: Annotated[bool, SHAPES_TOKENS] = False
    """false: a bad row stops the command. true: it is left out, and counted."""
    chat_template: Annotated[Name | None, PATH, SHAPES_TOKENS] = None
    """A Jinja file, or a built-in template: `plain` writes each turn after its speaker's name, and `raw`
    writes only the text. null: the model's own template, or `plain` if it has none."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], EMPTY_IS_MAPPING, SHAPES_TOKENS] = {}
    """Variables for the chat template, such as {enable_thinking: false}. A row's own win."""
    split_turns: Annotated[bool, SHAPES_TOKENS] = False
    """true: an answer whose reasoning or prompt the template drops in later turns gets its own example."""
    add_tokens: Annotated[list[Name], ONE_IS_LIST, SHAPES_TOKENS] = []
    """Special tokens to add to the tokenizer and the model. Their rows are trained under LoRA too, as are
    those of a listed token that the model already has."""
    train_on_prompt: Annotated[bool, SHAPES_TOKENS] = False
    """false: the loss mask covers only the assistant's turns. true: it covers whole conversations."""
    too_long: Annotated[Literal["truncate", "drop"], LOWER_CASE, SHAPES_TOKENS] = "truncate"
    """What happens to an example longer than block_size. truncate keeps its start; drop omits it."""
    block_size: Annotated[Annotated[Count, Field(ge=2)] | None, SHAPES_TOKENS] = None
    """The most tokens in an example. null: the tokenizer's limit, capped at 1024."""
    global_sample_mapping: Annotated[bool, KEEPS_TOKENS] = False
    """false: shuffle within each epoch. true: shuffle all epochs together."""


def _check_warmup(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise should("be a fraction below 1, or a whole number of steps")
    return value


def _check_betas(value: list[float]) -> list[float]:
    if len(value) != 2 or max(value) >= 1:
        raise should("be two numbers, from 0 to just below 1, such as [0.9, 0.95]")
    return value


DEFAULT_BETAS = [0.9, 0.999]


class Train(Section):
    """The length of the run, the optimizer, and how often to evaluate and save."""

    epochs: Annotated[PositiveCount, MAY_CHANGE_IN_FORK] = 1
    """The number of epochs over the training data."""
    steps: Annotated[PositiveCount | None, MAY_CHANGE_IN_FORK] = None
    """The number of steps. When set, it overrides epochs. A step trains on one batch, with one optimizer
    update, or with several if the objective's own section has `epochs`."""
    batch_size: PositiveCount = 8
    """The global batch size: examples per step, over all ranks. An objective that samples counts prompts."""
    micro_batch_size: Annotated[PositiveCount | Literal["auto"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """Examples per micro-batch on each rank. It affects memory and speed, and the result only by rounding."""
    lr: Annotated[NonNegative, MAY_CHANGE_IN_FORK] = 2e-5
    """The peak learning rate."""
    schedule: Annotated[Literal["constant", "linear", "cosine", "wsd"], LOWER_CASE, MAY_CHANGE_IN_FORK] = (
        "cosine"
    )
    """The learning-rate decay: constant, linear, cosine, or wsd, which is linear over the last fifth only."""
    warmup: Annotated[NonNegative, AfterValidator(_check_warmup), MAY_CHANGE_IN_FORK] = 0.03
    """The length of the linear warm-up. Below 1: a fraction of the run. From 1 up: a number of steps."""
    optimizer: Annotated[Literal["adamw", "adamw_8bit", "muon"], LOWER_CASE] = "adamw"
    """What updates the layers' matrices: adamw; adamw_8bit, which needs the 8bit extra; or muon. Embeddings,
    heads, biases and norms always get AdamW."""
    betas: Annotated[list[NonNegative], AfterValidator(_check_betas)] = DEFAULT_BETAS
    """The decay rates of AdamW's two moments. Muon's momentum is always 0.95."""
    weight_decay: NonNegative = 0.0
    """The decoupled weight decay. Biases and norms are not decayed."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm. 0: off."""
    dropout: Annotated[Annotated[NonNegative, Field(lt=1)] | None, MAY_CHANGE_IN_FORK] = 0.0
    """Replaces every dropout probability of the model. null: keep the model's own. An objective with a
    reference model always trains without dropout."""
    attention: Annotated[Literal["auto", "sdpa", "eager"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """transformers' attention implementation, sdpa or eager. auto: sdpa where the model has it."""
    packing: Annotated[bool, MAY_CHANGE_ON_RESUME] = True
    """true: a micro-batch's examples are packed end to end if the model allows it. false: padded."""
    compile: Annotated[bool, MAY_CHANGE_ON_RESUME] = False
    """true: torch.compile fuses each layer's MLP and norms. It needs a compiler, and delays step 1."""
    deterministic: Annotated[bool, MAY_CHANGE_ON_RESUME] = False
    """true: only deterministic kernels run, so that on a GPU too a resume is exact. They are slower."""
    gradient_checkpointing: Annotated[bool, MAY_CHANGE_ON_RESUME] = False
    """true: activations are recomputed, which saves memory and costs a second forward pass."""
    tiled_mlp: Annotated[bool | Literal["auto"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """Under gradient checkpointing, each MLP takes a part of the tokens at a time. auto: if needed to fit."""
    offload_activations: Annotated[bool | Literal["auto"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """Under gradient checkpointing, the layers' inputs wait in host memory. auto: if needed to fit."""
    eval_every: Annotated[Count | Literal["auto"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """Steps between evaluations. The last step is always evaluated. auto: five to ten a run.
    0: only the last."""
    save_every: Annotated[Count, MAY_CHANGE_ON_RESUME] = 500
    """Steps between checkpoints. The last step is always saved. 0: only the last."""
    keep_checkpoints: Annotated[Count, MAY_CHANGE_ON_RESUME] = 3
    """How many of the newest checkpoints are kept, beside that of the best step. 0: all."""
    stats_every: Annotated[Count, MAY_CHANGE_ON_RESUME] = 10
    """Steps between parameter statistics. 0: off."""
    max_skipped_steps: Annotated[PositiveCount, MAY_CHANGE_ON_RESUME] = 20
    """The run fails after this many non-finite steps in a row."""


class Lora(Section):
    """Low-rank adaptation: the base model is frozen, and small adapter matrices are trained instead."""

    rank: Count = 0
    """The adapter's rank. 0: train all weights."""
    alpha: Positive | None = None
    """The adapter's update is scaled by alpha / rank. null: twice the rank."""
    targets: Annotated[list[Name], ONE_IS_LIST] = []
    """The layers to adapt, by the end of their names, such as [q_proj, v_proj]. []: all but the head."""
    experts: Annotated[bool | Literal["auto"], LOWER_CASE] = "auto"
    """Whether the experts of a mixture of experts are adapted. auto: by the family; the launch says which."""
    dropout: Annotated[NonNegative, Field(lt=1), MAY_CHANGE_IN_FORK] = 0.0
    """The dropout probability of the adapter's inputs. It is 0 under an objective with a reference model."""
    dora: bool = False
    """true: DoRA, which also learns the length of each row of an adapted matrix."""
    rslora: bool = False
    """true: rsLoRA, which scales the update by alpha / sqrt(rank)."""
    modules_to_save: Annotated[list[Name], ONE_IS_LIST] = []
    """Modules that are trained in full and saved with the adapter, such as [embed_tokens, lm_head]."""
    base_4bit: bool = False
    """true: QLoRA, which holds the frozen base model in 4 bits (NF4). Needs the 4bit extra."""


class SampleSettings(Section):
    """Completions that are generated during training for people to read. Nothing is learnt from them."""

    prompts: list[Name] = []
    """Prompts for which completions are sampled during training. []: the first three held-out examples."""
    every: Annotated[Count | Literal["auto"], LOWER_CASE] = "auto"
    """Steps between samples. 0: off. auto: after the last step, and also at each evaluation if
    samples.prompts is set or sampling adds little to the run's time."""
    max_new_tokens: PositiveCount = 48
    """The most tokens in a sampled completion."""


class Monitor(Section):
    """Where metrics are sent, besides the run's folder."""

    tensorboard: bool = False
    """true: metrics also go to the run's tensorboard/ folder. Needs the tensorboard extra."""
    wandb: Name | None = None
    """A Weights & Biases project that metrics also go to. Needs the wandb package."""


class DeepSpeed(Section):
    """How the model is sharded and offloaded, and additions to the JSON that DeepSpeed is given."""

    zero_stage: Annotated[Count, Field(le=3)] = 2
    """What ZeRO shards over the ranks: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights."""
    offload: Annotated[Literal["none", "optimizer", "all"], LOWER_CASE] = "none"
    """What is offloaded to host memory: none; optimizer, which needs zero_stage 1 or above; or all, which
    adds the weights and needs zero_stage 3."""
    reduce_once: Annotated[bool | Literal["auto"], LOWER_CASE, MAY_CHANGE_ON_RESUME] = "auto"
    """At zero_stage 2, each rank sums all gradients itself, and sends them once a step instead of after each
    micro-batch. auto: on GPUs that have room for it."""
    template: Annotated[Name | None, PATH, MAY_CHANGE_ON_RESUME] = None
    """The project's own Jinja template or plain DeepSpeed JSON."""
    overrides: Annotated[dict[str, JsonValue], EMPTY_IS_MAPPING, MAY_CHANGE_ON_RESUME] = {}
    """DeepSpeed keys that are merged into the rendered JSON, after the template."""


class Launch(Section):
    """How the training processes are started and watched."""

    nproc: Annotated[Annotated[PositiveCount, Field(le=1024)] | Literal["auto"], LOWER_CASE] = "auto"
    """Training processes on each node. auto: one per GPU, or 1 on a CPU."""
    stall_seconds: Annotated[Positive | Literal["auto"], LOWER_CASE] = "auto"
    """Time without progress after which the run is reported as stalled. auto: set from its step times."""
    slurm: Annotated[dict[str, str | int | bool], EMPTY_IS_MAPPING] = {}
    """sbatch's long options for `wb train --slurm`, such as {time: "4:00:00", gpus-per-node: 8}."""


if TYPE_CHECKING:  # a type checker cannot read a Literal that is made at run time
    ObjectiveName = str
else:
    ObjectiveName = Literal[*OBJECTIVES]


def _unquote_version(value: Any) -> Any:
    """Accept `"1"`. pydantic reads a quoted number for every other key, but not for a `Literal`."""
    return 1 if value == "1" else value


class _SharedSettings(Section):
    """The keys that come before the objectives' sections."""

    version: Annotated[Literal[1], NOT_BOOLEAN, BeforeValidator(_unquote_version)] = 1
    """The version of this file's format."""
    objective: Annotated[ObjectiveName, LOWER_CASE] = Field(
        DEFAULT_OBJECTIVE.name, description=f"The training objective: one of {', '.join(OBJECTIVES)}."
    )
    model: Annotated[Name, PATH] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """The model to start from: a Hugging Face name, which may end in @REVISION, a folder, run:NAME,
    or tiny."""
    dtype: DtypeName = "auto"
    """fp32, bf16, fp16 or auto: bf16 where it is native, else fp16 on a GPU and fp32 on a CPU."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """The random seed for the data order, the held-out rows, dropout and tiny's weights."""
    data: Data = Data()
    train: Train = Train()
    lora: Lora = Lora()


class Settings(ObjectiveSections, _SharedSettings):
    """All of wb.yaml. The keys of the base classes come first, starting with the last base."""

    eval: EvalSettings = EvalSettings()
    samples: Annotated[SampleSettings, MAY_CHANGE_ON_RESUME] = SampleSettings()
    monitor: Annotated[Monitor, MAY_CHANGE_ON_RESUME] = Monitor()
    deepspeed: DeepSpeed = DeepSpeed()
    launch: Annotated[Launch, MAY_CHANGE_ON_RESUME] = Launch()
    stages: Annotated[dict[str, dict[str, JsonValue]], EMPTY_IS_MAPPING] = {}
    """A pipeline: each stage's name, with its overrides of the keys above. The stages run in order."""

    @property
    def spec(self) -> ObjectiveSpec:
        """The objective's row in the table of objectives, as it applies under these settings."""
        spec = OBJECTIVES[self.objective]
        if (
            spec.section
            and spec.on_policy_setting
            and getattr(getattr(self, spec.section), spec.on_policy_setting)
        ):
            return spec.on_policy()
        return spec

    @property
    def sampling(self) -> RolloutSettings | DistillSettings | None:
        """The objective's own section, if the objective learns from completions that it samples."""
        if self.spec.samples and self.spec.section:
            return getattr(self, self.spec.section)
        return None

    @property
    def rollouts(self) -> RolloutSettings | None:
        """The objective's own section, if the completions that it samples earn rewards."""
        return self.sampling if isinstance(self.sampling, RolloutSettings) else None

    @property
    def tool_use(self) -> ToolSettings | None:
        """The objective's own section, if it names tools for the policy to call."""
        section = self.rollouts
        return section if isinstance(section, ToolSettings) and section.tools else None

    def of_objective(self, setting: str | None) -> Any:
        """Return the value of a key in the objective's own section, or None if `setting` is None."""
        if setting is None or self.spec.section is None:
            return None
        return getattr(getattr(self, self.spec.section), setting)

    @property
    def roles(self) -> list[Role]:
        """The objective's other models that a run with these settings uses."""
        return [role for role in self.spec.roles if role.is_needed(self)]

    @property
    def named_models(self) -> dict[str, Role]:
        """The dotted keys that name one of those models, each with its role."""
        return {key: role for key, role in self.spec.model_keys.items() if role.is_needed(self)}


def _traits(section: type[BaseModel], prefix: str, inherited: set[Trait]) -> Iterator[tuple[str, set[Trait]]]:
    """Yield each setting's dotted key with its traits, which include those of the sections around it."""
    for name, field in section.model_fields.items():
        traits = inherited | {mark for mark in field.metadata if isinstance(mark, Trait)}
        if isinstance(field.default, BaseModel):
            yield from _traits(type(field.default), f"{prefix}{name}.", traits)
        else:
            yield prefix + name, traits


@cache
def keys_with(trait: Trait) -> frozenset[str]:
    """Return the dotted keys of the settings that declare `trait`, or whose section does."""
    return frozenset(key for key, traits in _traits(Settings, "", set()) if trait in traits)


def check_token_traits(data: type[BaseModel]) -> None:
    """Refuse a `data` section with a key that does not say whether it changes the tokens.

    Such a key would be missing from the token cache's key, and stale tokens would be reused silently.
    """
    for key, traits in _traits(data, "data.", set()):
        if len(traits & {SHAPES_TOKENS, KEEPS_TOKENS}) != 1:
            raise TypeError(f"{key} must declare exactly one of SHAPES_TOKENS and KEEPS_TOKENS")


check_token_traits(Data)


def within_stage(key: tuple[str | int, ...]) -> tuple[str | int, ...]:
    """Return the setting that a key inside a stage overrides: `train.lr` for `stages.NAME.train.lr`."""
    if len(key) > 2 and key[0] == "stages":
        return key[2:]
    return key


def types_at(key: tuple[str | int, ...]) -> list[Any]:
    """List the types that the setting at `key` takes, or nothing if there is no such setting.

    A list counts as the type of its items, and indices in `key` are passed over, since several settings take
    either one item or a list.
    """
    types: list[Any] = [Settings]
    for part in within_stage(key):
        if not str(part).isdecimal():
            types = [inner for outer in types for inner in _types_inside(outer, str(part))]
    return types


def section_at(key: tuple[str | int, ...]) -> type[Section] | None:
    """Return the class of the section at `key`, or None if something else is there."""
    return next(filter(_is_section, types_at(key)), None)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


def _types_inside(outer: Any, name: str) -> list[Any]:
    if get_origin(outer) is dict:
        _, value_type = get_args(outer)
        return _alternatives(value_type)
    if _is_section(outer) and name in outer.model_fields:
        return _alternatives(outer.model_fields[name].annotation)
    return []


def _alternatives(annotation: Any) -> list[Any]:
    """Flatten the unions, lists and `Annotated` in a type: `Name | list[int]` gives `[str, int]`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, list):
        return _alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [member for argument in arguments for member in _alternatives(argument)]
    return [annotation]
