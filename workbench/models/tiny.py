"""The built-in model `tiny`: a small, randomly initialized Llama with a byte-level tokenizer.

It needs no download. It is written without torch as an ordinary Hugging Face folder, so that no other code
has to treat it specially.
"""

import json
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from workbench.files import atomic

HIDDEN = 64
INTERMEDIATE = 192
LAYERS = 2
POSITIONS = 1024
END = "<|end|>"
# Ids 0 to 255 are the bytes, and these follow in order.
SPECIAL_TOKENS = [END, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
VOCABULARY = 256 + len(SPECIAL_TOKENS)

CHAT_TEMPLATE = """\
{%- if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|{{ message.role }}|>{{ message.content or "" }}
{%- if message.tool_calls %}{{ message.tool_calls | map(attribute="function") | list | tojson }}
{%- endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": POSITIONS,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 256,
    "dtype": "float32",
}


def _tokenizer() -> Tokenizer:
    # ByteLevel writes each byte as a character: a printable one as itself, the rest from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(character for character in alphabet if ord(character) > 255)
    vocabulary = {}
    for byte in range(256):
        character = chr(byte) if chr(byte) in alphabet else next(substitutes)
        vocabulary[character] = byte
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def _weights(seed: int) -> dict[str, np.ndarray]:
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (VOCABULARY, HIDDEN)}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        shapes |= {f"{layer}.self_attn.{part}_proj": (HIDDEN, HIDDEN) for part in "qkvo"}
        shapes |= {f"{layer}.mlp.{part}_proj": (INTERMEDIATE, HIDDEN) for part in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (HIDDEN, INTERMEDIATE)
        shapes |= {f"{layer}.{part}_layernorm": (HIDDEN,) for part in ("input", "post_attention")}
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    random = np.random.RandomState(seed)  # its stream, unlike Generator's, is fixed across numpy releases
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        weight = np.ones(shape) if is_norm else random.normal(0, 0.02, shape)
        weights[f"{name}.weight"] = weight.astype(np.float32)
    return weights


def materialise(cache: Path, seed: int) -> Path:
    """Return the folder in `cache` that holds `tiny` with this seed's weights, writing it if needed."""
    folder = cache / f"tiny-{seed}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "tiny.lock"):
        if not folder.is_dir():
            with atomic(folder) as temporary:
                _write(temporary, seed)
    return folder


def _write(folder: Path, seed: int) -> None:
    folder.mkdir()
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "model_max_length": POSITIONS,
    }
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    _tokenizer().save(str(folder / "tokenizer.json"))
    save_file(_weights(seed), str(folder / "model.safetensors"), metadata={"format": "pt"})
