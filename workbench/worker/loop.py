"""The training loop, which is the same for every objective.

A step's examples, learning rate and random numbers follow from its number. A resume therefore has no data
loader or generator to restore: it loads the engine's state and the objective's, and goes on with the next
number. Evaluating, saving and stopping happen only between steps.
"""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.nn.allocator import keep_freed_memory
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.failed_step import FailedStep, step_seed
from workbench.runs.layout import Attempt
from workbench.schedule import is_evaluated, learning_rate
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.context import Context
from workbench.worker.engine import Update
from workbench.worker.evaluation import evaluate
from workbench.worker.guard import SkipGuard, keep_for_replay
from workbench.worker.metrics import Metrics, means
from workbench.worker.objectives.base import RewardError, objective_for
from workbench.worker.run_writer import RunWriter
from workbench.worker.samples import FixedSamples
from workbench.worker.self_check import check_run
from workbench.worker.statistics import Statistics
from workbench.worker.steering import Steering


def train(attempt: Attempt) -> None:
    """Run this rank's part of one attempt, until the run finishes or is asked to stop."""
    with RunWriter(attempt) as writer:
        trainer = Trainer(attempt, writer)
        if trainer.plan.device == "cpu":
            keep_freed_memory()
        with sums_in_fp32(trainer.plan):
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
        self.guard = SkipGuard(self.plan.dtype, self.train.max_skipped_steps, attempt.run.name)
        self.statistics = Statistics(self.engine, writer, self.train.stats_every, self.job.steps)
        self.steering = Steering(attempt, writer, self.train, self.job.steps, self.job.start_step)
        self.samples = FixedSamples(self.objective, writer)
        self._last_saved = 0
        self._last_evaluated = 0

    def run(self) -> None:
        """Train from the job's start step to its last, and save the model. Return early if asked to stop."""
        done, steps = self.job.start_step, self.job.steps
        needed_bytes = self.checkpoints.model_bytes
        if done < steps:
            needed_bytes += self.checkpoints.checkpoint_bytes
        self.checkpoints.require_space(needed_bytes, "finishing the run")
        check_run(self.objective, self.writer.attempt)
        if done and (not self._resume(done) or self._is_stop_step(done)):
            return self._stop(done)
        print(f"training from step {done + 1} to {steps}")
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
        self.writer.progress(saving=True)
        self.objective.save_result()
        print("finished: the model is in model/")

    def _resume(self, step: int) -> bool:
        """Load the checkpoint of `step`, and evaluate it if that was due. Return False if asked to stop."""
        manifest = self.checkpoints.load(step)
        self.guard.applied = manifest.updates
        self._last_saved = step
        self.statistics.record(step)
        if manifest.eval_loss is None and self._is_evaluated(step):
            return self._evaluate(step)
        return True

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
        steps, save_every = self.job.steps, self.train.save_every
        # Saving goes first, since an evaluation can fail or outlast a Slurm job.
        if step == steps or self._is_stop_step(step) or (save_every and step % save_every == 0):
            self._save(step)
        was_interrupted = self._is_evaluated(step) and not self._evaluate(step)
        requested = self.steering.poll(step)
        if requested.save:
            self._save(step)
            self.steering.done("save", step)
        if requested.eval and self._evaluate(step):
            self.steering.done("eval", step)
        if not requested.stop:
            self.samples.sample_if_due(step, seconds)
        if was_interrupted:
            return False
        # After the last step, finishing is as quick as stopping.
        return step == steps or not (requested.stop or self._is_stop_step(step))

    def _is_stop_step(self, step: int) -> bool:
        """Whether the job asks the attempt to go no further, though the run has more steps."""
        return self.job.stop_step is not None and self.job.stop_step <= step < self.job.steps

    def _is_evaluated(self, step: int) -> bool:
        return is_evaluated(self.train, step, self.job.steps) or self._is_stop_step(step)

    def _evaluate(self, step: int) -> bool:
        """Evaluate once for this step. Return False if a request to stop cut it short; a resume redoes it."""
        if not self.dataset.eval or self._last_evaluated == step:
            return True
        result = evaluate(self.objective, self.steering.is_stopping)
        if result is None:
            return False
        self.writer.record("eval", step=step, **result)
        print(f"step {step}: evaluation loss {result['eval_loss']:.4f}")
        for source, value in result.get("eval_loss_by_source", {}).items():
            print(f"  {source}: {value:.4f}")
        self.checkpoints.note_evaluation(step, result["eval_loss"])
        self._last_evaluated = step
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
        self.checkpoints.save(step, self.guard.applied)
        self.writer.record("checkpoint", step=step)
        print(f"step {step}: saved checkpoints/step-{step}")
        self._last_saved = step

    def _stop(self, step: int) -> None:
        self._save(step)
        self.steering.done("save", step)
        if self.steering.is_stopping():  # nobody asked for the stop at the job's own stop step
            self.steering.done("stop", step)
