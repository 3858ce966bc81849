"""Chooses the examples of `wb eval` and `wb predict`: a whole file, or the held-out rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.config.root import FILE_NAME
from workbench.data.cache import load_stores
from workbench.data.dataset import Dataset, Example, Examples
from workbench.data.encoding import Progress
from workbench.data.prepare import examine
from workbench.data.sources import DataSource, columns_of, find_source
from workbench.data.tokenizer import own_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference.classifier_pairs import read_pairs
from workbench.inference.stored_model import StoredModel
from workbench.models.locate import locate_model
from workbench.objectives import learning_from

_GIVE_DATA = "Give --data a file of conversations, text or preference pairs."
_ANY_LENGTH = 1 << 24


@dataclass(frozen=True)
class EvaluationSet:
    """Tokenized examples, all of which can be measured in the same way."""

    name: str
    """What the result and messages call the data."""
    kind: str
    """The kind of data, such as `pairs`."""
    examples: Sequence[Example]
    counts: dict[str, int]
    """For a whole file: how many `rows` it has, and how many were `truncated` and `dropped`. Else empty."""
    project: Project
    """The settings that the rows were read with."""
    files: Sequence[str]
    """The names of the sources that the rows come from."""
    stop_token_ids: Sequence[int] = ()
    """The tokens that end the examples' completions."""
    labelled_bad: Sequence[Example] = ()
    """In feedback, the completions that are labelled bad. `examples` holds only the good ones."""


def _with_bad_apart(source: StoredModel, data: EvaluationSet) -> EvaluationSet:
    """Keep a bad completion from being measured as one that the model should write."""
    if data.kind != "feedback":
        return data
    good = [example for example in data.examples if example.is_good is not False]
    bad = [example for example in data.examples if example.is_good is False]
    if bad and not good:
        raise WorkbenchError("no completion is labelled good", where=data.name, fix=_GIVE_DATA)
    if bad:
        message = f"the loss and the scores leave out the {len(bad):,} completions that are labelled bad"
        source.findings.append(Finding("note", data.name, message))
    return replace(data, examples=good, labelled_bad=bad)


def _refuse_unusable(source: StoredModel, data: EvaluationSet) -> None:
    if source.is_classifier and data.kind != "pairs":
        message = f"no preference pairs, and {source.name} can only score completions"
        raise WorkbenchError(message, where=data.name, fix="Give --data a file with chosen and rejected.")
    if not len(data.examples):
        reasons = "; ".join(finding.message for finding in source.findings if finding.level == "warning")
        fix = "If the rows are too long, --set data.block_size higher."
        raise WorkbenchError(f"no example is left: {reasons}", where=data.name, fix=fix)


def _tokenizer_without_template(source: StoredModel) -> Any:
    """Return the tokenizer of a classifier that wb did not train and that has no chat template, else None."""
    if source.job or not source.is_classifier:
        return None
    tokenizer = own_tokenizer(source.project, source.model)
    return None if tokenizer.chat_template else tokenizer


def _reading_project(source: StoredModel) -> Project:
    """Return the settings to tokenize with. A classifier reads finished turns, whoever trained it."""
    if source.is_classifier and not source.job:
        return source.project.changed({"objective": learning_from("pairs", "score")[0].name})
    return source.project


def read_file(
    source: StoredModel,
    project: Project,
    file: DataSource,
    progress: Progress,
    row_numbers: Collection[int] | None = None,
) -> EvaluationSet:
    """Tokenize a source for the model with these settings. Take all its rows, or only `row_numbers`."""
    if tokenizer := _tokenizer_without_template(source):
        pairs = read_pairs(source, tokenizer, file, row_numbers)
        return EvaluationSet(file.name, pairs.kind, pairs.examples, pairs.counts, project, [file.name])
    (store,), _ = load_stores(project, source.model, [file], progress, None)
    source.findings += store.findings
    indices = np.arange(len(store))
    if row_numbers is not None:
        indices = indices[np.isin(store.index["row"], list(row_numbers))]
    counts = {key: store.facts[key] for key in ("rows", "truncated", "dropped")}
    examples, stops = Examples([(store, indices)]), store.facts["stop_token_ids"]
    data = EvaluationSet(file.name, store.kind, examples, counts, project, [file.name], stops)
    return _with_bad_apart(source, data)


def named_file(project: Project) -> DataSource:
    """Find the source that data.eval names, which is where --data is put."""
    return find_source(project, "data.eval", str(project.settings.data.eval), columns_of(project))


