"""A small model whose stop token is not its EOS, data for it, and plain transformers as the reference."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.data.model_folders import write_model

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = ["hi", "there", "12", "34", "say", "the", "and", "model"]
CHATS = [{"prompt": f"say {n}", "completion": " ".join([WORDS[n % 8]] * (1 + n % 4 * 3))} for n in range(16)]
PAIRS = [{"prompt": f"say {n}", "chosen": WORDS[n % 8], "rejected": WORDS[n % 3] + " no"} for n in range(16)]
IDS = torch.arange(5, 29)[None]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_llama(folder, template=None, auto=AutoModelForCausalLM, pieces=False, **config):
    """Tied, and with a tokenizer that adds BOS."""
    config = (
        SIZES
        | {"tie_word_embeddings": True, "max_position_embeddings": 128, "initializer_range": 0.3}
        | config
    )
    tokenizer = AutoTokenizer.from_pretrained(write_model(folder, template, adds_bos=True, pieces=pieces))
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    auto.from_config(AutoConfig.for_model(**{"model_type": "llama"} | config | tokens)).save_pretrained(
        folder
    )
    return folder


def load(folder, auto=AutoModelForCausalLM, **options):
    model, loading = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model.requires_grad_(False)


def turns(prompt, completion=None):
    return [
        {"role": "user", "content": prompt},
        *([{"role": "assistant", "content": completion}] if completion else []),
    ]


def tokens(tokenizer, messages, prompting=False):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=prompting)["input_ids"]


def completion_log_probs(model, tokenizer, prompt, completion):
    ids, given = tokens(tokenizer, turns(prompt, completion)), len(tokens(tokenizer, turns(prompt), True))
    everything = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    return everything[range(given - 1, len(ids) - 1), ids[given:]]


def greedy(model, ids, max_tokens):
    ids = torch.tensor([ids])
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
    )
    return written[0, ids.shape[1] :].tolist()


def generated(model, tokenizer, messages, max_tokens):
    """The text that `generate` writes after these turns, and whether it hit the limit."""
    ids = greedy(model, tokens(tokenizer, messages, prompting=True), max_tokens)
    cut = ids[-1] not in torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    return tokenizer.decode(ids if cut else ids[:-1], skip_special_tokens=True), cut


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
