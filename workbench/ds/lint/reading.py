"""A config as DeepSpeed will understand it, and what is wrong with each key on its own."""

import re
from typing import Any

from workbench.ds.lint import keys
from workbench.ds.lint.keys import Spec
from workbench.ds.lint.values import checked, shown
from workbench.errors import nearest
from workbench.findings import Finding, Level

AUTO = "auto"
"""Also stands for a value that is wrong: no rule can say anything of either."""

_INSTEAD = {
    "amp": "Use bf16 or fp16.",
    "curriculum_learning": "Use data_efficiency.data_sampling.curriculum_learning.",
    "max_grad_norm": "Write it as gradient_clipping, at the top level.",
}
# A key of another section, such as `seed` or `project`, is as likely to be a framework's own.
_MAIN_SECTIONS = {"", "zero_optimization", "fp16", "bf16", "optimizer", "scheduler", "data_types",
                  "activation_checkpointing", "checkpoint"}  # fmt: skip
_PLACEHOLDER = re.compile(r"\$\{?\w+\}?,?|[A-Z]+(_[A-Z\d]+)+,?|\{\{.*")


class ParsedConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        self.findings: list[Finding] = []
        self.given: dict[str, Any] = {}
        """By dotted key, under the one name that DeepSpeed uses inside."""
        self.spelling: dict[str, str] = {}
        """That name -> the file's."""
        self.automatic: list[str] = []
        self._section(config, "", "", keys.children(""), closed=False)
        for name in ("optimizer", "scheduler"):
            if isinstance(config.get(name), dict):
                self._constructor(name, config[name])

    def __getitem__(self, key: str) -> Any:
        return self.given[key] if key in self.given else keys.table("keys").get(key, {}).get("default")

    def say(self, level: Level, key: str, message: str, fix: str = "") -> None:
        self.findings.append(Finding(level, self.spelling.get(key, key), message, fix))

    def _section(
        self, node: dict[str, Any], path: str, at: str, known: dict[str, Spec], closed: bool
    ) -> None:
        """`path` is the section's own name, and `at` the file's spelling of it."""
        for name, value in node.items():
            written, key = (f"{section}.{name}" if section else name for section in (at, path))
            if key in keys.table("removed"):
                fix = _INSTEAD.get(name, "Remove it.")
                self.say("error", written, "removed from DeepSpeed, which refuses a config that has it", fix)
            elif name not in known:
                self._unknown(name, path, written, known, closed)
            else:
                own = known[name].get("same_as", name)
                key = key.removesuffix(name) + own
                if key in self.given:
                    self.say(
                        "error", written, f"duplicate of {self.spelling[key]}, its other name", "Keep one."
                    )
                self.spelling[key] = written
                self._value(key, value, known[own])

    def _value(self, key: str, value: Any, spec: Spec) -> None:
        self.given[key] = AUTO
        # Only pydantic's sections skip an "auto" that stands for a whole section.
        if value == AUTO and (spec.get("lax") or "dict" not in spec.get("types", ())):
            self.automatic.append(key)
            return
        try:
            self.given[key] = checked(value, spec)
        except ValueError as error:
            fix = ""
            if isinstance(value, str) and _PLACEHOLDER.fullmatch(value):
                fix = "It looks like a template's placeholder: fill it in."
            elif isinstance(value, str) and value.strip().lower() == AUTO != value:
                fix = 'Write "auto".'
            self.say("error", key, f"is {shown(value)}, but should be {error}", fix)
            return
        if isinstance(value, dict) and (known := keys.children(key)):
            self._section(value, key, self.spelling[key], known, spec.get("closed", False))
        elif key == "autotuning.arg_mappings":
            names = [*keys.table("keys"), *keys.table("optimizer")["adam"]]
            self._section(value, key, key, {name.rpartition(".")[2]: {} for name in names}, closed=False)

    def _unknown(self, name: str, path: str, written: str, known: dict[str, Spec], closed: bool) -> None:
        effect = "DeepSpeed refuses it" if closed else "DeepSpeed ignores it"
        removed = [key.rpartition(".")[2] for key in keys.table("removed") if key.rpartition(".")[0] == path]
        homes = [home for home in keys.homes(name) if home != path]
        homes.sort(key=lambda home: home.partition(".")[0] not in _MAIN_SECTIONS)
        is_main = 0 < len(homes) < 4 and homes[0].partition(".")[0] in _MAIN_SECTIONS
        meant = keys.misspelling_of(name, [*known, *removed])
        if name == "max_grad_norm":
            self.say("error", written, f"unknown key: {effect}", _INSTEAD[name])
        elif "." in name and name.partition(".")[0] in known:
            self.say("error", written, f"dots do not nest keys: {effect}", "Write it as a {...} section.")
        elif meant:
            gone = ", which was removed" if meant in removed else ""
            self.say("error", written, f"unknown key: {effect}. Did you mean {meant}{gone}?")
        elif is_main or (closed and 0 < len(homes) < 4):
            places = " or ".join(f"under {home}" if home else "at the top level" for home in homes)
            self.say("error", written, f"misplaced: {effect} here. It belongs {places}")
        elif closed:
            match = nearest(name, known)
            self.say("error", written, f"unknown key: {effect}", f"The nearest is {match}." if match else "")
        else:
            fix = f"DeepSpeed reads it under {homes[0]}." if len(homes) == 1 else ""
            self.say("warning", written, f"unknown key: {effect}, though your framework may read it", fix)

    def _constructor(self, section: str, block: dict[str, Any]) -> None:
        """`params` are the keyword arguments of the class that `type` names."""
        classes, name, params = keys.table(section), self[f"{section}.type"], block.get("params")
        params = params if isinstance(params, dict) else {}
        if name is None and block:
            self.say("warning", section, "has no type, so DeepSpeed ignores all of it", "Add its type.")
        if section == "optimizer" and name and name.lower() in classes:
            name = self.given["optimizer.type"] = name.lower()
        choices = [choice for choice in classes if choice != "torch_adam"]
        if name not in (*choices, None, AUTO):
            match = nearest(name, choices)
            message = f"DeepSpeed has no {section} {shown(name)}, and fails when it builds the engine"
            self.say("error", f"{section}.type", message + (f". Did you mean {match}?" if match else ""))
        if name in ("adam", "adamw") and params.get("torch_adam"):
            name = "torch_adam"
        known = classes.get(name)
        if known is None:  # any class's argument may be meant, so only spelling can be judged
            everything: dict[str, Spec] = {
                key: {} for arguments in classes.values() for key in arguments or ()
            }
            self._section(params, f"{section}.params", f"{section}.params", everything, closed=False)
            return
        # A scheduler takes a rate for each parameter group.
        known = {key: {} if key.endswith("_lr") and isinstance(params.get(key), list) else spec
                 for key, spec in known.items()}  # fmt: skip
        self._section(params, f"{section}.params", f"{section}.params", known, closed=True)
        missing = [key for key, spec in known.items() if spec.get("required") and key not in params]
        if missing or (section == "scheduler" and "params" not in block):
            message = f"{name} needs params" + (f" with {', '.join(missing)}" if missing else "")
            self.say("error", f"{section}.params", message, "Add it.")
