"""Loss and preference accuracy, computed as training computes them."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.dataset import Example
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading
from workbench.inference.examples import EvaluationSet
from workbench.inference.stored_model import StoredModel
from workbench.models.adapters import base_of
from workbench.models.config import model_config
from workbench.models.kinds import reward_class
from workbench.models.packing import why_padded
from workbench.models.recorded import starting_model
from workbench.nn import forward
from workbench.nn.batches import MicroBatch, collate, sides, split_micro_batches
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.loading import attention_for

WINDOW = 256
"""How many examples are sorted into passes at a time."""

Reading = Callable[[Any, MicroBatch], torch.Tensor]


def _log_probabilities(model: Any, batch: MicroBatch) -> torch.Tensor:
    sums = batch.sums(forward.predict(model, batch).log_probs)
    return torch.stack([sums, sums.new_tensor(batch.counts)], 1)


def _scores(wanted: int, model: Any, batch: MicroBatch) -> torch.Tensor:
    return forward.log_odds(forward.scores(model, batch).double(), wanted)


def _read(
    source: StoredModel, examples: Sequence[Example], reading: Reading, say: Callable[[str], None]
) -> torch.Tensor:
    """In float64, a row for each sequence. The chosen and the rejected side of a pair follow each other."""
    plan, train = loading.plan_for(source), source.project.settings.train
    longest = max(len(side.input_ids) for example in examples for side in sides(example))
    packed = not why_padded(model_config(source.project, source.model), train, longest)
    attention = attention_for(train, packed)
    model, rows = loading.load(source, plan.dtype, merged=False, attn_implementation=attention), []
    with loading.explaining("run it", source.name), torch.no_grad(), sums_in_fp32(plan):
        model.to(plan.device)
        for start in range(0, len(examples), WINDOW):
            window, found = examples[start : start + WINDOW], dict[int, torch.Tensor]()
            for group in split_micro_batches(window, plan, 0, packed):
                say(f"Evaluating {source.name}: {start + len(found):,} of {len(examples):,}")
                batch = collate([window[index] for index in group], model.device, packed)
                found.update(zip(group, reading(model, batch).cpu().chunk(len(group)), strict=True))
            rows.append(torch.cat([found[index] for index in range(len(window))]))
    return torch.cat(rows)


def _accuracy(rewards: torch.Tensor) -> float:
    return float((rewards[0::2] > rewards[1::2]).double().mean()) if rewards.isfinite().all() else torch.nan


def _preferences(rewards: torch.Tensor, judged_by: str) -> dict[str, Any]:
    margins = rewards[0::2] - rewards[1::2]
    return {
        "accuracy": _accuracy(rewards),
        "pairs": len(margins),
        "ties": int((margins == 0).sum()),
        "margin": float(margins.mean()),
        "judged_by": judged_by,
    }


def _class_of(source: StoredModel, label: str | None) -> int:
    asking = Settings.model_validate({"objective": "ppo", "ppo": {"reward_label": label}})
    try:
        return reward_class(Project(source.project.root, asking), source.model)
    except WorkbenchError as error:
        raise WorkbenchError(error.message, where="--label", fix="Name the preferred one.") from None


def _measures(
    source: StoredModel, chosen: EvaluationSet, label: str | None, say: Callable[[str], None]
) -> dict[str, Any]:
    if source.is_classifier:
        reading = partial(_scores, _class_of(source, label))
        return _preferences(_read(source, chosen.examples, reading, say), "score")
    is_dpo = chosen.kind == "pairs" and source.objective == "dpo"
    start = starting_model(source.project, source.job) if is_dpo and source.job else None
    sums, counts = _read(source, chosen.examples, _log_probabilities, say).unbind(1)
    if start:
        source.warn_if_replaced(start, "adapter")
        if not source.project.settings.lora.rank:  # an adapter's base has been looked at
            source.warn_if_replaced(base_of(start), "weights")
        gc.collect()  # one model at a time
        reference = StoredModel("its reference", source.project, start)
        before = _read(reference, chosen.examples, _log_probabilities, say)[:, 0]
        return _preferences(source.project.settings.dpo.beta * (sums - before), "implicit_reward")
    if chosen.kind == "pairs":
        return _preferences(sums, "log_probability") | {"accuracy_per_token": _accuracy(sums / counts)}
    loss = -sums.sum() / counts.sum()
    return {
        "loss": float(loss),
        "perplexity": float(loss.exp()),
        "tokens": int(counts.sum()),
        "examples": len(sums),
    }


def measure(
    source: StoredModel, chosen: EvaluationSet, label: str | None, say: Callable[[str], None]
) -> dict[str, Any]:
    result, dtype = _measures(source, chosen, label, say), loading.plan_for(source).dtype
    if not torch.tensor(result.get("loss", result.get("margin"))).isfinite():
        fix = "Try --dtype fp32. `wb doctor` finds the layer that overflows."
        source.findings.append(Finding("error", source.name, f"its outputs are not finite in {dtype}", fix))
    return result | chosen.counts | {"model": source.name, "data": chosen.name, "dtype": dtype}
