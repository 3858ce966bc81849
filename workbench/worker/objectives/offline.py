"""The trainer of every objective that needs no rewards. It makes one update a step.

The objective's own part is its `Loss` class in `nn/losses.py`.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from workbench.data.dataset import IGNORED, Example
from workbench.data.store import digest_of
from workbench.nn import distillation
from workbench.nn.batches import MicroBatch, count_tokens, sequences_of
from workbench.nn.losses import Outputs, loss_for
from workbench.nn.prompts import with_completion
from workbench.objectives import REFERENCE, TEACHER
from workbench.worker.context import Context
from workbench.worker.engine import UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Model, Reference
from workbench.worker.objectives.base import Objective
from workbench.worker.objectives.sampling import EVALUATION_STEP, SAMPLES_SHOWN, sample_local

REFERENCE_FILE = "reference.json"


def _digest(example: Example) -> str:
    arrays = [array for sequence in sequences_of(example) for array in (sequence.input_ids, sequence.labels)]
    return str(digest_of(*arrays))


def _without_loss(example: Example) -> Example:
    rejected = _without_loss(example.rejected) if example.rejected else None
    return replace(example, labels=np.full_like(example.labels, IGNORED), rejected=rejected)


def _sequence_sums(
    policy: Model, examples: Sequence[Example], per_token: Callable[[MicroBatch], torch.Tensor]
) -> torch.Tensor:
    """Add up `per_token` over each sequence, a row for each example. The ranks share the work."""
    sequences = len(sequences_of(examples[0]))
    sums = torch.zeros(len(examples), sequences, dtype=torch.float64, device=policy.engine.device)
    for indices in policy.split_micro_batches(examples):
        batch = policy.collate(examples, indices)
        rows = torch.tensor(indices, dtype=torch.long).to(sums.device, non_blocking=True)
        sums[rows] = batch.sequence_sums(per_token(batch)).view(-1, sequences)
    dist.all_reduce(sums)  # each row was filled on one rank, and is zero on the others
    return sums


class ReferenceCache:
    """The reference model's log-probability of each sequence, computed only the first time that it is met.

    The last bits of a value depend on the micro-batch that it was computed in. Checkpoints therefore hold
    the values of the training examples, so that a resumed run uses the very same ones.
    """

    def __init__(self, policy: Model) -> None:
        self.policy = policy
        self.reference = Reference(policy)
        self._training: dict[str, list[float]] = {}
        self._held_out: dict[str, list[float]] = {}

    @property
    def _values(self) -> dict[str, list[float]]:
        # Kept apart, so that evaluating more or less often cannot change the training.
        return self._training if self.policy.module.training else self._held_out

    def fill(self, examples: Sequence[Example]) -> None:
        """Run the reference on those of the examples that are new. Call it on every rank."""
        digests = [_digest(example) for example in examples]
        unseen = [index for index, digest in enumerate(digests) if digest not in self._values]
        if not unseen:
            return
        sums = _sequence_sums(self.policy, [examples[index] for index in unseen], self.reference.log_probs)
        self._values.update(zip([digests[index] for index in unseen], sums.tolist(), strict=True))

    def log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """Look up the values of examples that `fill` has seen, one for each sequence."""
        values = [value for example in examples for value in self._values[_digest(example)]]
        return torch.tensor(values, dtype=torch.float64).to(self.policy.engine.device, non_blocking=True)

    def save(self, folder: Path) -> None:
        """Add the training examples' values to a checkpoint."""
        if dist.get_rank() == 0:
            (folder / REFERENCE_FILE).write_text(json.dumps(self._training))

    def load(self, folder: Path) -> None:
        """Restore what `save` wrote."""
        self._training = json.loads((folder / REFERENCE_FILE).read_bytes())


