"""Preference pairs for a classifier with no chat template, which reads the turns as one text."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.data import sources
from workbench.data.dataset import IGNORED, Example
from workbench.data.encoding import open_reader
from workbench.data.rows import BadRow, checked
from workbench.data.tokenizer import model_limits
from workbench.findings import Finding
from workbench.use.source import Source


def read_pairs(
    source: Source, tokenizer: Any, file: sources.Source, wanted: Container[int] | None = None
) -> tuple[str, list[Example], dict[str, int]]:
    """The file's kind, the pairs in the `wanted` rows if it holds pairs, and what became of the rows."""
    reader, report = open_reader(source.project.changed({"objective": "reward"}), file)
    most = min(model_limits(source.project, source.model)[0] or 10**9, tokenizer.model_max_length)
    tokenizer.truncation_side = "left"  # the answer matters most
    pairs, cut = [], 0
    for row in (row for batch in reader.batches() for row in batch) if reader.kind == "pairs" else ():
        if wanted is not None and row.number not in wanted:
            continue
        try:
            texts = [checked("\n\n".join(x["content"] for x in side.messages)) for side in row.content.sides]
        except BadRow as fault:
            report.reject(row, fault)
            continue
        both = tokenizer(texts, truncation=True, max_length=most).encodings
        cut += any(side.overflowing for side in both)
        chosen, rejected = (
            Example(np.array(x.ids), np.full(len(x), IGNORED), row.file, row.line) for x in both
        )
        pairs.append(replace(chosen, rejected=rejected))
    if report.failed:
        raise report.error()
    source.findings += report.findings(most)
    if cut:
        message = f"{cut:,} of {len(pairs):,} pairs lost their start, to fit the classifier's {most} tokens"
        source.findings.append(Finding("warning", file.name, message))
    return (
        reader.kind,
        pairs,
        {"rows": report.counts["rows"], "truncated": cut, "dropped": report.counts["skipped"]},
    )
