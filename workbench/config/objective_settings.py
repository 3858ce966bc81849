"""The sections of wb.yaml that belong to one objective each.

A field's docstring is its row in docs/settings.md, so it stays on one line.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from workbench.config.traits import MAY_CHANGE_ON_RESUME, PATH
from workbench.config.values import (
    LOWER_CASE,
    NOT_BOOLEAN,
    ONE_IS_LIST,
    Count,
    Name,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    should,
)

REWARD_ARGUMENTS = ("prompt", "completion", "reference", "messages")
"""The parameters that a user's reward function may declare."""
_Fraction = Annotated[NonNegative, Field(le=1)]


class DpoSettings(Section):
    """The settings of direct preference optimization."""

    beta: Positive = 0.1
    """The strength of the implicit KL penalty. A higher value keeps the policy closer to the reference."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The fraction of pairs that are assumed to be labelled the wrong way round."""


def _check_regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise should(f"be a regular expression ({error})") from None
    return pattern


def _check_function_name(text: str) -> str:
    if not re.fullmatch(r".+\.py:\w+", text):
        raise should("be exact, number, or a function written as file.py:name")
    return text


class Reward(Section):
    """One entry of `rewards`: a rule that scores a completion without a model."""

    check: Annotated[Literal["exact", "number"], LOWER_CASE] | None = None
    """A built-in comparison with the row's reference answer: of the whole text, or of the last number."""
    pattern: Annotated[Name, AfterValidator(_check_regex)] | None = None
    """A regular expression. The reward is 1 if it is found in the completion."""
    function: Annotated[Name, AfterValidator(_check_function_name)] | None = None
    """The user's own reward function, as file.py:name."""
    weight: Annotated[float, NOT_BOOLEAN] = 1.0
    """Multiplies this reward before the rewards are summed."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_name(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value.strip().lower() in ("exact", "number"):
            return {"check": value}
        return {"function": value}

    @model_validator(mode="after")
    def _has_one_source(self) -> "Reward":
        if [self.check, self.pattern, self.function].count(None) != 2:
            raise should("have one of check, pattern and function")
        return self


def _check_temperature(temperature: float) -> float:
    if temperature < 0.01:
        raise should("be at least 0.01: completions that are not sampled give nothing to learn from")
    return temperature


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


class GrpoSettings(RolloutSettings):
    """The settings of group relative policy optimization."""

    group_size: Annotated[Count, AfterValidator(_check_group_size)] = 8
    """The number of completions sampled for each prompt."""


class ObjectiveSections(Section):
    """The part of `schema.Settings` that holds one section for each objective with settings of its own."""

    dpo: DpoSettings = DpoSettings()
    ppo: PpoSettings = PpoSettings()
    grpo: GrpoSettings = GrpoSettings()
