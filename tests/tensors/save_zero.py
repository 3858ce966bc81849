"""One DeepSpeed rank: trains a small, awkward model in several layouts, and saves each.

Beside each checkpoint goes `truth.pt`: the weights, masters and moments as the live engine reports
them, and what DeepSpeed's own zero_to_fp32 makes of the files.
"""

import gc
import json
import os
import sys
from itertools import chain
from pathlib import Path

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint


class Model(torch.nn.Module):
    """Odd sizes force padding; `gain` is smaller than the number of ranks."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.embed = torch.nn.Embedding(23, 7)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(7, 13), torch.nn.Linear(13, 5).requires_grad_(False), torch.nn.Linear(5, 7)
        )
        self.head = torch.nn.Linear(7, 23, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.arange(6))

    def forward(self, ids):
        logits = self.head(self.layers(self.embed(ids))) * self.gain
        return torch.nn.functional.cross_entropy(logits.float(), ids)


def configuration(stage, dtype, extras):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage},
    }
    zero = config["zero_optimization"]
    if stage:
        zero |= {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:
        zero |= {"sub_group_size": 30, "stage3_param_persistence_threshold": 0}
    if dtype != "fp32":
        config[dtype] = {"enabled": True} | ({"initial_scale_power": 4} if dtype == "fp16" else {})
    if "accumulate" in extras:
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if "offload" in extras:
        zero["offload_optimizer"] = {"device": "cpu"}
        config["zero_force_ds_cpu_optimizer"] = False
    if "robin" in extras:
        zero["round_robin_gradients"] = True
    if "elastic" in extras:
        zero["elastic_checkpoint"] = True
    return config


def live_state(engine, model, stage):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        truth = {"weights": {name: tensor.clone() for name, tensor in model.state_dict().items()}}
    trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
    if stage in (1, 2):  # DeepSpeed links only the first group's moments to their parameters
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    if stage:
        masters = {name: safe_get_full_fp32_param(parameter) for name, parameter in trained.items()}
    else:
        outer = engine.optimizer
        inner = getattr(outer, "optimizer", outer)
        halves = chain(*getattr(outer, "fp16_groups", []))
        master_of = dict(zip(halves, chain(*getattr(outer, "fp32_groups", [])), strict=True))
        masters = {name: master_of.get(parameter, parameter) for name, parameter in trained.items()}
    truth["master"] = truth["weights"] | {name: master.detach() for name, master in masters.items()}
    for state in ("exp_avg", "exp_avg_sq"):
        truth[state] = {
            name: safe_get_full_optimizer_state(parameter, state)
            if stage
            else inner.state[masters[name]][state]
            for name, parameter in trained.items()
        }
    return truth


def save(folder, layout):
    stage, dtype, *extras = layout.split("-")
    stage = int(stage)
    torch.manual_seed(0)
    model = Model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each for each in trained if (each.ndim > 1) == wanted]} for wanted in (True, False)]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=configuration(stage, dtype, extras)
    )
    torch.manual_seed(engine.global_rank)
    for step in (1, 2):
        engine.backward(engine(torch.randint(23, (9,))))
        engine.step()
        engine.save_checkpoint(folder, f"step-{step}")
    truth = live_state(engine, model, stage)
    if engine.global_rank == 0:
        if stage and type(engine.optimizer).__name__ != "BF16_Optimizer":  # it refuses the others
            truth["zero_to_fp32"] = get_fp32_state_dict_from_zero_checkpoint(folder)
        torch.save(truth, folder / "truth.pt")
        torch.save(model.state_dict(), folder / "ungathered.bin")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    gc.freeze()  # which makes DeepSpeed's collections quick
    deepspeed.ops.__compatible_ops__.clear()  # compile nothing
    get_accelerator().is_fp16_supported = lambda: True
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=world)
    for layout in json.loads(sys.argv[2]):
        save(root / layout, layout)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
