"""Keeps what the user's scoring functions are told of a row, and reads references that are not plain text.

`values` holds a row's value for each role, as in `shapes`.
"""

import json
from typing import Any

from workbench.data import turns
from workbench.data.columns import ColumnMapping, normalized
from workbench.data.report import ReadingReport
from workbench.data.rows import Row
from workbench.data.shapes import Chat
from workbench.scoring.cases import RowValues

_CONVERSATION_ROLES = ("messages", "history", "chosen", "rejected")


def row_values(fields: dict[str, Any], mapping: ColumnMapping, values: dict[str, Any]) -> RowValues:
    """Return a row's columns and its ground truth as the file has them."""
    left_out = {"prompt", "completion", *(f"format.{role}" for role in mapping.paths)}  # see `formats`
    if mapping.kind != "prompts":  # or the store would hold every conversation once more
        left_out |= {path[0] for role, path in mapping.paths.items() if role in _CONVERSATION_ROLES}
    kept: RowValues = {}
    if columns := {key: value for key, value in fields.items() if key not in left_out}:
        kept["columns"] = columns
    if "messages" in values or not isinstance(values.get("prompt"), str):
        kept["is_chat"] = True

    truth = values.get("reference")
    if isinstance(truth, dict):
        is_verls = (
            "ground_truth" in truth or normalized(mapping.paths.get("reference", "?")[-1]) == "reward_model"
        )
        truth = truth.get("ground_truth") if is_verls else truth
    if truth is not None and not isinstance(truth, str):
        kept["ground_truth"] = truth
    return kept


def write_out_reference(values: dict[str, Any], kept: RowValues) -> None:
    """Make text of a reference that is a list or an object: the answer of turns, or else JSON."""
    truth = kept.get("ground_truth")
    if not isinstance(truth, list | dict):
        return
    last = truth[-1] if isinstance(truth, list) and truth else truth
    if isinstance(last, dict) and last.get("role") == "assistant":
        values["reference"] = turns.read_message(last, "the reference answer")["content"]
    else:
        values["reference"] = json.dumps(truth, ensure_ascii=False, default=str)
        kept["is_structured"] = True


def settle_last_turn(chat: Chat, values: dict[str, Any], row: Row, report: ReadingReport) -> None:
    """Decide whether the assistant's turn that ends a prompt is to be continued, or is a finished answer."""
    side = chat.sides[0]
    last = side.messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        return
    answer = (chat.reference or "").strip()
    if "messages" in values and len(side.messages) > 1 and answer and answer in last["content"]:
        side.messages = side.messages[:-1]
        message = "a last turn of the assistant's that holds the reference is left out of the prompt"
    else:
        side.is_open = True
        message = "a prompt ends with a turn of the assistant's, which the model continues"
    report.note(str(row.place), message)
