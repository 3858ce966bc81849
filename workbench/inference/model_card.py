"""Writes an export's README.md: its base and licence, training, scores, and how to prompt and run it.

The card is made to be published, so it holds no row of data and no local path. Of the user's own text it has
only the system prompt and the chat template's variables, without which the model cannot be prompted.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from huggingface_hub import ModelCardData

from workbench.config.schema import keys_with, types_at
from workbench.config.traits import MAY_CHANGE_ON_RESUME
from workbench.data.dataset import Dataset
from workbench.inference.export_record import ExportRecord
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.lineage import CARD, Lineage, find_lineage
from workbench.inference.recorded_rows import step_of
from workbench.inference.serving import llama_server_command, ollama_command, transformers_command
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import Survival
from workbench.runs.evaluations import BASELINE_STEP, read_evaluations

Paragraphs = list[str]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [headings, ["---"] * len(headings), *rows])


def _fenced(text: str, language: str) -> str:
    """Put text in a code block whose fence is longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _metadata(record: ExportRecord, lineage: Lineage, is_gguf: bool) -> str:
    stated: dict[str, Any] = {
        "base_model": lineage.name,
        "library_name": "gguf" if is_gguf else "transformers",
        "pipeline_tag": "text-classification" if record.source.is_classifier else "text-generation",
        **lineage.licence,
    }
    return f"---\n{ModelCardData(**stated).to_yaml()}\n---"


def _introduction(record: ExportRecord, lineage: Lineage, summary: str) -> Paragraphs:
    is_trained = bool(record.source.job or record.base)
    title = f"# {'A fine-tune' if is_trained else 'An export'} of {lineage.name or 'a local model'}"
    base = f"`{lineage.name}`" if lineage.name else "a model in a local folder"
    if lineage.earlier_runs:
        base += f", through {lineage.earlier_runs} earlier run{'s' if lineage.earlier_runs > 1 else ''}"
    licence = lineage.licence.get("license_name") or lineage.licence.get("license")
    licence = licence or "not found. Look it up before you share this model"
    if "license_link" in lineage.licence:
        licence += f" (<{lineage.licence['license_link']}>)"
    return [title, f"- Base: {base}.\n- The base's licence: {licence}.\n- Weights: {summary}."]


def _is_shown(key: tuple[str, ...], value: Any) -> bool:
    """Whether a setting is a number, a switch or one of fixed choices. Other text can be a path or data."""
    if isinstance(value, str):
        return any(get_origin(kind) is Literal and value in get_args(kind) for kind in types_at(key))
    return isinstance(value, int | float)


def _settings(source: StoredModel) -> Iterator[tuple[str, Any]]:
    """List the settings that shaped the weights, as opposed to those that only say how the work was done."""
    assert source.job and source.spec
    job, settings = source.job, source.job.settings
    yield from {"objective": source.spec.name, "dtype": job.plan["dtype"], "seed": settings["seed"]}.items()
    if "block_size" in job.data:
        yield "data.block_size", job.data["block_size"]
    has_adapter = bool(settings["lora"]["rank"])
    left_out = keys_with(MAY_CHANGE_ON_RESUME) | ({"train.epochs"} if settings["train"]["steps"] else set())
    for section in filter(None, ["train", "lora" if has_adapter else None, source.spec.section]):
        for name, value in settings.get(section, {}).items():
            if f"{section}.{name}" not in left_out and _is_shown((section, name), value):
                yield f"{section}.{name}", value
    for name in ("targets", "modules_to_save") if has_adapter else ():
        if modules := [
            module for module in settings["lora"].get(name, []) if re.fullmatch(r"[\w.-]+", module)
        ]:
            yield f"lora.{name}", modules


def _data_size(dataset: Dataset | None) -> str:
    if dataset is None:
        return "The size of its data is no longer known."
    selected = [store.index[indices] for store, indices in dataset.train.parts]
    tokens = sum(int(index["length"].sum() + index["rejected_length"].sum()) for index in selected)
    held_out = sum(map(len, dataset.eval.values()))
    return f"Training examples: {len(dataset.train):,}, with {tokens:,} tokens. Held out: {held_out:,}."


