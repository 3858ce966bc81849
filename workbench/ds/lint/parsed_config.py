"""Read a config's values as DeepSpeed will, and find what is wrong with each key on its own."""

import json
import re
from typing import Any

from workbench.ds.lint import keys
from workbench.ds.lint.keys import KeySpec
from workbench.errors import nearest
from workbench.findings import Finding, Level

AUTO = "auto"
"""Hugging Face's word for a value that its Trainer fills in. A `ParsedConfig` also gives AUTO in place of an
invalid value, so that the rules treat both as unknown."""

UNKNOWN_KEY = "deepspeed-unknown-key"
"""The code of a finding on a key that DeepSpeed does not read."""

# Keys and key prefixes that several modules need.
ZERO = "zero_optimization."
TOTAL_BATCH = "train_batch_size"
MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION_STEPS = "gradient_accumulation_steps"
HALF_MASTER_WEIGHTS = ("fp16.fp16_master_weights_and_grads", "bf16.bf16_master_weights_and_grads")

_REPLACEMENTS = {
    "amp": "Use bf16 or fp16.",
    "curriculum_learning": "Use data_efficiency.data_sampling.curriculum_learning.",
    "max_grad_norm": "Write it as gradient_clipping, at the top level.",
}
_MAIN_SECTIONS = {
    "", "zero_optimization", "fp16", "bf16", "optimizer", "scheduler", "data_types",
    "activation_checkpointing", "checkpoint",
}  # fmt: skip
"""A key of one of these sections is taken to be misplaced if it stands elsewhere. A key of any other section,
such as `seed` or `project`, is as likely to be a framework's own."""
_MAX_SECTIONS_SUGGESTED = 3
"""A key that more sections than this have, such as `enabled`, is not reported as misplaced."""
_PLACEHOLDER = re.compile(r"\$\{?\w+\}?,?|[A-Z]+(_[A-Z\d]+)+,?|\{\{.*")
"""What a script leaves behind when it fails to fill in a template: ${BATCH}, BATCH_SIZE or {{ batch }}."""
_DTYPE_ALIASES = {"float16": "fp16", "half": "fp16", "float32": "fp32", "float": "fp32", "bfloat16": "bf16"}


