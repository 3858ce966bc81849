"""What DeepSpeed would refuse, ignore or get wrong in a config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.ds.lint import json_file, keys, rules
from workbench.ds.lint.batch_rules import MICRO, STEPS, TOTAL, check_batch
from workbench.ds.lint.engine_rules import check_engine
from workbench.ds.lint.reading import ParsedConfig
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Finding

_FILLED_BY_TRAINERS = (TOTAL, MICRO, STEPS, "gradient_clipping", "optimizer.params.", "scheduler.params.")


def check(config: dict[str, Any], world_size: int | None = None) -> ParsedConfig:
    reading = ParsedConfig(config)
    check_batch(reading, world_size)
    for rule in (rules.check_precision, rules.check_stage, rules.check_deprecated, check_engine):
        rule(reading)
    return reading


def _remark_on_auto(reading: ParsedConfig) -> None:
    filled = []
    for key in reading.automatic:
        spec = keys.table("keys").get(key, {})
        if key == "zero_optimization.stage":
            message = 'Accelerate fills this "auto" in; to DeepSpeed and to the Trainer it means stage 0'
            reading.say("warning", key, message, "Write the stage.")
        elif spec.get("lax") or key.startswith(_FILLED_BY_TRAINERS):
            filled.append(key)
        elif spec.get("types") and key != "data_types.keep_in_fp32_modules":
            reading.say(
                "warning", key, 'neither Hugging Face nor DeepSpeed fills in this "auto"', "Write a value."
            )
    if filled:
        count = f'{len(filled)} values are "auto"' if len(filled) > 1 else 'is "auto"'
        message = f"{count}, for Hugging Face to fill in. DeepSpeed alone fails on it or takes its default"
        reading.say("note", filled[0], message + ", which for fp16 and bf16 is off")


def read(path: Path) -> json_file.ConfigFile:
    if not path.exists() or path.is_dir():
        raise WorkbenchError("no such file", where=path, fix="Give the path of a DeepSpeed JSON file.")
    return json_file.parse(read_settings_text(path), str(path))


def placed(findings: list[Finding], file: json_file.ConfigFile) -> list[Finding]:
    """With those of the text itself, in the order of their lines."""
    found = [replace(finding, file=file.name, line=file.line_of(finding.where)) for finding in findings]
    return sorted([*file.findings, *found], key=lambda finding: finding.line or 0)


def check_file(path: Path, world_size: int | None = None) -> list[Finding]:
    try:
        file = read(path)
    except json_file.UnreadableError as error:
        return [error.finding]
    reading = check(file.values, world_size)
    _remark_on_auto(reading)
    return placed(reading.findings, file)
