"""The examples that `wb eval` measures a model on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.config.project import FILE_NAME
from workbench.data.cache import load_stores
from workbench.data.dataset import Example, Examples
from workbench.data.encoding import Progress
from workbench.data.prepare import examine
from workbench.data.sources import find_source
from workbench.data.tokenizer import own_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.classifier_pairs import read_pairs
from workbench.inference.stored_model import StoredModel
from workbench.models.locate import locate_model
from workbench.objectives import learning_from

GIVE_DATA = "Give --data a file of conversations, text or preference pairs."


@dataclass(frozen=True)
class EvaluationSet:
    name: str
    kind: str
    examples: Sequence[Example]
    counts: dict[str, int]
    """Of a whole file: its rows, and those that were cut or left out."""


def _checked(source: StoredModel, chosen: EvaluationSet) -> EvaluationSet:
    if source.is_classifier and chosen.kind != "pairs":
        message = f"no preference pairs, and {source.name} can only score answers"
        raise WorkbenchError(message, where=chosen.name, fix="Give --data a file with chosen and rejected.")
    if chosen.kind == "prompts":
        raise WorkbenchError("only prompts, with no answers to measure", where=chosen.name, fix=GIVE_DATA)
    if not len(chosen.examples):
        reasons = "; ".join(finding.message for finding in source.findings if finding.level == "warning")
        fix = "If the rows are too long, --set data.block_size higher."
        raise WorkbenchError(f"no example is left: {reasons}", where=chosen.name, fix=fix)
    return chosen


def _bare_tokenizer(source: StoredModel) -> Any:
    """That of a classifier that was not trained here, and has no chat template."""
    if source.job or not source.is_classifier:
        return None
    tokenizer = own_tokenizer(source.project, source.model)
    return None if tokenizer.chat_template else tokenizer


def every_row(source: StoredModel, progress: Progress) -> EvaluationSet:
    """Of the file that data.eval names."""
    project = source.project
    if project.settings.rollouts:  # which would read answers as references
        project = project.changed({"objective": learning_from("conversations")[0].name})
    name = str(project.settings.data.eval)
    file = find_source(project, "data.eval", name, project.settings.data.columns)
    if tokenizer := _bare_tokenizer(source):
        return _checked(source, EvaluationSet(name, *read_pairs(source, tokenizer, file)))
    (store,), _ = load_stores(project, source.model, [file], progress, None)
    source.findings += [Finding(**finding) for finding in store.facts["findings"]]
    counts = {key: store.facts[key] for key in ("rows", "truncated", "dropped")}
    return _checked(
        source, EvaluationSet(name, store.facts["kind"], Examples([(store, np.arange(len(store)))]), counts)
    )


def held_out(source: StoredModel, is_changed: bool, progress: Progress) -> EvaluationSet:
    """A run's own, as training saw them, unless the settings are changed; else the project's."""
    project, data = source.project, source.project.settings.data
    if not source.job and not (project.root / FILE_NAME).is_file():
        raise WorkbenchError("there is no project here whose held-out rows to use", fix=GIVE_DATA)
    if source.job:  # as a stage, an sft run may have learnt the chosen side of pairs
        project = replace(project, stage=source.name)
    bare = _bare_tokenizer(source)
    if is_changed or not (dataset := source.dataset):
        dataset = examine(project, locate_model(project) if bare else source.model, progress)
        source.findings += dataset.findings
    if source.job and dataset.manifest["fingerprint"] != source.job.data["fingerprint"]:
        message = "the data or its tokens are not those of training, so these rows may have been trained on"
        source.findings.append(Finding("warning", source.name, message))
    if not dataset.eval:
        raise WorkbenchError("no rows are held out", where=project.where("data.eval"), fix=GIVE_DATA)
    name = f"the held-out rows of {', '.join(dataset.eval)}"
    parts = [part for held in dataset.eval.values() for part in held.parts]
    kinds = {store.facts["kind"] for store, _ in parts}
    if "pairs" in kinds and len(kinds) > 1:
        raise WorkbenchError("pairs, mixed with other data", where=name, fix=GIVE_DATA)
    examples: Sequence[Example] = Examples(parts)
    if bare:  # the project's model has chosen the rows
        columns = {} if isinstance(data.train, str) else {entry.path: entry.columns for entry in data.train}
        examples = []
        for store, held in parts:
            key = "data.eval" if store in dataset.eval_stores else "data.train"
            file = find_source(project, key, store.name, columns.get(store.name) or data.columns)
            examples += read_pairs(source, bare, file, set(store.index["row"][held].tolist()))[1]
    return _checked(
        source, EvaluationSet(name, "prompts" if "prompts" in kinds else min(kinds), examples, {})
    )
