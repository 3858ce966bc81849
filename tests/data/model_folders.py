"""Small model folders, without weights, whose tokenizers and templates are in the styles of real ones."""

import json
import re
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

STYLES = ["chatml", "llama3", "mistral", "gemma", "qwen3"]
SPECIAL = [
    "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
    "<|eom_id|>", "[INST]", "[/INST]", "[CALLS]", "<start_of_turn>", "<end_of_turn>",
]  # fmt: skip
STOPS = {
    "chatml": "<|im_end|>",
    "llama3": "<|eot_id|>",
    "mistral": "</s>",
    "gemma": "<end_of_turn>",
    "qwen3": "<|im_end|>",
}
CORPUS = ["the assistant and the user say hi there, model\n\nanswer 12 34\n\n\n  system aaaaaaa aaa"] * 9


def marked_template(style):
    """With generation markers, from which transformers makes the reference mask."""
    return (Path(__file__).parent / "templates" / f"{style}.jinja").read_text()


def unmarked_template(style):
    return re.sub(
        r"(\{%-? )(end)?generation", lambda m: m[1] + ("endif" if m[2] else "if true"), marked_template(style)
    )


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\s*\n+| ?\w+| ?[^\s\w]+|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def _sentencepiece():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False))
    model = json.loads(trained.to_str())["model"]
    vocabulary = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [tuple(pair) for pair in model["merges"]], byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def write_model(folder, template=None, *, pieces=False, adds_bos=False, extra=(), config=None, **settings):
    tokenizer = _sentencepiece() if pieces else _byte_level()
    tokenizer.add_special_tokens([*SPECIAL, *extra])
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in ("<think>", "</think>", "</tool_call>")]
    )
    if adds_bos:
        bos = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | settings))
    model = {"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 4096} | (config or {})
    (folder / "config.json").write_text(json.dumps(model))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return str(folder)


def write_style(folder, style, **options):
    pieces, adds_bos = style in ("mistral", "gemma"), style in ("llama3", "mistral", "gemma")
    return write_model(folder, unmarked_template(style), pieces=pieces, adds_bos=adds_bos, **options)


def reference_tokenizer(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)
