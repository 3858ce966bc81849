"""Runs the real launch, engine and training loop as the first of N ranks, with no GPU and no weights.

torch's `meta` device, whose tensors have a shape and no data, stands in for the GPU. `device` sees every
operation and keeps the `ledger`. `patches` holds all that is changed in torch, DeepSpeed, transformers and wb
to make this work, and `stand_ins` writes a project that needs only the models' config.json.

It is only ever started as a process, by `memory/simulate.py`.
"""
