"""Tokenizes and stops as a GGUF file says to, for checking it where llama.cpp is not installed."""

from typing import Any

import gguf
from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from workbench.inference.gguf.pre_tokenizers import PRE_TOKENIZERS
from workbench.inference.gguf.quantization import FILE_NAME
from workbench.inference.gguf.vocabulary import STOP_KEYS
from workbench.inference.prompt_check import Prompter


def value_of(reader: gguf.GGUFReader, key: str) -> Any:
    """Return the value of one of the file's keys, or None if it has none."""
    return reader.fields[key].contents() if key in reader.fields else None


def stop_tokens(reader: gguf.GGUFReader) -> set[int]:
    """Return the tokens at which the file tells llama.cpp to stop."""
    return {value_of(reader, key) for key in STOP_KEYS} - {None}


def is_byte_level(reader: gguf.GGUFReader) -> bool:
    """Whether the file's tokenizer is of the kind that has a pre-tokenizer."""
    return value_of(reader, Keys.Tokenizer.MODEL) == "gpt2"


def file_prompter(reader: gguf.GGUFReader) -> Prompter | None:
    """Rebuild a byte-level tokenizer from the file. Return None for another, or an unknown pre-tokenizer."""
    name = value_of(reader, Keys.Tokenizer.PRE)
    known = next((each for each in PRE_TOKENIZERS if each.name == name), None)
    if not known or not is_byte_level(reader):
        return None
    tokens, types = value_of(reader, Keys.Tokenizer.LIST), value_of(reader, Keys.Tokenizer.TOKEN_TYPE)
    ids = {token: index for index, token in enumerate(tokens)}
    pairs = [tuple(merge.split(" ")) for merge in value_of(reader, Keys.Tokenizer.MERGES)]
    merges = [pair for pair in pairs if "".join(pair) in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=known.ignores_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in known.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    added = (TokenType.CONTROL, TokenType.USER_DEFINED)
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False)
            for token, kind in zip(tokens, types, strict=True)
            if kind in added
        ]
    )
    opening = [value_of(reader, Keys.Tokenizer.BOS_ID)] if value_of(reader, Keys.Tokenizer.ADD_BOS) else []

    def encode(text: str, adds_bos: bool) -> list[int]:
        return (opening if adds_bos else []) + tokenizer.encode(text).ids

    return Prompter(FILE_NAME, encode, None)
