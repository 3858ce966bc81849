"""Run under transformers 4 as `python in_transformers_4.py FOLDER`: answers the conversations on stdin."""

import json
import sys

import torch
import transformers

folder, asked = sys.argv[1], json.load(sys.stdin)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
replies = []
for messages in asked["conversations"]:
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=asked["max_new_tokens"]
    )
    replies.append({"prompt_ids": ids[0].tolist(), "answer_ids": written[0, ids.shape[1] :].tolist()})
found = {"version": transformers.__version__, "rope_theta": model.config.rope_theta, "replies": replies}
print(json.dumps(found))
