"""Checks a GGUF export: in llama.cpp if that is installed, and else as far as the file alone allows."""

import gc
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import gguf
import torch

from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.inference import loading, logits_check
from workbench.inference.checked_rows import Say, checked_rows, not_measured
from workbench.inference.destination import Staging
from workbench.inference.export_record import ExportRecord
from workbench.inference.gguf import file_tokenizer, served, server
from workbench.inference.gguf.dequantized import check_tensors, write_dequantized
from workbench.inference.gguf.exporting import GgufPlan, WriteFolder, export_gguf
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.gguf.weights import open_weights
from workbench.inference.logits_check import LogitsCheck
from workbench.inference.prompt_check import Prompter, check_prompts, check_splitting, check_stopping
from workbench.inference.stored_model import StoredModel
from workbench.inference.survival import Engine, GgufCheck, Survival
from workbench.inference.survival_check import Formats, check_survival, require_memory, run_on_the_gpus
from workbench.nn.batches import sequences_of
from workbench.scoring.rows import ScoredRow

LOGITS_TOLERANCE = {"f32": 0.05, "f16": 0.05, "bf16": 0.2, "q8_0": 0.3}
"""By format: the relative difference in logits that draws a warning. Fewer bits may leave any difference."""
_MORE_EXACT = {"f32": [], "f16": ["f32"], "bf16": ["f16", "f32"], "q8_0": ["f16", "f32"]}
_MORE_EXACT_THAN_THE_REST = ["q8_0", "f16", "f32"]
_MIN_CONTEXT = 256


@dataclass(frozen=True)
class GgufChecks:
    """All that the check of a GGUF file found. Each is None if it was not made."""

    file: GgufCheck | None = None
    logits: LogitsCheck | None = None
    survival: Survival | None = None


