"""Links between stages: a setting whose value is `run:STAGE` uses the model that an earlier stage trained."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Protocol

from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.objectives import Head

_MODEL_WITH_HEAD: dict[Head, str] = {"lm": "a model that writes text", "score": "a reward model"}


class StageSettings(Protocol):
    """What the checks need of a stage. `project.Project` provides it."""

    @property
    def settings(self) -> Settings:
        """The stage's settings, with each `run:STAGE` as it is written."""

    def where(self, key: str) -> Place:
        """Return where a setting got its value."""


def find_links(settings: Settings, stages: Iterable[str]) -> dict[str, str]:
    """Map each dotted key whose value is `run:STAGE`, for one of these stages, to that stage."""
    stage_by_value = {f"run:{stage}": stage for stage in stages}
    links = {}
    for key in ("model", *settings.spec.model_keys):
        value = attrgetter(key)(settings)
        if value in stage_by_value:
            links[key] = stage_by_value[value]
    return links


def check_links(stages: Mapping[str, StageSettings]) -> None:
    """Refuse a link to a stage that has not run yet, or whose model cannot be used in that way.

    `stages` is in the order in which they run.
    """
    order = list(stages)
    for name, stage in stages.items():
        for key, linked_name in find_links(stage.settings, order).items():
            if order.index(linked_name) >= order.index(name):
                raise WorkbenchError(
                    f"stage {linked_name} does not come before stage {name}",
                    where=stage.where(key),
                    fix=f"Reorder the stages, or name another run by its path, as in run:runs/{linked_name}.",
                )
            linked = stages[linked_name].settings
            _check_head(stage, key, linked_name, linked)
            if key == "model":
                _check_continued_adapter(stage, linked_name, linked)


def _check_head(stage: StageSettings, key: str, linked_name: str, linked: Settings) -> None:
    spec = stage.settings.spec
    if key == "model" and spec.head == "score":
        return  # a reward model can start from a language model too, which is given a new score head
    needed = spec.head if key == "model" else spec.model_keys[key].head
    if linked.spec.head != needed:
        raise WorkbenchError(
            f"stage {linked_name} has objective {linked.objective}, "
            f"so it does not make {_MODEL_WITH_HEAD[needed]}",
            where=stage.where(key),
            fix="Name another stage.",
        )


def _check_continued_adapter(stage: StageSettings, linked_name: str, linked: Settings) -> None:
    rank, linked_rank = stage.settings.lora.rank, linked.lora.rank
    if rank and linked_rank and rank != linked_rank:
        raise WorkbenchError(
            f"the adapter of stage {linked_name} is trained further, and its rank is {linked_rank}",
            where=stage.where("lora.rank"),
            fix="Use that rank, or 0 to train all weights.",
        )
    if rank and linked_rank and not set(stage.settings.data.add_tokens) <= set(linked.data.add_tokens):
        raise WorkbenchError(
            f"the adapter of stage {linked_name} is trained further, and has no rows for new tokens",
            where=stage.where("data.add_tokens"),
            fix="List them in that stage too, or set lora.rank to 0 to train all weights.",
        )
