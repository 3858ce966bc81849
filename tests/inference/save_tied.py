"""Trains a tied model with a frozen layer under DeepSpeed alone."""

import deepspeed
import torch

from tests.inference.support import IDS, load
from tests.worker import many

LAYOUTS = {"zero-2": (2, False), "zero-3": (3, False), "zero-3-gathering": (3, True)}


def save(root, name, stage, gathers):
    model = load(root / "base").requires_grad_()
    model.model.layers[0].requires_grad_(False)
    zero = many.REALLY_PARTITIONED["zero_optimization"] | {"stage": stage, "reduce_bucket_size": 1000}
    zero |= {"allgather_bucket_size": 1000, "stage3_gather_16bit_weights_on_model_save": gathers}
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=0.01)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(input_ids=IDS + engine.global_rank, labels=IDS).loss)
    engine.step()
    engine.save_checkpoint(root / name)
    with torch.no_grad():
        torch.save(engine(input_ids=IDS).logits, root / f"{name}-logits-{engine.global_rank}.pt")


def save_all(root):
    for name, layout in LAYOUTS.items():
        save(root, name, *layout)
    torch.distributed.barrier()
