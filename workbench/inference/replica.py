"""One copy of a model on one device, which reads examples and completes their prompts.

Each method takes some examples and yields its results a batch at a time, by index into those examples.
`inference.replicas` spreads the calls over several devices.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from workbench.data.dataset import Example
from workbench.data.tokenizer import load_tokenizer
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.stored_model import StoredModel
from workbench.library_errors import is_out_of_memory
from workbench.models.config import model_config
from workbench.models.packing import why_padded
from workbench.nn import distillation, forward, four_bit, influence
from workbench.nn.batches import MicroBatch, collate, split_micro_batches
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.generation import Completion, sample_in_passes
from workbench.nn.loading import attention_for
from workbench.nn.predictions import BATCHES_AT_ONCE, Prediction, Predictor, PromptCase
from workbench.nn.self_check import check_model
from workbench.nn.shared_start import SharedStartModel
from workbench.nn.tool_use import tool_use_of
from workbench.runs.self_check import FastPath

BATCH_ROWS = {"cpu": 64, "cuda": 256}
"""By device, how many prompts are completed at once by default."""
BATCH_TOKENS = {"cpu": 1 << 15, "cuda": 1 << 17}
"""By device, the most tokens that a batch's KV cache may come to hold."""

BACKWARD_TOKENS = {"cpu": 512, "cuda": 2048}
"""By device, the most tokens in a micro-batch of several examples that has a backward pass."""


@dataclass(frozen=True)
class Generation:
    """How prompts are to be completed."""

    max_new_tokens: int
    batch_size: int | None
    """The most prompts at once on one device. None leaves it to `BATCH_ROWS`."""
    stop_token_ids: Sequence[int] = ()
    """The tokens that end the completions of the data."""


