# `wb config show` lists every setting. Paths are relative to this file.
version: 1
objective: sft                # sft: learn the answers | pretrain: learn all the text
model: tiny                   # a Hugging Face name, a folder, run:NAME, or tiny
dtype: fp16                   # fp32 | bf16 | fp16 | auto
seed: 0

data:
  train: data/train.jsonl     # `wb data preview` shows what the model will see
  eval_fraction: 0.05         # held out for evaluation
  block_size: null            # null: the tokenizer's limit, capped at 1024

train:
  epochs: 3
  batch_size: 8               # examples per optimizer step, over all ranks
  micro_batch_size: auto      # examples per forward pass; lower it to save memory
  lr: 3.0e-3
  schedule: cosine            # constant | linear | cosine | wsd
  save_every: 500             # steps between checkpoints

deepspeed:
  zero_stage: 2               # shard 1: the optimizer | 2: also gradients | 3: also weights
  offload: none               # none | optimizer | all

launch:
  nproc: auto                 # one per GPU; 1 on a CPU
