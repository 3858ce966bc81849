"""The training loop. Evaluating, saving and stopping happen only between steps.

A step's examples, learning rate and randomness follow from its number: resuming loads only the engine.
"""

import time
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.ds.schedule import is_evaluated, learning_rate
from workbench.errors import WorkbenchError
from workbench.runs.layout import Attempt
from workbench.worker import probes
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.context import Context
from workbench.worker.emulation import sums_in_fp32
from workbench.worker.engine import Update
from workbench.worker.evaluation import evaluate
from workbench.worker.guard import SkipGuard
from workbench.worker.objectives import OBJECTIVES
from workbench.worker.postmortem import keep_for_replay
from workbench.worker.recorder import Recorder
from workbench.worker.tally import Tally, means


def train(attempt: Attempt) -> None:
    trainer = Trainer(attempt)
    with sums_in_fp32(trainer.plan):
        trainer.run()
    trainer.objective.close()


class Trainer:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.rank = attempt, dist.get_rank()
        self.recorder = Recorder(attempt)
        context = Context(attempt, self.recorder.progress)
        self.job, self.plan, self.dataset = context.job, context.plan, context.dataset
        self.seed, self.train = context.settings.seed, context.settings.train
        print(*self.job.notes, f"loading {context.settings.model}", sep="\n")
        self.objective = OBJECTIVES[context.settings.objective](context)
        self.engine = self.objective.engine
        self.checkpoints = Checkpoints(self.objective)
        self.guard = SkipGuard(self.plan.dtype, self.train.max_skipped_steps, attempt.run.name)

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
        self.objective.save_result()
        print("finished: the model is in model/")

    def _due(self, step: int, every: int) -> bool:
        return step == self.job.steps or (every > 0 and step % every == 0)

    def _train_step(self, step: int) -> None:
        started = time.perf_counter()
        torch.manual_seed(int(np.random.SeedSequence([self.seed, step, self.rank]).generate_state(1)[0]))
        examples = [self.dataset.train[index] for index in self.dataset.batch(step)]
        lr, loss_scale = learning_rate(self.train, step, self.job.steps), self.engine.loss_scale
        searching_for_scale = self.engine.can_lower_loss_scale
        tally = Tally(self.engine.device, len(examples))
        updates = [self.engine.update(work, lr) for work in self.objective.updates(step, examples, tally)]
        update = Update(
            sum(update.loss for update in updates) / len(updates),
            max(update.grad_norm for update in updates),
            all(update.applied for update in updates),
        )
        totals, row_losses = tally.reduce()
        self.recorder.rows(step, self.dataset.batch(step), examples, row_losses, tally.row_rewards)
        self.recorder.samples(step, "rollout", tally.samples)
        if step == 1 or self._due(step, self.train.stats_every):
            self._record_parameters(step)
        self.recorder.record(
            "step",
            step=step,
            loss=update.loss,
            lr=lr,
            grad_norm=update.grad_norm,
            tokens=tally.tokens,
            seconds=time.perf_counter() - started,
            skipped=not update.applied,
            loss_scale=loss_scale,
            time=time.time(),
            **means(totals),
        )
        if not update.applied:
            scale = "" if loss_scale is None else f" at loss scale {loss_scale:g}"
            print(f"step {step}: skipped, the gradient is not finite{scale}")
        self._guard(update, step, searching_for_scale, examples, loss_scale)

    def _guard(
        self, update: Update, step: int, searching: bool, examples: Sequence[Example], scale: float | None
    ) -> None:
        try:
            self.guard.observe(update, step, searching)
            if step == self.job.steps:
                self.guard.require_progress()
        except WorkbenchError:
            self.recorder.progress(saving=True)
            keep_for_replay(self.objective, step, examples, scale)
            raise

    def _record_parameters(self, step: int) -> None:
        if self.train.stats_every:
            self.recorder.parameters({"step": step, **probes.parameter_statistics(self.engine)})

    def _evaluate_if_due(self, step: int) -> bool:
        """False if a request to stop cut it short; the resumed run then does it."""
        if not self.dataset.eval or not is_evaluated(self.train, step, self.job.steps):
            return True
        result = evaluate(self.objective, self._stop_requested)
        if result is None:
            return False
        loss, by_source = result["eval_loss"], result.get("eval_loss_by_source", {})
        self.recorder.record("eval", step=step, **result)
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
