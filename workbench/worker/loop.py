"""The training loop, which is the same for every objective.

A step's examples, learning rate and random numbers follow from its number. A resume therefore has no data
loader or generator to restore: it loads the engine's state and the objective's, and goes on with the next
number. Evaluating, saving and stopping happen only between steps.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist

from workbench.config.schema import Settings
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.nn.allocator import keep_freed_memory
from workbench.nn.cpu_bf16 import quick_kernels
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.failed_step import FailedStep, step_seed
from workbench.runs.evaluations import BASELINE_STEP
from workbench.runs.job import Job
from workbench.runs.layout import Attempt
from workbench.schedule import is_evaluated, is_saved, learning_rate
from workbench.worker.best import BestModel
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.context import Context
from workbench.worker.determinism import deterministic_kernels
from workbench.worker.engine import Update
from workbench.worker.evaluation import Evaluator
from workbench.worker.guard import SkipGuard, keep_for_replay
from workbench.worker.metrics import Metrics, means
from workbench.worker.objectives.base import RewardError, objective_for
from workbench.worker.run_writer import RunWriter
from workbench.worker.samples import FixedSamples
from workbench.worker.self_check import check_run, takes_quick_kernels
from workbench.worker.statistics import Statistics
from workbench.worker.steering import Steering


def train(attempt: Attempt) -> None:
    """Run this rank's part of one attempt, until the run finishes or is asked to stop."""
    settings = Settings.model_validate(Job.read(attempt).settings)
    with RunWriter(attempt) as writer, deterministic_kernels(settings.train.deterministic):
        trainer = Trainer(attempt, writer)
        plan = trainer.plan
        if plan.device == "cpu":
            keep_freed_memory()
        is_native_bf16 = plan.device == "cpu" and plan.dtype == "bf16" and not plan.emulated
        is_quick = is_native_bf16 and takes_quick_kernels(attempt, trainer.job)
        with sums_in_fp32(plan), quick_kernels() if is_quick else nullcontext():
            trainer.run()
        trainer.objective.close()


