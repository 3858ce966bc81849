"""Adapters with each of peft's options, made and loaded by plain peft."""

import warnings

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.families.build import VOCABULARY, save_small

BOTH_ENDS = ["embed_tokens", "lm_head"]
NEW_TOKENS = [f"<new{number}>" for number in range(61)]
"""They take the tokenizer of `tiny` two past a small model's rows."""
GROWN = VOCABULARY + 2
OPTIONS = {
    "saved-embeddings": {},
    "grown": {},
    "shrunk": {},
    "grown-in-full": {"modules_to_save": BOTH_ENDS},
    "grown-rows": {"trainable_token_indices": {name: [GROWN - 2, GROWN - 1] for name in BOTH_ENDS}},
    "rows": {"trainable_token_indices": [97, 256]},
    "head-in-full": {"modules_to_save": ["lm_head", "norm"]},
    "kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "head": {"target_modules": ["v_proj", "lm_head"]},
    "embeddings": {"target_modules": ["embed_tokens"]},
    "both-ends": {"target_modules": BOTH_ENDS},
    "both-ends-kept-tied": {"target_modules": BOTH_ENDS, "ensure_weight_tying": True},
    "bias": {"bias": "all"},
    "own-bias": {"bias": "lora_only", "lora_bias": True},
    "patterns": {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"q_proj": 9}, "layers_to_transform": [1]},
    "replicated": {"layer_replication": [[0, 2], [1, 2]]},
    "dora": {"use_dora": True, "use_rslora": True, "lora_dropout": 0.1},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
}


def save_base(folder, tied, **settings):
    return save_small("llama", folder, tie_word_embeddings=tied, attention_bias=True, **settings)


def save_adapter(base, kind, folder, **options):
    """Write an adapter of this kind with random weights. Return the PEFT model that it was saved from."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, **options)
    tokenizer = AutoTokenizer.from_pretrained(base)
    if kind.startswith("grown"):
        tokenizer.add_tokens(NEW_TOKENS, special_tokens=True)
        tokenizer.save_pretrained(folder)
    if kind.startswith(("grown", "shrunk")):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "v_proj"]} | OPTIONS[kind])
    config.task_type = "CAUSAL_LM"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if kind == "saved-embeddings":
            model.get_input_embeddings().weight[[97, 98]] += 0.3
        wrapped = peft.get_peft_model(model, config)
        for weight in wrapped.parameters():
            if weight.requires_grad:
                weight += 0.05 * torch.randn_like(weight)
        saves_embeddings = {"saved-embeddings": True, "grown-rows": False}.get(kind, "auto")
        wrapped.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return wrapped.eval()


def load_plainly(folder, **options):
    with warnings.catch_warnings(action="ignore"):
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, **options).eval()
