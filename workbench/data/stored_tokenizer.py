"""Notices when transformers splits text otherwise than the model's tokenizer.json says.

transformers 5 rebuilds some tokenizers from their vocabulary alone. SmolLM2's loses the step that splits off
digits, so "a  1" is 4 tokens where the file, transformers 4 and llama.cpp give 3. wb trains on transformers'
ids, which are those that an export gets there too, and says so if the data has such text.
"""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

_PROBES = ("a  1\n\n2024, 1234567 It's HE'S McCoy", " a\tb  c \r\n/x", "é e\u0301 ﬁ 你好，😀")


def stored_tokenizer(tokenizer: Any, folder: Path) -> Tokenizer | None:
    """Load the tokenizer.json in `folder` as it is written, with the tokens that `tokenizer` has added.

    Return None if there is no such file, or if it is not seen to give other ids than `tokenizer`.
    """
    path = folder / "tokenizer.json"
    if not path.is_file():
        return None
    try:
        stored = Tokenizer.from_file(str(path))
    except Exception:  # the library raises no narrower kind. transformers has managed with part of the file
        return None
    stored.no_padding()
    stored.no_truncation()
    added = [token for _, token in sorted(tokenizer.added_tokens_decoder.items())]
    stored.add_tokens(added)
    probes = [*_PROBES, *(f"a {token.content}b{token.content} c" for token in added[:1])]
    for text in probes:
        if stored.encode(text, add_special_tokens=False).ids != tokenizer.encode(
            text, add_special_tokens=False
        ):
            return stored
    return None
