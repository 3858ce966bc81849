"""Adds the tokens of `data.add_tokens` to a tokenizer. `nn/tokens.py` gives the model their rows."""

from collections.abc import Sequence
from typing import Any

from workbench.models.config import tokenizer_source
from workbench.models.hub import from_pretrained
from workbench.models.lazy_transformers import import_transformers


def add_tokens(tokenizer: Any, tokens: Sequence[str]) -> None:
    """Add those of `tokens` that the tokenizer lacks, as special tokens. The others stay as they are."""
    if tokens:
        known = tokenizer.get_added_vocab()
        tokenizer.add_tokens([token for token in tokens if token not in known], special_tokens=True)


def added_token_ids(model: str, tokens: Sequence[str]) -> tuple[list[int], list[int]]:
    """Return the ids of `tokens` in two lists: those that are new to the model's tokenizer, and the rest."""
    auto_class = import_transformers().AutoTokenizer
    tokenizer = from_pretrained(auto_class, tokenizer_source(model), trust_remote_code=False)
    old_ids = set(tokenizer.get_vocab().values())
    add_tokens(tokenizer, tokens)
    ids = set(tokenizer.convert_tokens_to_ids(list(tokens)))
    return sorted(ids - old_ids), sorted(ids & old_ids)
