"""`run:STAGE`, by which a stage uses what an earlier one made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.config.project import Project


def check_links(stages: dict[str, Project]) -> None:
    order = list(stages)
    for name, project in stages.items():
        for key, stage in project.links(order).items():
            where, objective = project.where(key), stages[stage].settings.objective
            if order.index(stage) >= order.index(name):
                fix = f"Reorder the stages, or name another run by its path, as in run:runs/{stage}."
                raise WorkbenchError(f"stage {stage} does not come before stage {name}", where=where, fix=fix)
            wants_scores = key != "model"
            if wants_scores != (objective == "reward") and project.settings.objective != "reward":
                wanted = "a reward model" if wants_scores else "a model that writes text"
                message = f"stage {stage} has objective {objective}, so it does not make {wanted}"
                raise WorkbenchError(message, where=where, fix="Name another stage.")
            ranks = stages[stage].settings.lora.rank, project.settings.lora.rank
            if key == "model" and all(ranks) and ranks[0] != ranks[1]:
                message = f"the adapter of stage {stage} is trained further, and its rank is {ranks[0]}"
                fix = "Use that rank, or 0 to train all weights."
                raise WorkbenchError(message, where=project.where("lora.rank"), fix=fix)


def with_stand_ins(stages: dict[str, Project]) -> dict[str, Project]:
    """`run:STAGE` becomes the model that that stage starts from, which has the same shape and tokenizer."""
    found: dict[str, Project] = {}
    for name, project in stages.items():
        links = project.links(found)
        found[name] = project.changed({key: found[stage].settings.model for key, stage in links.items()})
    return found
