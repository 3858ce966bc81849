"""Measures a model's loss or preference accuracy for `wb eval`, with the code that training uses."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from workbench.data.dataset import Example
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.examples import EvaluationSet
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import base_of
from workbench.models.config import model_config
from workbench.models.kinds import class_index
from workbench.models.packing import why_padded
from workbench.models.recorded import starting_model
from workbench.nn import forward, four_bit
from workbench.nn.batches import MicroBatch, collate, sequences_of, split_micro_batches
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.loading import attention_for
from workbench.nn.losses import Outputs, PreferenceLoss, RewardModelLoss, loss_for, margins_of
from workbench.nn.self_check import check_model
from workbench.objectives import REFERENCE
from workbench.runs.self_check import FastPath

WINDOW = 256
"""How many examples at a time are sorted by length into micro-batches."""

Say = Callable[[str], None]
"""Shows a line of progress."""
ReadOut = Callable[[Any, MicroBatch, FastPath], torch.Tensor]
"""Runs a model on a micro-batch, and returns a row of float64 numbers for each sequence."""


def _log_prob_and_count(model: Any, batch: MicroBatch, path: FastPath) -> torch.Tensor:
    sums = batch.sequence_sums(forward.predict(model, batch, chunked=path.chunked).log_probs)
    return torch.stack([sums, sums.new_tensor(batch.label_counts)], 1)


def _score(preferred_class: int, model: Any, batch: MicroBatch, _path: FastPath) -> torch.Tensor:
    return forward.log_odds(forward.scores(model, batch).double(), preferred_class)


def _run_model(source: StoredModel, examples: Sequence[Example], read_out: ReadOut, say: Say) -> torch.Tensor:
    """Load the model, and return its row for each sequence in order. A pair's chosen side comes first."""
    plan = loading.plan_for(source)
    train = source.project.settings.train
    longest = max(len(sequence.input_ids) for example in examples for sequence in sequences_of(example))
    packed = not why_padded(model_config(source.project, source.model), train, longest)
    model = loading.load(source, plan.dtype, merged=False, attn_implementation=attention_for(train, packed))
    four_bit.keep_layout(model)
    rows = []
    with loading.explaining("run it", source.name), torch.no_grad(), sums_in_fp32(plan):
        model.to(plan.device)
        checked = check_model(model, source.name, FastPath(packed=packed), longest)
        for warning in checked.warnings:
            source.findings.append(Finding("warning", source.name, f"self-check: {warning}"))
        path = checked.path
        for start in range(0, len(examples), WINDOW):
            window = examples[start : start + WINDOW]
            by_index: dict[int, torch.Tensor] = {}
            for indices in split_micro_batches(window, plan, 0, path.packed):
                say(f"Evaluating {source.name}: {start + len(by_index):,} of {len(examples):,}")
                batch = collate([window[index] for index in indices], model.device, path.packed)
                read = read_out(model, batch, path).cpu()
                by_index.update(zip(indices, read.chunk(len(indices)), strict=True))
            rows.append(torch.cat([by_index[index] for index in range(len(window))]))
    return torch.cat(rows)


def _accuracy(rewards: torch.Tensor) -> float:
    """The share of pairs whose chosen side has the higher reward. NaN if any reward is not finite."""
    if not rewards.isfinite().all():
        return torch.nan
    return float((margins_of(rewards) > 0).double().mean())


def _preference_measures(rewards: torch.Tensor, judged_by: str) -> dict[str, Any]:
    margins = margins_of(rewards)
    return {
        "accuracy": _accuracy(rewards),
        "pairs": len(margins),
        "ties": int((margins == 0).sum()),
        "margin": float(margins.mean()),
        "judged_by": judged_by,
    }


def _own_rewards(
    source: StoredModel, loss: PreferenceLoss, examples: Sequence[Example], say: Say
) -> torch.Tensor:
    """Compute each sequence's reward as the preference loss that the run was trained with defines it."""
    assert source.job
    start = None
    if REFERENCE in source.project.settings.roles:
        start = starting_model(source.project, source.job)  # first, so that a missing one is reported at once
    log_probs, counts = _run_model(source, examples, _log_prob_and_count, say).unbind(1)
    outputs = Outputs(log_probs=log_probs, label_counts=counts.long().tolist())
    if start:
        source.warn_if_replaced(start, "adapter")
        if not source.project.settings.lora.rank:  # an adapter's base was checked when the run was opened
            source.warn_if_replaced(base_of(start), "weights")
        gc.collect()  # so that only one model is in memory at a time
        reference = StoredModel("its reference", source.project, start)
        reference_log_probs = _run_model(reference, examples, _log_prob_and_count, say)[:, 0]
        source.findings.extend(reference.findings)
        outputs = replace(outputs, reference_log_probs=reference_log_probs)
    return loss.rewards(outputs)


def _measures(source: StoredModel, data: EvaluationSet, label: str | None, say: Say) -> dict[str, Any]:
    if source.is_classifier:
        preferred = class_index(source.project, source.model, label, "--label", "Name the preferred one.")
        scores = _run_model(source, data.examples, partial(_score, preferred), say)
        return _preference_measures(scores, RewardModelLoss.judged_by)
    loss = loss_for(source.project.settings) if source.job else None
    if data.kind == "pairs" and isinstance(loss, PreferenceLoss):
        return _preference_measures(_own_rewards(source, loss, data.examples, say), loss.judged_by)
    log_probs, counts = _run_model(source, data.examples, _log_prob_and_count, say).unbind(1)
    if data.kind == "pairs":
        per_token = {"accuracy_per_token": _accuracy(log_probs / counts)}
        return _preference_measures(log_probs, "log_probability") | per_token
    cross_entropy = -log_probs.sum() / counts.sum()
    return {
        "loss": float(cross_entropy),
        "perplexity": float(cross_entropy.exp()),
        "tokens": int(counts.sum()),
        "examples": len(log_probs),
    }


def measure(source: StoredModel, data: EvaluationSet, label: str | None, say: Say) -> dict[str, Any]:
    """Return the JSON of `wb eval`. A result that is not finite also adds an error to `source.findings`.

    Text and conversations give the next-token loss and the perplexity. Preference pairs give the accuracy:
    by a classifier's score of the class `label`, by the reward of the preference loss that a run was trained
    with, or else by the completions' log-probabilities.
    """
    result = _measures(source, data, label, say)
    dtype = loading.plan_for(source).dtype
    if not torch.tensor(result.get("loss", result.get("margin"))).isfinite():
        fix = "Try --dtype fp32. `wb doctor` finds the layer that overflows."
        source.findings.append(Finding("error", source.name, f"its outputs are not finite in {dtype}", fix))
    return result | data.counts | {"model": source.name, "data": data.name, "dtype": dtype}
