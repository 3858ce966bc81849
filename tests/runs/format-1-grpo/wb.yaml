version: 1
objective: grpo
model: tiny
dtype: fp32
data:
  train: data/prompts.jsonl
  eval_fraction: 0.25
train:
  steps: 2
  batch_size: 2
  lr: 1.0e-3
  stats_every: 2
grpo:
  group_size: 4
  max_new_tokens: 4
  rewards:
    - pattern: "[a-z]"
samples:
  max_new_tokens: 4
