"""The recipes of `wb init`. A recipe is a ready-made project: a wb.yaml for one or more objectives, and data.

To add one, add a row to `RECIPES` and, unless wb.yaml.j2 suits it, a template in templates/project/.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from workbench.config import starter
from workbench.errors import WorkbenchError, nearest
from workbench.objectives import DISTILL, DPO, GRPO, KTO, PRETRAIN, SFT, ObjectiveSpec


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One value of `wb init --recipe`."""

    name: str
    learns_from: str
    """A word or two for the question that `wb init` asks."""
    objective: ObjectiveSpec
    """The objective that the recipe trains. For a recipe with stages, one that reads the same data."""
    template: str
    """The template of its wb.yaml, in templates/project/."""
    starter_file: str
    """The path in the project of the data that is written when the user gives none."""
    starter_text: Callable[[], str]
    """Generates the content of that file."""
    needs_reward_rule: bool
    """Whether completions are scored by a rule, so that data with no checkable answers needs a rewards.py."""
    more_starter_files: Mapping[str, Callable[[], str]] = field(default_factory=dict)
    """Other data that comes with `starter_file`: each file's path, and what generates it."""
    more_templates: tuple[str, ...] = ()
    """Templates of other files, each named as its file with .j2. One that renders nothing is left out."""


# For data that several recipes are meant for, `wb init` chooses the earliest.
_ROWS = (
    Recipe(
        name="sft",
        learns_from="conversations",
        objective=SFT,
        template="wb.yaml.j2",
        starter_file="data/train.jsonl",
        starter_text=starter.conversations,
        needs_reward_rule=False,
    ),
    Recipe(
        name="extract",
        learns_from="conversations",
        objective=SFT,
        template="extract.yaml.j2",
        starter_file="data/orders.jsonl",
        starter_text=starter.orders,
        needs_reward_rule=False,
    ),
    Recipe(
        name="pretrain",
        learns_from="text",
        objective=PRETRAIN,
        template="wb.yaml.j2",
        starter_file="data/train.txt",
        starter_text=starter.harbour_log,
        needs_reward_rule=False,
    ),
    Recipe(
        name="dpo",
        learns_from="preferences",
        objective=DPO,
        template="dpo.yaml.j2",
        starter_file="data/preferences.jsonl",
        starter_text=starter.preferences,
        needs_reward_rule=False,
    ),
    Recipe(
        name="rlhf",
        learns_from="preferences",
        objective=DPO,  # its stages are sft, reward and ppo, which all read the same preference pairs
        template="rlhf.yaml.j2",
        starter_file="data/preferences.jsonl",
        starter_text=starter.preferences,
        needs_reward_rule=False,
    ),
    Recipe(
        name="kto",
        learns_from="feedback",
        objective=KTO,
        template="kto.yaml.j2",
        starter_file="data/feedback.jsonl",
        starter_text=starter.feedback,
        needs_reward_rule=False,
    ),
    Recipe(
        name="grpo",
        learns_from="rewards",
        objective=GRPO,
        template="grpo.yaml.j2",
        starter_file="data/prompts.jsonl",
        starter_text=starter.sums,
        needs_reward_rule=True,
    ),
    Recipe(
        name="tools",
        learns_from="rewards",
        objective=GRPO,
        template="tools.yaml.j2",
        starter_file="data/prompts.jsonl",
        starter_text=starter.cargo_questions,
        needs_reward_rule=True,
        more_starter_files={
            "data/demonstrations.jsonl": starter.demonstrations,
            "data/cargoes.json": starter.cargoes,
        },
        more_templates=("tools.py.j2", "chat.jinja.j2"),
    ),
    Recipe(
        name="distill",
        learns_from="a teacher",
        objective=DISTILL,
        template="distill.yaml.j2",
        starter_file="data/train.jsonl",
        starter_text=starter.conversations,
        needs_reward_rule=False,
    ),
)

RECIPES = {recipe.name: recipe for recipe in _ROWS}
DEFAULT_RECIPE = RECIPES["sft"]


def find_recipe(name: str) -> Recipe:
    """Return the recipe that `--recipe` names, in any letter case."""
    name = name.strip().lower()
    if name not in RECIPES:
        match = nearest(name, RECIPES)
        fix = f"Did you mean {match}?" if match else f"Use one of {', '.join(RECIPES)}."
        raise WorkbenchError(f"there is no recipe {name!r}", where="--recipe", fix=fix)
    return RECIPES[name]


def recipes_for(data_kind: str) -> list[Recipe]:
    """List the recipes that can train on this kind of data, starting with those that are meant for it."""
    able = [recipe for recipe in RECIPES.values() if data_kind in recipe.objective.data_kinds]
    return sorted(able, key=lambda recipe: recipe.objective.data_kind != data_kind)


def recipe_by_file_name(data: str) -> Recipe:
    """Guess the recipe for a data file that has not been read, or cannot be."""
    if data.lower().endswith(".txt"):
        return recipes_for("text")[0]
    return DEFAULT_RECIPE


def describe_recipes() -> str:
    """List the recipes on one line: `sft (conversations), ..., dpo or rlhf (preferences), ...`."""
    names_by_data: dict[str, list[str]] = {}
    for recipe in RECIPES.values():
        names_by_data.setdefault(recipe.learns_from, []).append(recipe.name)
    return ", ".join(f"{' or '.join(names)} ({data})" for data, names in names_by_data.items())
