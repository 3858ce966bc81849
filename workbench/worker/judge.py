"""A reward model. It is given text, in its own template and tokens, just as it was trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from workbench.data.dataset import IGNORED, Example
from workbench.data.tokenizer import model_limits, own_tokenizer
from workbench.worker.context import Context
from workbench.worker.forward import log_odds
from workbench.worker.loading import is_causal
from workbench.worker.model import Model
from workbench.worker.tally import Tally


def encode(
    tokenizer: Any, conversations: list[list[dict[str, Any]]], gap: str, most_tokens: int
) -> list[Any]:
    """`gap` joins the turns where the tokenizer has no template."""
    if tokenizer.chat_template:
        texts = tokenizer.apply_chat_template(conversations, tokenize=False)
    else:
        texts = [gap.join(message["content"] for message in messages) for messages in conversations]
    tokenizer.truncation_side = "left"  # the answer matters most
    writes_own_bos = bool(tokenizer.chat_template)
    return tokenizer(
        texts, add_special_tokens=not writes_own_bos, truncation=True, max_length=most_tokens
    ).encodings


class Judge:
    def __init__(self, context: Context) -> None:
        self.context, name = context, context.job.extras["reward_model"]
        self.model = Model(context, name, "classifier", trained=False)
        self.tokenizer = own_tokenizer(context.project, name)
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

    @torch.no_grad()
    def rewards(self, prompts: Sequence[Example], completions: Sequence[str], tally: Tally) -> np.ndarray:
        """Called on every rank with all the answers."""
        answered = zip(prompts, completions, strict=True)
        conversations = [
            [*prompt.messages, {"role": "assistant", "content": text}] for prompt, text in answered
        ]
        gap = "" if self.context.settings.data.chat_template == "raw" else "\n\n"
        encodings = encode(self.tokenizer, conversations, gap, self.most_tokens)
        tally.add("reward_truncated", [bool(encoding.overflowing) for encoding in encodings])
        texts = [Example(np.array(x.ids), np.full(len(x.ids), IGNORED), "", 0) for x in encodings]
        rewards = torch.zeros(len(texts), dtype=torch.float64, device=self.model.engine.device)
        for chosen in self.model.split(texts):
            batch = self.model.collate(texts, chosen or [0])  # BART and T5 fail on a filler with no EOS
            logits = self.model.scores(batch)[: len(chosen)].double()
            rewards[chosen] = log_odds(logits, self.context.job.extras["reward_class"])
        dist.all_reduce(rewards)
        return rewards.where(rewards.isfinite(), torch.nan).cpu().numpy()  # clipping would hide an overflow
