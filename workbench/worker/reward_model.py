"""A reward model, which scores the answers of PPO and GRPO."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.data.tokenizer import own_tokenizer
from workbench.nn.forward import log_odds
from workbench.nn.loading import is_causal
from workbench.nn.reward_text import as_text, encode, max_tokens_of
from workbench.worker.context import Context
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model


class RewardModel:
    def __init__(self, context: Context) -> None:
        self.context, name = context, context.job.extras["reward_model"]
        self.model = Model(context, name, "classifier", trained=False)
        self.tokenizer = own_tokenizer(context.project, name)
        self.most_tokens = max_tokens_of(context.project, name, self.tokenizer)

    def can_be_critic(self) -> bool:
        config = self.model.network.config
        return (
            is_causal(config)
            and config.num_labels == 1
            and self.most_tokens >= self.context.dataset.block_size
            and self.tokenizer.get_vocab() == self.context.tokenizer.get_vocab()
        )

    @torch.no_grad()
    def rewards(self, prompts: Sequence[Example], completions: Sequence[str], tally: Metrics) -> np.ndarray:
        """Called on every rank with all the answers."""
        gap = "" if self.context.settings.data.chat_template == "raw" else "\n\n"
        answered = [
            as_text(
                self.tokenizer, [*prompt.messages, {"role": "assistant", "content": text}], prompt.tools, gap
            )
            for prompt, text in zip(prompts, completions, strict=True)
        ]
        texts, were_cut = encode(self.tokenizer, answered, self.most_tokens)
        tally.add("reward_truncated", were_cut)
        rewards = torch.zeros(len(texts), dtype=torch.float64, device=self.model.engine.device)
        for chosen in self.model.split_micro_batches(texts):
            batch = self.model.collate(texts, chosen or [0])  # BART and T5 fail on a filler with no EOS
            logits = self.model.scores(batch)[: len(chosen)].double()
            rewards[chosen] = log_odds(logits, self.context.job.extras["reward_class"])
        dist.all_reduce(rewards)
        return rewards.where(rewards.isfinite(), torch.nan).cpu().numpy()  # clipping would hide an overflow
