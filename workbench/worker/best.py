"""Follows a run's evaluations, keeps the weights of the best, and says when patience has run out."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from workbench.files import remove, sync
from workbench.nn.loading import dropout_rates
from workbench.runs.best import best_stored_step
from workbench.runs.evaluations import (
    Evaluations,
    best_key,
    best_step,
    evaluations_since_best,
    read_evaluations,
)
from workbench.runs.job import Job
from workbench.schedule import is_evaluated
from workbench.worker.checkpoints import Checkpoints
from workbench.worker.objectives.base import Objective


@contextmanager
def _config_restored(network: Any) -> Iterator[None]:
    """Undo what saving does to a model's config, such as putting back its dropout rates."""
    config = network.config
    holders = [config, config.get_text_config(), *(holder for holder, _, _ in dropout_rates(config))]
    saved = [(holder, dict(vars(holder))) for holder in holders]
    generation = copy.deepcopy(getattr(network, "generation_config", None))
    try:
        yield
    finally:
        for holder, values in saved:
            vars(holder).clear()
            vars(holder).update(values)
        if generation is not None:
            network.generation_config = generation


class BestModel:
    """The evaluations of all attempts so far, and the best step's weights. Call every method on all ranks."""

    def __init__(self, objective: Objective, checkpoints: Checkpoints) -> None:
        self.objective = objective
        self.checkpoints = checkpoints
        self.context = context = objective.context
        self.key = best_key(context.job.settings)
        shared: list[Any] = [None, None]
        if dist.get_rank() == 0:
            shared = [read_evaluations(context.run), Job.read(context.run.attempts()[0]).start_step]
            self._remove_repeated_rows(shared[0])
        dist.broadcast_object_list(shared)
        self.evaluations: Evaluations = shared[0]
        """The loop adds each evaluation once it is recorded."""
        self._first_step: int = shared[1]

    def _remove_repeated_rows(self, evaluations: Evaluations) -> None:
        """Delete the rows of the evaluations that an earlier attempt made after this one's checkpoint."""
        run = self.context.run
        for path in set(run.evaluation_folder.glob("step-*")) - set(map(run.evaluation, evaluations)):
            remove(path)

    def needs_keeping(self, step: int, values: dict[str, Any]) -> bool:
        """Whether a step with these `eval_` values beats all stored steps, and has no checkpoint."""
        run, is_new_best = self.context.run, False
        if dist.get_rank() == 0 and not run.checkpoint(step).is_dir():
            stored = best_stored_step(run, self.evaluations, self.key)
            rivals = {} if stored is None else {stored: self.evaluations[stored]}
            is_new_best = best_step(rivals | {step: values}, self.key) == step
        return self.objective.engine.sum_over_ranks(is_new_best) > 0

    def keep(self, step: int) -> None:
        """Write the policy as it is now to `weights/step-N/`, atomically."""
        self.checkpoints.require_space(self.checkpoints.model_bytes, f"keeping the best step, {step},")
        weights = self.objective.weights()
        if dist.get_rank() == 0:
            folder, policy = self.context.run.weights(step), self.objective.policy
            folder.parent.mkdir(exist_ok=True)
            with _config_restored(policy.network):
                policy.save(folder, weights)
            sync(folder.parent, folder.parent.parent)
        dist.barrier()

    def is_out_of_patience(self, step: int) -> bool:
        """Whether the evaluation of `step` was the last that `eval.patience` allows with no new best."""
        settings = self.context.settings

        def is_scheduled(step: int) -> bool:
            return is_evaluated(settings.train, step, self.context.job.steps)

        patience = settings.eval.patience
        if not patience or step not in self.evaluations or not is_scheduled(step):
            return False
        return evaluations_since_best(self.evaluations, self.key, is_scheduled, self._first_step) >= patience
