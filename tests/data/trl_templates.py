"""The published chat templates in the `trl` package, each with a small tokenizer that has its tags."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.data.projects import assistant, system, user

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
# The tags that real tokenizers hold as one token, and that templates piece together or write in no such form.
_TAG = re.compile(r"<[|｜][^\s<>'\"]+>|<[^\s<>'\"]+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>")
_ALWAYS = ["<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "OFFERED",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Where."}},
                "required": ["city"],
            },
        },
    }
]
CALLS = [
    {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
]
RESULT = {"role": "tool", "content": "RESULT", "name": "weather", "tool_call_id": "abcdefghi"}


def two_turns(first, second):
    return {"messages": [user("ASKED one"), first, user("ASKED two"), second]}


def with_call(text):
    turns = [user("ASKED one"), assistant(text) | {"tool_calls": CALLS}, RESULT, assistant("Second.")]
    return {"messages": turns, "tools": TOOLS}


ROWS = {
    "two turns": {
        "messages": [system("SYSTEM"), *two_turns(assistant("First."), assistant("Second."))["messages"]]
    },
    "reasoning_content": two_turns(
        assistant("First.") | {"reasoning_content": "Why one."},
        assistant("Second.") | {"reasoning_content": "Why two."},
    ),
    "inline think": two_turns(
        assistant("<think>\nWhy one.\n</think>\n\nFirst."),
        assistant("<think>\nWhy two.\n</think>\n\nSecond."),
    ),
    "a tool call": with_call(""),
    "text and a call": with_call("First."),
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name):
    """One token for each byte, and one for each tag of the template."""
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*_ALWAYS, *_TAG.findall(source_of(name))}))
    backend.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
    )


def write_published(folder, name):
    tokenizer = tokenizer_for(name)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(
        '{"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 16384}'
    )
    return str(folder), tokenizer
