"""Preference pairs for a classifier with no chat template, which reads the turns as one text."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from workbench.data import sources
from workbench.data.dataset import Example
from workbench.data.encoding import open_reader
from workbench.data.rows import BadRow, checked
from workbench.findings import Finding
from workbench.inference.stored_model import StoredModel
from workbench.nn.reward_text import as_text, encode, max_tokens_of
from workbench.objectives import learning_from


def read_pairs(
    source: StoredModel, tokenizer: Any, file: sources.DataSource, wanted: Container[int] | None = None
) -> tuple[str, list[Example], dict[str, int]]:
    """The file's kind, the pairs in the `wanted` rows if it holds pairs, and what became of the rows."""
    reader, report = open_reader(
        source.project.changed({"objective": learning_from("pairs", "score")[0].name}), file
    )
    most = max_tokens_of(source.project, source.model, tokenizer)
    pairs, cut = [], 0
    for row in (row for batch in reader.batches() for row in batch) if reader.kind == "pairs" else ():
        if wanted is not None and row.number not in wanted:
            continue
        try:
            texts = [checked(as_text(tokenizer, side.messages)) for side in row.content.sides]
        except BadRow as fault:
            report.reject(row, fault)
            continue
        (chosen, rejected), were_cut = encode(tokenizer, texts, most)
        cut += any(were_cut)
        pairs.append(replace(chosen, file=row.file, line=row.line, rejected=rejected))
    if report.failed:
        raise report.error()
    source.findings += report.findings(most)
    if cut:
        message = f"{cut:,} of {len(pairs):,} pairs lost their start, to fit the classifier's {most} tokens"
        source.findings.append(Finding("warning", file.name, message))
    counts = {"rows": report.counts["rows"], "truncated": cut, "dropped": report.counts["skipped"]}
    return reader.kind, pairs, counts