class _Checker:
    """Checks the file in a staged export."""

    def __init__(
        self,
        record: ExportRecord,
        source: StoredModel,
        plan: GgufPlan,
        staging: Staging,
        parameters: int,
        say: Say,
    ) -> None:
        self.record = record
        self.source = source
        self.plan = plan
        self.scratch = staging.scratch
        self.parameters = parameters
        self.say = say
        self.path = staging.folder / FILE_NAME
        self.reader = gguf.GGUFReader(self.path)
        context_length = plan.architecture.context_length if plan.architecture else record.context_length
        self.rows = checked_rows(record, context_length)
        self.engine: Engine | None = None
        if server.is_installed():
            self.engine = "llama.cpp"
        elif plan.architecture:
            self.engine = "dequantized"

    def _serving(self, path: Path) -> AbstractContextManager[server.LlamaServer]:
        context = _MIN_CONTEXT
        if rows := self.rows:
            lengths = [len(side.input_ids) for example in rows.examples for side in sequences_of(example)]
            lengths += [len(case.prompt_ids) + rows.max_new_tokens for case in rows.cases if rows.generates]
            context += max(lengths)
        arguments = ["--threads", str(torch.get_num_threads())]
        if run_on_the_gpus(self.source):
            arguments += ["--device", "none"]
        return server.serving(path, context, arguments)

    def _dequantized(self, path: Path) -> StoredModel:
        """Return the file's weights as a model that transformers can load. They are written once."""
        assert self.plan.architecture
        require_memory(self.parameters, "fp32")
        is_export = path == self.path
        folder = (self.scratch if is_export else path.parent) / "dequantized"
        if not (folder / "config.json").is_file():
            if 4 * self.parameters > shutil.disk_usage(self.scratch).free:
                raise WorkbenchError(f"its weights in fp32 need {4 * self.parameters / 1e9:.1f} GB of disk")
            reader = self.reader if is_export else gguf.GGUFReader(path)
            with loading.explaining("dequantise it", FILE_NAME):
                self.record.prompt_format.tokenizer.save_pretrained(folder)
                write_dequantized(reader, self.plan.architecture, self.source, folder)  # config.json is last
        return StoredModel(FILE_NAME, self.source.project, str(folder))

    def _check_ids(self, prompter: Prompter) -> int:
        texts = check_splitting(prompter, self.record) if file_tokenizer.is_byte_level(self.reader) else 0
        return texts + check_prompts(prompter, self.record, self.rows)

    def check_tensors(self) -> int:
        if not self.plan.architecture:
            return 0
        self.say(f"Comparing the tensors of {FILE_NAME} with the source's")
        weights = open_weights(self.source, self.plan.merged_dtype)
        return check_tensors(self.reader, self.plan.architecture, weights)

    def check_in_llama_cpp(self, tensors: int) -> tuple[GgufCheck, LogitsCheck | None]:
        tokenizer = self.record.prompt_format.tokenizer
        ids, expected = logits_check.check_ids(self.source, tokenizer), self._source_logits()
        gc.collect()
        self.say("Comparing ids, stop tokens and logits in llama.cpp")
        with self._serving(self.path) as llama:
            encode_chat = partial(llama.chat_prompt, template_kwargs=self.record.template_kwargs)
            texts = self._check_ids(Prompter("llama.cpp", llama.tokenize, encode_chat))
            declared = file_tokenizer.stop_tokens(self.reader)
            stops_at = partial(served.stops_at, llama)
            stops = check_stopping("llama.cpp", stops_at, declared, self.record, self.rows)
            logits = None if expected is None else served.compare_served_logits(llama, ids, expected)
        unchecked = [] if tensors else ["the order of each tensor's rows"]
        return GgufCheck(self.engine, texts, stops, tensors, unchecked), logits

    def check_file_alone(self, tensors: int) -> tuple[GgufCheck, LogitsCheck | None]:
        self.say(f"Comparing the ids and stop tokens of {FILE_NAME}")
        unchecked = ["how llama.cpp loads the file, computes with it, tokenizes and stops"]
        if not self.record.prompt_format.is_text:
            unchecked.append("how it renders the chat template")
        texts = 0
        if prompter := file_tokenizer.file_prompter(self.reader):
            texts = self._check_ids(prompter)
        elif self.plan.vocabulary and file_tokenizer.is_byte_level(self.reader):
            message, fix = "names a pre-tokenizer that is not the model's", "Use --format hf."
            raise WorkbenchError(message, where=FILE_NAME, fix=fix, exit_code=1, code="wrong_ids")
        else:
            unchecked.append("the ids of this kind of tokenizer")
        declared = file_tokenizer.stop_tokens(self.reader)
        stops = check_stopping(FILE_NAME, declared.__contains__, declared, self.record, self.rows)
        if not self.engine:
            return GgufCheck(
                None, texts, stops, 0, [*unchecked, "the weights that the converter wrote"]
            ), None
        return GgufCheck(self.engine, texts, stops, tensors, unchecked), self._dequantized_logits()

    def _warn_unchecked_logits(self, error: WorkbenchError) -> None:
        self.source.findings.append(Finding("warning", FILE_NAME, f"its logits are not checked: {error}"))

    def _source_logits(self) -> torch.Tensor | None:
        self.say("Computing the source's logits")
        try:
            require_memory(self.parameters, "fp32")
            return logits_check.logits_of(
                self.source, self.record.prompt_format.tokenizer, "fp32", widen=True
            )
        except WorkbenchError as error:
            self._warn_unchecked_logits(error)
            return None

    def _dequantized_logits(self) -> LogitsCheck | None:
        if (expected := self._source_logits()) is None:
            return None
        self.say("Computing the logits of the dequantised weights")
        try:
            model = self._dequantized(self.path)
            found = logits_check.logits_of(model, self.record.prompt_format.tokenizer, "fp32")
        except WorkbenchError as error:
            self._warn_unchecked_logits(error)
            return None
        return logits_check.difference_of(found, expected)

    def _read_rows(self, path: Path) -> list[ScoredRow]:
        assert self.rows
        if self.engine == "dequantized":
            return self.rows.read(self._dequantized(path), "fp32")
        with self._serving(path) as llama:
            return served.served_rows(llama, self.rows, self.say)

    def check_survival(self, write_folder: WriteFolder) -> Survival | None:
        if not self.rows:
            return None
        if not self.engine:
            self.source.findings.append(not_measured(self.source, f"{server.PROGRAM} is not on PATH"))
            return None

        def read_trial(quantization: str, folder: Path) -> list[ScoredRow]:
            plan = replace(self.plan, options=replace(self.plan.options, quantization=quantization))
            source = replace(self.source, findings=[])
            export_gguf(source, plan, Staging(folder, folder), write_folder, lambda _: None)
            return self._read_rows(folder / FILE_NAME)

        own = self.plan.options.quantization
        formats = Formats("--quantize", own, _MORE_EXACT.get(own, _MORE_EXACT_THAN_THE_REST), read_trial)
        read_export = partial(self._read_rows, self.path)
        return check_survival(
            self.rows, self.engine, read_export, formats, self.parameters, self.scratch, self.say
        )


def check_gguf(
    record: ExportRecord,
    source: StoredModel,
    plan: GgufPlan,
    staging: Staging,
    parameters: int,
    write_folder: WriteFolder,
    say: Say,
) -> GgufChecks:
    """Raise if the file has wrong tensors, ids or stop tokens. Warnings go to `source.findings`.

    `source` is what the weights were read from, which may be the masters of `record.source`.
    """
    checker = _Checker(record, source, plan, staging, parameters, say)
    tensors = checker.check_tensors()
    check = checker.check_in_llama_cpp if checker.engine == "llama.cpp" else checker.check_file_alone
    file, logits = check(tensors)
    quantization = plan.options.quantization
    tolerance = LOGITS_TOLERANCE.get(quantization)
    if tolerance and logits and not logits.is_within(tolerance):
        message = f"its logits are further from the source's than rounding to {quantization} usually leaves"
        source.findings.append(Finding("warning", FILE_NAME, message, "Compare it with --quantize f32."))
    return GgufChecks(file, logits, checker.check_survival(write_folder))
