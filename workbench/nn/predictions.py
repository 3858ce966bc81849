"""Completes examples' prompts greedily, and scores the completions against the examples' references.

`wb eval`, `wb predict` and the evaluations of a run all go through this module, so their scores agree.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.data.dataset import IGNORED, Example
from workbench.data.thoughts import without_empty_thought
from workbench.models.config import POSITION_KEYS
from workbench.nn.generation import Completion
from workbench.nn.reward_text import CompletionDecoder
from workbench.nn.saving import stop_tokens
from workbench.nn.tool_use import ToolUse, Transcript, sample_turns
from workbench.scoring.cases import Completed, RowValues
from workbench.scoring.rows import ScoredRow
from workbench.scoring.scorers import Scorers

TEXT_PROMPT_TOKENS = 32
"""The longest prompt that is taken from a block of plain text."""

BATCHES_AT_ONCE = 4
"""The sampler is given this many batches at a time, so that it has prompts to replace finished ones. They are
of like length, since its cache is sized for the longest."""

Sample = Callable[[list[Completion]], None]
"""Fills in a batch of completions, as `nn.generation.sample` does."""


@dataclass(frozen=True)
class PromptCase:
    """A prompt to complete, and what the completion is checked against."""

    prompt_ids: np.ndarray
    """The tokens that came before the completion in training."""
    messages: list[dict[str, Any]]
    """The turns of the prompt."""
    reference: str | None
    file: str
    line: int
    row_values: RowValues = field(default_factory=RowValues)
    template_kwargs: dict[str, Any] | None = None
    """The row's variables of the chat template, with which the results of tools are written."""

    @property
    def prompt(self) -> str:
        """The text of the prompt's last turn."""
        return self.messages[-1]["content"] if self.messages else ""


class Prediction(NamedTuple):
    """What a model wrote for one case."""

    text: str
    cut: bool
    """Whether it hit the token limit, or the end of the model's context, before any stop token."""
    is_finite: bool
    """False if it ended because the model's logits were not finite."""
    ids: Sequence[int] = ()
    """Its tokens, with the stop token if it reached one."""
    earlier: Transcript | None = None
    """If the model had tools: what came before its last turn, which the other fields describe."""


