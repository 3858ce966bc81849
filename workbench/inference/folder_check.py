"""Checks a Hugging Face export as transformers reads it: its ids, its stop tokens and the run's gain."""

from collections.abc import Callable
from pathlib import Path

from workbench.data.tokenizer import own_tokenizer
from workbench.inference.checked_rows import CheckedRows, Say, checked_rows
from workbench.inference.destination import Staging
from workbench.inference.export_record import ExportRecord
from workbench.inference.prompt_check import Prompter, check_prompts, check_stopping
from workbench.inference.stopping import stated_stop_tokens
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import Survival
from workbench.inference.survival_check import Formats, check_survival, require_memory
from workbench.nn.prompts import chat_prompt, text_prompt
from workbench.scoring.rows import ScoredRow

_BY_PRECISION = ["bf16", "fp16", "fp32"]


def _check_prompting(export: StoredModel, record: ExportRecord, rows: CheckedRows | None) -> None:
    tokenizer = own_tokenizer(export.project, export.model)

    def encode(text: str, adds_bos: bool) -> list[int]:
        return text_prompt(tokenizer, text) if adds_bos else tokenizer.encode(text, add_special_tokens=False)

    def encode_chat(messages: list) -> list[int]:
        return chat_prompt(tokenizer, messages, record.template_kwargs)

    check_prompts(Prompter(export.name, encode, encode_chat), record, rows)
    declared = {*stated_stop_tokens(export), tokenizer.eos_token_id}
    stops = {token for token in declared if token is not None and 0 <= token < len(tokenizer)}
    check_stopping(export.name, stops.__contains__, stops, record, rows)


def check_folder(
    record: ExportRecord,
    staging: Staging,
    dtype: str,
    parameters: int,
    write_folder: Callable[[Path, str], int],
    say: Say,
) -> Survival | None:
    """Raise if the export has other ids or stop tokens. Then measure it on the run's held-out rows.

    `write_folder` exports the model again in another dtype.
    """
    source = record.source
    rows = checked_rows(record, record.context_length)
    if not source.is_classifier:
        _check_prompting(StoredModel("the export", source.project, str(staging.folder)), record, rows)
    if rows is None:
        return None

    def read(folder: Path, dtype: str) -> list[ScoredRow]:
        require_memory(parameters, dtype)
        return rows.read(StoredModel("the export", source.project, str(folder)), dtype)

    def read_trial(dtype: str, folder: Path) -> list[ScoredRow]:
        require_memory(parameters, dtype)
        write_folder(folder, dtype)
        return read(folder, dtype)

    formats = Formats("--dtype", dtype, _BY_PRECISION[_BY_PRECISION.index(dtype) + 1 :], read_trial)
    return check_survival(
        rows, "transformers", lambda: read(staging.folder, dtype), formats, parameters, staging.scratch, say
    )
