"""Rewrites other tools' ways of writing a row into those that `shapes` and `turns` read.

Whatever a turn holds that has no meaning here is named in a warning.
"""

import os
import re
from typing import Any

from workbench.data import python_values, turns
from workbench.data.report import ReadingReport
from workbench.data.rows import BadRow, Row

_ROLES_WITH_TURNS = ("messages", "history", "prompt", "response", "chosen", "rejected")
_ROLES_WITH_JSON = ("messages", "history", "tools", "chat_template_kwargs")
_SPEAKERS = {"tool_call": "function_call", "tool_response": "tool"}
_OPENS_TURNS = re.compile(r"\s*(\[\s*)?\{")
_SPEAKER = re.compile(
    rf"""['"](role|from)['"]\s*:\s*['"]({"|".join([*turns.ROLES, *_SPEAKERS])})['"]""", re.I
)
_SPEECH = re.compile(r"""['"](content|value|tool_calls)['"]\s*:""", re.IGNORECASE)

# Each key that says whether a turn has a loss, with the value that means that it has.
_LOSS_KEYS = {
    "weight": True, "train": True, "training": True, "trainable": True, "loss": True, "loss_mask": True,
    "step_loss_mask": True, "masked": False,
}  # fmt: skip
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *turns.KEPT_KEYS}
_THOUGHT_TYPES = ("thinking", "reasoning")
_MAX_KEYS_NAMED = 10


class Dialects:
    """Rewrites the rows of one source."""

    def __init__(self, report: ReadingReport) -> None:
        self._report = report
        self._unread_keys: set[str] = set()
        report.fixes["turns_as_text"] = "If they are meant as turns, save them as lists, and not as strings."
        report.fixes["common_start"] = "If a column holds the prompts, name it in data.columns.prompt."

    def rewrite(self, values: dict[str, Any], row: Row, formatted: set[str]) -> None:
        """Change `values`, a row's value for each role. The roles in `formatted` come from `data.format`."""
        for role, value in values.items():
            if isinstance(value, str):
                if role in _ROLES_WITH_JSON:
                    value = _parsed_if_possible(value)
                elif role in _ROLES_WITH_TURNS and role not in formatted and _OPENS_TURNS.match(value):
                    value = self._turns_in_cell(value, role, row)
            if isinstance(value, list | dict) and role in _ROLES_WITH_TURNS:
                value = self._with_plain_turns(value, row)
            values[role] = value
        if "chosen" in values and not values.keys() & {"prompt", "messages"}:
            self._take_common_start(values, row)

    def _turns_in_cell(self, text: str, role: str, row: Row) -> Any:
        """Parse a text that spells out turns, if its file could not have held them in another way."""
        if not (_SPEAKER.search(text) and _SPEECH.search(text)):
            return text
        if not row.is_of_table:
            self._report.count("turns_as_text", row)
            return text
        as_text = f'To train on such cells as text, set data.format.{role} to "{{{{ COLUMN }}}}".'
        try:
            value = python_values.parse(text)
        except BadRow as error:
            fix = f"{error.fix or 'Correct the cell.'} {as_text}"
            raise BadRow(f"the {role} cell begins like turns, but is {error.message}", fix) from None
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, dict) and {"role", "from"} & {*map(str.lower, item)} for item in items):
            return value if role == "prompt" and "messages" in value else text
        self._report.note(row.file, f"{role} cells that hold turns are read as turns", fix=as_text)
        return items

    def _with_plain_turns(self, value: list[Any] | dict[str, Any], row: Row) -> Any:
        if isinstance(value, dict):
            if isinstance(value.get("messages"), list):  # OpenAI's form for preference pairs
                return value | {"messages": self._with_plain_turns(value["messages"], row)}
            return self._plain_turn(value, row)
        plain: list[Any] = []
        for turn in value:
            if not isinstance(turn, dict) or _is_plain(turn):
                plain.append(turn)
                continue
            rewritten = self._plain_turn(turn, row)
            if _speaker(turn) == "tool_call" and plain and (joined := _with_call(plain[-1], rewritten)):
                plain[-1] = joined
            else:
                plain.append(rewritten)
        return plain

    def _plain_turn(self, written: dict[str, Any], row: Row) -> dict[str, Any]:
        turn = {key.lower(): value for key, value in written.items() if value is not None}
        speaker = _speaker(turn)
        content_key = "content" if "content" in turn else "value"
        if speaker in _SPEAKERS:
            turn["role"] = speaker = _SPEAKERS[speaker]
            if speaker == "function_call" and isinstance(turn.get(content_key), str):
                turn[content_key] = _parsed_if_possible(turn[content_key])
        if isinstance(turn.get(content_key), list) and turns.ROLES.get(speaker) != "tool":
            turn[content_key] = [part for part in turn[content_key] if not self._is_taken(part, turn, row)]

        switches = [_has_loss(key, turn[key]) for key in _LOSS_KEYS if key in turn]
        if turns.ROLES.get(speaker) == "assistant":
            if "weight" in turn or not all(switches):
                turn["weight"] = int(all(switches))
        elif any(switches):
            message = "a turn that is not the assistant's is marked for training, which has no effect"
            fix = "data.train_on_prompt: true trains on every turn."
            self._report.note(str(row.place), message, "warning", fix)
        for key in turn:
            if key not in _READ_KEYS and key not in _LOSS_KEYS:
                self._warn_of_key(key, "a turn", row)
        return turn

    def _is_taken(self, part: Any, turn: dict[str, Any], row: Row) -> bool:
        """Move a part of a turn's content into the turn's reasoning, if it is a thought."""
        if not isinstance(part, dict) or "type" not in part:
            return False
        kind = part["type"]
        for key, value in part.items():
            if key not in ("type", "text", kind) and value is not None:
                self._warn_of_key(key, "a part of a turn", row)
        if kind not in _THOUGHT_TYPES:
            return False
        thought = turns.as_text(part.get(kind) or part.get("text") or "", "a thought")
        # Templates differ on the key that they read.
        earlier = turns.as_text(turn.get("reasoning_content", ""), "a thought")
        turn["reasoning_content"] = turn["thinking"] = "\n\n".join(filter(None, (earlier, thought)))
        return True

    def _warn_of_key(self, key: str, holder: str, row: Row) -> None:
        if key not in self._unread_keys and len(self._unread_keys) < _MAX_KEYS_NAMED:
            self._unread_keys.add(key)
            fix = "To keep an assistant's turn out of the loss, give it weight: 0."
            self._report.note(str(row.place), f"the key {key[:40]!r} of {holder} is not read", "warning", fix)

    def _take_common_start(self, values: dict[str, Any], row: Row) -> None:
        """Make a prompt of the words that both sides of a pair begin with, if they are bare texts."""
        sides = [values["chosen"], values.get("rejected")]
        texts = [side for side in sides if isinstance(side, str) and not turns.is_transcript(side)]
        if len(texts) < 2:
            return
        # Each side keeps at least its last character. In a script with spaces, no word is cut in two.
        prompt = os.path.commonprefix([text.rstrip()[:-1] for text in texts])  # noqa: RUF071
        cuts_a_word = not all(text[len(prompt) :][:1].isspace() for text in texts)
        while cuts_a_word and prompt and not prompt[-1].isspace() and not _is_unspaced(prompt[-1]):
            prompt = prompt[:-1]
        prompt = prompt.rstrip()
        if not prompt:
            message = "has no prompt, and its chosen and rejected text do not begin alike"
            raise BadRow(message, self._report.fixes["common_start"])
        self._report.count("common_start", row)
        values |= {"prompt": prompt, "chosen": texts[0][len(prompt) :], "rejected": texts[1][len(prompt) :]}


