"""Writes the Modelfile of a GGUF export: the template, system prompt, stop tokens and context of training."""

import re
from collections.abc import Callable
from pathlib import Path

from gguf import Keys

from workbench.data.rendering import render_chat
from workbench.data.turns import Message
from workbench.findings import Finding, Level
from workbench.inference.export_record import ExportRecord
from workbench.inference.gguf.exporting import GgufPlan
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.ollama.go_template import AS_TYPED
from workbench.inference.ollama.layout import Render
from workbench.inference.ollama.template import REASONING, translate
from workbench.inference.serving import MODELFILE

USUAL_CONTEXT = 8192
"""Ollama allocates the whole context at once, which for a model with 128k positions takes many gigabytes."""
_USE_LLAMA_SERVER = "llama-server runs the chat template itself."


def can_hold(text: str) -> bool:
    """Whether a Modelfile gives this text back as it is. It has no escapes.

    Ollama drops characters that are not printable, such as a no-break space, and ends a value at the first
    line that ends with three quotes.
    """
    is_kept = all(character.isprintable() or character in "\n\r\t" for character in text)
    return is_kept and not re.search(r'"""\s*[\r\n]', text)


def _fits_system_line(system_prompt: str | None) -> bool:
    """Ollama takes an empty system prompt for none."""
    return bool(system_prompt and can_hold(system_prompt))


def _quoted(text: str) -> str:
    return f'"""{text}"""' if re.search(r'["\r\n]', text) else f'"{text}"'


def _renderer(record: ExportRecord, plan: GgufPlan) -> Render:
    """Render as training does, less the BOS that Ollama adds whether or not the prompt begins with one."""
    tokenizer = record.prompt_format.tokenizer
    added = tokenizer.bos_token if plan.prompting[Keys.Tokenizer.ADD_BOS] else ""

    def render(messages: list[Message]) -> str | None:
        try:
            text = render_chat(tokenizer, messages, add_generation_prompt=True, kwargs=record.template_kwargs)
        except Exception:  # a template can raise anything
            return None
        return text.removeprefix(added)

    return render


def _template(record: ExportRecord, plan: GgufPlan, report: Callable[[Level, str, str], None]) -> str:
    if record.prompt_format.is_text:
        return AS_TYPED
    system_prompt = record.system_prompt
    translation = translate(_renderer(record, plan), system_prompt, _fits_system_line(system_prompt))
    if translation is None:
        message = "Ollama cannot express the chat template, which rewrites messages, so it gets them as typed"
        report("warning", message, _USE_LLAMA_SERVER)
        return AS_TYPED
    differences = translation.differences
    if plan.architecture and plan.architecture.name == "qwen3":  # Ollama removes its earlier reasoning itself
        differences = [kind for kind in differences if kind != REASONING]
    if differences:
        message = f"Ollama's prompt differs from that of training for: {'; '.join(differences)}"
        report("warning", message, _USE_LLAMA_SERVER)
    if not translation.takes_system_prompt:
        report("note", "the chat template takes no system prompt, so Ollama will ignore one", "")
    source = record.prompt_format.tokenizer.get_chat_template()
    if "strftime_now" in source:
        report("note", "the date in its prompt stays that of today", "")
    if "tools" in source:
        report("note", "its template has no tools, so Ollama refuses requests with any", _USE_LLAMA_SERVER)
    return translation.text


def _context_length(record: ExportRecord, plan: GgufPlan) -> int:
    job = record.source.job
    wanted = max(USUAL_CONTEXT, job.data.get("block_size", 0) if job else 0)
    limit = plan.architecture.context_length if plan.architecture else record.context_length
    return min(wanted, limit or wanted)


def write_modelfile(folder: Path, record: ExportRecord, plan: GgufPlan) -> None:
    """Write the Modelfile into the export's folder. What it cannot express goes to the source's findings."""

    def report(level: Level, message: str, fix: str) -> None:
        record.source.findings.append(Finding(level, MODELFILE, message, fix))

    if plan.architecture and "attention.sliding_window_pattern" in plan.architecture.metadata:
        message = (
            "Ollama gives every sixth layer of Gemma 3 full attention, and this model has another pattern"
        )
        report("warning", message, "Use llama-server.")
    stops = [record.prompt_format.tokenizer.decode([token]) for token in plan.stop_token_ids]
    lines = [
        f"FROM ./{FILE_NAME}",
        "",
        f"PARAMETER num_ctx {_context_length(record, plan)}",
        # The GGUF file has their ids too, so one that is left out here still ends an answer.
        *(f"PARAMETER stop {_quoted(stop)}" for stop in stops if stop and can_hold(stop)),
        "",
        "# Greedy, like wb chat. Ollama's usual repeat penalty would change even greedy answers.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        "",
    ]
    if _fits_system_line(record.system_prompt):
        lines += [f'SYSTEM """{record.system_prompt}"""', ""]
    elif record.system_prompt is not None:
        lines += ["# The system prompt is in the template, since SYSTEM cannot hold it."]
    lines += [f'TEMPLATE """{_template(record, plan, report)}"""', ""]
    (folder / MODELFILE).write_bytes("\n".join(lines).encode())
