"""`Recorder`, which records the run of a hand-written training loop."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch

from workbench.integrations.describe import external_job
from workbench.integrations.writer import ExternalRunWriter
from workbench.runs.outcome import Outcome


class _StopRequested(BaseException):
    """Leaves the `with` block on `wb runs stop`. It is no Exception, so that the loop does not catch it."""


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Convert tensors and NumPy scalars to Python numbers, and refuse any other kind of value."""
    numbers = {}
    for name, value in metrics.items():
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, int | float | None):
            raise TypeError(f"{name} should be a number, not {type(number).__name__}")
        numbers[name] = number
    return numbers


class Recorder:
    """A context that writes a loop's steps into `folder`, for `wb watch`. Use it on every rank.

        with Recorder("runs/mine", model, optimizer, steps=len(batches)) as recorder:
            for batch in batches:
                ...
                optimizer.step()
                recorder.step(loss)

    `model` gives parameter statistics, and `optimizer` gradient norms, update ratios and the learning rate.
    `save`, `evaluate` and `set_lr` serve `wb runs save`, `eval` and `set-lr`, which are refused without them;
    `evaluate` returns the loss. `wb runs stop` calls `save` and leaves the `with` block.
    `steps` is the length of the run, and `settings` is shown in the dashboard. `start_step` continues the
    folder's run after that step. Statistics are taken every `stats_every` steps, or never if that is 0.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        steps: int = 0,
        start_step: int = 0,
        settings: Mapping[str, Any] | None = None,
        stats_every: int = 10,
        save: Callable[[], object] | None = None,
        evaluate: Callable[[], SupportsFloat] | None = None,
        set_lr: Callable[[float], object] | None = None,
    ) -> None:
        self._folder = Path(folder).expanduser().resolve()
        self._model = model
        self._optimizer = optimizer
        self._save = save
        self._evaluate = evaluate
        self._set_lr = set_lr
        self._step = start_step
        self._stats_every = stats_every
        refusals = {}
        if not save:
            refusals["save"] = "its Recorder was given no `save`"
        if not evaluate:
            refusals["eval"] = "its Recorder was given no `evaluate`"
        if not set_lr:
            refusals["set-lr"] = "its Recorder was given no `set_lr`"
        self._job = external_job(model, dict(settings or {}), steps, start_step, refusals)
        self._open_writer: ExternalRunWriter | None = None

    @property
    def _writer(self) -> ExternalRunWriter:
        if not self._open_writer:
            raise RuntimeError("a Recorder records only inside `with Recorder(...) as recorder:`")
        return self._open_writer

    def __enter__(self) -> Self:
        measured_model = self._model if self._stats_every else None
        self._open_writer = ExternalRunWriter(self._folder, self._job, measured_model)
        self._prepare_step()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None:
            self._writer.close(Outcome("finished"))
        elif isinstance(error, _StopRequested):
            self._writer.close(Outcome("stopped"))
        else:
            self._writer.abort(error)
        self._open_writer = None
        return isinstance(error, _StopRequested)

    def _prepare_step(self) -> None:
        """Decide whether the next step gets statistics, since its update has to be watched as it happens."""
        step = self._step + 1
        every = self._stats_every
        self._takes_statistics = every > 0 and (step % every == 0 or step in (1, self._job.steps))
        self._writer.watch_update(self._optimizer if self._takes_statistics else None)

    def step(self, loss: SupportsFloat, **metrics: SupportsFloat | None) -> None:
        """Record a step, and serve any requests from `wb runs`. Call it after each `optimizer.step()`.

        A metric is recorded under its name, unless it is None or is named `kind`, `step` or `time`, which wb
        writes itself. wb understands `lr`, `grad_norm`, `tokens` and `skipped`.
        """
        writer = self._writer
        values = _numbers({"loss": loss, **metrics})
        if self._optimizer is not None:
            values.setdefault("lr", float(self._optimizer.param_groups[0]["lr"]))
        self._step += 1
        if self._takes_statistics:
            writer.record_statistics(self._step, values.get("grad_norm"))
        writer.mark_progress(was_training=True)
        writer.record_step(self._step, values)
        self._serve_requests()
        self._prepare_step()
        writer.mark_progress()

    def eval(self, loss: SupportsFloat, **metrics: SupportsFloat) -> None:
        """Record an evaluation at the most recent step. Each name is recorded with `eval_` before it."""
        values = _numbers({"loss": loss, **metrics})
        self._writer.record("eval", self._step, {f"eval_{name}": value for name, value in values.items()})
        self._writer.mark_progress()

    def _serve_requests(self) -> None:
        writer = self._writer
        pending = writer.inbox.poll()
        if pending.lr is not None and self._set_lr:
            self._set_lr(pending.lr)
            writer.acknowledge("set-lr", self._step)
        if (pending.save or (pending.stop and not pending.kill)) and self._save:
            self._save()
            writer.record("checkpoint", self._step, {})
            writer.acknowledge("save", self._step)
        if pending.eval and self._evaluate:
            self.eval(self._evaluate())
            writer.acknowledge("eval", self._step)
        if pending.stop or pending.kill:
            writer.acknowledge("stop", self._step)
            raise _StopRequested
