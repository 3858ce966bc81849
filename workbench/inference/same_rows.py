"""Gives the models of a comparison the same rows, each with the prompts that are fair to it.

One model leads: the first run, or else the first model. It decides the rows, their references and the loss
mask. Every run is prompted as it was trained. Any other model is prompted as the leading run was.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.config.schema import keys_with
from workbench.config.traits import SHAPES_TOKENS
from workbench.data.columns import ANSWER_ROLES
from workbench.data.dataset import Example
from workbench.data.encoding import Progress
from workbench.data.prepare import find_sources
from workbench.data.sources import DataSource, columns_of
from workbench.data.store import digest_of
from workbench.data.tokenizer import BUILT_IN, load_tokenizer, own_tokenizer
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import examples
from workbench.inference.examples import EvaluationSet
from workbench.inference.stored_model import StoredModel
from workbench.models.config import model_folder
from workbench.objectives import learning_from

_DECIDED_BY_LEAD = {
    "data.columns", "data.encoding", "data.skip_bad_rows", "data.split_turns", "data.train_on_prompt",
    "data.too_long", "data.block_size", "data.format",
}  # fmt: skip
"""The settings that shape tokens by choosing rows or the loss mask. All others shape the prompt."""


def lead_of(sources: Sequence[StoredModel]) -> StoredModel:
    """Return the model whose rows and metrics are used."""
    return next((source for source in sources if source.job), sources[0])


def _template_path(project: Project) -> str | None:
    """Return `data.chat_template` in a form that holds in any project."""
    name = project.settings.data.chat_template
    return name if name is None or name in BUILT_IN else str(project.path(name))


def _follow(source: StoredModel, lead: StoredModel) -> bool:
    """Give a model that wb did not train the leading run's settings. Return whether it reads its tokens."""
    changes: dict[str, Any] = {"data.add_tokens": [], "data.chat_template": None}
    theirs = load_tokenizer(lead.project, lead.model).get_vocab()
    ours = own_tokenizer(source.project, source.model).get_vocab()
    if ours.items() <= theirs.items():  # the run may have added tokens
        saved = model_folder(lead.project, lead.model) / "chat_template.jinja"
        changes["data.chat_template"] = _template_path(lead.project) or (
            str(saved) if saved.is_file() else None
        )
        changes["data.add_tokens"] = [
            token for token in lead.project.settings.data.add_tokens if token in ours
        ]
    else:
        message = f"its tokenizer is not that of {lead.name}, so it is prompted with its own chat template"
        source.findings.append(Finding("note", source.name, message))
    source.project = lead.project.changed(changes)
    return ours == theirs


def _has_same_tokens(source: StoredModel, lead: StoredModel) -> bool:
    """Tell whether two runs were trained on the same tokens, and so prompt their rows alike."""
    return bool(source.job and lead.job and source.job.data["fingerprint"] == lead.job.data["fingerprint"])


def _reading_project(source: StoredModel, led: EvaluationSet) -> Project:
    """Return the settings with which the lead's rows were read, but with this model's way of prompting."""
    own = source.project
    changes = {key: own.value(key) for key in keys_with(SHAPES_TOKENS) if key not in _DECIDED_BY_LEAD}
    changes["data.chat_template"] = _template_path(own)
    if led.kind == "pairs":
        changes["objective"] = learning_from("pairs", "score" if source.is_classifier else "lm")[0].name
    return replace(led.project.changed(changes), day=own.day, as_prompted=own.as_prompted)


def _with_own_prompts(source: StoredModel, file: DataSource, is_whole_file: bool) -> DataSource:
    """Take the prompts from the columns that a run was trained on, if it knows this file."""
    data = source.project.settings.data
    trained = [data.train] if isinstance(data.train, str) else [entry.path for entry in data.train]
    if not source.job or not (is_whole_file or file.name in (data.eval, *trained)):
        return file
    own = columns_of(source.project, file.name)
    prompts = {role: column for role, column in own.items() if role not in ANSWER_ROLES}
    answers = {role: column for role, column in file.columns.items() if role in ANSWER_ROLES}
    return replace(file, columns=prompts | answers)


