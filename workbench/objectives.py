"""Every training objective, described once.

The settings schema, data preparation, memory plan, launcher, doctor, evaluation and views all ask this table
instead of comparing an objective's name. It imports no torch, so that commands start quickly. The classes
that do the arithmetic are named here as text, and imported when they are needed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from workbench.config.schema import Settings

Head = Literal["lm", "score"]
"""What a model puts out: next-token logits (`lm`), or scores of a text (`score`)."""
DataKind = Literal["text", "conversations", "pairs", "feedback", "prompts"]
"""What a data file holds: plain text, chats with completions, preference pairs, completions that are
labelled good or bad, or prompts alone."""


@dataclass(frozen=True, kw_only=True)
class Role:
    """A model that an objective needs besides the one that it trains, which is called the policy."""

    name: str
    """As the memory plan and messages call it."""
    head: Head
    is_trained: bool
    setting: str | None
    """The key in the objective's section that names this model. None: it is a copy of another model."""
    starts_from: Role | None
    """The role whose weights it copies, if that role is in use and has the policy's vocabulary.
    Otherwise a model that no setting names starts from the policy's weights."""
    is_needed: Callable[[Settings], bool]
    """Whether a run with these settings uses the model."""


def _reference_is_needed(settings: Settings) -> bool:
    # An objective that samples reads the reference only for its KL penalty.
    return settings.rollouts is None or settings.rollouts.kl_coef > 0


REFERENCE = Role(
    name="reference",
    head="lm",
    is_trained=False,
    setting=None,
    starts_from=None,
    is_needed=_reference_is_needed,
)
"""The policy as it was before step 1. Under LoRA it is the same weights, with the adapter switched off."""

REWARD_MODEL = Role(
    name="reward model",
    head="score",
    is_trained=False,
    setting="reward_model",
    starts_from=None,
    is_needed=lambda settings: bool(settings.rollouts and settings.rollouts.reward_model),
)
"""A classifier that scores each sampled completion."""

CRITIC = Role(
    name="critic",
    head="score",
    is_trained=True,
    setting=None,
    starts_from=REWARD_MODEL,
    is_needed=lambda settings: True,
)
"""Estimates, at each token, the reward that is still to come."""

TEACHER = Role(
    name="teacher",
    head="lm",
    is_trained=False,
    setting="teacher",
    starts_from=None,
    is_needed=lambda settings: bool(settings.of_objective("teacher")),
)
"""A model with the policy's vocabulary, whose logits the loss compares with the policy's."""


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A combination of settings that cannot be trained."""

    applies: Callable[[Settings], object]
    key: str
    """The dotted key that the error points at."""
    why: str
    fix: str


@dataclass(frozen=True, kw_only=True)
class ObjectiveSpec:
    """What the rest of wb has to know of an objective.

    No field has a default, so a row that leaves one out fails when this module is imported.
    """

    name: str
    """The value of `objective` in wb.yaml."""
    data_kinds: tuple[DataKind, ...]
    """The kinds of data that it learns from. The first is the one that it is meant for."""
    head: Head
    """The policy's head."""
    samples: bool
    """Whether it learns from completions that the policy samples. If those earn rewards, its section is a
    `RolloutSettings`."""
    loss_unit: Literal["token", "pair", "completion"]
    """What the loss is a mean over: the tokens in the loss mask, preference pairs, or whole completions."""
    section: str | None
    """The section of wb.yaml that holds its own settings."""
    sequences_per_example: Callable[[Settings], int]
    """How many token sequences the policy reads for one example."""
    lead_metric: Literal["loss", "reward"]
    """The metric that the dashboard and reports show first."""
    loss: str
    """`module:Class` of its `nn.losses.Loss`, which training, the doctor and `wb eval` share. An objective
    with rewards computes its loss in its trainer, and names here the loss whose gradient stands in for it."""
    trainer: str
    """`module:Class` of the `worker.objectives.base.Objective` that turns a step's examples into updates."""
    roles: tuple[Role, ...]
    """Its other models. A role comes after the role that it starts from."""
    ema_setting: str | None
    """The key in its section that turns on a moving average of the policy's weights."""
    mixed_text_setting: str | None
    """The key in its section that names plain text whose next-token loss is added to its own."""
    on_policy_setting: str | None
    """The key in its section that has the policy sample the completions, instead of reading the data's."""
    refusals: tuple[Refusal, ...]

    def on_policy(self) -> ObjectiveSpec:
        """Return the row as it is while `on_policy_setting` is on."""
        return replace(self, samples=True, data_kinds=("prompts",))

    def key(self, setting: str) -> str:
        """Return the dotted key of a setting in this objective's section, such as `ppo.kl_coef`."""
        return f"{self.section}.{setting}"

    @property
    def data_kind(self) -> DataKind:
        """The kind of data that the objective is meant for."""
        return self.data_kinds[0]

    @property
    def has_reference(self) -> bool:
        """Whether the policy is compared with itself as it was before step 1, under any settings."""
        return REFERENCE in self.roles

    @property
    def model_keys(self) -> dict[str, Role]:
        """The dotted keys that can name another model than the policy, each with that model's role."""
        return {self.key(role.setting): role for role in self.roles if role.setting}


