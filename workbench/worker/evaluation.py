"""Evaluates the policy on the held-out examples: the objective's loss, and the scores of `eval.metrics`.

Nothing here draws a random number that training uses or changes a weight, so a run learns the same however
often it is evaluated.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from workbench.data.dataset import IGNORED, Example
from workbench.errors import WorkbenchError
from workbench.nn.batches import count_labels
from workbench.nn.predictions import (
    BATCHES_AT_ONCE,
    TEXT_PROMPT_TOKENS,
    Prediction,
    Predictor,
    PromptCase,
    scored_rows,
)
from workbench.scoring.rows import ScoredRow, mean_scores
from workbench.scoring.scorers import Scorers
from workbench.worker.metrics import Metrics, Totals, means
from workbench.worker.objectives.base import Objective, RewardError

ROWS_SCORED_AT_ONCE = 32


class Evaluation(NamedTuple):
    """The result of one evaluation. It is the same on every rank."""

    values: dict[str, Any]
    """`eval_loss`, the objective's other metrics and the mean scores, each with `eval_` before its name."""
    rows: list[ScoredRow]
    """One for each held-out example, source by source."""


class _Cancelled(Exception):
    """The run was asked to stop during an evaluation."""


class Evaluator:
    """Evaluates a run's policy as it is now. Call every method on all ranks."""

    def __init__(self, objective: Objective, is_cancelled: Callable[[], bool]) -> None:
        """`is_cancelled` is asked between batches, and has to give all ranks the same answer."""
        self.objective = objective
        self.context = objective.context
        self.settings = self.context.settings
        self._is_cancelled = is_cancelled
        self._scorers = Scorers(self.context.project, self.settings.eval.metrics)

    @torch.no_grad()
    def evaluate(self) -> Evaluation | None:
        """Return the evaluation, or None if it was cancelled on the way."""
        self.objective.module.eval()
        try:
            values, rows = self._measure_losses()
            if self._scorers.names:
                rows = self._with_scores(rows)
                values |= mean_scores(rows) | {"cut": sum(row.cut for row in rows) / len(self._cases)}
        except _Cancelled:
            return None
        finally:
            self.objective.module.train()
        return Evaluation({f"eval_{name}": value for name, value in values.items()}, rows)

    def _check_cancelled(self) -> None:
        if self._is_cancelled():
            raise _Cancelled

    def _examples(self) -> list[Example]:
        return [example for held_out in self.context.dataset.eval.values() for example in held_out]

    @cached_property
    def _predictor(self) -> Predictor:
        context, network = self.context, self.objective.policy.network
        predictor = Predictor(
            network, context.tokenizer, context.dataset.stop_token_ids, self.settings.data.add_tokens
        )
        predictor.tools = self.objective.tools
        return predictor

    @cached_property
    def _cases(self) -> dict[int, PromptCase]:
        """What is scored, by the index of its row. A completion that is labelled bad is no reference."""
        examples = enumerate(self._examples())
        return {index: self._predictor.case(each) for index, each in examples if each.is_good is not False}

    @cached_property
    def _blank_rows(self) -> list[ScoredRow]:
        """The part of each held-out row that is the same at every evaluation."""
        examples = self._examples()
        texts = map(self._prompt_and_reference, examples)
        return [
            ScoredRow(
                model=self.context.run.name,
                file=example.file,
                line=example.line,
                prompt=prompt,
                reference=reference,
                tokens=self._loss_weight(example),
            )
            for example, (prompt, reference) in zip(examples, texts, strict=True)
        ]

    def _prompt_and_reference(self, example: Example) -> tuple[str, str | None]:
        """Name a row that is not scored. Of plain text only the opening is kept, which finds it again."""
        if example.messages:
            return example.messages[-1]["content"], example.reference
        if turn := example.last_turn:
            return turn["messages"][-1]["content"] if turn["messages"] else "", turn["reference"]
        return self._decode(example.input_ids[:TEXT_PROMPT_TOKENS]), None

    def _decode(self, ids: Any) -> str:
        return str(self.context.tokenizer.decode(ids, skip_special_tokens=True))

    def _loss_weight(self, example: Example) -> int:
        """Return how many terms of `eval_loss` an example has. A pair, a label or a prompt has one."""
        spec = self.settings.spec
        return 1 if spec.samples or spec.loss_unit != "token" else count_labels([example])

    def _measure_losses(self) -> tuple[dict[str, Any], list[ScoredRow]]:
        """Return the objective's metrics, and the rows with their losses.

        Each metric is a mean over the tokens or pairs of all data sources, and never a mean of batches'
        means. With several sources, `loss_by_source` is added.
        """
        batch_size = self.settings.train.batch_size
        overall: Totals = {}
        loss_by_source = {}
        losses: list[float] = []
        rollouts: list[tuple[Example, float]] = []
        answers: list[dict[str, Any]] = []
        for source, held_out in self.context.dataset.eval.items():
            metrics = Metrics(self.objective.engine.device, len(held_out))
            for start in range(0, len(held_out), batch_size):
                self._check_cancelled()
                metrics.first_row = start
                self.objective.evaluate(held_out[start : start + batch_size], metrics)
            totals, row_losses = metrics.reduce()
            losses += row_losses
            rollouts += metrics.rollouts
            answers += metrics.answers
            loss_by_source[source] = means(totals)["loss"]
            for name, (total, count) in totals.items():
                total_so_far, count_so_far = overall.get(name, (0.0, 0.0))
                overall[name] = (total_so_far + total, count_so_far + count)
        values: dict[str, Any] = means(overall)
        if len(loss_by_source) > 1:
            values["loss_by_source"] = loss_by_source
        rows = [replace(row, loss=loss) for row, loss in zip(self._blank_rows, losses, strict=True)]
        if rollouts and not self.settings.rollouts:  # without rewards, the loss is a mean over sampled tokens
            counts = [count_labels([rollout]) for rollout, _ in rollouts]
            rows = [replace(row, tokens=count) for row, count in zip(rows, counts, strict=True)]
        if rollouts and not self._scorers.names:
            rows = [self._with_rollout(row, *rollout) for row, rollout in zip(rows, rollouts, strict=True)]
            for index, sample in enumerate(answers):
                rows[index] = replace(rows[index], completion=sample["answer"], cut="cut" in sample)
        return values, rows

    def _with_rollout(self, row: ScoredRow, rollout: Example, reward: float) -> ScoredRow:
        """Add the completion that the objective sampled for its own loss, with the reward as its score."""
        tokens = rollout.input_ids[rollout.labels != IGNORED].tolist()
        stopped = tokens[-1] in self.objective.policy.stop_token_ids
        text = self._decode(tokens[:-1] if stopped else tokens)
        scores = {"reward": reward} if math.isfinite(reward) else {}
        return replace(row, completion=text, scores=scores, cut=not stopped)

    def _complete(self) -> dict[int, Prediction]:
        """Complete this rank's share of the held-out prompts greedily."""
        predictions: dict[int, Prediction] = {}
        indices, batch_size = list(self._cases), self.context.plan.eval_completions
        for batch in self._predictor.complete(
            list(self._cases.values()),
            partial(self.objective.policy.sample, batch_size=batch_size),
            self.settings.eval.max_new_tokens,
            BATCHES_AT_ONCE * batch_size,
            dist.get_rank(),
            dist.get_world_size(),
        ):
            predictions |= {indices[position]: prediction for position, prediction in batch.items()}
            self._check_cancelled()
        return predictions

    def _with_scores(self, rows: list[ScoredRow]) -> list[ScoredRow]:
        """Add each row's greedy completion and its scores. Each rank scores the completions that it made."""
        scored: dict[int, ScoredRow] = {}
        failure = None
        try:
            predictions = self._complete()
            indices = sorted(predictions)
            for start in range(0, len(indices), ROWS_SCORED_AT_ONCE):
                self.context.progress()
                batch = indices[start : start + ROWS_SCORED_AT_ONCE]
                pairs = [(self._cases[index], predictions[index]) for index in batch]
                with_scores = scored_rows(pairs, self._scorers, self.context.run.name)
                for index, row in zip(batch, with_scores, strict=True):
                    scored[index] = replace(row, loss=rows[index].loss, tokens=rows[index].tokens)
        except WorkbenchError as error:  # shared with the other ranks, or they would wait for this one
            failure = (str(error), error.fix)
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, (scored, failure))
        for of_rank, failure in gathered:
            if failure:
                message, fix = failure
                raise RewardError(message, fix=fix)
            scored |= of_rank
        return [scored.get(index, row) for index, row in enumerate(rows)]