def _training(record: ExportRecord, step: int | None) -> Paragraphs:
    job = record.source.job
    assert job
    steps = f"The run was set to {job.steps:,} steps"
    steps += f", and these are the weights after step {step:,}." if step else "."
    rows = [
        (f"`{key}`", value if isinstance(value, str) else json.dumps(value))
        for key, value in _settings(record.source)
    ]
    return ["## Training", f"{_data_size(record.dataset)} {steps}", _table(("setting", "value"), rows)]


def _score_row(name: str, *values: Any) -> list[str]:
    return [f"`{name}`", *(f"{value:.4f}" if isinstance(value, int | float) else "-" for value in values)]


def _scores(source: StoredModel, step: int | None, survival: Survival | None) -> Paragraphs:
    assert source.run
    evaluations = read_evaluations(source.run)
    before, after = evaluations.get(BASELINE_STEP, {}), evaluations.get(step, {}) if step else {}
    # The names of the values for each source of data hold its path.
    names = [name for name in before | after if re.fullmatch(r"eval_[\w.-]+", name)]
    paragraphs = []
    if names:
        rows = [_score_row(name.removeprefix("eval_"), before.get(name), after.get(name)) for name in names]
        paragraphs += ["On the held-out examples, during the run:", _table(("", "before", "after"), rows)]
    if survival:
        engine = (
            "transformers, with dequantised weights" if survival.engine == "dequantized" else survival.engine
        )
        rows = [
            [
                *_score_row(measure.metric, measure.base, measure.trained, measure.exported),
                "-" if measure.kept is None else f"{measure.kept:.0%}",
            ]
            for measure in survival.measures
        ]
        paragraphs.append(f"On {survival.rows:,} held-out examples, with this export run in {engine}:")
        paragraphs.append(_table(("", "before", "after", "this export", "gain kept"), rows))
    return ["## Scores", *(paragraphs or ["It has not been evaluated on held-out examples."])]


def _prompting(record: ExportRecord) -> Paragraphs:
    paragraphs = []
    if record.source.is_classifier:
        paragraphs.append("It gives a text a score, and writes none.")
    elif record.prompt_format.is_text:
        paragraphs.append("It continues plain text. Use no chat template.")
    else:
        paragraphs.append("Use the chat template that comes with it.")
    if record.system_prompt is not None:
        paragraphs.append("It was trained with this system prompt, so send it with each request:")
        paragraphs.append(_fenced(record.system_prompt, "text"))
    if record.template_kwargs:
        paragraphs.append("Give the chat template these variables:")
        paragraphs.append(_fenced(json.dumps(record.template_kwargs, default=str), "json"))
    return ["## Prompting", *paragraphs]


def _running(record: ExportRecord, is_gguf: bool) -> Paragraphs:
    if is_gguf:
        paragraphs = ["From this folder, with llama.cpp:", _fenced(llama_server_command("", record), "sh")]
        paragraphs += ["Or with Ollama:", _fenced(ollama_command(""), "sh")]
    elif command := transformers_command(".", record):
        paragraphs = ["From this folder, with transformers:", _fenced(command, "sh")]
    else:
        code = 'from transformers import pipeline\n\nscore = pipeline("text-classification", ".")'
        paragraphs = ["From this folder, with transformers:", _fenced(code, "python")]
    return ["## Running it", *paragraphs]


def write_card(
    folder: Path, record: ExportRecord, dtype: str, parameters: int, survival: Survival | None
) -> None:
    """Write the card into an export's folder, which has its weights already."""
    source, lineage = record.source, find_lineage(record)
    is_gguf = (folder / FILE_NAME).is_file()
    summary = f"{parameters:,} parameters in {dtype}, as {'GGUF' if is_gguf else 'safetensors'}"
    paragraphs = [_metadata(record, lineage, is_gguf), *_introduction(record, lineage, summary)]
    paragraphs += [*_prompting(record), *_running(record, is_gguf)]
    if source.job:
        step = step_of(source)
        paragraphs += [*_scores(source, step, survival), *_training(record, step)]
    (folder / CARD).write_bytes(("\n\n".join(paragraphs) + "\n").encode())