def _is_unspaced(character: str) -> bool:
    """Tell whether a character is of Chinese, Japanese or Thai, which put no spaces between words."""
    return "\u0e00" <= character <= "\u0e7f" or "\u3000" <= character <= "\u9fff" or character in "，？！："


def _parsed_if_possible(text: str) -> Any:
    """What cannot be parsed is left for `turns` to take as a transcript, or to explain."""
    try:
        return python_values.parse(text) if text.lstrip()[:1] in ("[", "{") else text
    except BadRow:
        return text


def _speaker(turn: dict[str, Any]) -> str:
    return str(turn.get("role") or turn.get("from") or "").strip().lower()


def _is_plain(turn: dict[str, Any]) -> bool:
    """Tell quickly whether a turn has only a usual speaker and a text, as most have."""
    return (
        len(turn) == 2
        and isinstance(turn.get("content", turn.get("value")), str)
        and _speaker(turn) in turns.ROLES
    )


def _has_loss(key: str, value: Any) -> bool:
    switch = _SWITCHES.get(str(value).strip().lower())
    if switch is None:
        fix = "A whole turn is either trained on or not."
        raise BadRow(f"a turn has a {key} other than 0 or 1, or true or false", fix)
    return switch == _LOSS_KEYS[key]


def _with_call(previous: Any, call: dict[str, Any]) -> dict[str, Any] | None:
    """Add a `tool_call` turn to the assistant's turn before it, as ms-swift does. None: there is none."""
    if not isinstance(previous, dict) or turns.ROLES.get(_speaker(previous)) != "assistant":
        return None
    joined, added = turns.read_message(previous, "a turn"), turns.read_message(call, "a turn")
    if joined.get("weight", 1) != added.get("weight", 1):
        return None
    return joined | {"tool_calls": [*joined.get("tool_calls", []), *added.get("tool_calls", [])]}
