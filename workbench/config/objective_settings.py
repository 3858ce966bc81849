"""The sections of wb.yaml that belong to one objective each."""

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
)

REWARD_ARGUMENTS = ("prompt", "completion", "reference", "messages")
Share = Annotated[NonNegative, Field(le=1)]


class DpoSettings(Section):
    beta: Positive = 0.1
    """The higher, the closer the model stays to where it started."""
    label_smoothing: Annotated[NonNegative, Field(lt=0.5)] = 0.0
    """The share of pairs that are taken to be labelled the wrong way round."""


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return pattern


def _names_a_function(text: str) -> str:
    if not re.fullmatch(r".+\.py:\w+", text):
        raise ValueError("should be exact, number, or a function written as file.py:name")
    return text


class Reward(Section):
    check: Annotated[Literal["exact", "number"], LOWER_CASE] | None = None
    pattern: Annotated[Name, AfterValidator(_compiles)] | None = None
    function: Annotated[Name, AfterValidator(_names_a_function)] | None = None
    weight: Annotated[float, NOT_BOOLEAN] = 1.0

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"check" if value.strip().lower() in ("exact", "number") else "function": value}
        return value

    @model_validator(mode="after")
    def _has_one_source(self) -> "Reward":
        if [self.check, self.pattern, self.function].count(None) != 2:
            raise ValueError("should have one of check, pattern and function")
        return self


def _samples(temperature: float) -> float:
    if temperature < 0.01:
        raise ValueError("should be at least 0.01: answers that are not sampled give nothing to learn from")
    return temperature


def _compares(size: int) -> int:
    if size < 2:
        raise ValueError("should be at least 2: an answer is judged against the others to its prompt")
    return size


class RolloutSettings(Section):
    reward_model: Annotated[Name | None, PATH] = None
    """A reward run or any Hugging Face classifier, named as `model` is."""
    reward_label: str | Count | None = None
    """The class of a classifier whose log-odds are the reward. null: its only one, or the last of two."""
    rewards: Annotated[list[Reward], ONE_IS_LIST] = []
    """Added to the model's: exact, number, file.py:function, or {check, pattern or function; weight}."""
    max_new_tokens: PositiveCount = 128
    """The longest answer."""
    temperature: Annotated[NonNegative, AfterValidator(_samples)] = 1.0
    """Answers are drawn, and their probabilities taken, at this temperature."""
    kl_coef: NonNegative = 0.05
    """The penalty for leaving the model that the run started from."""
    clip_range: Positive = 0.2
    """How far a token's probability may move, as a ratio, before it stops being pushed."""
    epochs: PositiveCount = 1
    """Optimizer updates on each step's answers."""


class PpoSettings(RolloutSettings):
    critic_lr: NonNegative | None = None
    """The critic's peak learning rate. null: train.lr."""
    reward_clip: Positive = 5.0
    """An answer's reward is held within plus and minus this."""
    gamma: Share = 1.0
    """The discount per token."""
    lam: Share = 0.95
    """Lambda of the advantage estimate (GAE)."""
    whiten: bool = True
    """true: each step's advantages are scaled to mean 0 and variance 1."""
    value_clip: Positive = 0.2
    """How far a value may move before it stops being pushed."""
    value_coef: NonNegative = 1.0
    """The weight of the critic's loss."""
    ema_decay: Annotated[NonNegative, Field(lt=1)] = 0.0
    """Keeps an fp32 moving average of the actor, such as 0.992, and saves it as model-ema/. 0: off."""
    pretrain_data: Annotated[Name | None, PATH, MAY_CHANGE_ON_RESUME] = None
    """Plain text whose next-token loss is mixed in."""
    pretrain_coef: NonNegative = 1.0
    """The weight of that loss."""


class GrpoSettings(RolloutSettings):
    group_size: Annotated[Count, AfterValidator(_compares)] = 8
    """Answers drawn for each prompt."""


class ObjectiveSections(Section):
    """The part of `schema.Settings` that holds one section for each objective with settings of its own."""

    dpo: DpoSettings = DpoSettings()
    ppo: PpoSettings = PpoSettings()
    grpo: GrpoSettings = GrpoSettings()