class ParsedConfig:
    """A DeepSpeed config by dotted key, with the findings on it.

    Some keys have two names, such as `bfloat16` and `bf16`. Values are stored under the canonical one, which
    DeepSpeed uses internally, while findings name the key as the file spells it.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.findings: list[Finding] = []
        self.given: dict[str, Any] = {}
        """The value of each known key that the config sets, sections included."""
        self.spelling: dict[str, str] = {}
        """For each canonical key, the file's spelling of it."""
        self.auto_keys: list[str] = []
        """The keys that the config sets to "auto"."""
        self._read_section(config, "", "", keys.children(""), closed=False)
        for section in ("optimizer", "scheduler"):
            if isinstance(config.get(section), dict):
                self._read_constructor(section, config[section])

    def __getitem__(self, key: str) -> Any:
        """Return the value at a dotted key: the one given, or else DeepSpeed's default, or else None."""
        if key in self.given:
            return self.given[key]
        return keys.spec_of(key).get("default")

    def report(self, level: Level, key: str, message: str, fix: str = "", code: str = "") -> None:
        """Add a finding on a dotted key."""
        self.findings.append(Finding(level, self.spelling.get(key, key), message, fix, code=code))

    def is_on(self, key: str) -> bool:
        """Say whether a switch is certain to be on. A switch that is "auto" is not."""
        return self[key] is True

    def number(self, key: str, otherwise: float) -> float:
        """Return the number at a key, or `otherwise` if the value is absent, "auto" or no number."""
        return self[key] if type(self[key]) in (int, float) else otherwise

    @property
    def zero_stage(self) -> int | str:
        """The ZeRO stage, or AUTO."""
        section = self["zero_optimization"]
        if isinstance(section, bool):  # an old form, in which true means stage 1
            return int(section)
        if section == AUTO:
            return AUTO
        return self[f"{ZERO}stage"]

    @property
    def model_dtype(self) -> str:
        """The dtype of the weights: `bf16`, `fp16`, `fp32` or AUTO."""
        for dtype in ("bf16", "fp16"):
            if self.is_on(f"{dtype}.enabled"):
                return dtype
        if AUTO in (self["bf16.enabled"], self["fp16.enabled"]):
            return AUTO
        return "fp32"

    def dtype_at(self, key: str) -> str | None:
        """Return wb's name for the dtype at a key, or None if that is absent or "auto"."""
        if self[key] in (None, AUTO):
            return None
        name = self[key].removeprefix("torch.")
        return _DTYPE_ALIASES.get(name, name)

    def offload_device(self, what: str) -> str:
        """Return the device that `optimizer` or `param` is offloaded to: `cpu`, `nvme`, `none` or AUTO."""
        deprecated_switch = "cpu_offload" if what == "optimizer" else "cpu_offload_param"
        if self.is_on(ZERO + deprecated_switch):
            return "cpu"
        return self[f"{ZERO}offload_{what}.device"]

    def _read_section(
        self, values: dict[str, Any], section: str, spelt: str, known: dict[str, KeySpec], closed: bool
    ) -> None:
        """Read the keys of a section, whose canonical key is `section` and which the file spells `spelt`.

        `known` has the specs of the keys that belong in it. DeepSpeed refuses any other key if the section is
        `closed`, and ignores it otherwise.
        """
        for name, value in values.items():
            written = _joined(spelt, name)
            if _joined(section, name) in keys.table("removed"):
                fix = _REPLACEMENTS.get(name, "Remove it.")
                self.report(
                    "error", written, "removed from DeepSpeed, which refuses a config that has it", fix
                )
            elif name not in known:
                self._report_unknown(name, section, written, known, closed)
            else:
                canonical_name = known[name].get("same_as", name)
                key = _joined(section, canonical_name)
                if key in self.given:
                    message = f"duplicate of {self.spelling[key]}, its other name"
                    self.report("error", written, message, "Keep one.")
                self.spelling[key] = written
                self._read_value(key, value, known[canonical_name])

    def _read_value(self, key: str, value: Any, spec: KeySpec) -> None:
        self.given[key] = AUTO  # until the value proves valid
        # An "auto" that stands for a whole section is skipped by pydantic's models, and fails elsewhere.
        takes_auto = spec.get("lax") or "dict" not in spec.get("types", ())
        if value == AUTO and takes_auto:
            self.auto_keys.append(key)
            return
        try:
            self.given[key] = keys.validated(value, spec)
        except ValueError as error:
            self.report("error", key, f"is {_shown(value)}, but should be {error}", _fix_for_invalid(value))
            return
        if isinstance(value, dict) and keys.children(key):
            self._read_section(value, key, self.spelling[key], keys.children(key), spec.get("closed", False))
        elif key == "autotuning.arg_mappings":  # its keys are the names of keys from anywhere in the config
            dotted_keys = [*keys.table("keys"), *keys.table("optimizer")["adam"]]
            names: dict[str, KeySpec] = {dotted.rpartition(".")[2]: {} for dotted in dotted_keys}
            self._read_section(value, key, key, names, closed=False)

    def _report_unknown(
        self, name: str, section: str, written: str, known: dict[str, KeySpec], closed: bool
    ) -> None:
        """Report a key that does not belong in `section`, with the likeliest reason for its being there."""
        effect = "DeepSpeed refuses it" if closed else "DeepSpeed ignores it"
        unknown = f"unknown key: {effect}"
        removed = _removed_from(section)
        meant = keys.misspelling_of(name, [*known, *removed])
        homes = [home for home in keys.sections_with(name) if home != section]
        homes.sort(key=lambda home: not _is_main(home))
        is_misplaced = 0 < len(homes) <= _MAX_SECTIONS_SUGGESTED and (closed or _is_main(homes[0]))
        if name == "max_grad_norm":
            self.report("error", written, unknown, _REPLACEMENTS[name], code=UNKNOWN_KEY)
        elif "." in name and name.partition(".")[0] in known:
            self.report("error", written, f"dots do not nest keys: {effect}", "Write it as a {...} section.")
        elif meant:
            remark = ", which was removed" if meant in removed else ""
            self.report("error", written, f"{unknown}. Did you mean {meant}{remark}?", code=UNKNOWN_KEY)
        elif is_misplaced:
            places = " or ".join(f"under {home}" if home else "at the top level" for home in homes)
            self.report("error", written, f"misplaced: {effect} here. It belongs {places}")
        elif closed:
            match = nearest(name, known)
            fix = f"The nearest is {match}." if match else ""
            self.report("error", written, unknown, fix, code=UNKNOWN_KEY)
        else:
            fix = f"DeepSpeed reads it under {homes[0]}." if len(homes) == 1 else ""
            message = f"{unknown}, though your framework may read it"
            self.report("warning", written, message, fix, code=UNKNOWN_KEY)

    def _read_constructor(self, section: str, block: dict[str, Any]) -> None:
        """Read `optimizer` or `scheduler`, whose `params` are arguments of the class that `type` names."""
        params = block.get("params")
        if not isinstance(params, dict):
            params = {}
        params_key = f"{section}.params"
        classes = keys.table(section)
        class_name = self._read_class_name(section, block)
        if class_name in ("adam", "adamw") and params.get("torch_adam"):
            class_name = "torch_adam"  # torch's AdamW takes other arguments than DeepSpeed's
        if classes.get(class_name) is None:
            # The arguments of any class may be meant, so only their spelling can be checked.
            any_argument: dict[str, KeySpec] = {}
            for arguments in classes.values():
                any_argument |= {name: {} for name in arguments or ()}
            self._read_section(params, params_key, params_key, any_argument, closed=False)
            return
        known = dict(classes[class_name])
        for name in known:
            if name.endswith("_lr") and isinstance(params.get(name), list):
                known[name] = {}  # a scheduler takes one learning rate for each parameter group
        self._read_section(params, params_key, params_key, known, closed=True)
        missing = [name for name, spec in known.items() if spec.get("required") and name not in params]
        if missing:
            self.report(
                "error", params_key, f"{class_name} needs params with {', '.join(missing)}", "Add it."
            )
        elif section == "scheduler" and "params" not in block:
            self.report("error", params_key, f"{class_name} needs params", "Add it.")

    def _read_class_name(self, section: str, block: dict[str, Any]) -> Any:
        """Check the `type` of `optimizer` or `scheduler`, and return it as keys.json spells it."""
        key = f"{section}.type"
        classes = keys.table(section)
        if self[key] is None and block:
            self.report("warning", section, "has no type, so DeepSpeed ignores all of it", "Add its type.")
        if section == "optimizer" and self[key] and self[key].lower() in classes:
            self.given[key] = self[key].lower()  # DeepSpeed's own optimizers can be named in any letter case
        choices = [name for name in classes if name != "torch_adam"]  # that one is chosen by an argument
        if self[key] not in (*choices, None, AUTO):
            message = f"DeepSpeed has no {section} {_shown(self[key])}, and fails when it builds the engine"
            if match := nearest(self[key], choices):
                message += f". Did you mean {match}?"
            self.report("error", key, message)
        return self[key]


def _joined(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def _is_main(section: str) -> bool:
    return section.partition(".")[0] in _MAIN_SECTIONS


def _removed_from(section: str) -> list[str]:
    """List the names of the keys that DeepSpeed has dropped from a section."""
    return [key.rpartition(".")[2] for key in keys.table("removed") if key.rpartition(".")[0] == section]


def _shown(value: Any) -> str:
    """Write a value as JSON, cut short to fit in a message."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _fix_for_invalid(value: Any) -> str:
    if not isinstance(value, str):
        return ""
    if _PLACEHOLDER.fullmatch(value):
        return "It looks like a template's placeholder: fill it in."
    if value != AUTO and value.strip().lower() == AUTO:
        return 'Write "auto".'
    return ""
