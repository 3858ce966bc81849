"""A small random model of each family that GGUF is written for, with a tokenizer built as the family's is."""

import json
from functools import cache

import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.convert_slow_tokenizer import generate_merges
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN_REGEX

TEXTS = [
    "In 2024, 1234567 people paid $3.50 each; that's 12% more. I'LL say it's McDonald's.",
    "a  1, b   22 and    four spaces,\ttabs\t\t7\n\n1. item\r\n\n  indented  ",
    "Emoji 😀👍🏽 in a row🚀, and a family 👨‍👩‍👧.",
    "你好，世界！今天是2024年10月1日。中文 and English 混在一起。",
    "def mean(values):\n    return sum(values) / len(values)  # naïve café\n//path/to\n",
]
LLAMA3_REGEX = QWEN_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN_REGEX = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# None of these is a name that llama.cpp would take for a stop token by itself.
BOS, EOS, TURN, END_OF_TURN, TAG = "<|first|>", "<|last|>", "<|turn|>", "<|over|>", "<think>"
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def byte_level(*steps, use_regex=False, ignore_merges=False, normalizer=None):
    """Its merges are learnt on unsplit text, so they cross every boundary, and any other split shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, *["  ", "\n\n", "123", "45", " 1", "cD", "\n/"] * 9], trainer)
    learnt = json.loads(tokenizer.to_str())["model"]
    vocabulary = learnt["vocab"] | {"Ġindented": len(learnt["vocab"])}  # which no merge leads to
    tokenizer.model = models.BPE(vocabulary, list(map(tuple, learnt["merges"])), ignore_merges=ignore_merges)
    last = splitters.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    if normalizer:
        tokenizer.normalizer = normalizer
    return tokenizer


def split(pattern):
    return splitters.Split(Regex(pattern), "isolated")


@cache
def _pieces():
    """SentencePiece's pieces, best first. Emoji and some Chinese are left to the bytes."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters.Metaspace()
    texts = [TEXTS[0], TEXTS[1], TEXTS[3][:8], TEXTS[4]]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=200, show_progress=False))
    return [*sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id), "▁▁", "▁▁▁▁", "▁▁▁"]


def sentencepiece(style):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *_pieces()]
    if style == "gemma":
        pieces.remove("<0x09>")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    merges = generate_merges(vocabulary, {piece: -index for piece, index in vocabulary.items()})
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    replace_spaces = normalizers.Replace(" ", "▁")
    if style == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), replace_spaces])
    elif style == "mistral":
        tokenizer.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = replace_spaces
        tokenizer.pre_tokenizer = splitters.Split(" ", "merged_with_previous")
        tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("▁▁", "▁▁▁", "\n\n")])
    return tokenizer


TOKENIZERS = {
    "gpt2": lambda: byte_level(use_regex=True),
    "smollm": lambda: byte_level(splitters.Digits(individual_digits=True), use_regex=True),
    "llama3": lambda: byte_level(split(LLAMA3_REGEX), ignore_merges=True),
    "llama3-merging": lambda: byte_level(split(LLAMA3_REGEX)),
    "qwen": lambda: byte_level(split(QWEN_REGEX), normalizer=normalizers.NFC()),
    "tekken": lambda: byte_level(split(TEKKEN_REGEX), ignore_merges=True),
    "llama2": lambda: sentencepiece("llama2"),
    "mistral": lambda: sentencepiece("mistral"),
    "gemma": lambda: sentencepiece("gemma"),
}
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def rope(theta, kind="default", **more):
    return {"rope_type": kind, "rope_theta": float(theta), **more}


LLAMA3_ROPE = rope(
    500, "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
YARN = rope(1000, "yarn", factor=4.0, original_max_position_embeddings=128)
GEMMA = {
    "head_dim": 32,
    "num_hidden_layers": 7,
    "sliding_window": 8,
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        "full_attention": rope(3000, "linear", factor=8.0),
        "sliding_attention": rope(100),
    },
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
# By name: the model's type, its tokenizer, whether that adds BOS, and its config.
FAMILIES = {
    "llama2": ("llama", "llama2", True, {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", "llama3", True, {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("mistral", "mistral", True, {"sliding_window": 256, "rope_parameters": rope(300)}),
    "mistral-nemo": ("mistral", "tekken", True, {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("qwen2", "qwen", False, {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen", False, {"head_dim": 32, "tie_word_embeddings": True}),
    "smollm2": ("llama", "smollm", False, {"tie_word_embeddings": True, "rope_parameters": rope(100_000)}),
    "smollm3": ("smollm3", "llama3", False, {"num_hidden_layers": 5}),
    "gemma3": ("gemma3_text", "gemma", True, GEMMA | {"final_logit_softcapping": 5.0}),
    "gemma3-vision": ("gemma3", "gemma", True, GEMMA),
    "gemma3-period-2": ("gemma3_text", "gpt2", False, GEMMA | {"sliding_window_pattern": 2}),
    "llama-linear": ("llama", "llama3-merging", False, {"rope_parameters": rope(200, "linear", factor=3.0)}),
}


def write_tokenizer(folder, tokenizer, adds_bos, template):
    tokenizer.add_special_tokens([BOS, EOS, TURN, END_OF_TURN])
    tokenizer.add_tokens([AddedToken(TAG, normalized=False)])
    if adds_bos:
        special = [(BOS, tokenizer.token_to_id(BOS))]
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=special)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    config |= {"bos_token": BOS, "eos_token": EOS, "pad_token": EOS, "unk_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_family(folder, family, tokenizer=None, template=None, **changes):
    """Write a model whose attention is sharp and whose every vector is random, so that any mix-up shows."""
    model_type, tokenizer_name, adds_bos, own = FAMILIES[family]
    tokenizer = tokenizer or TOKENIZERS[tokenizer_name]()
    if template is None:
        template = "{{ bos_token }}" + TEMPLATE if adds_bos else TEMPLATE
    write_tokenizer(folder, tokenizer, adds_bos, template or None)
    ids = {"bos_token_id": tokenizer.token_to_id(BOS), "eos_token_id": tokenizer.token_to_id(EOS)}
    settings = (
        SIZES | ids | {"pad_token_id": None, "vocab_size": tokenizer.get_vocab_size() + 3} | own | changes
    )
    auto = AutoModelForCausalLM
    if model_type == "gemma3":
        auto = AutoModelForImageTextToText
        settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 4} | ids
    model = auto.from_config(
        AutoConfig.for_model(**{"model_type": model_type} | json.loads(json.dumps(settings)))
    )
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        is_scale = "norm" in name and not model_type.startswith("gemma")
        torch.nn.init.normal_(weight, mean=float(is_scale), std=0.17)
    model.save_pretrained(folder)
    return folder