class Offline(Objective):
    """Runs the policy on each micro-batch, and hands its outputs to the objective's loss."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.loss = loss_for(context.settings)
        self._masked = set(context.job.masked_examples)
        self.reference_cache = None
        if REFERENCE in context.settings.roles:
            self.reference_cache = ReferenceCache(self.policy)
            self.models[REFERENCE.name] = self.reference_cache.reference.model
        if teacher := TEACHER in context.settings.roles and context.job.model_of(TEACHER):
            self.models[TEACHER.name] = Model(context, teacher, TEACHER.head, trained=False)

    def _lesson(self, examples: Sequence[Example], indices: list[int]) -> distillation.Lesson:
        teacher = self.models[TEACHER.name]
        batch = teacher.collate(examples, indices)  # it may be padded where the policy's is packed
        with torch.no_grad():
            # A plain list goes through the engine, whose hooks rebuild the containers that they are given.
            lesson: list[Any] = teacher.engine.run(
                lambda: list(distillation.teach(teacher.network, batch, teacher.path.chunked))
            )
        return distillation.Lesson(*lesson)

    def outputs(self, examples: Sequence[Example], indices: list[int]) -> Outputs:
        """Run the models on the micro-batch that holds the examples at `indices`."""
        batch = self.policy.collate(examples, indices)
        if self.context.settings.spec.head == "score":
            return Outputs(scores=self.policy.scores(batch)[:, 0])
        weight = self.loss.token_weight
        foreseen = None if weight is None else weight * self.engine.gradient_of_sum
        if TEACHER.name in self.models:
            lesson, policy = self._lesson(examples, indices), self.policy
            values = self.engine.run(
                lambda: distillation.compare_with(
                    lesson, policy.network, batch, self.loss.compare, policy.path.chunked, foreseen=foreseen
                )
            )
            return Outputs(label_counts=batch.label_counts, comparisons=batch.sequence_sums(values))
        predictions = self.policy.predict(batch, foreseen=foreseen)
        outputs = Outputs.of_predictions(batch, predictions, self.module.training)
        if not self.reference_cache:
            return outputs
        reference = self.reference_cache.log_probs([examples[index] for index in indices])
        is_good = [examples[index].is_good for index in indices]
        return replace(outputs, reference_log_probs=reference, is_good=is_good)

    @torch.no_grad()
    def _log_ratios(self, examples: Sequence[Example]) -> torch.Tensor:
        """See `LogRatios`. These sequences are made up for one step, so nothing is cached."""
        assert self.reference_cache
        reference, size = self.reference_cache.reference, self.context.dataset.block_size
        cut = [replace(each, input_ids=each.input_ids[:size], labels=each.labels[:size]) for each in examples]
        return _sequence_sums(
            self.policy, cut, lambda batch: self.policy.predict(batch).log_probs - reference.log_probs(batch)
        ).flatten()

    def _completed(self, step: int, prompts: Sequence[Example], metrics: Metrics) -> list[Example]:
        """Extend each prompt by a completion that the policy samples. All ranks get all of them."""
        local = [each.last_turn for each in sample_local(self.policy, step, prompts, 1)]
        metrics.add("finished", [completion.stopped for completion in local])
        metrics.add("length", [len(completion.tokens) for completion in local])
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, local)
        pairs = list(zip(prompts, chain.from_iterable(gathered), strict=True))
        metrics.samples = [
            {
                "prompt": prompt.messages[-1]["content"],
                "answer": self.context.tokenizer.decode(completion.text_tokens, skip_special_tokens=True),
            }
            | ({} if completion.stopped else {"cut": True})
            for prompt, completion in pairs[:SAMPLES_SHOWN]
        ]
        return [with_completion(prompt, completion.tokens) for prompt, completion in pairs]

    def _begin_step(self, examples: Sequence[Example], metrics: Metrics) -> None:
        if self.reference_cache:
            self.reference_cache.fill(examples)
        for name, value in self.loss.begin_step(examples, self._log_ratios).items():
            metrics.add(name, np.full(len(examples), value))

    def _loss_sum(self, examples: Sequence[Example], indices: list[int], metrics: Metrics) -> torch.Tensor:
        loss = self.loss(self.outputs(examples, indices))
        # An example whose loss is masked has no terms, and is recorded with a loss of 0.
        metrics.add_rows(indices, loss.per_example, [count or 1 for count in loss.term_counts])
        for name, terms in loss.metrics.items():
            metrics.add(name, terms.values, terms.term_count)
        return loss.total

    def updates(self, step: int, examples: Sequence[Example], metrics: Metrics) -> Iterator[UpdateBatch]:
        if self.context.settings.spec.samples:
            examples = self._completed(step, examples, metrics)
        # Counted before any masking, so that the other examples keep the weight that they have without it.
        term_count = self.loss.count_terms(examples)
        if self._masked:
            drawn = zip(self.context.dataset.batch(step), examples, strict=True)
            examples = [_without_loss(each) if index in self._masked else each for index, each in drawn]
        self._begin_step(examples, metrics)
        metrics.tokens = count_tokens(examples)
        micro_batches = [
            partial(self._loss_sum, examples, indices, metrics)
            for indices in self.policy.split_micro_batches(examples)
        ]
        yield UpdateBatch(micro_batches, term_count)

    def evaluate(self, examples: Sequence[Example], metrics: Metrics) -> None:
        if self.context.settings.spec.samples:
            examples = self._completed(EVALUATION_STEP, examples, metrics)
            metrics.rollouts += [(example, math.nan) for example in examples]  # there is no reward
        self._begin_step(examples, metrics)
        for indices in self.policy.split_micro_batches(examples):
            term_count = self.loss.count_terms([examples[index] for index in indices])
            metrics.add("loss", self._loss_sum(examples, indices, metrics), term_count)

    def save_state(self, folder: Path) -> None:
        super().save_state(folder)
        if self.reference_cache:
            self.reference_cache.save(folder)

    def load_state(self, folder: Path) -> None:
        if self.reference_cache:
            self.reference_cache.load(folder)
