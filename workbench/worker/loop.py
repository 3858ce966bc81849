"""The training loop. Evaluating, saving and stopping happen only between steps.

A step's examples, learning rate and randomness follow from its number: resuming loads only the engine.
"""

import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.dataset import Example, open_dataset
from workbench.data.tokenizer import load_tokenizer
from workbench.ds.plan import Plan
from workbench.ds.schedule import is_evaluated, learning_rate
from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.worker import objective, probes
from workbench.worker.batches import Batch, collate, split
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.emulation import sums_in_fp32
from workbench.worker.engine import Engine
from workbench.worker.evaluation import evaluate
from workbench.worker.guard import SkipGuard
from workbench.worker.model import Pretrained
from workbench.worker.recorder import Recorder


def train(attempt: Attempt) -> None:
    trainer = Trainer(attempt)
    with sums_in_fp32(trainer.plan):
        trainer.run()
    trainer.engine.close()


class Trainer:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.rank = attempt, dist.get_rank()
        self.job = job = Job.read(attempt)
        project = Project(Path(job.project), Settings.model_validate(job.settings))
        self.seed, self.train, self.plan = project.settings.seed, project.settings.train, Plan(**job.plan)
        print(*job.notes, f"loading {project.settings.model}", sep="\n")
        self.dataset = open_dataset(job.data, project.cache)
        self.tokenizer = load_tokenizer(project, job.model)
        config = json.loads(attempt.run.deepspeed_json.read_bytes())
        self.model = Pretrained(job.model, self.plan.dtype, self.train, config)
        self.engine = Engine(self.model.module, config)
        self.checkpoints = Checkpoints(self.engine, attempt.run, self.plan, self.train.keep_checkpoints)
        self.guard = SkipGuard(self.plan.dtype, self.train.max_skipped_steps)
        self.recorder = Recorder(attempt)

    def run(self) -> None:
        start, steps = self.job.start_step, self.job.steps
        needed = self.checkpoints.model_bytes + (self.checkpoints.bytes if start < steps else 0)
        self.checkpoints.require_space(needed, "finishing the run")
        self.recorder.parameters(probes.parameter_layout(self.engine))
        if start:
            manifest = self.checkpoints.load(start)
            self.guard.applied = manifest.updates
            self._record_parameters(start)
            if manifest.eval_loss is None and not self._evaluate_if_due(start):
                return
        print(f"training from step {start + 1} to {steps}")
        for step in range(start + 1, steps + 1):
            self._train_step(step)
            # Saving goes first: an evaluation can outlast a scheduler's patience, or fail.
            if is_saved := self._due(step, self.train.save_every):
                self._save(step)
            if not self._evaluate_if_due(step) or (step < steps and self._stop_requested()):
                if not is_saved:
                    self._save(step)
                print(f"step {step}: stopped on request")
                return
        self.guard.require_progress()
        self.recorder.progress(saving=True)
        weights = self.engine.whole_weights()
        if self.rank == 0 and not self.attempt.run.model.exists():
            self.model.save(self.attempt.run.model, weights, self.tokenizer, self.dataset.stop_token_ids)
        dist.barrier()
        print("finished: the model is in model/")

    def _due(self, step: int, every: int) -> bool:
        return step == self.job.steps or (every > 0 and step % every == 0)

    def _train_step(self, step: int) -> None:
        started = time.perf_counter()
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.rank]).generate_state(1)[0]))
        examples = [self.dataset.train[index] for index in self.dataset.batch(step)]
        lr, loss_scale = learning_rate(self.train, step, self.job.steps), self.engine.loss_scale
        searching_for_scale = self.engine.can_lower_loss_scale
        loss_of = partial(objective.loss_sum, self.engine)
        update = self.engine.update(self._batches(examples), loss_of, objective.weight(examples), lr)
        if step == 1 or self._due(step, self.train.stats_every):
            self._record_parameters(step)
        self.recorder.record(
            "step",
            step=step,
            loss=update.loss,
            lr=lr,
            grad_norm=update.grad_norm,
            tokens=sum(len(example.input_ids) for example in examples),
            seconds=time.perf_counter() - started,
            skipped=not update.applied,
            loss_scale=loss_scale,
            time=time.time(),
        )
        if not update.applied:
            scale = "" if loss_scale is None else f" at loss scale {loss_scale:g}"
            print(f"step {step}: skipped, the gradient is not finite{scale}")
        self.guard.observe(update, step, searching_for_scale)

    def _batches(self, examples: Sequence[Example]) -> list[Batch]:
        self.recorder.progress()
        return [collate(group, self.engine.device) for group in split(examples, self.plan, self.rank)]

    def _record_parameters(self, step: int) -> None:
        if self.train.stats_every:
            self.recorder.parameters({"step": step, **probes.parameter_statistics(self.engine)})

    def _evaluate_if_due(self, step: int) -> bool:
        """False if a request to stop cut it short; the resumed run then does it."""
        if not self.dataset.eval or not is_evaluated(self.train, step, self.job.steps):
            return True
        size = self.train.batch_size
        result = evaluate(self.engine, self.dataset.eval, self._batches, size, self._stop_requested)
        if result is None:
            return False
        loss, by_source = result[0], result[1] if len(result[1]) > 1 else {}
        self.recorder.record("eval", step=step, eval_loss=loss, eval_loss_by_source=by_source or None)
        print(f"step {step}: evaluation loss {loss:.4f}")
        for source, value in by_source.items():
            print(f"  {source}: {value:.4f}")
        self.checkpoints.note_evaluation(step, loss)
        return True

    def _save(self, step: int) -> None:
        self.recorder.progress(saving=True)
        if bad := sum(probes.parameter_statistics(self.engine)["nonfinite"]):
            raise WorkbenchError(
                f"{bad:,} weights are not finite after step {step}, so they were not saved",
                fix="Lower train.lr, or use a dtype with more range.",
            )
        self.recorder.flush()
        self.checkpoints.save(step, self.guard.applied)
        self.recorder.record("checkpoint", step=step)
        print(f"step {step}: saved checkpoints/{self.attempt.run.checkpoint(step).name}")

    def _stop_requested(self) -> bool:
        return self.engine.sum_over_ranks(self.rank == 0 and self.attempt.request("stop").exists()) > 0
