"""Reads a source, tokenizes its rows and writes its store."""

import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.config.project import Project
from workbench.data import template_kwargs
from workbench.data.block_size import choose_block_size
from workbench.data.chat_encoder import ChatEncoder
from workbench.data.reading import SourceReader
from workbench.data.report import DROPPED, ReadingReport
from workbench.data.rows import BadRow, Row, checked
from workbench.data.sources import DataSource
from workbench.data.store import FACTS_FILE, StoreWriter
from workbench.data.stored_tokenizer import stored_tokenizer
from workbench.data.template import Template
from workbench.data.text_encoder import TextEncoder
from workbench.data.token_encoder import TokenEncoder
from workbench.data.tokenizer import built_in_template, load_tokenizer, opening_ids
from workbench.data.wording import wording_of
from workbench.errors import WorkbenchError
from workbench.models.config import model_folder, model_limits
from workbench.models.lazy_transformers import rare_garbage_collection

Progress = Callable[[str, int], None]
"""A callback that is given a source's name and the number of examples made from it so far."""

RowEncoder = ChatEncoder | TextEncoder | TokenEncoder


class _RenderedRow(NamedTuple):
    """A row with what its encoder's `render` returned."""

    row: Row
    texts: list[str]
    spans: Any


def open_reader(project: Project, source: DataSource) -> tuple[SourceReader, ReadingReport]:
    """Start reading a source as the project's settings ask. The report fills up as rows are read."""
    report = ReadingReport(source.name, project.settings.data.skip_bad_rows)
    return SourceReader(project, source, report), report


class Encoder:
    """Tokenizes sources for one model. Constructing it imports transformers, which takes seconds."""

    def __init__(self, project: Project, model: str) -> None:
        self._project = project
        self._tokenizer = load_tokenizer(project, model)
        positions, self._vocabulary_size = model_limits(project, model)
        self._block_size_choice = choose_block_size(
            project.settings.data.block_size, self._tokenizer.model_max_length, positions
        )
        self._block_size = self._block_size_choice[0]
        self._opening = opening_ids(self._tokenizer)  # needs the post-processor, which is removed below
        self._stored = stored_tokenizer(self._tokenizer, model_folder(project, model))
        self.backend = self._tokenizer.backend_tokenizer
        """The `tokenizers.Tokenizer`, set to add nothing to a text and to cut nothing from it."""
        # Special tokens are the template's to add, and a post-processor may trim the offsets that masks need.
        self.backend.post_processor = None
        self.backend.no_padding()
        self.backend.no_truncation()

    def encode(
        self, source: DataSource, folder: Path, progress: Progress | None, max_examples: int | None
    ) -> None:
        """Write the source's store into an empty folder. With `max_examples`, stop soon after that many."""
        reader, report = open_reader(self._project, source)
        with StoreWriter(folder) as writer, ThreadPoolExecutor(1) as pool, rare_garbage_collection():
            encoder = self._row_encoder(reader, report, writer)
            # The tokenizer releases the GIL, so it works on one batch while this thread renders the next.
            pending: list[tuple[list[_RenderedRow], Future[list[Any]]]] = []
            stored = self._stored
            for batch in reader.batches():
                rendered = _render_batch(encoder, batch, report)
                texts = [text for row in rendered for text in row.texts]
                tokenized = pool.submit(self.backend.encode_batch, texts, add_special_tokens=False)
                pending.append((rendered, tokenized))
                for each in rendered:
                    if wording := wording_of(each.row.content, reader.kind):
                        writer.add_wording(each.row, *wording)
                if stored and _warn_of_other_ids(stored, rendered, tokenized, report):
                    stored = None  # one example is enough, and comparing doubles the work
                if len(pending) > 1:
                    _write_batch(encoder, *pending.pop(0), report)
                if progress:
                    progress(source.name, writer.examples)
                if max_examples and writer.examples >= max_examples:
                    report.note(source.name, "only the start was read; `wb data stats` checks all of it")
                    break
            _write_batch(encoder, *pending.pop(), report)
            every_row_is_bad = report.counts["skipped"] == report.counts["rows"]
            if report.failed or every_row_is_bad:
                raise report.error()
            stop_token_ids = encoder.finish()
            facts = writer.facts()
        self._check_vocabulary(source, folder)
        report.note(source.name, reader.describe())
        facts |= {
            "rows": report.counts["rows"],
            "truncated": report.counts["truncated"],
            "skipped": report.counts["skipped"],
            "kind": reader.kind,
            "dropped": sum(report.counts[reason] for reason in DROPPED),
            "block_size": self._block_size_choice,
            "stop_token_ids": stop_token_ids,
            "findings": [asdict(finding) for finding in report.findings(self._block_size)],
        }
        (folder / FACTS_FILE).write_text(json.dumps(facts))

    def _row_encoder(self, reader: SourceReader, report: ReadingReport, writer: StoreWriter) -> RowEncoder:
        tokenizer = self._tokenizer
        settings = self._project.settings.data
        kind = reader.kind
        if reader.is_tokenized:
            vocabulary_size = min(len(tokenizer), self._vocabulary_size or len(tokenizer))
            truncates = settings.too_long == "truncate"
            return TokenEncoder(tokenizer, vocabulary_size, self._block_size, truncates, report, writer)
        is_plain = str(tokenizer.chat_template).endswith(built_in_template("plain"))  # BOS may come first
        if tokenizer.eos_token_id is None and (kind == "text" or is_plain):
            raise WorkbenchError(
                "the tokenizer has no EOS token",
                where=self._project.where("model"),
                fix="Set eos_token in the model's tokenizer_config.json.",
            )
        if kind == "text":
            return TextEncoder(tokenizer, self._opening, self._block_size, report, writer, self._project)

        if settings.chat_template:
            name = f"the chat template {settings.chat_template}"
        elif is_plain:
            name = "the chat template plain"
            message = "the model has no chat template of its own, so the plain one is used"
            report.note("data.chat_template", message)
        else:
            name = "the model's chat template"
        template = Template(tokenizer, name, self._project.day, template_kwargs.of_project(self._project))
        return ChatEncoder(tokenizer, template, kind, self._project, self._block_size, report, writer)

    def _check_vocabulary(self, source: DataSource, folder: Path) -> None:
        """Refuse a token that has no embedding. A tokenizer may be larger than its model if none is used."""
        if self._vocabulary_size is None or len(self._tokenizer) <= self._vocabulary_size:
            return
        with (folder / "tokens.bin").open("rb") as file:
            while len(ids := np.fromfile(file, np.uint32, 1 << 20)):
                largest = int(ids.max())
                if largest >= self._vocabulary_size:
                    raise WorkbenchError(
                        f"needs the token {self.backend.id_to_token(largest)!r} (id {largest}), "
                        f"but the model has only {self._vocabulary_size} embeddings",
                        where=source.name,
                        fix="Resize the model's embeddings to its tokenizer, or take the token out.",
                    )


