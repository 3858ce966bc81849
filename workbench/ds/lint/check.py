"""Find what DeepSpeed would refuse, ignore or get wrong in a config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.ds.lint import json_file, keys, rules
from workbench.ds.lint.engine_rules import check_engine
from workbench.ds.lint.parsed_config import ACCUMULATION_STEPS, MICRO_BATCH, TOTAL_BATCH, ParsedConfig
from workbench.errors import WorkbenchError
from workbench.files import read_settings_text
from workbench.findings import Finding

_FILLED_BY_HUGGING_FACE = (
    TOTAL_BATCH, MICRO_BATCH, ACCUMULATION_STEPS, "gradient_clipping", "optimizer.params.",
    "scheduler.params.",
)  # fmt: skip
"""Prefixes of the keys at which Hugging Face fills in "auto", besides those that keys.json marks `lax`."""


def check(config: dict[str, Any], world_size: int | None = None) -> ParsedConfig:
    """Apply every rule to a config. The result's `findings` name a key, but no file or line."""
    parsed = ParsedConfig(config)
    rules.check_batch_sizes(parsed, world_size)
    rules.check_precision(parsed)
    rules.check_zero_stage(parsed)
    rules.check_deprecated(parsed)
    check_engine(parsed)
    return parsed


def check_file(path: Path, world_size: int | None = None) -> list[Finding]:
    """Check a DeepSpeed JSON file, and return the findings in the order of their lines."""
    try:
        file = read(path)
    except json_file.UnreadableError as error:
        return error.findings
    parsed = check(file.values, world_size)
    _report_auto_values(parsed)
    return by_line([*file.findings, *placed(parsed.findings, file)])


def read(path: Path) -> json_file.ConfigFile:
    """Parse a DeepSpeed JSON file. Raise `json_file.UnreadableError` if its text cannot be parsed."""
    if not path.exists() or path.is_dir():
        raise WorkbenchError("no such file", where=path, fix="Give the path of a DeepSpeed JSON file.")
    return json_file.parse(read_settings_text(path), str(path))


def placed(findings: list[Finding], file: json_file.ConfigFile) -> list[Finding]:
    """Give each finding the file's name and the line of its key."""
    return [replace(finding, file=file.name, line=file.line_of(finding.where)) for finding in findings]


def by_line(findings: list[Finding]) -> list[Finding]:
    """Sort the findings on one file from its top to its bottom."""
    return sorted(findings, key=lambda finding: finding.line or 0)


def _report_auto_values(config: ParsedConfig) -> None:
    """Warn of each "auto" that nothing fills in, and add one note for those that Hugging Face does."""
    filled = []
    for key in config.auto_keys:
        spec = keys.spec_of(key)
        if key == "zero_optimization.stage":
            message = 'Accelerate fills this "auto" in; to DeepSpeed and to the Trainer it means stage 0'
            config.report("warning", key, message, "Write the stage.")
        elif spec.get("lax") or key.startswith(_FILLED_BY_HUGGING_FACE):
            filled.append(key)
        elif spec.get("types") and key != "data_types.keep_in_fp32_modules":  # DeepSpeed's own "auto"
            message = 'neither Hugging Face nor DeepSpeed fills in this "auto"'
            config.report("warning", key, message, "Write a value.")
    if filled:
        subject = f'{len(filled)} values are "auto"' if len(filled) > 1 else 'is "auto"'
        message = (
            f"{subject}, for Hugging Face to fill in. DeepSpeed alone fails on it or takes its default, "
            "which for fp16 and bf16 is off"
        )
        config.report("note", filled[0], message)
