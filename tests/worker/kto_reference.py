"""KTO in plain PyTorch, one sequence at a time in float64, and the same loop with TRL computing the loss."""

import torch

from tests.worker.post_reference import Plain, answer_start, log_probs


def parts(example):
    start = answer_start(example)
    completion = example.labels[example.labels != -100]
    return example.input_ids[:start].tolist(), completion.tolist()


class Kto(Plain):
    def log_ratio(self, prompt, completion):
        ids = (prompt + completion)[: self.dataset.block_size]
        return (log_probs(self.model, ids, len(prompt)) - log_probs(self.reference, ids, len(prompt))).sum()

    def losses(self, step, examples):
        own = self.settings.kto
        prompts, completions = zip(*map(parts, examples), strict=True)
        shifted = completions[-1:] + completions[:-1]
        with torch.no_grad():
            kl = max(sum(map(self.log_ratio, prompts, shifted)).item() / len(examples), 0)
        terms, rewards = [], {"good_reward": [], "bad_reward": []}
        for example, ratio in zip(examples, map(self.log_ratio, prompts, completions), strict=True):
            if example.is_good:
                terms.append(own.desirable_weight * (1 - torch.sigmoid(own.beta * (ratio - kl))))
            else:
                terms.append(own.undesirable_weight * (1 - torch.sigmoid(own.beta * (kl - ratio))))
            rewards["good_reward" if example.is_good else "bad_reward"].append(own.beta * ratio.item())
        self.seen[-1] |= {name: sum(each) / len(each) for name, each in rewards.items() if each} | {"kl": kl}
        yield torch.stack(terms).mean()


class TrlKto(Plain):
    def __init__(self, project):
        from trl import KTOConfig, KTOTrainer

        from tests.worker.post_trl import _trainer

        super().__init__(project, torch.float32)
        settings = self.settings.kto.model_dump() | {"max_length": self.dataset.block_size}
        row = {"prompt": "a", "completion": "b", "label": True}
        self.trl = _trainer(self, KTOTrainer, KTOConfig, row, ref_model=self.reference, settings=settings)

    def losses(self, step, examples):
        rows = [
            {
                "prompt_ids": parts(example)[0],
                "completion_ids": parts(example)[1],
                "KL_completion_ids": parts(examples[index - 1])[1],
                "label": example.is_good,
            }
            for index, example in enumerate(examples)
        ]
        yield self.trl.compute_loss(self.model, self.trl.data_collator(rows))
