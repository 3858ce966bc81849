"""Chat templates of the covered families, and conversations that no layout is derived or checked with."""

from pathlib import Path

from tests.data.trl_templates import source_of
from workbench.data.tokenizer import built_in_template

PUBLISHED = [
    "llama3", "llama3_1", "llama3_2", "mistral", "mistral_v2", "mistral_v3", "qwen2", "qwen2_5", "qwen3",
    "qwen3_instruct_2507", "smollm2", "gemma3",
]  # fmt: skip
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
HARD_TO_QUOTE = (
    '{% for m in messages %}{% raw %}{{ .Prompt }} -}} """\n"\\n" `\u00a0\u200d\U000e0001\t{% endraw %}'
    '{{ m.role }}:{{ m.content.rstrip() }}"""\n{% endfor %}"'
)
TEMPLATES = {name: source_of(name) for name in PUBLISHED} | {
    "plain": built_in_template("plain"),
    "raw": built_in_template("raw"),
    "system in the last turn": SYSTEM_IN_LAST_TURN,
    "hard to quote": HARD_TO_QUOTE,
}
SYSTEM_PROMPTS = [None, 'Quote """ and {{ .System }} as "they" are.', " Padded.\u3000\n"]
SAID = [
    ["Hello"],
    ["\u00a0 你好 {{ 1 }}\u2003\n"],
    ["é", "à", "\u0085"],
    ["One ", " 1\n", "Two\r\n", "\n2", "Three", "3", "Four", "4", "\tFive"],
]


def smollm3():
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text("utf-8")
