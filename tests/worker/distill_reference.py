"""Distillation in plain PyTorch, on whole logits in float64, and with TRL computing the loss."""

from types import SimpleNamespace

import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM

from tests.worker.post_reference import Drawing, Plain, answer_start
from workbench.models.locate import locate_model


def divergence(student_logits, teacher_logits, beta):
    student, teacher = Categorical(logits=student_logits), Categorical(logits=teacher_logits)
    if beta in (0, 1):
        return kl_divergence(student, teacher) if beta else kl_divergence(teacher, student)
    mixture = Categorical(beta * teacher.probs + (1 - beta) * student.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


class Distill(Drawing):
    def __init__(self, project, dtype=torch.float64):
        Plain.__init__(self, project, dtype)
        self.own = SimpleNamespace(**self.settings.distill.model_dump(), kl_coef=0)
        self.beta = int(self.own.on_policy) if self.own.beta is None else self.own.beta
        self.teacher = AutoModelForCausalLM.from_pretrained(
            locate_model(project, "distill.teacher"), dtype=dtype
        )

    def score(self, prompt, text):
        return 0

    def losses(self, step, examples):
        if self.own.on_policy:
            sequences = self.draw(step, examples)[0]
            self.seen[-1] = {name: self.seen[-1][name] for name in ("length", "finished")}
        else:
            sequences = [(example.input_ids.tolist(), answer_start(example)) for example in examples]
        yield self.loss(sequences)

    def loss(self, sequences):
        def logits(model):
            rows = [model(torch.tensor([ids])).logits[0, start - 1 : -1] for ids, start in sequences]
            return torch.cat(rows).double() / self.own.temperature

        return divergence(logits(self.model), logits(self.teacher).detach(), self.beta).mean()


class TrlDistill(Distill):
    def __init__(self, project):
        from trl import DistillationConfig, DistillationTrainer

        from tests.worker.post_trl import _trainer

        super().__init__(project, torch.float32)
        settings = {"beta": self.beta, "temperature": self.own.temperature}
        more = {"teacher_model": self.teacher, "settings": settings}
        self.trl = _trainer(self, DistillationTrainer, DistillationConfig, {"prompt": "a"}, **more)

    def loss(self, sequences):
        # One at a time, since TRL's left padding would move the positions that a GPT-2 teacher reads.
        count = sum(len(ids) - start for ids, start in sequences)
        total = 0
        for ids, start in sequences:
            inputs = {
                "prompt_ids": torch.tensor([ids[:start]]),
                "completion_ids": torch.tensor([ids[start:]]),
            }
            inputs |= {name.replace("ids", "mask"): torch.ones_like(each) for name, each in inputs.items()}
            total += self.trl.compute_loss(self.model, inputs, num_items_in_batch=count)
        return total
