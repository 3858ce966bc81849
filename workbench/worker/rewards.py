"""What an answer is worth: by built-in checks, the user's functions, and a reward model."""

import inspect
import math
import numbers
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.post_training import REWARD_ARGUMENTS, Reward
from workbench.config.project import Project
from workbench.data.dataset import IGNORED, Example
from workbench.data.tokenizer import model_limits, own_tokenizer
from workbench.errors import WorkbenchError
from workbench.worker.context import Context
from workbench.worker.loading import is_causal
from workbench.worker.model import Model
from workbench.worker.tally import Tally

# A minus that follows a word or a bracket is a dash or a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("−", "-"))
    return Decimal(re.sub("[,$]", "", found[-1])) if found else None


def _is_exact(prompt: Example, completion: str) -> bool:
    return completion.strip() == str(prompt.reference).strip()


def _has_number(prompt: Example, completion: str) -> bool:
    number = final_number(completion)
    return number is not None and number == final_number(str(prompt.reference))


def _call(name: str, function: Callable[..., Any], prompt: Example, completion: str) -> float:
    messages = [dict(message) for message in prompt.messages]
    given = (messages[-1]["content"], completion, prompt.reference, messages)
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    named = zip(REWARD_ARGUMENTS, given, strict=True)
    row = f"the prompt at {prompt.file}:{prompt.line}"
    try:
        reward = function(**{key: value for key, value in named if takes_all or key in accepted})
    except Exception as error:
        traceback.print_exc()
        fix = "Correct it, and resume the run. Its log has the traceback."
        raise WorkbenchError(f"raised {error!r:.200} on {row}", where=name, fix=fix) from None
    if not isinstance(reward, numbers.Real | np.bool_) or not math.isfinite(reward):
        raise WorkbenchError(f"returned {reward!r:.80} for {row}", where=name, fix="Return a finite number.")
    return float(reward)


def _scorer(project: Project, reward: Reward) -> Callable[[Example, str], float]:
    if reward.check:
        return _is_exact if reward.check == "exact" else _has_number
    if pattern := reward.pattern:
        return lambda _, completion: bool(re.search(pattern, completion))
    file, _, name = str(reward.function).rpartition(":")
    sys.path.append(str(project.path(file).parent))  # last, so that its neighbours hide no library
    return partial(_call, str(reward.function), runpy.run_path(str(project.path(file)))[name])


class Checks:
    def __init__(self, project: Project, rewards: Sequence[Reward]) -> None:
        self._scorers = [(reward.weight, _scorer(project, reward)) for reward in rewards]

    def reward(self, prompt: Example, completion: str) -> float:
        return math.fsum(weight * score(prompt, completion) for weight, score in self._scorers)


class Judge:
    """A reward model. It is given text, in its own template and tokens, just as it was trained."""

    def __init__(self, context: Context) -> None:
        self.context, name = context, context.job.extras["reward_model"]
        self.model = Model(context, name, "classifier", trained=False)
        self.tokenizer = own_tokenizer(context.project, name)
        self.tokenizer.truncation_side = "left"  # the answer matters most
        self.most_tokens = min(
            model_limits(context.project, name)[0] or 10**9, self.tokenizer.model_max_length
        )

    def can_be_critic(self) -> bool:
        config = self.model.network.config
        return (
            is_causal(config)
            and config.num_labels == 1
            and self.most_tokens >= self.context.dataset.block_size
            and self.tokenizer.get_vocab() == self.context.tokenizer.get_vocab()
        )

    def _text(self, prompt: Example, completion: str) -> str:
        if self.tokenizer.chat_template:
            messages = [*prompt.messages, {"role": "assistant", "content": completion}]
            return self.tokenizer.apply_chat_template(messages, tokenize=False)
        gap = "" if self.context.settings.data.chat_template == "raw" else "\n\n"
        return gap.join([*(message["content"] for message in prompt.messages), completion])

    @torch.no_grad()
    def rewards(self, prompts: Sequence[Example], completions: Sequence[str], tally: Tally) -> np.ndarray:
        """Called on every rank with all the answers."""
        encodings = self.tokenizer(
            [*map(self._text, prompts, completions)],
            add_special_tokens=not self.tokenizer.chat_template,  # a template writes its own BOS
            truncation=True,
            max_length=self.most_tokens,
        ).encodings
        tally.add("reward_truncated", [bool(encoding.overflowing) for encoding in encodings])
        texts = [Example(np.array(x.ids), np.full(len(x.ids), IGNORED), "", 0) for x in encodings]
        rewards = torch.zeros(len(texts), dtype=torch.float64, device=self.model.engine.device)
        for chosen in self.model.split(texts):
            logits = self.model.scores(self.model.collate(texts, chosen)).double()
            rewards[chosen] = log_odds(logits, self.context.job.extras["reward_class"])
        dist.all_reduce(rewards)
        return rewards.where(rewards.isfinite(), torch.nan).cpu().numpy()  # clipping would hide an overflow


def log_odds(logits: torch.Tensor, wanted: int) -> torch.Tensor:
    """Of one class against the rest. A single logit is that already."""
    others = torch.cat([logits[:, :wanted], logits[:, wanted + 1 :]], 1)
    return logits[:, wanted] - others.logsumexp(1) if others.shape[1] else logits[:, 0]