def _read_again(
    source: StoredModel, led: EvaluationSet, is_whole_file: bool, progress: Progress
) -> EvaluationSet:
    """Tokenize the lead's rows for another model. Rows of other files with the same numbers may come too."""
    project = _reading_project(source, led)
    files = [examples.named_file(led.project)] if is_whole_file else find_sources(led.project)
    row_numbers = {example.row for example in led.examples}
    parts = []
    for file in {file.name: file for file in files if file.name in led.files}.values():
        own_file = _with_own_prompts(source, file, is_whole_file)
        parts.append(examples.read_file(source, project, own_file, progress, row_numbers))
    if any((part.kind == "pairs") != (led.kind == "pairs") for part in parts):
        fix = "Give them the same data.columns with --set."
        raise WorkbenchError("reads the rows as another kind of data", where=source.name, fix=fix)
    return replace(
        led,
        examples=[example for part in parts for example in part.examples],
        labelled_bad=[example for part in parts for example in part.labelled_bad],
        counts=parts[0].counts if is_whole_file else {},
        stop_token_ids=[token for part in parts for token in part.stop_token_ids],
    )


def _token_digest(example: Example) -> int:
    return digest_of(example.input_ids.astype(np.uint32))


def _identity(example: Example, data: EvaluationSet) -> Hashable:
    """Return what tells an example from the others, whichever model it is tokenized for."""
    place = example.file, example.line, example.row
    if example.last_turn and data.kind != "pairs":  # under data.split_turns, a row may give several
        return place, sum(message["role"] == "assistant" for message in example.last_turn["messages"])
    if data.kind in ("pairs", "prompts"):
        return place
    return place, _token_digest(example)  # a block of text is the same only if its tokens are


def _in_common(lead: StoredModel, led: EvaluationSet, sets: list[EvaluationSet]) -> list[EvaluationSet]:
    """Keep the examples that every model has, in the lead's order."""
    by_identity = [{_identity(example, led): example for example in data.examples} for data in sets]
    wanted = [_identity(example, led) for example in led.examples]
    common = [identity for identity in wanted if all(identity in known for known in by_identity)]
    if not common:
        fix = "Plain text can be compared only between models that share a tokenizer."
        if led.kind != "text":
            fix = "If the rows are too long, --set data.block_size higher."
        raise WorkbenchError("no example suits all the models", where=led.name, fix=fix)
    if left_out := len(wanted) - len(common):
        message = (
            f"{left_out:,} of {len(wanted):,} examples are left out for all models, as one cannot take them"
        )
        lead.findings.append(Finding("warning", led.name, message))
    return [
        replace(data, examples=[known[identity] for identity in common])
        for data, known in zip(sets, by_identity, strict=True)
    ]


def _warn_if_trained_on(source: StoredModel, data: EvaluationSet) -> None:
    """Warn if a run trained on these rows, as one with another seed does on another's held-out rows."""
    if not source.dataset:
        return
    trained: set[Hashable] = set()
    for store, indices in source.dataset.train.parts:
        records = store.index[indices]
        if store.kind == "text":
            trained.update(records["digest"].tolist())
        elif store.name in data.files:
            files = [store.facts["files"][index] for index in records["file"].tolist()]
            trained.update(zip(files, records["row"].tolist(), strict=True))
    count = sum((each.file, each.row) in trained or _token_digest(each) in trained for each in data.examples)
    if count:
        message = f"was trained on {count:,} of these {len(data.examples):,} examples, which flatters it"
        fix = "Give --data a file that none of the models was trained on."
        source.findings.append(Finding("warning", source.name, message, fix, code="trained_on_rows"))


def same_rows(
    sources: Sequence[StoredModel], is_whole_file: bool, data_is_overridden: bool, progress: Progress
) -> list[EvaluationSet]:
    """Return each model's examples, which are of the same rows in the same order.

    They are all rows of the file that data.eval names if `is_whole_file`, and else the lead's held-out ones.
    """
    lead = lead_of(sources)
    shares_tokens = []
    for source in sources:
        if source is lead:
            shares_tokens.append(True)
        elif source.job:
            shares_tokens.append(not (is_whole_file or data_is_overridden) and _has_same_tokens(source, lead))
        elif lead.job and not (lead.is_classifier or source.is_classifier):
            shares_tokens.append(_follow(source, lead))
        else:
            shares_tokens.append(False)
    if is_whole_file:
        led = examples.every_row(lead, progress)
    else:  # if any model reads the files, all must, since they may have changed since the lead's training
        led = examples.held_out(lead, data_is_overridden or not all(shares_tokens), progress)
    sets = [
        led if shares else _read_again(source, led, is_whole_file, progress)
        for source, shares in zip(sources, shares_tokens, strict=True)
    ]
    if not all(shares_tokens):
        sets = _in_common(lead, led, sets)
    if len(sources) > 1:
        for source, data in zip(sources, sets, strict=True):
            _warn_if_trained_on(source, data)
    return sets
