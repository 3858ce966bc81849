"""Recording a transformers or TRL trainer."""

import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from workbench.integrations.describe import describe
from workbench.integrations.ending import TrainCall, end_the_broken
from workbench.integrations.writer import ExternalRunWriter
from workbench.runs.job import Job
from workbench.runs.outcome import Outcome

DEFAULT_LOGGING_STEPS, LOG_EVERY = 500, 10
# wb's name for what a trainer logs under another. The trainer's own is kept too.
NAMES = {
    "learning_rate": "lr",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "eval_rewards/accuracies": "eval_accuracy",
    "eval_rewards/margins": "eval_margin",
    "completions/mean_length": "length",
    "frac_reward_zero_std": "no_signal",
}


def _job(args: Any, state: Any, model: Any, trainer: Any) -> Job:
    refusals = {"set-lr": "its Trainer's scheduler decides the learning rate"}
    if getattr(trainer, "eval_dataset", None) is None and args.eval_strategy == "no":
        refusals["eval"] = "its Trainer has no eval_dataset"
    zero = getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", None)
    dtype = "bf16" if args.bf16 else "fp16" if args.fp16 else None
    steps, start = state.max_steps, state.global_step
    return describe(model, args.to_dict(), steps, start, refusals, dtype=dtype, zero_stage=zero)


class WorkbenchCallback(TrainerCallback):
    """Writes the trainer's run into `folder`, for `wb watch`.

        Trainer(..., callbacks=[WorkbenchCallback("runs/mine")])

    Parameter statistics are taken at logged steps that are at least `stats_every` apart. 0: never.
    """

    def __init__(self, folder: str | os.PathLike[str], stats_every: int = 10) -> None:
        self._folder, self._stats_every = Path(folder).expanduser().resolve(), stats_every
        self._writer: ExternalRunWriter | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        end_the_broken()
        args.logging_nan_inf_filter = False  # or it logs a made-up loss in place of NaN
        call = TrainCall()
        job = _job(args, state, model, call.trainer)
        self._writer = ExternalRunWriter(
            self._folder, job, model if self._stats_every else None, end_the_broken
        )
        call.watch(self._writer)
        logs_often = args.logging_strategy == "steps" and state.logging_steps < DEFAULT_LOGGING_STEPS
        self._log_every = state.logging_steps if logs_often else LOG_EVERY
        self._next_statistics, self._is_measured = 0, False
        self._tokens = None if state.global_step else 0
        self._is_stopping = self._was_skipped = False

    def _is_logged(self, step: int, state: Any) -> bool:
        return step % self._log_every == 0 or step == state.max_steps

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        step = state.global_step + 1
        is_due = step >= self._next_statistics or step == state.max_steps
        self._is_measured = is_due and self._is_logged(step, state)
        if self._writer:
            self._writer.watch(optimizer if self._is_measured else None)

    def on_step_end(self, args: Any, state: Any, control: Any, optimizer: Any = None, **_: Any) -> None:
        if not self._writer:
            return
        self._was_skipped = bool(getattr(optimizer, "step_was_skipped", False))
        asked = self._writer.inbox.poll()
        self._is_stopping = (asked.stop or asked.kill) and not control.should_training_stop
        control.should_save |= asked.save or (self._is_stopping and not asked.kill)
        control.should_evaluate |= asked.eval
        control.should_training_stop |= self._is_stopping
        control.should_log |= self._is_logged(state.global_step, state) or control.should_training_stop
        self._writer.progress(trained=True)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        values = {name: value for name, value in (logs or {}).items() if isinstance(value, int | float)}
        values |= {NAMES[name]: value for name, value in values.items() if name in NAMES}
        writer, step = self._writer, state.global_step
        if not writer or writer.is_closed:
            return
        writer.say(f"step {step}: " + ", ".join(f"{name} {value}" for name, value in logs.items()))
        if evaluation := {name: value for name, value in values.items() if name.startswith("eval_")}:
            writer.record("eval", step, evaluation)
        elif step > writer.last_step and "loss" in values:
            if self._is_measured:
                writer.statistics(step, values.get("grad_norm"))
                self._next_statistics = step - step % max(self._stats_every, 1) + self._stats_every
            writer.progress(trained=True)
            tokens = self._tokens_a_step(args, values, step - writer.last_step)
            writer.step(step, values | {"tokens": tokens, "skipped": self._was_skipped})

    def _tokens_a_step(self, args: Any, values: dict[str, Any], steps: int) -> int | None:
        """From a running count of real tokens, which TRL keeps, and a Trainer if asked."""
        is_counted = args.include_num_input_tokens_seen == "non_padding"
        before, self._tokens = (
            self._tokens,
            values.get("num_input_tokens_seen" if is_counted else "num_tokens"),
        )
        return None if before is None or self._tokens is None else round((self._tokens - before) / steps)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._writer:
            self._writer.progress()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._writer:
            self._writer.acknowledge("eval", state.global_step)
            self._writer.progress()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._writer:
            self._writer.record("checkpoint", state.global_step, {})
            self._writer.acknowledge("save", state.global_step)
            self._writer.progress()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        writer, self._writer = self._writer, None
        if writer:
            if self._is_stopping:
                writer.acknowledge("stop", state.global_step)
            writer.close(Outcome("stopped" if self._is_stopping else "finished"))
        end_the_broken()  # which lets go of the trainer
