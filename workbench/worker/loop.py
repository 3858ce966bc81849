"""The training loop. Evaluating, saving and stopping happen only between steps.

A step's examples, learning rate and randomness follow from its number: resuming loads only the engine.
"""

import time

import numpy as np
import torch
import torch.distributed as dist

from workbench.errors import WorkbenchError
from workbench.nn.allocator import keep_freed_memory
from workbench.nn.emulation import sums_in_fp32
from workbench.runs.layout import Attempt
from workbench.schedule import is_evaluated, learning_rate
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.context import Context
from workbench.worker.engine import Update
from workbench.worker.evaluation import evaluate
from workbench.worker.guard import SkipGuard
from workbench.worker.metrics import Metrics, means
from workbench.worker.objectives import OBJECTIVES
from workbench.worker.objectives.base import RewardError
from workbench.worker.postmortem import keep_for_replay
from workbench.worker.recorder import RunWriter
from workbench.worker.samples import FixedSamples
from workbench.worker.statistics import Statistics
from workbench.worker.steering import Steering


def train(attempt: Attempt) -> None:
    with RunWriter(attempt) as recorder:
        trainer = Trainer(attempt, recorder)
        if trainer.plan.device == "cpu":
            keep_freed_memory()
        with sums_in_fp32(trainer.plan):
            trainer.run()
        trainer.objective.close()


class Trainer:
    def __init__(self, attempt: Attempt, recorder: RunWriter) -> None:
        context = Context(attempt, recorder.progress)
        self.job, self.plan, self.dataset = context.job, context.plan, context.dataset
        self.recorder, self.settings, self.train = recorder, context.settings, context.settings.train
        print(*self.job.notes, f"loading {self.settings.model}", sep="\n")
        self.objective = OBJECTIVES[self.settings.objective](context)
        self.engine = self.objective.engine
        self.checkpoints = Checkpoints(self.objective)
        self.guard = SkipGuard(self.plan.dtype, self.train.max_skipped_steps, attempt.run.name)
        self.statistics = Statistics(self.engine, recorder, self.train.stats_every, self.job.steps)
        self.steering = Steering(attempt, recorder, self.train, self.job.steps, self.job.start_step)
        self.samples = FixedSamples(self.objective, recorder)
        self._saved = self._evaluated = 0

    def run(self) -> None:
        start, steps = self.job.start_step, self.job.steps
        needed = self.checkpoints.model_bytes + (self.checkpoints.bytes if start < steps else 0)
        self.checkpoints.require_space(needed, "finishing the run")
        if start:
            manifest = self.checkpoints.load(start)
            self.guard.applied, self._saved = manifest.updates, start
            self.statistics.record(start)
            owes_evaluation = manifest.eval_loss is None and is_evaluated(self.train, start, steps)
            if owes_evaluation and not self._evaluate(start):
                return self._stop(start)
        print(f"training from step {start + 1} to {steps}")
        done = start
        try:
            while done < steps:
                seconds = self._train_step(done + 1)
                done += 1
                if not self._between_steps(done, seconds):
                    return self._stop(done)
        except RewardError:
            self._save(done)
            raise
        self.guard.require_progress()
        self.recorder.progress(saving=True)
        self.objective.save_result()
        print("finished: the model is in model/")

    def _train_step(self, step: int) -> float:
        """Returns its seconds."""
        started, phases = time.perf_counter(), self.engine.phases
        phases.begin("data")
        seeds = np.random.SeedSequence([self.settings.seed, step, dist.get_rank()])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        indices = self.dataset.batch(step)
        examples = [self.dataset.train[index] for index in indices]
        lr = self.steering.rate(step, learning_rate(self.train, step, self.job.steps))
        loss_scale, searching_for_scale = self.engine.loss_scale, self.engine.can_lower_loss_scale
        tally = Metrics(self.engine.device, len(examples))
        self.statistics.before_step(step)

        phases.begin("rollout" if self.settings.rollouts else "forward")
        updates = [self.engine.update(work, lr) for work in self.objective.updates(step, examples, tally)]
        update = Update.of(updates)

        phases.begin("statistics")
        totals, row_losses = tally.reduce()
        self.recorder.rows(step, indices, examples, row_losses, tally.row_rewards)
        self.recorder.samples(step, "rollout", tally.samples)
        self.statistics.after_step(step, updates[-1])
        self.recorder.record(
            "step",
            step=step,
            loss=update.loss,
            lr=lr,
            grad_norm=update.grad_norm,
            tokens=tally.tokens,
            phases=phases.end(),
            seconds=(seconds := time.perf_counter() - started),
            skipped=not update.applied,
            loss_scale=loss_scale,
            time=time.time(),
            **means(totals),
        )
        if not update.applied:
            scale = "" if loss_scale is None else f" at loss scale {loss_scale:g}"
            print(f"step {step}: skipped, the gradient is not finite{scale}")
        try:
            self.guard.observe(update, step, searching_for_scale)
            if step == self.job.steps:
                self.guard.require_progress()
        except WorkbenchError:
            self.recorder.progress(saving=True)
            keep_for_replay(self.objective, step, examples, loss_scale)
            raise
        return seconds

    def _between_steps(self, step: int, seconds: float) -> bool:
        """What is due, and then what was asked for. False if the run is to stop."""
        steps, save_every = self.job.steps, self.train.save_every
        # Saving goes first: an evaluation can outlast a scheduler's patience, or fail.
        if step == steps or (save_every and step % save_every == 0):
            self._save(step)
        is_whole = not is_evaluated(self.train, step, steps) or self._evaluate(step)
        asked = self.steering.poll(step)
        if asked.save:
            self._save(step)
            self.steering.done("save", step)
        if asked.eval and self._evaluate(step):
            self.steering.done("eval", step)
        if not asked.stop:
            self.samples.draw_if_due(step, seconds)
        return is_whole and (step == steps or not asked.stop)

    def _evaluate(self, step: int) -> bool:
        """False if a request to stop cut it short; the resumed run then does it."""
        if not self.dataset.eval or self._evaluated == step:
            return True
        result = evaluate(self.objective, self.steering.is_stopping)
        if result is None:
            return False
        self.recorder.record("eval", step=step, **result)
        print(f"step {step}: evaluation loss {result['eval_loss']:.4f}")
        for source, value in result.get("eval_loss_by_source", {}).items():
            print(f"  {source}: {value:.4f}")
        self.checkpoints.note_evaluation(step, result["eval_loss"])
        self._evaluated = step
        return True

    def _save(self, step: int) -> None:
        if self._saved == step:
            return
        self.recorder.progress(saving=True)
        if bad := self.statistics.nonfinite():
            raise WorkbenchError(
                f"{bad:,} weights are not finite after step {step}, so they were not saved",
                fix="Lower train.lr, or use a dtype with more range.",
            )
        self.recorder.flush()
        self.checkpoints.save(step, self.guard.applied)
        self.recorder.record("checkpoint", step=step)
        print(f"step {step}: saved checkpoints/step-{step}")
        self._saved = step

    def _stop(self, step: int) -> None:
        self._save(step)
        self.steering.done("save", step)
        self.steering.done("stop", step)
