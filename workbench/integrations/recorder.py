"""Recording a training loop that is written by hand."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, SupportsFloat

import torch

from workbench.integrations.describe import describe
from workbench.integrations.writer import ExternalRunWriter
from workbench.runs.outcome import Outcome


class _Stop(BaseException):
    """Leaves the `with` block, past any `except Exception` in it."""


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    plain = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
    for name, value in plain.items():
        if not isinstance(value, int | float | None):
            raise TypeError(f"{name} should be a number, not {type(value).__name__}")
    return plain


class Recorder:
    """Writes a loop's steps into `folder`, for `wb watch`. With several ranks, use it on every one.

        with Recorder("runs/mine", model, optimizer, steps=len(batches)) as recorder:
            for batch in batches:
                ...
                optimizer.step()
                recorder.step(loss)

    `model` gives parameter statistics, and `optimizer` gradient norms, update ratios and the learning rate.
    `save`, `evaluate` and `set_lr` serve `wb runs save`, `eval` and `set-lr`, which are refused without them;
    `evaluate` returns the loss. `wb runs stop` calls `save` and leaves the `with` block.
    `start_step` continues the folder's run after that step.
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
        self._folder, self._model, self._optimizer = Path(folder).expanduser().resolve(), model, optimizer
        self._save, self._evaluate, self._set_lr = save, evaluate, set_lr
        self._step, self._stats_every = start_step, stats_every
        needs = {"save": ("save", save), "eval": ("evaluate", evaluate), "set-lr": ("set_lr", set_lr)}
        refusals = {
            action: f"its Recorder was given no `{name}`"
            for action, (name, given) in needs.items()
            if not given
        }
        self._job = describe(model, dict(settings or {}), steps, start_step, refusals)
        self._open: ExternalRunWriter | None = None

    @property
    def _writer(self) -> ExternalRunWriter:
        if not self._open:
            raise RuntimeError("a Recorder records only inside `with Recorder(...) as recorder:`")
        return self._open

    def __enter__(self) -> Self:
        self._open = ExternalRunWriter(self._folder, self._job, self._model if self._stats_every else None)
        self._prepare_step()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if error is None or isinstance(error, _Stop):
            self._writer.close(Outcome("stopped" if error else "finished"))
        else:
            self._writer.abort(error)
        self._open = None
        return isinstance(error, _Stop)

    def _prepare_step(self) -> None:
        step, every = self._step + 1, self._stats_every
        self._is_measured = every > 0 and (step % every == 0 or step in (1, self._job.steps))
        self._writer.watch(self._optimizer if self._is_measured else None)

    def step(self, loss: SupportsFloat, **metrics: SupportsFloat | None) -> None:
        """Call it after each `optimizer.step()`. wb knows `lr`, `grad_norm`, `tokens` and `skipped`."""
        writer, values = self._writer, _numbers({"loss": loss, **metrics})
        if self._optimizer is not None:
            values.setdefault("lr", float(self._optimizer.param_groups[0]["lr"]))
        self._step += 1
        if self._is_measured:
            writer.statistics(self._step, values.get("grad_norm"))
        writer.progress(trained=True)
        writer.step(self._step, values)
        self._serve()
        self._prepare_step()
        writer.progress()

    def eval(self, loss: SupportsFloat, **metrics: SupportsFloat) -> None:
        """An evaluation of the last step's model. Each name is recorded with `eval_` before it."""
        values = _numbers({"loss": loss, **metrics})
        self._writer.record("eval", self._step, {f"eval_{name}": value for name, value in values.items()})
        self._writer.progress()

    def _serve(self) -> None:
        writer, asked = self._writer, self._writer.inbox.poll()
        if asked.lr is not None and self._set_lr:
            self._set_lr(asked.lr)
            writer.acknowledge("set-lr", self._step)
        if (asked.save or (asked.stop and not asked.kill)) and self._save:
            self._save()
            writer.record("checkpoint", self._step, {})
            writer.acknowledge("save", self._step)
        if asked.eval and self._evaluate:
            self.eval(self._evaluate())
            writer.acknowledge("eval", self._step)
        if asked.stop or asked.kill:
            writer.acknowledge("stop", self._step)
            raise _Stop
