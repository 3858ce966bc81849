"""The reference loops, with TRL's own code computing each loss."""

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer

from tests.worker import post_reference

PAD = 257


def _trainer(plain, kind, config, row, **more):
    plain.tokenizer.pad_token_id = plain.model.config.pad_token_id = PAD
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    arguments = config(str(plain.project.root / "trl"), **common, **more.pop("settings", {}))
    rows = Dataset.from_list([row] * 8)
    return kind(plain.model, args=arguments, train_dataset=rows, processing_class=plain.tokenizer, **more)


def _padded(rows, value=0, side="right"):
    return pad_sequence([torch.as_tensor(row) for row in rows], True, value, side)


class Pairs(post_reference.Plain):
    def __init__(self, project):
        super().__init__(project, torch.float32)
        row = {"prompt": "a", "chosen": "b", "rejected": "c"}
        if self.settings.objective == "reward":
            self.trl = _trainer(self, RewardTrainer, RewardConfig, row)
        else:
            self.trl = _trainer(self, DPOTrainer, DPOConfig, row, ref_model=self.reference)

    def losses(self, step, pairs):
        sides = [*pairs, *(pair.rejected for pair in pairs)]
        ids = _padded([side.input_ids for side in sides], PAD)
        inputs = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
        if self.settings.objective == "dpo":
            inputs["completion_mask"] = _padded([side.labels != -100 for side in sides]).long()
        yield self.trl.compute_loss(self.model, inputs)


class Grpo(post_reference.Grpo):
    def __init__(self, project):
        super().__init__(project, torch.float32)
        own = self.own
        settings = {
            "beta": own.kl_coef,
            "temperature": own.temperature,
            "epsilon": own.clip_range,
            "epsilon_high": own.clip_range_high,
            "max_completion_length": own.max_new_tokens,
            "loss_type": "grpo" if own.loss == "gspo" else own.loss,
            "importance_sampling_level": "sequence" if own.loss == "gspo" else "token",
        }
        self.trl = _trainer(
            self, GRPOTrainer, GRPOConfig, {"prompt": "a"}, reward_funcs=lambda **_: [], settings=settings
        )
        self.trl.current_gradient_accumulation_steps = 1

    def loss(self, drawn, advantages, old, reference):
        prompts = _padded([ids[:start] for ids, start in drawn], -1, "left")
        answers = _padded([ids[start:] for ids, start in drawn], -1)
        mask = (answers >= 0).long()
        if self.own.mask_truncated:
            mask *= torch.tensor([[ids[-1] == post_reference.STOP] for ids, _ in drawn])
        inputs = {
            "prompt_ids": prompts.clamp(min=0),
            "prompt_mask": (prompts >= 0).long(),
            "completion_ids": answers.clamp(min=0),
            "completion_mask": mask,
            "advantages": advantages,
            "old_per_token_logps": _padded(old),
            "ref_per_token_logps": _padded(reference),
            "num_items_in_batch": mask.sum(),
        }
        return self.trl.compute_loss(self.model, inputs)


def train_with_trl(project):
    return (Grpo if project.settings.objective == "grpo" else Pairs)(project).train()
