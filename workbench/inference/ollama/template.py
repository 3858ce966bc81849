"""Translates a chat template for Ollama, and checks the result on conversations that it was not made from."""

from dataclasses import dataclass

from workbench.inference.ollama.go_template import go_template, string
from workbench.inference.ollama.layout import SYSTEM, Layout, Render, conversation, find_layout

_QUESTION = 'What is 2 + 2? Say "four" & <b>why</b>, in 中文.\nIt\'s {{ urgent }}.'
_EXCHANGE = [_QUESTION, "It is 4.\n\nCount them."]
_SYSTEM_PROMPT = 'Be brief.\nUse "plain" words & <b>no</b> lists.'
REASONING = "an earlier answer with <think> in it"
_PLAIN_CHECKS = {
    "a single question": [[_QUESTION]],
    "several turns": [[*_EXCHANGE * count, "And 3 + 3?"] for count in (1, 3)],
}
"""What is said in each kind of conversation."""
_FINER_CHECKS = {
    "white space around a message": [[" \nHello\n "], ["\n Hello \n", "\n Hi \n", "\tBye\t"]],
    REASONING: [[_QUESTION, "<think>\nTwo pairs.\n</think>\n\nIt is 4.", "And 3 + 3?"]],
}


@dataclass(frozen=True)
class Translation:
    """A Go template, and how it falls short of the chat template."""

    text: str
    differences: list[str]
    """The kinds of conversation for which it writes another prompt, as phrases."""
    takes_system_prompt: bool
    """If not, the chat template refuses one, and the Go template leaves it out."""


def _differences(render: Render, layout: Layout, system: str | None) -> list[str]:
    def differs(texts: list[str]) -> bool:
        return render(conversation(system, texts)) not in (None, layout.render(system, texts))

    def differing(checks: dict[str, list[list[str]]]) -> list[str]:
        return [kind for kind, conversations in checks.items() if any(map(differs, conversations))]

    # A difference in a plain conversation would show again in every later one.
    return differing(_PLAIN_CHECKS)[:1] or differing(_FINER_CHECKS)


def translate(render: Render, system_prompt: str | None, is_sent: bool) -> Translation | None:
    """Return the Go template that writes what `render` does, or None if the messages cannot be found in that.

    `system_prompt` is the run's own. Unless Ollama sends it with each request (`is_sent`), the template
    supplies it.
    """
    without_system, with_system = find_layout(render, None), find_layout(render, SYSTEM)
    usual = without_system or with_system
    if usual is None:
        return None
    differences = _differences(render, usual, None)
    special = []
    if system_prompt is not None and (own := find_layout(render, system_prompt)):
        # A template can read the system prompt, as SmolLM3's does for /no_think.
        probes = (["a"], ["a", "b", "c"])
        is_like_any = with_system and all(
            with_system.render(system_prompt, texts) == own.render(system_prompt, texts) for texts in probes
        )
        if not (is_sent and is_like_any):
            special.append((f"or (not .System) (eq .System {string(system_prompt)})", own))
        differences += _differences(render, own, system_prompt)
    if with_system:
        special.append((".System", with_system))
        differences += _differences(render, with_system, _SYSTEM_PROMPT)
    return Translation(go_template(special, usual), list(dict.fromkeys(differences)), with_system is not None)