class Replica:
    """A loaded model that has passed the self-check."""

    def __init__(self, source: StoredModel, longest: int, generation: Generation | None, rank: int) -> None:
        """`longest` is the most tokens in an example. Without `generation`, `complete` cannot be called."""
        self._source = source
        self._generation = generation
        self._plan = loading.plan_for(source)
        self._longest, self._rank = longest, rank
        self._teacher: Replica | None = None
        self._batch_tokens = BATCH_TOKENS[self._plan.device]
        train = source.project.settings.train
        if generation:
            longest += generation.max_new_tokens
        packed = not why_padded(model_config(source.project, source.model), train, longest)
        if self._plan.device == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        attention = attention_for(train, packed)
        self._model = loading.load(source, self._plan.dtype, merged=False, attn_implementation=attention)
        four_bit.keep_layout(self._model)
        with self._running():
            self._model.to(self._plan.device)
            path = FastPath(packed=packed)
            checked = check_model(self._model, source.name, path, longest, samples=bool(generation))
        self._path = checked.path
        self._sharing = SharedStartModel(self._model, self._path)
        self.findings = [Finding("warning", source.name, f"self-check: {text}") for text in checked.warnings]

    @contextmanager
    def _running(self) -> Iterator[None]:
        with loading.explaining("run it", self._source.name), torch.no_grad(), sums_in_fp32(self._plan):
            yield

    def _read(
        self, examples: Sequence[Example], read_out: Callable[[list[Example]], torch.Tensor], packed: bool
    ) -> Iterator[dict[int, list]]:
        """Yield for each example what `read_out` gives for its sequences: one, or a pair's two."""
        for indices in split_micro_batches(examples, self._plan, 0, packed):
            with self._running():
                values = read_out([examples[index] for index in indices]).cpu().chunk(len(indices))
            yield {index: part.tolist() for index, part in zip(indices, values, strict=True)}

    def log_probs(self, examples: Sequence[Example]) -> Iterator[dict[int, list]]:
        """Yield each sequence's log-probability over its loss mask, with the number of those tokens."""
        # What follows a shared start is padded, so a micro-batch should then hold examples of like length.
        packed = self._path.packed and not self._sharing.would_share(examples)
        return self._read(examples, self._sharing.log_probs, packed)

    def beside_teacher(self, examples: Sequence[Example], teacher: StoredModel) -> Iterator[dict[int, list]]:
        """Yield what `log_probs` does, followed by the sum over those tokens of KL(teacher || this model)."""
        other = self._teacher = self._teacher or Replica(teacher, self._longest, None, self._rank)

        def read_out(some: list[Example]) -> torch.Tensor:
            batch, theirs = (collate(some, self._model.device, each._path.packed) for each in (self, other))
            lesson = distillation.teach(other._model, theirs, other._path.chunked)
            columns = distillation.measure(lesson, self._model, batch, self._path.chunked)
            log_probs, divergences = map(batch.sequence_sums, columns)
            return torch.column_stack([log_probs, log_probs.new_tensor(batch.label_counts), divergences])

        return self._read(examples, read_out, self._path.packed)

    def scores(self, examples: Sequence[Example], preferred_class: int) -> Iterator[dict[int, list]]:
        """Yield a classifier's score of each sequence."""

        def read_out(some: list[Example]) -> torch.Tensor:
            logits = forward.scores(self._model, collate(some, self._model.device, self._path.packed))
            return forward.log_odds(logits.double(), preferred_class)

        return self._read(examples, read_out, self._path.packed)

    def _for_backward(self, examples: Sequence[Example]) -> tuple[list[list[int]], Iterator[MicroBatch]]:
        """Return micro-batches that leave room for a backward pass, first as indices into `examples`."""
        if (
            self._source.project.settings.train.gradient_checkpointing
            and not self._model.is_gradient_checkpointing
        ):
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        plan = replace(self._plan, pass_tokens=BACKWARD_TOKENS[self._plan.device])
        groups = split_micro_batches(examples, plan, 0, self._path.packed)
        device, packed = self._model.device, self._path.packed
        return groups, (collate([examples[index] for index in group], device, packed) for group in groups)

    def direction(
        self, _: Sequence[Example], responses: Sequence[Example], sample: Sequence[Example]
    ) -> Iterator[dict[int, influence.Direction]]:
        """Yield the one `Direction` of all the responses, with the curvature that the sample gives."""
        with self._running():
            of_responses = collate(responses, self._model.device, self._path.packed)
            batches = self._for_backward(sample)[1]
            direction = influence.direction_of(self._model, of_responses, batches, self._path.chunked)
        yield {0: direction}

    def influences(
        self, examples: Sequence[Example], direction: influence.Direction
    ) -> Iterator[dict[int, list]]:
        """Yield each sequence's influence on each of the direction's responses."""
        groups, batches = self._for_backward(examples)
        results = influence.influences(self._model, batches, direction, self._path.chunked)
        for indices in groups:
            with self._running():
                values = next(results).cpu().chunk(len(indices))
            yield {index: part.tolist() for index, part in zip(indices, values, strict=True)}

    @cached_property
    def _predictor(self) -> Predictor:
        assert self._generation
        project = self._source.project
        tokenizer = load_tokenizer(project, self._source.model)
        stops = self._generation.stop_token_ids
        predictor = Predictor(self._model, tokenizer, stops, project.settings.data.add_tokens)
        predictor.tools = tool_use_of(project, tokenizer)
        return predictor

    def _sample(self, completions: list[Completion], batch_size: int) -> Iterator[None]:
        """Fill in the completions, fewer at a time if their cache would be too large or memory runs out."""
        stops, device = self._predictor.stop_token_ids, self._model.device
        while completions := [each for each in completions if not each.is_done]:
            longest = max(len(each.prompt) + each.max_tokens for each in completions)
            size = max(min(batch_size, len(completions), self._batch_tokens // longest), 1)
            try:
                yield from sample_in_passes(
                    self._sharing, completions, stops, device, cached=self._path.cached, batch_size=size
                )
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._batch_tokens = size * longest // 2
                for completion in completions:
                    if not completion.is_done:
                        completion.tokens.clear()

    def complete(self, examples: Sequence[Example]) -> Iterator[dict[int, tuple[PromptCase, Prediction]]]:
        """Yield each example's case, with the model's greedy completion of it."""
        assert self._generation
        predictor = self._predictor
        cases = [predictor.case(example) for example in examples]
        batch_size = self._generation.batch_size or BATCH_ROWS[self._plan.device]
        if predictor.tools:  # a completion is not done when its turn is, so a batch is finished as a whole

            def fill(completions: list[Completion]) -> None:
                with self._running():
                    list(self._sample(completions, batch_size))

            for batch in predictor.complete(cases, fill, self._generation.max_new_tokens, batch_size):
                yield {index: (cases[index], prediction) for index, prediction in batch.items()}
            return
        for share in predictor.shares(cases, self._generation.max_new_tokens, BATCHES_AT_ONCE * batch_size):
            passes = self._sample(list(share.values()), batch_size)
            while share:
                with self._running():
                    for _ in passes:
                        if sum(completion.is_done for completion in share.values()) >= batch_size:
                            break
                done = [index for index, completion in share.items() if completion.is_done]
                yield {
                    index: (cases[index], predictor.prediction(share.pop(index)))
                    for index in done[:batch_size]
                }
