"""The sections of wb.yaml that belong to one objective each.

A field's docstring is its row in docs/settings.md, so it stays on one line.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from workbench.config.scorer_settings import FunctionName, Reward
from workbench.config.traits import MAY_CHANGE_ON_RESUME, PATH
from workbench.config.values import (
    LOWER_CASE,
    ONE_IS_LIST,
    Count,
    Name,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    should,
)

_Fraction = Annotated[NonNegative, Field(le=1)]


class DpoSettings(Section):
    """The settings of direct preference optimization."""

    beta: Positive = 0.1
    """The strength of the implicit KL penalty. A higher value keeps the policy closer to the reference."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The fraction of pairs that are assumed to be labelled the wrong way round."""


class KtoSettings(Section):
    """The settings of Kahneman-Tversky optimization."""

    beta: Positive = 0.1
    """A higher value makes the loss level off sooner, which keeps the policy closer to the reference."""
    desirable_weight: Positive = 1.0
    """The weight of a good completion's loss. If good ones are rare, set it to bad ones per good one."""
    undesirable_weight: Positive = 1.0
    """The weight of a bad completion's loss. If bad ones are rare, set it to good ones per bad one."""


def _check_temperature(temperature: float) -> float:
    if temperature < 0.01:
        raise should("be at least 0.01: completions that are not sampled give nothing to learn from")
    return temperature


class DistillSettings(Section):
    """The settings of distillation."""

    teacher: Annotated[Name | None, PATH] = None
    """The model to learn from, named in the same ways as `model`. It must have the same vocabulary."""
    on_policy: bool = False
    """false: the loss is on the data's completions. true: on those that the student samples."""
    beta: _Fraction | None = None
    """0: KL(teacher ‖ student). 1: the reverse. Between: Jensen-Shannon. null: 0, or 1 under on_policy."""
    temperature: Annotated[NonNegative, Field(ge=0.01)] = 1.0
    """Both models' logits are divided by this. The student samples at it too."""
    max_new_tokens: PositiveCount = 128
    """Under on_policy, the most tokens in a completion."""


def _check_group_size(size: int) -> int:
    if size < 2:
        raise should("be at least 2: a completion is compared with the others for its prompt")
    return size


class RolloutSettings(Section):
    """The settings of every objective that samples completions and learns from their rewards."""

    reward_model: Annotated[Name | None, PATH] = None
    """A trained reward model or any Hugging Face classifier, named in the same ways as `model`."""
    reward_label: str | Count | None = None
    """The classifier's class whose log-odds are the reward. null: its only class, or the last of two."""
    rewards: Annotated[list[Reward], ONE_IS_LIST] = []
    """Rule-based rewards, added to the reward model's score, as in
    `[exact, {pattern: "####", weight: 0.2}, file.py:name]`.
    See [the rewards](post-training.md#ppo-and-grpo)."""
    reward_timeout: Annotated[Positive | None, MAY_CHANGE_ON_RESUME] = None
    """The seconds after which a call of a reward function is ended. null: 60, and 2 for each completion."""
    max_new_tokens: PositiveCount = 128
    """The most tokens in a completion."""
    temperature: Annotated[NonNegative, AfterValidator(_check_temperature)] = 1.0
    """The temperature at which completions are sampled and their log-probabilities are computed."""
    kl_coef: NonNegative = 0.05
    """The weight of the KL penalty against the reference, which is the model that the run started from."""
    clip_range: Positive = 0.2
    """Epsilon of the clipped loss: a token's probability ratio is clipped to 1 ± this."""
    epochs: PositiveCount = 1
    """The number of optimizer updates on each step's completions."""


class PpoSettings(RolloutSettings):
    """The settings of proximal policy optimization."""

    critic_lr: NonNegative | None = None
    """The critic's peak learning rate. null: train.lr."""
    reward_clip: Positive = 5.0
    """A completion's reward is clipped to ± this."""
    gamma: _Fraction = 1.0
    """The discount factor per token."""
    lam: _Fraction = 0.95
    """Lambda of generalized advantage estimation (GAE)."""
    whiten: bool = True
    """true: each step's advantages are normalized to mean 0 and variance 1."""
    value_clip: Positive = 0.2
    """In the critic's loss, a value is clipped to within this distance of its estimate at sampling time."""
    value_coef: NonNegative = 1.0
    """The weight of the critic's loss."""
    ema_decay: Annotated[NonNegative, Field(lt=1)] = 0.0
    """The decay, such as 0.992, of an fp32 moving average of the policy, saved as model-ema/. 0: off."""
    pretrain_data: Annotated[Name | None, PATH, MAY_CHANGE_ON_RESUME] = None
    """Plain text whose next-token loss is added to each update's loss."""
    pretrain_coef: NonNegative = 1.0
    """The weight of the loss on pretrain_data."""


def _check_tool_names(tools: list[str]) -> list[str]:
    names = [tool.rpartition(":")[2] for tool in tools]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise should(f"not name {repeated} twice: the model calls a tool by its name alone")
    return tools


class ToolSettings(Section):
    """The settings of an objective whose policy may call the user's functions."""

    tools: Annotated[list[FunctionName], ONE_IS_LIST, AfterValidator(_check_tool_names)] = []
    """The functions that the model may call, each as file.py:name. See [Tools](tools.md)."""
    max_turns: Annotated[PositiveCount, Field(ge=2)] = 4
    """With tools: the most turns that the model takes in one completion, its final answer included."""
    tool_timeout: Annotated[Positive, MAY_CHANGE_ON_RESUME] = 10.0
    """The seconds after which a call of a tool is ended, and the model is told so."""


class GrpoSettings(ToolSettings, RolloutSettings):
    """The settings of group relative policy optimization."""

    group_size: Annotated[Count, AfterValidator(_check_group_size)] = 8
    """The number of completions sampled for each prompt."""
    loss: Annotated[Literal["dapo", "grpo", "dr_grpo", "gspo"], LOWER_CASE] = "dapo"
    """dapo, grpo, dr_grpo or gspo. See [the variants](post-training.md#grpos-variants)."""
    clip_range_high: Positive | None = None
    """A separate upper clip, such as 0.28: a ratio is clipped to at most 1 + this. null: clip_range."""
    scale_rewards: Annotated[Literal["group", "batch", "none"], LOWER_CASE] = "group"
    """Advantages are divided by the standard deviation of the `group`'s rewards, the `batch`'s, or `none`."""
    mask_truncated: bool = False
    """true: a completion that was cut at a limit has no loss. Its reward still counts in its group's mean."""


class ObjectiveSections(Section):
    """The part of `schema.Settings` that holds one section for each objective with settings of its own."""

    dpo: DpoSettings = DpoSettings()
    kto: KtoSettings = KtoSettings()
    distill: DistillSettings = DistillSettings()
    ppo: PpoSettings = PpoSettings()
    grpo: GrpoSettings = GrpoSettings()
