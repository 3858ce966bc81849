"""`WorkbenchCallback`, which records the run of a transformers or TRL trainer."""

import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from workbench.integrations.describe import external_job
from workbench.integrations.ending import TrainCall, close_abandoned_runs
from workbench.integrations.writer import ExternalRunWriter
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome

TRAINER_DEFAULT_LOGGING_STEPS = 500
FALLBACK_LOGGING_STEPS = 10
"""The steps between logs for a trainer that logs by epoch, never, or no more often than by default."""
METRIC_NAMES = {
    "learning_rate": "lr",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "eval_rewards/accuracies": "eval_accuracy",
    "eval_rewards/margins": "eval_margin",
    "completions/mean_length": "length",
    "frac_reward_zero_std": "no_signal",
}
"""wb's name for each metric that a trainer logs under another. The value is recorded under both."""


def _job_of(args: Any, state: Any, model: Any, trainer: Any) -> Job:
    refusals = {"set-lr": "its Trainer's scheduler decides the learning rate"}
    if getattr(trainer, "eval_dataset", None) is None and args.eval_strategy == "no":
        refusals["eval"] = "its Trainer has no eval_dataset"
    zero_stage = getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", None)
    dtype = None
    if args.bf16:
        dtype = "bf16"
    elif args.fp16:
        dtype = "fp16"
    return external_job(
        model, args.to_dict(), state.max_steps, state.global_step, refusals, dtype, zero_stage
    )


class WorkbenchCallback(TrainerCallback):
    """A callback that writes the trainer's run into `folder`, for `wb watch`.

        Trainer(..., callbacks=[WorkbenchCallback("runs/mine")])

    Parameter statistics are taken at the first and last logged steps, and at the first logged step from each
    multiple of `stats_every` on. A `stats_every` of 0 turns them off.
    """

    def __init__(self, folder: str | os.PathLike[str], stats_every: int = 10) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self._stats_every = stats_every
        self._writer: ExternalRunWriter | None = None  # set only while the trainer trains

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        close_abandoned_runs()  # an earlier train() that raised may still hold this folder
        args.logging_nan_inf_filter = False  # or the trainer logs a made-up loss in place of NaN
        call = TrainCall()
        job = _job_of(args, state, model, call.trainer)
        measured_model = model if self._stats_every else None
        self._writer = ExternalRunWriter(self._folder, job, measured_model, close_abandoned_runs)
        call.register(self._writer)
        logs_often = args.logging_strategy == "steps" and state.logging_steps < TRAINER_DEFAULT_LOGGING_STEPS
        self._log_every = state.logging_steps if logs_often else FALLBACK_LOGGING_STEPS
        self._next_statistics_step = 0
        self._takes_statistics = False
        self._tokens_seen = None if state.global_step else 0  # unknown after a resume, until the first log
        self._is_stopping = False
        self._was_skipped = False

    def _is_logged(self, step: int, state: Any) -> bool:
        return step % self._log_every == 0 or step == state.max_steps

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        """Decide now whether the step gets statistics, since its update has to be watched as it happens."""
        step = state.global_step + 1
        is_due = step >= self._next_statistics_step or step == state.max_steps
        self._takes_statistics = is_due and self._is_logged(step, state)
        if self._writer:
            self._writer.watch_update(optimizer if self._takes_statistics else None)

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        """Pass the requests of `wb runs` on to the trainer. Later hooks acknowledge them."""
        if not self._writer:
            return
        self._was_skipped = bool(getattr(optimizer, "step_was_skipped", False))
        pending = self._writer.inbox.poll()
        # A run that was about to end anyway counts as finished.
        self._is_stopping = (pending.stop or pending.kill) and not control.should_training_stop
        control.should_save |= pending.save or (self._is_stopping and not pending.kill)
        control.should_evaluate |= pending.eval
        control.should_training_stop |= self._is_stopping
        control.should_log |= self._is_logged(state.global_step, state) or control.should_training_stop
        self._writer.mark_progress(was_training=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """Record the log as an evaluation or as a step. The summary at the end of training is neither."""
        writer = self._writer
        if not writer or writer.is_closed:
            return
        step = state.global_step
        logs = logs or {}
        writer.log(f"step {step}: " + ", ".join(f"{name} {value}" for name, value in logs.items()))
        metrics = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        metrics |= {METRIC_NAMES[name]: value for name, value in metrics.items() if name in METRIC_NAMES}
        evaluation = {name: value for name, value in metrics.items() if name.startswith("eval_")}
        if evaluation:
            writer.record("eval", step, evaluation)
        elif step > writer.last_step and "loss" in metrics:
            if self._takes_statistics:
                writer.record_statistics(step, metrics.get("grad_norm"))
                last_multiple = step - step % max(self._stats_every, 1)
                self._next_statistics_step = last_multiple + self._stats_every
            writer.mark_progress(was_training=True)
            tokens = self._tokens_per_step(args, metrics, step - writer.last_step)
            writer.record_step(step, metrics | {"tokens": tokens, "skipped": self._was_skipped})

    def _tokens_per_step(self, args: Any, metrics: dict[str, Any], step_count: int) -> int | None:
        """Return the mean tokens per step since the last log, or None if the trainer does not count them."""
        # TRL logs a running total as `num_tokens`. A plain Trainer logs one only if its arguments ask for it.
        trainer_counts = args.include_num_input_tokens_seen == "non_padding"
        before = self._tokens_seen
        self._tokens_seen = metrics.get("num_input_tokens_seen" if trainer_counts else "num_tokens")
        if before is None or self._tokens_seen is None:
            return None
        return round((self._tokens_seen - before) / step_count)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Keep a long evaluation from looking like a stall."""
        if self._writer:
            self._writer.mark_progress()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._writer:
            self._writer.acknowledge("eval", state.global_step)
            self._writer.mark_progress()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._writer:
            self._writer.record("checkpoint", state.global_step, {})
            self._writer.acknowledge("save", state.global_step)
            self._writer.mark_progress()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        writer = self._writer
        self._writer = None
        if writer:
            if self._is_stopping:
                writer.acknowledge("stop", state.global_step)
            writer.close(Outcome("stopped" if self._is_stopping else "finished"))
        close_abandoned_runs()  # it also drops this call's reference to the trainer
