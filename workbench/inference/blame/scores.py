"""Runs a model over its training rows: for their influence on a response, or its disagreement with them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.inference.blame.rows import BlamedRow, TrainedRows
from workbench.inference.evaluation import WINDOW, Advance, disagreements, not_finite
from workbench.inference.examples import EvaluationSet
from workbench.inference.prompting import PromptFormat
from workbench.inference.replica import Generation, Replica
from workbench.inference.replicas import Replicas
from workbench.inference.stored_model import StoredModel
from workbench.models.config import model_limits
from workbench.nn.prompts import with_completion

CURVATURE_TOKENS = 4096
"""How many tokens of the training data the curvature is estimated on."""
MAX_TOKENS = 4096
"""The most tokens in a prompt and its response together. Memory and time grow with their number."""


@dataclass(frozen=True)
class Response:
    """What a model is blamed for."""

    prompt: str
    text: str
    example: Example
    """The tokens of both, with the response's in the loss mask."""


def _continuation(tokenizer: Any, prompt_ids: list[int], text: str) -> list[int]:
    """Tokenize `text` as it would be after the prompt. Alone, it might be given a leading space."""
    prompt = tokenizer.decode(prompt_ids, clean_up_tokenization_spaces=False)
    joined = tokenizer(prompt + text, add_special_tokens=False, verbose=False).input_ids
    if joined[: len(prompt_ids)] == prompt_ids:
        return joined[len(prompt_ids) :]
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def _room_after(source: StoredModel, ids: Sequence[int]) -> int:
    """Return how many more tokens may follow these. Raise if the model cannot read them."""
    positions, vocabulary = model_limits(source.project, source.model)
    limit = min(positions or MAX_TOKENS, MAX_TOKENS)
    if len(ids) > limit:
        message = f"the prompt and the response have {len(ids):,} tokens, past the limit of {limit:,}"
        raise WorkbenchError(message, fix="Give only the part of the response that is wrong.")
    if vocabulary and max(ids) >= vocabulary:
        raise WorkbenchError("the prompt or the response has a token that the model has no embedding for")
    return limit - len(ids)


def response_to(
    source: StoredModel, prompt: str | Example, text: str | None, system: str | None = None
) -> Response:
    """Join a user's prompt, or a held-out example's, with `text`. With no text, the model writes its own.

    `system` comes before a user's prompt. An example has its own.
    """
    prompt_format = PromptFormat(source)
    if isinstance(prompt, str):
        turns = [{"role": "system", "content": system}] if system else []
        turns.append({"role": "user", "content": prompt})
        prompt_ids = prompt_format.encode(turns)
        _room_after(source, prompt_ids)
        example = Example(np.array(prompt_ids), np.array(prompt_ids), "--prompt", 0, messages=turns)
    else:
        example = prompt
    is_own = text is None
    if text is None or not isinstance(prompt, str):
        # Completing an example also tells where its prompt ends, for which one token is enough.
        limit = source.project.settings.eval.max_new_tokens if text is None else 1
        with Replicas(source, [example], Generation(limit, None, prompt_format.stop_token_ids())) as replicas:
            [batch] = replicas.map(Replica.complete, [example], 1)
        case, prediction = batch[0]
        prompt, prompt_ids = case.prompt, case.prompt_ids.tolist()
        text = prediction.text if text is None else text
    ids = _continuation(prompt_format.tokenizer, prompt_ids, text)
    if is_own:
        ids = ids[: _room_after(source, prompt_ids)]
    if not ids:
        raise WorkbenchError("its response is empty", where=source.name, fix="Give one with --response.")
    _room_after(source, prompt_ids + ids)
    bare = Example(np.array(prompt_ids), np.array(prompt_ids), example.file, example.line)
    return Response(prompt, text, with_completion(bare, ids))


def _towards_loss(example: Example, by_sequence: list[list[float]]) -> np.ndarray:
    """Training raises the probability of a completion, but lowers that of a rejected or bad one."""
    chosen, *rejected = np.array(by_sequence)
    return (-chosen if example.is_good is False else chosen) - sum(rejected)


def _relative(ranked: list[BlamedRow]) -> list[BlamedRow]:
    strongest = max(abs(row.score) for row in ranked) or 1.0
    return [replace(row, score=row.score / strongest) for row in ranked]


def by_influence(
    source: StoredModel, rows: TrainedRows, responses: Sequence[Response], advance: Advance
) -> list[list[BlamedRow]]:
    """Rank the rows by how much they taught each response, in one pass over the data.

    A row's score is its influence, times the number of times that it was trained on, over the largest.
    """
    examples, count = rows.examples, len(rows.examples)
    scores = np.zeros((count, len(responses)))
    advance(f"Loading {source.name}", 0, 0)
    with Replicas(source, examples) as replicas:
        advance("Measuring the curvature", 0, 0)
        asked = [response.example for response in responses]
        [found] = replicas.map(Replica.direction, asked[:1], 1, asked, rows.sample(CURVATURE_TOKENS))
        done = 0
        advance("Tracing the rows", done, count)
        for batch in replicas.map(Replica.influences, examples, WINDOW, found[0]):
            for position, by_sequence in batch.items():
                scores[position] = _towards_loss(examples[position], by_sequence)
            done += len(batch)
            advance("Tracing the rows", done, count)
    if not np.isfinite(scores).all():
        raise WorkbenchError.of(not_finite(source))
    scores *= np.array(list(rows.visits.values()))[:, None]
    return [
        _relative(rows.ranked(dict(zip(rows.visits, each.tolist(), strict=True)), are_additive=True))
        for each in scores.T
    ]


def by_disagreement(source: StoredModel, rows: TrainedRows, advance: Advance) -> list[BlamedRow]:
    """Rank the rows by how far the model still is from what they say.

    A model ends by learning even a wrong row by heart, but later than the right ones. A token loss is
    therefore averaged with those of the row's earlier epochs. The first is left out, since it mostly tells
    how early the row came. (Pleiss et al. 2020, "Identifying Mislabeled Data using the Area Under the Margin
    Ranking", arXiv:2001.10528.)
    """
    names = [store.name for store in rows.dataset.stores]
    data = EvaluationSet(
        ", ".join(names), rows.dataset.stores[0].kind, rows.examples, {}, source.project, names
    )
    scores = disagreements(source, data, advance)
    if not np.isfinite(scores).all():
        raise WorkbenchError.of(not_finite(source))
    earlier = rows.later_losses() if source.project.settings.spec.loss_unit == "token" else {}
    means = {
        index: fmean([now, *earlier.get(index, [])]) for index, now in zip(rows.visits, scores, strict=True)
    }
    return rows.ranked(means, are_additive=False)


def log_probability(source: StoredModel, response: Response) -> float:
    """Return log p(response | prompt)."""
    with Replicas(source, [response.example]) as replicas:
        [batch] = replicas.map(Replica.log_probs, [response.example], 1)
    [(total, _)] = batch[0]
    if not math.isfinite(total):
        raise WorkbenchError.of(not_finite(source))
    return total