class Trainer:
    """Loads a run's models and steps them. What it prints goes to this rank's log."""

    def __init__(self, attempt: Attempt, writer: RunWriter) -> None:
        context = Context(attempt, writer.progress)
        self.writer = writer
        self.job = context.job
        self.plan = context.plan
        self.dataset = context.dataset
        self.settings = context.settings
        self.train = context.settings.train
        print(*self.job.notes, f"loading {self.settings.model}", sep="\n")
        self.objective = objective_for(context)
        self.engine = self.objective.engine
        self.checkpoints = Checkpoints(self.objective)
        self.best = BestModel(self.objective, self.checkpoints)
        self.guard = SkipGuard(self.plan.dtype, self.train.max_skipped_steps, attempt.run.name)
        self.statistics = Statistics(self.engine, writer, self.train.stats_every, self.job.steps)
        self.steering = Steering(attempt, writer, self.train, self.job.steps, self.job.start_step)
        self.evaluator = Evaluator(self.objective, self.steering.is_stopping)
        self.samples = FixedSamples(self.objective, writer)
        self._last_saved = 0

    def run(self) -> None:
        """Train from the job's start step to the end, and save the model. Return early if asked to stop."""
        done, steps = self.job.start_step, self.job.steps
        self.checkpoints.prune()  # a killed attempt may have kept the weights of steps that this one repeats
        self.checkpoints.require_space(self._bytes_to_finish(), "finishing the run")
        check_run(self.objective, self.writer.attempt)
        try:
            goes_on = self._resume(done) if done else self._evaluate(BASELINE_STEP)
            if not goes_on:
                return self._stop(done)
            print(f"training from step {done + 1} to {steps}")
            while not self._is_last(done):
                seconds = self._train_step(done + 1)
                done += 1
                if not self._between_steps(done, seconds):
                    return self._stop(done)
        except RewardError:
            self._save(done)
            raise
        self.guard.require_progress()
        if done < steps:
            print(f"step {done}: no new best in {self.settings.eval.patience} evaluations (eval.patience)")
        self.writer.progress(saving=True)
        self.objective.save_result()
        print("finished: the model is in model/")

    def _bytes_to_finish(self) -> int:
        """Estimate the least disk space that the rest of the run needs."""
        steps = self.job.steps
        left = range(self.job.start_step + 1, steps + 1)
        needed = self.checkpoints.model_bytes
        if left:
            needed += self.checkpoints.checkpoint_bytes
        unsaved = (step for step in left if not is_saved(self.train, step, steps))
        if self.dataset.eval and any(is_evaluated(self.train, step, steps) for step in unsaved):
            needed += self.checkpoints.model_bytes  # for a best step that has no checkpoint
        return needed

    def _is_last(self, step: int) -> bool:
        """Whether the run finishes after this step, as planned or for want of a new best."""
        # Until fp16 has found its loss scale nothing can improve, and there is no model to finish with.
        return step >= self.job.steps or (self.guard.applied > 0 and self.best.is_out_of_patience(step))

    def _resume(self, step: int) -> bool:
        """Load the checkpoint of `step`, and evaluate it if that was due. Return False to stop there."""
        manifest = self.checkpoints.load(step)
        self.guard.applied = manifest.updates
        self._last_saved = step
        self.statistics.record(step)
        if manifest.eval_loss is None and step in self.best.evaluations:  # a kill came between the two writes
            self.checkpoints.note_evaluation(step, self.best.evaluations[step]["eval_loss"])
        if self._is_evaluated(step) and not self._evaluate(step):
            return False
        return self._is_last(step) or not self._is_stop_step(step)

    def _train_step(self, step: int) -> float:
        """Take one step and record it. Return how many seconds it took."""
        started = time.perf_counter()
        phases = self.engine.phases
        phases.begin("data")
        torch.manual_seed(step_seed(self.settings.seed, step, dist.get_rank()))
        indices = self.dataset.batch(step)
        examples = [self.dataset.train[index] for index in indices]
        lr = self.steering.learning_rate(step, learning_rate(self.train, step, self.job.steps))
        # Both are read before the step, since an overflow changes them.
        loss_scale = self.engine.loss_scale
        searching_for_scale = self.engine.can_lower_loss_scale
        metrics = Metrics(self.engine.device, len(examples))
        self.statistics.before_step(step)

        phases.begin("rollout" if self.settings.spec.samples else "forward")
        updates = [self.engine.update(batch, lr) for batch in self.objective.updates(step, examples, metrics)]
        update = Update.of(updates)

        phases.begin("statistics")
        totals, row_losses = metrics.reduce()
        self.writer.rows(step, indices, examples, row_losses, metrics.row_rewards)
        self.writer.samples(step, "rollout", metrics.samples)
        self.statistics.after_step(step, updates[-1])
        phase_seconds = phases.end()
        seconds = time.perf_counter() - started
        self.writer.record(
            "step",
            step=step,
            loss=update.loss,
            lr=lr,
            grad_norm=update.grad_norm,
            tokens=metrics.tokens,
            phases=phase_seconds,
            seconds=seconds,
            skipped=not update.applied,
            loss_scale=loss_scale,
            time=time.time(),
            **means(totals),
        )
        self._check_update(step, update, examples, loss_scale, searching_for_scale)
        return seconds

    def _check_update(
        self,
        step: int,
        update: Update,
        examples: Sequence[Example],
        loss_scale: float | None,
        searching_for_scale: bool,
    ) -> None:
        """Fail the run if too many steps were skipped, and keep this one for `wb doctor` to replay."""
        if not update.applied:
            scale = "" if loss_scale is None else f" at loss scale {loss_scale:g}"
            print(f"step {step}: skipped, the gradient is not finite{scale}")
        try:
            self.guard.observe(update, step, searching_for_scale)
            if step == self.job.steps:
                self.guard.require_progress()
        except WorkbenchError:
            self.writer.progress(saving=True)
            keep_for_replay(self.objective, FailedStep(step, self.settings.seed, loss_scale, list(examples)))
            raise

    def _between_steps(self, step: int, seconds: float) -> bool:
        """Save, evaluate and sample as scheduled and as requested. Return False if the run is to stop."""
        # Saving goes first, since an evaluation can fail or outlast a Slurm job.
        if is_saved(self.train, step, self.job.steps) or self._is_stop_step(step):
            self._save(step)
        was_interrupted = self._is_evaluated(step) and not self._evaluate(step)
        is_last = self._is_last(step)
        if is_last:  # a run that ends early has a last checkpoint too, from which it can be forked
            self._save(step)
        requested = self.steering.poll(step)
        if requested.save:
            self._save(step)
            self.steering.done("save", step)
        if requested.eval and self._evaluate(step):
            self.steering.done("eval", step)
        if not requested.stop:
            self.samples.sample_if_due(step, seconds, is_last)
        if was_interrupted:
            return False
        # After the last step, finishing is as quick as stopping.
        return is_last or not (requested.stop or self._is_stop_step(step))

    def _is_stop_step(self, step: int) -> bool:
        """Whether the job asks the attempt to go no further, though the run has more steps."""
        return self.job.stop_step is not None and self.job.stop_step <= step < self.job.steps

    def _is_evaluated(self, step: int) -> bool:
        return is_evaluated(self.train, step, self.job.steps) or self._is_stop_step(step)

    def _evaluate(self, step: int) -> bool:
        """Evaluate once for this step. Return False if a request to stop cut it short; a resume redoes it."""
        if not self.dataset.eval or step in self.best.evaluations:
            return True
        result = self.evaluator.evaluate()
        if result is None:
            return False
        values = result.values
        # The record comes after all that it stands for, and is on disk before the last best is deleted. So
        # after a kill at any moment, the step that the records name as the best has its weights.
        self.writer.held_out_rows(step, result.rows)
        if self.best.needs_keeping(step, values) and not self.statistics.count_nonfinite():
            self.writer.progress(saving=True)
            self.best.keep(step)
            print(f"step {step}: the best so far, kept in weights/step-{step}")
        self.writer.record("baseline" if step == BASELINE_STEP else "eval", step=step, **values)
        self.writer.flush()
        self.best.evaluations[step] = values
        print(f"step {step}: evaluation loss {values['eval_loss']:.4f}")
        for source, value in values.get("eval_loss_by_source", {}).items():
            print(f"  {source}: {value:.4f}")
        self.checkpoints.note_evaluation(step, values["eval_loss"])
        self.checkpoints.prune()
        return True

    def _save(self, step: int) -> None:
        """Save a checkpoint, once for this step. Non-finite weights must not push out a good checkpoint."""
        if self._last_saved == step:
            return
        self.writer.progress(saving=True)
        if nonfinite := self.statistics.count_nonfinite():
            raise WorkbenchError(
                f"{nonfinite:,} weights are not finite after step {step}, so they were not saved",
                fix="Lower train.lr, or use a dtype with more range.",
            )
        self.writer.flush()
        self.checkpoints.save(step, self.guard.applied, self.best.evaluations.get(step, {}).get("eval_loss"))
        self.writer.record("checkpoint", step=step)
        print(f"step {step}: saved checkpoints/step-{step}")
        self._last_saved = step

    def _stop(self, step: int) -> None:
        self._save(step)
        self.steering.done("save", step)
        if self.steering.is_stopping():  # nobody asked for the stop at the job's own stop step
            self.steering.done("stop", step)
