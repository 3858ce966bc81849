"""Reads a source, tokenizes it and writes its store."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from workbench.config.project import Project
from workbench.data.block_size import choose_block_size
from workbench.data.chat_encoder import ChatEncoder
from workbench.data.columns import Kind
from workbench.data.reading import Reader
from workbench.data.report import DROPPED, ReadingReport
from workbench.data.rows import BadRow, Row, checked
from workbench.data.sources import DataSource
from workbench.data.store import StoreWriter
from workbench.data.template import Template
from workbench.data.text_encoder import TextEncoder
from workbench.data.tokenizer import built_in_template, load_tokenizer, opening_ids
from workbench.errors import WorkbenchError
from workbench.models.config import model_limits
from workbench.models.lazy_transformers import collecting_rarely

Progress = Callable[[str, int], None]
"""Called with a source's name and the examples made so far."""

Rendered = list[tuple[Row, list[str], Any]]


def open_reader(project: Project, source: DataSource) -> tuple[Reader, ReadingReport]:
    report = ReadingReport(source.name, project.settings.data.skip_bad_rows)
    return Reader(source, project.settings.objective, report, project.short_floats), report


class Encoder:
    def __init__(self, project: Project, model: str) -> None:
        self._project, self._settings = project, project.settings.data
        self._tokenizer = tokenizer = load_tokenizer(project, model)
        positions, self._vocabulary = model_limits(project, model)
        self._block = choose_block_size(self._settings.block_size, tokenizer.model_max_length, positions)
        self._opening = opening_ids(tokenizer)
        # Special tokens are the template's to add, and a post-processor may trim the offsets that masks need.
        self.backend = tokenizer.backend_tokenizer
        self.backend.post_processor = None
        self.backend.no_padding()
        self.backend.no_truncation()

    def encode(self, source: DataSource, folder: Path, progress: Progress | None, most: int | None) -> None:
        """Write the source's store. With `most`, stop soon after that many examples."""
        reader, report = open_reader(self._project, source)
        with StoreWriter(folder) as writer, ThreadPoolExecutor(1) as pool, collecting_rarely():
            encoder = self._encoder_of(reader.kind, report, writer)
            # The tokenizer's threads work on one batch while this one renders the next.
            waiting: list[tuple[Rendered, Future[list[Any]]]] = []
            for batch in reader.batches():
                rendered = _render(encoder, batch, report)
                texts = [text for _, texts, _ in rendered for text in texts]
                waiting.append(
                    (rendered, pool.submit(self.backend.encode_batch, texts, add_special_tokens=False))
                )
                if len(waiting) > 1:
                    _write(encoder, *waiting.pop(0), report)
                if progress:
                    progress(source.name, writer.examples)
                if most and writer.examples >= most:
                    report.note(source.name, "only the start was read; `wb data stats` checks all of it")
                    break
            _write(encoder, *waiting.pop(), report)
            if report.failed or report.counts["skipped"] == report.counts["rows"]:
                raise report.error()
            stops = encoder.finish()
            facts = writer.facts()
        self._check_vocabulary(source, folder)
        report.note(source.name, reader.describe())
        facts |= {name: report.counts[name] for name in ("rows", "truncated", "skipped")}
        facts |= {
            "kind": reader.kind,
            "dropped": sum(report.counts[reason] for reason in DROPPED),
            "block_size": self._block,
            "stop_token_ids": stops,
            "findings": [asdict(finding) for finding in report.findings(self._block[0])],
        }
        (folder / "facts.json").write_text(json.dumps(facts))

    def _encoder_of(self, kind: Kind, report: ReadingReport, writer: StoreWriter) -> Any:
        tokenizer, name = self._tokenizer, self._settings.chat_template
        is_plain = str(tokenizer.chat_template).endswith(built_in_template("plain"))
        if tokenizer.eos_token_id is None and (kind == "text" or is_plain):
            fix = "Set eos_token in the model's tokenizer_config.json."
            raise WorkbenchError(
                "the tokenizer has no EOS token", where=self._project.where("model"), fix=fix
            )
        if kind == "text":
            return TextEncoder(tokenizer, self._opening, self._block[0], report, writer)
        if is_plain and name is None:
            report.note(
                "data.chat_template", "the model has no chat template of its own, so the plain one is used"
            )
        name = f"the chat template {name or 'plain'}" if name or is_plain else "the model's chat template"
        template = Template(tokenizer, name, self._project.day)
        return ChatEncoder(tokenizer, template, kind, self._settings, self._block[0], report, writer)

    def _check_vocabulary(self, source: DataSource, folder: Path) -> None:
        if self._vocabulary is None or len(self._tokenizer) <= self._vocabulary:
            return
        with (folder / "tokens.bin").open("rb") as file:
            while len(ids := np.fromfile(file, np.uint32, 1 << 20)):
                if (largest := int(ids.max())) >= self._vocabulary:
                    raise WorkbenchError(
                        f"needs the token {self.backend.id_to_token(largest)!r} (id {largest}), "
                        f"but the model has only {self._vocabulary} embeddings",
                        where=source.name,
                        fix="Resize the model's embeddings to its tokenizer, or take the token out.",
                    )


def _render(encoder: Any, batch: list[Row], report: ReadingReport) -> Rendered:
    rendered = []
    for row in batch:
        try:
            texts, spans = encoder.render(row)
            rendered.append((row, [checked(text) for text in texts], spans))
        except BadRow as fault:
            report.reject(row, fault)
    return rendered


def _write(encoder: Any, rendered: Rendered, tokenized: Future[list[Any]], report: ReadingReport) -> None:
    encodings = iter(tokenized.result())
    for row, texts, spans in rendered:
        try:
            encoder.write(row, [next(encodings) for _ in texts], spans)
        except BadRow as fault:
            report.reject(row, fault)
