"""The same training in plain PyTorch: one example at a time, no padding, no DeepSpeed."""

import torch
from transformers import AutoModelForCausalLM

from workbench.data.prepare import prepare
from workbench.models.locate import locate_model


def mean_loss(model, examples, backward=False):
    count = sum(int((example.labels != -100).sum()) for example in examples)
    total = 0.0
    for example in examples:
        ids, labels = torch.tensor(example.input_ids), torch.tensor(example.labels)
        log_probs = model(ids[None]).logits[0].double().log_softmax(-1)
        positions = (labels != -100).nonzero()[:, 0]
        loss = -log_probs[positions - 1, labels[positions]].sum() / count
        if backward:
            loss.backward()
        total += loss.item()
    return total


def train_plainly(project, steps=None, dtype=torch.float64):
    """At a constant rate. Returns the model, and each step's loss and gradient norm."""
    name, train = locate_model(project), project.settings.train
    dataset = prepare(project, name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": train.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=train.lr)
    losses, norms = [], []
    for step in range(1, (steps or dataset.steps) + 1):
        losses.append(mean_loss(model, [dataset.train[i] for i in dataset.batch(step)], backward=True))
        norms.append(sum(p.grad.double().square().sum() for p in model.parameters()).sqrt().item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model, losses, norms