def every_row(source: StoredModel, progress: Progress) -> EvaluationSet:
    """Tokenize all rows of the file that data.eval names."""
    project = _reading_project(source)
    if project.settings.spec.data_kind == "prompts" and not project.settings.tool_use:
        # An objective that learns from prompts reads a row's completion as the expected answer, and does not
        # tokenize it. Any objective that learns from conversations does, so the completion can be scored.
        # With tools the rows stay prompts, since only prompts offer them.
        project = project.changed({"objective": learning_from("conversations")[0].name})
    elif project.settings.spec.data_kind == "feedback":  # which would take pairs apart
        project = project.changed({"objective": learning_from("pairs", "lm")[0].name})
    data = read_file(source, project, named_file(project), progress)
    _refuse_unusable(source, data)
    return data


def every_prompt(source: StoredModel, progress: Progress) -> EvaluationSet:
    """Tokenize the prompt of each row of the file that data.eval names. The rows need no answer."""
    project = source.project
    if not project.where("data.block_size").is_flag:  # only the model's context limits a prompt
        project = project.changed({"data.block_size": _ANY_LENGTH})
    if source.spec and source.spec.data_kind == "text" and not project.where("data.chat_template").is_flag:
        project = project.changed({"data.chat_template": "raw"})  # it has learnt no template
    data = read_file(source, project, replace(named_file(project), as_prompts=True), progress)
    if data.kind != "prompts":
        fix = "If a column holds them, name it: --set data.columns.prompt=NAME."
        raise WorkbenchError("plain text, with no prompts", where=data.name, fix=fix)
    _refuse_unusable(source, data)
    return data


def _held_out_pairs(source: StoredModel, project: Project, dataset: Dataset, tokenizer: Any) -> list[Example]:
    """Read the dataset's held-out rows from their files again, with a classifier's own tokenizer."""
    pairs = []
    for held in dataset.eval.values():
        for store, indices in held.parts:
            key = "data.eval" if store in dataset.eval_stores else "data.train"
            file = find_source(project, key, store.name, columns_of(project, store.name))
            row_numbers = set(store.index["row"][indices].tolist())
            pairs += read_pairs(source, tokenizer, file, row_numbers).examples
    return pairs


def held_out(source: StoredModel, data_is_overridden: bool, progress: Progress) -> EvaluationSet:
    """Return a run's own held-out rows or, for any other model, those of the project.

    A run's come from its cached tokens, unless those are gone or the command line changes the data.
    """
    project = source.project
    if not source.job and not (project.root / FILE_NAME).is_file():
        raise WorkbenchError("there is no project here whose held-out rows to use", fix=_GIVE_DATA)
    if source.job:
        # A pipeline stage may fine-tune on the chosen side of preference pairs, which is refused elsewhere.
        # The run may have been such a stage, and any value of `stage` allows the same reading again.
        project = replace(project, stage=source.name)
    classifier_tokenizer = _tokenizer_without_template(source)
    dataset = None if data_is_overridden else source.dataset
    if not dataset:
        # A classifier with no chat template cannot reproduce training's tokens, so the project's own model
        # is used to find out which rows are held out.
        model = locate_model(project) if classifier_tokenizer else source.model
        if project.settings.spec.data_kind == "pairs" and not source.job:
            project = _reading_project(source)
        dataset = examine(project, model, progress)
        source.findings += dataset.findings
    if source.job and dataset.manifest["fingerprint"] != source.job.data["fingerprint"]:
        message = "the data or its tokens are not those of training, so these rows may have been trained on"
        source.findings.append(Finding("warning", source.name, message, code="other_data"))
    if not dataset.eval:
        raise WorkbenchError("no rows are held out", where=project.where("data.eval"), fix=_GIVE_DATA)

    name = f"the held-out rows of {', '.join(dataset.eval)}"
    parts = [part for held in dataset.eval.values() for part in held.parts]
    kinds = {store.kind for store, _ in parts}
    if "pairs" in kinds and len(kinds) > 1:
        raise WorkbenchError("pairs, mixed with other data", where=name, fix=_GIVE_DATA)
    kind = "prompts" if "prompts" in kinds else min(kinds)  # text and conversations are measured alike
    examples: Sequence[Example] = Examples(parts)
    if classifier_tokenizer:
        examples = _held_out_pairs(source, project, dataset, classifier_tokenizer)
    data = EvaluationSet(name, kind, examples, {}, project, list(dataset.eval), dataset.stop_token_ids)
    _refuse_unusable(source, data)
    return _with_bad_apart(source, data)
