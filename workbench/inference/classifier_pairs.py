"""Reads preference pairs for a classifier that has no chat template, and so takes the turns as one text.

Training's own tokenization needs a template, so it cannot serve such a model.
"""

from collections.abc import Container
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from workbench.data import sources
from workbench.data.dataset import Example
from workbench.data.encoding import open_reader
from workbench.data.rows import BadRow, checked
from workbench.findings import Finding
from workbench.inference.stored_model import StoredModel
from workbench.nn.reward_text import as_text, encode, max_tokens_of
from workbench.objectives import learning_from


class ClassifierPairs(NamedTuple):
    """What `read_pairs` found in one file."""

    kind: str
    """The kind of data in the file. Unless it is `pairs`, there are no examples."""
    examples: list[Example]
    counts: dict[str, int]
    """How many `rows` the file has, and how many were `truncated` and `dropped`."""


def read_pairs(
    source: StoredModel, tokenizer: Any, file: sources.DataSource, row_numbers: Container[int] | None = None
) -> ClassifierPairs:
    """Tokenize the pairs in a file, or only those in `row_numbers`. Warnings go to `source.findings`."""
    project = source.project.changed({"objective": learning_from("pairs", "score")[0].name})
    reader, report = open_reader(project, file)
    max_tokens = max_tokens_of(source.project, source.model, tokenizer)
    batches = reader.batches() if reader.kind == "pairs" else []
    pairs = []
    truncated = 0
    for row in chain.from_iterable(batches):
        if row_numbers is not None and row.number not in row_numbers:
            continue
        try:
            texts = [checked(as_text(tokenizer, side.messages)) for side in row.content.sides]
        except BadRow as error:
            report.reject(row, error)
            continue
        (chosen, rejected), were_truncated = encode(tokenizer, texts, max_tokens)
        truncated += any(were_truncated)
        pairs.append(replace(chosen, file=row.file, line=row.line, row=row.number, rejected=rejected))
    if report.failed:
        raise report.error()
    source.findings += report.findings(max_tokens)
    if truncated:
        message = (
            f"{truncated:,} of {len(pairs):,} pairs lost their start, "
            f"to fit the classifier's {max_tokens} tokens"
        )
        source.findings.append(Finding("warning", file.name, message))
    counts = {"rows": report.counts["rows"], "truncated": truncated, "dropped": report.counts["skipped"]}
    return ClassifierPairs(reader.kind, pairs, counts)