PRETRAIN = ObjectiveSpec(
    name="pretrain",
    data_kinds=("text",),
    head="lm",
    samples=False,
    loss_unit="token",
    section=None,
    sequences_per_example=lambda settings: 1,
    lead_metric="loss",
    loss="workbench.nn.losses:NextTokenLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(),
)

SFT = ObjectiveSpec(
    name="sft",
    data_kinds=("conversations", "text", "feedback"),
    head="lm",
    samples=False,
    loss_unit="token",
    section=None,
    sequences_per_example=lambda settings: 1,
    lead_metric="loss",
    loss="workbench.nn.losses:NextTokenLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(),
)

REWARD = ObjectiveSpec(
    name="reward",
    data_kinds=("pairs",),
    head="score",
    samples=False,
    loss_unit="pair",
    section=None,
    sequences_per_example=lambda settings: 2,
    lead_metric="loss",
    loss="workbench.nn.losses:RewardModelLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(),
)

DPO = ObjectiveSpec(
    name="dpo",
    data_kinds=("pairs",),
    head="lm",
    samples=False,
    loss_unit="pair",
    section="dpo",
    sequences_per_example=lambda settings: 2,
    lead_metric="loss",
    loss="workbench.nn.losses:DpoLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(REFERENCE,),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(),
)

KTO = ObjectiveSpec(
    name="kto",
    data_kinds=("feedback", "pairs"),
    head="lm",
    samples=False,
    loss_unit="completion",
    section="kto",
    sequences_per_example=lambda settings: 1,
    lead_metric="loss",
    loss="workbench.nn.losses:KtoLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(REFERENCE,),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(
        Refusal(
            applies=lambda settings: settings.train.batch_size < 2,
            key="train.batch_size",
            why="KTO judges a completion against the others of its step, and this step has one",
            fix="Set train.batch_size to 8 or more; train.micro_batch_size may stay at 1.",
        ),
    ),
)

DISTILL = ObjectiveSpec(
    name="distill",
    data_kinds=("conversations", "text", "feedback"),
    head="lm",
    samples=False,
    loss_unit="token",
    section="distill",
    sequences_per_example=lambda settings: 1,
    lead_metric="loss",
    loss="workbench.nn.losses:DistillationLoss",
    trainer="workbench.worker.objectives.offline:Offline",
    roles=(TEACHER,),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting="on_policy",
    refusals=(
        Refusal(
            applies=lambda settings: not settings.distill.teacher,
            key="distill.teacher",
            why="there is no teacher to learn from",
            fix="Name a model or a run that has the student's tokenizer.",
        ),
    ),
)

PPO = ObjectiveSpec(
    name="ppo",
    data_kinds=("prompts",),
    head="lm",
    samples=True,
    loss_unit="token",
    section="ppo",
    sequences_per_example=lambda settings: 1,
    lead_metric="reward",
    loss="workbench.nn.losses:NextTokenLoss",  # the policy gradient when every advantage is 1
    trainer="workbench.worker.objectives.ppo:Ppo",
    roles=(REWARD_MODEL, CRITIC, REFERENCE),
    ema_setting="ema_decay",
    mixed_text_setting="pretrain_data",
    on_policy_setting=None,
    refusals=(
        Refusal(
            applies=lambda settings: settings.ppo.critic_lr and not settings.train.lr,
            key="ppo.critic_lr",
            why="the critic's learning rate follows the actor's in proportion, and train.lr is 0",
            fix="Set train.lr above 0.",
        ),
    ),
)

GRPO = ObjectiveSpec(
    name="grpo",
    data_kinds=("prompts",),
    head="lm",
    samples=True,
    loss_unit="token",
    section="grpo",
    sequences_per_example=lambda settings: settings.grpo.group_size,
    lead_metric="reward",
    loss="workbench.nn.losses:NextTokenLoss",  # the policy gradient when every advantage is 1
    trainer="workbench.worker.objectives.grpo:Grpo",
    roles=(REWARD_MODEL, REFERENCE),
    ema_setting=None,
    mixed_text_setting=None,
    on_policy_setting=None,
    refusals=(),
)

OBJECTIVES = {spec.name: spec for spec in (PRETRAIN, SFT, REWARD, DPO, KTO, DISTILL, PPO, GRPO)}
DEFAULT_OBJECTIVE = SFT


def learning_from(kind: DataKind, head: Head | None = None) -> list[ObjectiveSpec]:
    """List the objectives that are meant for this kind of data, in the table's order.

    One that learns from a teacher is not among them. With `head`, list only those that train that head.
    """
    from_data = [spec for spec in OBJECTIVES.values() if TEACHER not in spec.roles]
    return [spec for spec in from_data if spec.data_kind == kind and head in (None, spec.head)]