class Predictor:
    """Knows, for one model, which prompt an example has, where a completion ends and what its text is."""

    tools: ToolUse | None = None
    """If it is set, `complete` lets the model call these."""

    def __init__(
        self, model: Any, tokenizer: Any, learnt_stops: Sequence[int], added_tokens: Collection[str] = ()
    ) -> None:
        """`learnt_stops` end the completions of the data. `added_tokens` are those of `data.add_tokens`."""
        self._decoder = CompletionDecoder(tokenizer, added_tokens)
        self.stop_token_ids = {*stop_tokens(model, list(learnt_stops)), tokenizer.eos_token_id} - {None}
        """The model's own stop tokens, those that it learnt, and the tokenizer's EOS."""
        config = model.config.get_text_config()
        stated = (getattr(config, key, None) for key in POSITION_KEYS)
        self._positions = next((value for value in stated if isinstance(value, int) and value > 0), None)

    def text(self, ids: Sequence[int] | np.ndarray) -> str:
        """Decode tokens as scorers are to see them."""
        return self._decoder.text(ids)

    def case(self, example: Example) -> PromptCase:
        """Return an example's prompt and reference.

        Those of a conversation belong to its last trained turn, and those of a pair to its chosen side.
        """
        of_row = example.file, example.line, example.row_values
        if example.messages:
            return PromptCase(
                example.input_ids, example.messages, example.reference, *of_row, example.template_kwargs
            )
        if turn := example.last_turn:
            lost_ids = np.array(turn.get("lost_ids", []), np.int64)
            ids = np.concatenate([example.input_ids[: turn["start"]], lost_ids])
            return PromptCase(ids, turn["messages"], turn["reference"], *of_row)
        return self._case_from_tokens(example)

    def _case_from_tokens(self, example: Example) -> PromptCase:
        """Split plain text, or a conversation from an older store, where its loss mask last begins."""
        is_trained = example.labels != IGNORED
        start = int(np.flatnonzero(is_trained[1:] & ~is_trained[:-1])[-1]) + 1
        if start == 1:  # the loss mask covers everything
            start = min(TEXT_PROMPT_TOKENS, (len(is_trained) + 1) // 2)
        ids = example.input_ids[:start]
        rest = example.input_ids[start:][is_trained[start:]]
        reference = self.text([token for token in rest if token not in self.stop_token_ids])
        messages = [{"role": "user", "content": self.text(ids)}]
        return PromptCase(ids, messages, without_empty_thought(reference), example.file, example.line)

    def _room(self, case: PromptCase, max_new_tokens: int) -> int:
        """Return how many tokens may follow the prompt. None may if it is empty, or fills the context."""
        if not len(case.prompt_ids):
            return 0
        if self._positions is None:
            return max_new_tokens
        return max(0, min(max_new_tokens, self._positions - len(case.prompt_ids)))

    def prediction(self, completion: Completion) -> Prediction:
        """Read off what a finished completion says."""
        tokens = completion.tokens if completion.is_finite else completion.tokens[:-1]
        # The sampler may know fewer stop tokens, and have gone on past one.
        stop = next((index for index, token in enumerate(tokens) if token in self.stop_token_ids), None)
        text = without_empty_thought(self.text(tokens[:stop]))
        if stop is not None:
            return Prediction(text, cut=False, is_finite=True, ids=tokens[: stop + 1])
        return Prediction(text, cut=completion.is_finite, is_finite=completion.is_finite, ids=tokens)

    def shares(
        self, cases: Sequence[PromptCase], max_new_tokens: int, size: int, rank: int = 0, world_size: int = 1
    ) -> Iterator[dict[int, Completion]]:
        """Yield this rank's completions to fill in, `size` at a time and by index into `cases`.

        The longest prompts come first, so that a lack of memory shows at once. Every rank gets equally many
        shares, as ZeRO-3 needs, so one may be empty.
        """
        order = sorted(range(len(cases)), key=lambda index: -len(cases[index].prompt_ids))
        for start in range(0, len(order), size * world_size):
            yield {
                index: Completion(cases[index].prompt_ids, self._room(cases[index], max_new_tokens))
                for index in order[start : start + size * world_size][rank::world_size]
            }

    def complete(
        self,
        cases: Sequence[PromptCase],
        sample: Sample,
        max_new_tokens: int,
        size: int,
        rank: int = 0,
        world_size: int = 1,
    ) -> Iterator[dict[int, Prediction]]:
        """Complete each of this rank's `shares`, and yield its predictions."""

        def sample_turn(completions: list[Completion]) -> None:
            sample([completion for completion in completions if completion.max_tokens])

        for share in self.shares(cases, max_new_tokens, size, rank, world_size):
            kwargs = [cases[index].template_kwargs for index in share]
            transcripts = sample_turns(self.tools, list(share.values()), sample_turn, kwargs)
            yield {
                index: self.prediction(completion)._replace(earlier=earlier if self.tools else None)
                for (index, completion), earlier in zip(share.items(), transcripts, strict=True)
            }


def completed(case: PromptCase, prediction: Prediction) -> Completed:
    """Join a prediction with its row, as scorers take it."""
    if earlier := prediction.earlier:
        return Completed(
            case, prediction.text, [*earlier.tokens, *prediction.ids], earlier.messages(prediction.text)
        )
    return Completed(case, prediction.text, prediction.ids)


def scored_rows(
    pairs: Collection[tuple[PromptCase, Prediction]], scorers: Scorers, model: str = ""
) -> list[ScoredRow]:
    """Score predictions as one batch. One that ended in logits that were not finite scores 0."""
    scores = iter(scorers.score_all([completed(*pair) for pair in pairs if pair[1].is_finite]))
    return [
        ScoredRow(
            model=model,
            file=case.file,
            line=case.line,
            prompt=case.prompt,
            reference=case.reference,
            completion=prediction.text,
            scores=next(scores) if prediction.is_finite else dict.fromkeys(scorers.names, 0.0),
            cut=prediction.cut,
        )
        for case, prediction in pairs
    ]
