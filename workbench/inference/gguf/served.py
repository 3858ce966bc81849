"""Measures a GGUF file in llama.cpp itself: its logits, where it stops, and the held-out rows."""

import numpy as np
import torch

from workbench.data.dataset import IGNORED, Example
from workbench.errors import WorkbenchError
from workbench.inference.checked_rows import CheckedRows, Readings, Say
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.gguf.server import LlamaServer
from workbench.inference.logits_check import LogitsCheck
from workbench.nn.batches import sequences_of
from workbench.nn.generation import Completion
from workbench.nn.predictions import Prediction
from workbench.scoring.rows import ScoredRow

TOP_TOKENS = 100
"""At each position, how many of llama.cpp's likeliest tokens have their log-probabilities compared."""
_Known = dict[tuple[int, ...], float]
"""By a sequence of ids, the log-probability of the last."""


def stops_at(llama: LlamaServer, token: int) -> bool:
    """Make llama.cpp write a token, and return whether that ends its answer."""
    body = {"prompt": llama.tokenize("a"), "n_predict": 2, "temperature": 0, "logit_bias": [[token, 1e9]]}
    return llama.request("/completion", body)["stop_type"] == "eos"


def compare_served_logits(llama: LlamaServer, ids: list[int], logits: torch.Tensor) -> LogitsCheck:
    """Compare llama.cpp's log-probabilities after each of `ids` with the source's `logits`."""
    expected = logits.double().log_softmax(-1)
    largest, squares, same_top_tokens = 0.0, [], 0
    for position in range(len(ids)):
        found = llama.next_log_probs(ids[: position + 1], TOP_TOKENS)
        # The server takes the logarithm of an fp32 probability, so the least likely tokens have none.
        found = {token: value for token, value in found.items() if value is not None and value > -80}
        if not found:  # it reports NaN as null
            fix = "Use a --quantize with more range, such as bf16."
            message = "its logits are not finite in llama.cpp"
            raise WorkbenchError(message, where=FILE_NAME, fix=fix, exit_code=1)
        differences = torch.tensor(list(found.values())) - expected[position, list(found)]
        largest = max(largest, float(differences.abs().max()))
        squares.append((differences - differences.mean()).square())
        same_top_tokens += max(found, key=found.__getitem__) == int(expected[position].argmax())
    spread = (expected - expected.mean(-1, keepdim=True)).square().mean().sqrt()
    relative_difference = float(torch.cat(squares).mean().sqrt() / spread)
    return LogitsCheck(largest, relative_difference, same_top_tokens / len(ids), len(ids))


def _log_probability(llama: LlamaServer, sequence: Example, known: _Known) -> float:
    ids = sequence.input_ids.tolist()
    total = 0.0
    for position in np.flatnonzero(sequence.labels[1:] != IGNORED) + 1:
        log_prob = known.get(tuple(ids[: position + 1]))
        total += llama.log_probs(ids[:position], [ids[position]])[0] if log_prob is None else log_prob
    return total


def served_rows(llama: LlamaServer, rows: CheckedRows, say: Say) -> list[ScoredRow]:
    """Run the rows in llama.cpp, from the ids of training.

    A row is completed first. As far as that gives the row's own answer, the loss takes no more requests.
    """
    assert rows.predictor
    stop_token_ids = rows.predictor.stop_token_ids
    known: _Known = {}

    def sample(completions: list[Completion]) -> None:
        for completion in completions:
            prompt = completion.prompt.tolist()
            answer = llama.complete(prompt, completion.max_tokens)
            completion.tokens = answer.ids
            completion.stopped = not stop_token_ids.isdisjoint(answer.ids[-1:])
            for length, log_prob in enumerate(answer.log_probs, 1):
                known[*prompt, *answer.ids[:length]] = log_prob

    totals = []
    predictions: list[Prediction] = []
    for index, example in enumerate(rows.examples):
        say(f"Running held-out row {index + 1} of {len(rows.examples)} in llama.cpp")
        known.clear()
        if rows.generates:
            (batch,) = rows.predictor.complete([rows.cases[index]], sample, rows.max_new_tokens, 1)
            predictions.append(batch[0])
        if rows.has_completions:
            totals.append([_log_probability(llama, sequence, known) for sequence in sequences_of(example)])
    return rows.scored(Readings(totals, predictions))
