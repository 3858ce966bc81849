"""The training loop. Evaluating, saving and stopping happen only between steps."""

import json
import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.dataset import Example, open_dataset
from workbench.data.tokenizer import load_tokenizer
from workbench.ds.plan import Plan
from workbench.ds.schedule import learning_rate
from workbench.errors import WorkbenchError
from workbench.runs import lines
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.worker import objective, probes
from workbench.worker.batches import Batch, collate, split
from workbench.worker.checkpoints import save_checkpoint
from workbench.worker.emulation import matrix_products
from workbench.worker.engine import Engine, Update
from workbench.worker.guard import SkipGuard
from workbench.worker.model import Pretrained

AUTO_EVALUATIONS = 5


def train(attempt: Attempt) -> None:
    trainer = Trainer(attempt)
    try:
        with matrix_products(trainer.plan):
            trainer.run()
    finally:
        trainer.engine.close()


class Trainer:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.rank = attempt, dist.get_rank()
        job = Job.read(attempt)
        project = Project(attempt.run.path.parent.parent, Settings.model_validate(job.settings))
        self.settings, self.plan, self.steps = project.settings, Plan(**job.plan), job.steps
        print(*job.notes, f"loading {self.settings.model}", sep="\n")
        self.dataset = open_dataset(job.data, project.cache)
        self.tokenizer = load_tokenizer(project, job.model)
        config = json.loads(attempt.run.deepspeed_json.read_bytes())
        self.model = Pretrained(job.model, self.plan.dtype, self.settings.train, config)
        self.engine = Engine(self.model.module, config)
        self.guard = SkipGuard(self.plan.dtype, self.settings.train.max_skipped_steps)

    def run(self) -> None:
        train = self.settings.train
        eval_every = (
            math.ceil(self.steps / AUTO_EVALUATIONS) if train.eval_every == "auto" else train.eval_every
        )
        self._append(self.attempt.parameters, probes.parameter_layout(self.engine))
        print(f"training for {self.steps} steps")
        if self._stop_requested():
            return
        for step in range(1, self.steps + 1):
            update = self._train_step(step)
            self.guard.observe(update, step, self.engine.can_lower_loss_scale)
            stopping = step < self.steps and self._stop_requested()
            if self.dataset.eval and self._due(step, eval_every) and not stopping:
                self._evaluate(step)
            if stopping or self._due(step, train.save_every):
                self._save(step)
            if stopping:
                print(f"step {step}: stopped on request")
                return
        self.guard.require_progress()
        weights = self.engine.whole_weights()
        if self.rank == 0:
            self.model.save(self.attempt.run.model, weights, self.tokenizer, self.dataset.stop_token_ids)
            print("finished: the model is in model/")
        dist.barrier()

    def _due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def _train_step(self, step: int) -> Update:
        started = time.perf_counter()
        train = self.settings.train
        torch.manual_seed(
            int(np.random.SeedSequence([self.settings.seed, step, self.rank]).generate_state(1)[0])
        )
        examples = [self.dataset.train[index] for index in self.dataset.batch(step)]
        lr, loss_scale = learning_rate(train, step, self.steps), self.engine.loss_scale
        loss_of = partial(objective.loss_sum, self.engine)
        update = self.engine.update(self._batches(examples), loss_of, objective.weight(examples), lr)
        if train.stats_every and (step == 1 or self._due(step, train.stats_every)):
            self._append(self.attempt.parameters, {"step": step, **probes.parameter_statistics(self.engine)})
        self._record(
            "step",
            step=step,
            loss=update.loss,
            lr=lr,
            grad_norm=update.grad_norm,
            tokens=sum(len(example.input_ids) for example in examples),
            seconds=time.perf_counter() - started,
            skipped=not update.applied,
            time=time.time(),
            **({} if loss_scale is None else {"loss_scale": loss_scale}),
        )
        if not update.applied:
            scale = "" if loss_scale is None else f" at loss scale {loss_scale:g}"
            print(f"step {step}: skipped, the gradient is not finite{scale}")
        return update

    def _batches(self, examples: Sequence[Example]) -> list[Batch]:
        return [collate(group, self.engine.device) for group in split(examples, self.plan, self.rank)]

    @torch.no_grad()
    def _evaluate(self, step: int) -> None:
        self.engine.module.eval()
        size = self.settings.train.batch_size
        sums, weights = {}, {}
        for source, held_out in self.dataset.eval.items():
            own, weights[source] = torch.zeros((), dtype=torch.float64, device=self.engine.device), 0
            for start in range(0, len(held_out), size):
                examples = [held_out[index] for index in range(start, min(start + size, len(held_out)))]
                weights[source] += objective.weight(examples)
                for batch in self._batches(examples):
                    own += objective.loss_sum(self.engine, batch)
            sums[source] = self.engine.sum_over_ranks(own)
        self.engine.module.train()
        loss = sum(sums.values()) / sum(weights.values())
        by_source = {source: sums[source] / weights[source] for source in sums if weights[source]}
        self._record(
            "eval", step=step, eval_loss=loss, **({"eval_loss_by_source": by_source} if len(sums) > 1 else {})
        )
        print(f"step {step}: evaluation loss {loss:.4f}")
        for source, value in by_source.items() if len(sums) > 1 else ():
            print(f"  {source}: {value:.4f}")

    def _save(self, step: int) -> None:
        if bad := sum(probes.parameter_statistics(self.engine)["nonfinite"]):
            raise WorkbenchError(
                f"{bad:,} weights are not finite after step {step}, so they were not saved",
                fix="Lower train.lr, or use a dtype with more range.",
            )
        save_checkpoint(self.engine, self.attempt.run, step)
        self._record("checkpoint", step=step)
        print(f"step {step}: saved checkpoints/{self.attempt.run.checkpoint(step).name}")

    def _stop_requested(self) -> bool:
        return self.engine.sum_over_ranks(self.rank == 0 and self.attempt.request("stop").exists()) > 0

    def _record(self, kind: str, **values: Any) -> None:
        self._append(self.attempt.records, {"kind": kind, **values})

    def _append(self, path: Path, record: dict[str, Any]) -> None:
        if self.rank == 0:
            lines.append(path, record)
