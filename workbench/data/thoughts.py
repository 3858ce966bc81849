"""Finds a turn's reasoning, and joins a completion to a generation prompt that opens or closes a thought."""

import re

from workbench.data.turns import REASONING_KEYS, Message

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
}
"""What opens a thought block, with what closes it."""


def reasoning_in(message: Message) -> list[str]:
    """List a turn's reasoning, from a think block in its content and from keys such as `thinking`."""
    if len(message) == 2 and "</think>" not in message["content"]:  # as most turns are
        return []
    texts = [str(message[key]) for key in REASONING_KEYS if key in message]
    before_closing_tag, closing_tag, _ = message["content"].partition("</think>")
    if closing_tag:
        texts.append(before_closing_tag.rpartition("<think>")[2])
    return [text.strip() for text in texts if text.strip()]


def without_empty_thought(completion: str) -> str:
    """Remove the empty thought block with which some templates begin a turn that has no reasoning."""
    for opening, closing in _TAGS.items():
        rest = completion.lstrip().removeprefix(opening).lstrip()  # the prompt may have opened it
        if rest.startswith(closing):
            return rest.removeprefix(closing).lstrip()
    return completion


def completion_after(prompt: str, completion: str, message: Message) -> str | None:
    """Return what the model must write after `prompt`, given what the template wrote for the finished turn.

    Return None if the completion holds a thought for which the prompt leaves no room.
    """
    for opening, closing in _TAGS.items():
        if prompt.rstrip().endswith(opening):
            return _continuing_thought(prompt, completion, message, opening, closing)
        if prompt.rstrip().endswith(closing):
            thought, found, answer = completion.partition(closing)
            if not found:
                return completion
            return None if thought.strip().removeprefix(opening) else answer.lstrip()
    return completion


def _continuing_thought(prompt: str, completion: str, message: Message, opening: str, closing: str) -> str:
    """Return the completion as it goes on from an opened thought block, which it has to close."""
    thought, found, answer = completion.partition(closing)
    if found:
        thought = thought.lstrip().removeprefix(opening).lstrip()
        if thought or not reasoning_in(message):
            return thought + closing + answer
    else:
        answer = completion
    # The template has left the thought out. Its layout follows that of the opening.
    line_break = "\n" if prompt.endswith("\n") else ""
    thought = "".join(reasoning + line_break for reasoning in reasoning_in(message)[:1])
    gap = 2 * line_break if closing == "</think>" else ""
    return thought + closing + gap + answer.lstrip()


def start_of_cut_tag(text: str, offset: int) -> int:
    """Move an offset that lies just inside a tag to the tag's start: `<think>` and `</think>` begin alike."""
    cut_tag = re.search(r"[<\[][/|]?\w*\Z", text[max(0, offset - 16) : offset])
    return offset - len(cut_tag[0]) if cut_tag else offset