def _render_batch(encoder: RowEncoder, batch: list[Row], report: ReadingReport) -> list[_RenderedRow]:
    rendered = []
    for row in batch:
        try:
            texts, spans = encoder.render(row)
            rendered.append(_RenderedRow(row, [checked(text) for text in texts], spans))
        except BadRow as error:
            report.reject(row, error)
    return rendered


def _warn_of_other_ids(
    stored: Any, rendered: list[_RenderedRow], tokenized: Future[list[Any]], report: ReadingReport
) -> bool:
    """Warn of the first row to which tokenizer.json gives other ids, and return whether there is one."""
    rows = [row for row, texts, _ in rendered for _ in texts]
    expected = stored.encode_batch_fast(
        [text for row in rendered for text in row.texts], add_special_tokens=False
    )
    for row, of_file, found in zip(rows, expected, tokenized.result(), strict=True):
        if of_file.ids != found.ids:
            message = (
                f"transformers splits some text otherwise than the model's tokenizer.json says, first at "
                f"{row.place}. wb trains on transformers' ids; llama.cpp and transformers 4 give the file's"
            )
            report.note(report.name, message, "warning")
            return True
    return False


def _write_batch(
    encoder: RowEncoder, rendered: list[_RenderedRow], tokenized: Future[list[Any]], report: ReadingReport
) -> None:
    encodings = iter(tokenized.result())  # those of all the rows' texts, in one flat list
    for row, texts, spans in rendered:
        try:
            encoder.write(row, [next(encodings) for _ in texts], spans)
        except BadRow as error:
            report.reject(row, error)
