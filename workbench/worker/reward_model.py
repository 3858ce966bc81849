"""A frozen classifier that scores sampled completions."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.data.tokenizer import own_tokenizer
from workbench.nn.forward import log_odds
from workbench.nn.loading import is_causal
from workbench.nn.reward_text import as_text, encode, max_tokens_of, with_reply
from workbench.objectives import REWARD_MODEL
from workbench.worker.context import Context
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model


class RewardModel:
    """The model that the `reward_model` setting names. It reads text, so its tokenizer may be any."""

    def __init__(self, context: Context) -> None:
        name = context.job.model_of(REWARD_MODEL)
        assert name, "only a run whose settings name a reward model builds one"
        self.context = context
        self.model = Model(context, name, "classifier", trained=False)
        self.tokenizer = own_tokenizer(context.project, name)
        self.max_tokens = max_tokens_of(context.project, name, self.tokenizer)

    def can_be_critic(self) -> bool:
        """Whether it can give one value at every position of the policy's own token sequences."""
        config = self.model.network.config
        return (
            is_causal(config)
            and hasattr(self.model.network, "score")
            and config.num_labels == 1
            and self.max_tokens >= self.context.dataset.block_size
            and self.tokenizer.get_vocab() == self.context.tokenizer.get_vocab()
        )

    @torch.no_grad()
    def rewards(self, prompts: Sequence[Example], completions: Sequence[str], metrics: Metrics) -> np.ndarray:
        """Score each completion of its prompt: the log-odds of the rewarded class.

        Call it on every rank with the completions of all ranks. They share the work, and all get the result.
        """
        separator = "" if self.context.settings.data.chat_template == "raw" else "\n\n"
        texts = []
        for prompt, completion in zip(prompts, completions, strict=True):
            messages = with_reply(prompt.messages, completion)
            texts.append(as_text(self.tokenizer, messages, prompt.tools, separator, prompt.template_kwargs))
        examples, were_truncated = encode(self.tokenizer, texts, self.max_tokens)
        metrics.add("reward_truncated", were_truncated)
        rewards = torch.zeros(len(examples), dtype=torch.float64, device=self.model.engine.device)
        for indices in self.model.split_micro_batches(examples):
            # An idle rank runs a real text and drops the result. BART and T5 fail on a filler with no EOS.
            batch = self.model.collate(examples, indices or [0])
            logits = self.model.scores(batch)[: len(indices)].double()
            rewards[indices] = log_odds(logits, self.context.job.extras["reward_class"])
        dist.all_reduce(rewards)
        # An infinity would be clipped to an ordinary reward, whereas NaN makes the engine skip the step.
        return rewards.where(rewards.isfinite(), torch.nan).cpu().numpy()
