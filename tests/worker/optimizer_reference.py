"""Training with torch's Muon or bitsandbytes' AdamW8bit, in a plain loop on whole parameters."""

from dataclasses import dataclass

import torch
from bitsandbytes.functional import dequantize_blockwise
from bitsandbytes.optim import AdamW8bit
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.worker.oracle import expected_row
from tests.worker.reference import mean_loss
from workbench.data.prepare import prepare
from workbench.models.locate import locate_model


def library_optimizer(name, matrices, lr, weight_decay, betas):
    if name == "muon":
        return torch.optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw")
    return AdamW8bit(matrices, lr, betas, weight_decay=weight_decay, min_8bit_size=0)


def moments_of(state):
    if "momentum_buffer" in state:
        return {"exp_avg": state["momentum_buffer"]}
    if "state1" not in state:
        return {key: state[key] for key in ("exp_avg", "exp_avg_sq")}
    return {
        key: dequantize_blockwise(
            state[f"state{n}"], absmax=state[f"absmax{n}"], code=state[f"qmap{n}"], blocksize=256
        )
        for n, key in ((1, "exp_avg"), (2, "exp_avg_sq"))
    }


@dataclass
class Reference:
    losses: list
    norms: list
    start: dict
    end: dict
    moments: dict
    last_statistics: dict

    def distance(self, run):
        """How far the run's matrices and embeddings ended from these, at worst, as a part of their change."""
        weights = load_file(run.run.model / "model.safetensors")
        return max(
            ((weights[name] - end).norm() / (end - self.start[name]).norm()).item()
            for name, end in self.end.items()
            if end.ndim == 2
        )


def train_with_library(project, parts=1):
    """Train a GPT-2 in fp32 at a constant rate. Each matrix is stepped in `parts`, as under ZeRO-3."""
    source, train = locate_model(project), project.settings.train
    dataset = prepare(project, source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    named = dict(model.named_parameters())
    matrices = [p for name, p in named.items() if ".h." in name and p.ndim == 2]
    cut = {matrix: matrix.detach().chunk(parts) for matrix in matrices}
    stepped = [part for own in cut.values() for part in own]
    others = [
        {"params": [model.transformer.wte.weight, model.transformer.wpe.weight]},
        {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizers = [
        library_optimizer(train.optimizer, stepped, train.lr, train.weight_decay, train.betas),
        torch.optim.AdamW(others, train.lr, train.betas, weight_decay=train.weight_decay),
    ]

    def weights():
        return {name: p.detach().clone() for name, p in named.items()}

    start, losses, norms = weights(), [], []
    for step in range(1, dataset.steps + 1):
        model.zero_grad()
        losses.append(mean_loss(model, [dataset.train[i] for i in dataset.batch(step)], backward=True))
        before, gradients = weights(), {name: p.grad.clone() for name, p in named.items()}
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm).item())
        for matrix, own in cut.items():
            for part, gradient in zip(own, matrix.grad.chunk(parts), strict=True):
                part.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    states = {**optimizers[0].state, **optimizers[1].state}
    moments = {}
    for name, p in named.items():
        of_parts = [moments_of(states[part]) for part in cut.get(p, [p])]
        moments[name] = {key: torch.cat([own[key] for own in of_parts]) for key in of_parts[0]}
    statistics = {name: expected_row(before[name], p, gradients[name]) for name, p in named.items()}
    return Reference(losses, norms, start, weights(), moments, statistics)
