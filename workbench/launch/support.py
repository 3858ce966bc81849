"""The combinations that cannot be trained, each refused with the nearest one that can."""

import ast
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

from workbench.config.objective_settings import REWARD_ARGUMENTS
from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.launch.monitors import require_monitors


@dataclass(frozen=True)
class Refusal:
    applies: Callable[[Settings], object]
    key: str
    """OBJECTIVE stands for the objective's own section."""
    why: str
    nearest: str


REFUSALS = [
    Refusal(
        lambda s: s.lora.base_4bit and not s.lora.rank,
        "lora.base_4bit",
        "4-bit weights cannot be trained, only an adapter on them",
        "Set lora.rank to 16, or lora.base_4bit to false.",
    ),
    Refusal(
        lambda s: s.lora.base_4bit and s.deepspeed.zero_stage == 3,
        "lora.base_4bit",
        "ZeRO-3 cannot shard 4-bit weights",
        "Set deepspeed.zero_stage to 2, or lora.base_4bit to false.",
    ),
    Refusal(
        lambda s: s.lora.base_4bit and not find_spec("bitsandbytes"),
        "lora.base_4bit",
        "bitsandbytes is not installed",
        "Run `pip install bitsandbytes`, or set lora.base_4bit to false.",
    ),
    Refusal(
        lambda s: s.train.compile and (s.deepspeed.zero_stage == 3 or s.lora.base_4bit),
        "train.compile",
        "compiled layers cannot gather ZeRO-3's weights or unpack 4-bit ones",
        "Set train.compile to false.",
    ),
    Refusal(
        lambda s: s.train.compile and not shutil.which(os.environ.get("CXX", "g++")),
        "train.compile",
        "torch.compile needs a C++ compiler, and none was found",
        "Install g++, or set train.compile to false.",
    ),
    Refusal(
        lambda s: s.rollouts and not (s.rollouts.reward_model or s.rollouts.rewards),
        "OBJECTIVE.reward_model",
        "nothing rewards the answers",
        "Name a reward run or a classifier, or list checks or a function under OBJECTIVE.rewards.",
    ),
    Refusal(
        lambda s: s.rollouts and s.dtype == "fp16" and s.train.attention == "eager",
        "train.attention",
        "in fp16, eager attention can turn the padding of sampled prompts into NaN",
        "Set train.attention to auto, or dtype to bf16.",
    ),
    Refusal(
        lambda s: s.objective == "ppo" and s.ppo.critic_lr and not s.train.lr,
        "ppo.critic_lr",
        "the critic's rate follows the actor's in proportion, and train.lr is 0",
        "Set train.lr above 0.",
    ),
]


def refuse_unsupported(project: Project) -> None:
    """From the settings alone, with no model or data."""
    settings = project.settings
    for refusal in REFUSALS:
        if refusal.applies(settings):
            key, fix = (
                text.replace("OBJECTIVE", settings.objective) for text in (refusal.key, refusal.nearest)
            )
            raise WorkbenchError(refusal.why, where=project.where(key), fix=fix)
    require_monitors(project)
    for reward in settings.rollouts.rewards if settings.rollouts else []:
        if reward.function:
            _check_function(project, reward.function)


def _check_function(project: Project, reference: str) -> None:
    """By reading the file: only training runs it."""
    file, _, name = reference.rpartition(":")
    where = project.where(f"{project.settings.objective}.rewards")
    if not project.path(file).is_file():
        raise WorkbenchError(
            f"there is no file {file}", where=where, fix="Give its path from wb.yaml's folder."
        )
    try:
        tree = ast.parse(project.path(file).read_bytes())
    except (SyntaxError, ValueError, RecursionError) as error:
        place = Place(file=file, line=getattr(error, "lineno", None) or 1)
        raise WorkbenchError(getattr(error, "msg", str(error)), where=place, fix="Correct it.") from None
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    example = f"Write `def {name}({', '.join(REWARD_ARGUMENTS)}):`, with any of those arguments."
    if name not in functions:
        raise WorkbenchError(f"{file} defines no function {name}", where=where, fix=example)
    arguments = functions[name].args
    for argument in arguments.args[: len(arguments.args) - len(arguments.defaults)]:
        if argument.arg not in REWARD_ARGUMENTS:
            place = Place(file=file, line=argument.lineno)
            raise WorkbenchError(f"a reward function is given no `{argument.arg}`", where=place, fix=example)
