"""Random Llamas of published sizes, and rows for them, so that a benchmark needs no download."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from workbench.models import tiny

_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
SIZES = {
    "1B": _8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},  # Llama 3.2
    "8B": _8B,  # Llama 3.1
    "2B": _8B | {"num_hidden_layers": 4},  # as wide, and small enough to train whole on one GPU
    "small": {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 2048},
}


def write_model(folder: Path, size: str) -> Path:
    """Write the model under `folder`, unless it is there. As with tiny, a byte of text is one token."""
    model = tiny.materialise(folder / size, 0)
    sizes = SIZES[size]
    if json.loads((model / "config.json").read_text())["vocab_size"] == sizes["vocab_size"]:
        return model
    config = LlamaConfig(
        **sizes,
        bos_token_id=None,
        eos_token_id=tiny.CONFIG["eos_token_id"],
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=size == "1B",
    )
    (model / "model.safetensors").unlink()
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
    torch.cuda.empty_cache()
    _name_every_token(model / "tokenizer.json", sizes["vocab_size"])
    return model


def _name_every_token(path: Path, count: int) -> None:
    """Give each id a text, so that sampled completions differ in their rewards."""
    tokenizer = json.loads(path.read_text())
    names = [*tiny.SPECIAL_TOKENS, *(f"w{number}" for number in range(tiny.VOCABULARY, count))]
    tokenizer["model"]["vocab"] |= {name: number for number, name in enumerate(names, 256)}
    path.write_text(json.dumps(tokenizer))


def write_rows(path: Path, count: int, prompt: int, response: int = 0, ragged: bool = True) -> Path:
    """Write rows of about these lengths. Ragged lengths are log-normal, up to four times their median."""
    chance = random.Random(0)

    def text(median: int) -> str:
        factor = min(chance.lognormvariate(0, 1), 4) if ragged else 1
        return "".join(chance.choices("abcdefgh", k=1 + int(median * factor)))

    lengths = {"prompt": prompt, "response": response} if response else {"prompt": prompt}
    path.write_text(json.dumps([{key: text(lengths[key]) for key in lengths} for _ in range(count)]))
    return path
