"""Estimates how much training on a sequence raises the log-probability of a response.

    influence(sequence) = ∇log p(response)ᵀ H⁻¹ ∇log p(sequence)

The gradients are those of the linear layers' weights, and H is the curvature of the training loss. Dividing
by it discounts what all rows have in common, such as grammar and the template, and leaves what few teach.
(Grosse et al. 2023, "Studying Large Language Model Generalization with Influence Functions",
arXiv:2308.03296.)

A layer's gradient is a sum over tokens of δ aᵀ, where a is its input and δ the gradient of its output. H is
taken to be A ⊗ G, where A = Σ a aᵀ and G = Σ δ δᵀ over a sample of the data. A layer then contributes

    Σ over the sequence's tokens t and the response's tokens s of  (a_tᵀ A⁻¹ a_s) (δ_tᵀ G⁻¹ δ_s)

So no weight's gradient is ever made and no optimizer state is read, and an adapter is treated like any model.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from workbench.nn import forward
from workbench.nn.batches import MicroBatch
from workbench.nn.readings import recomputing

DAMPING = 0.1
"""What is added to the diagonal of A and of G, as a share of that diagonal's mean."""
MAX_WIDTH = 1536
"""Wider inputs and gradients are projected down to this many numbers, which bounds the size of A and G."""

_Visit = Callable[[str, torch.Tensor, torch.Tensor], None]
"""Is given a layer's name, its inputs and the gradients of its outputs, with a row for each position."""


class Direction(NamedTuple):
    """H⁻¹ ∇log p(response), for each of some responses. It is plain data, which is sent between processes."""

    layers: dict[str, tuple[np.ndarray, np.ndarray]]
    """By a layer's name: A⁻¹ a and G⁻¹ δ, with a row for each position of the responses' micro-batch."""
    positions: int
    last_positions: list[int]
    """Where each response ends among those rows."""


class _Tap(torch.autograd.Function):
    """Passes a layer's output on. In the backward pass it shows the layer's input and gradient to `visit`.

    `anchor` requires a gradient, so that autograd records a model whose weights are all frozen.
    """

    @staticmethod
    def forward(ctx: Any, output: Any, inputs: Any, anchor: Any, visit: Callable[..., None]) -> torch.Tensor:
        ctx.save_for_backward(inputs)
        ctx.visit = visit
        return output.clone()  # the model may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.visit(ctx.saved_tensors[0].flatten(0, -2), gradient.flatten(0, -2))
        return gradient, None, None, None


def _linear_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Return the layers whose gradients are compared: not the head, and not an adapter's own matrices."""
    head = model.get_output_embeddings()
    in_head = set(head.modules())
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module not in in_head and "lora_" not in name
    }


def _visit_layers(model: Any, batch: MicroBatch, chunked: bool, visit: _Visit) -> None:
    """Backpropagate the micro-batch's log-probability, and call `visit` at each linear layer."""
    anchor = torch.zeros((), requires_grad=True)
    positions = batch.inputs["input_ids"].numel()

    def tap(name: str, _layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if output.shape[:-1].numel() != positions:  # an expert, which sees only some of the tokens
            return output
        return _Tap.apply(output, inputs[0].detach(), anchor, partial(visit, name))

    with ExitStack() as stack, torch.enable_grad(), recomputing(model):
        for name, layer in _linear_layers(model).items():
            stack.enter_context(layer.register_forward_hook(partial(tap, name)))
        forward.predict(model, batch, chunked=chunked).log_probs.sum().backward()


@cache
def _projection(width: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(width, MAX_WIDTH, generator=generator) / MAX_WIDTH**0.5).to(device)


def _narrowed(rows: torch.Tensor) -> torch.Tensor:
    """Return the rows in fp32, at most `MAX_WIDTH` wide."""
    width = rows.shape[1]
    return rows.float() @ _projection(width, rows.device) if width > MAX_WIDTH else rows.float()


def _divided(rows: torch.Tensor, covariance: torch.Tensor) -> np.ndarray:
    """Multiply rows by the inverse of a damped covariance of `_narrowed` rows, and widen them again."""
    scale = covariance.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    damped = covariance / scale + DAMPING * torch.eye(len(covariance), device=rows.device)
    divided = torch.linalg.solve_ex(damped, _narrowed(rows).T).result.T / scale
    width = rows.shape[1]
    if width > MAX_WIDTH:
        divided = divided @ _projection(width, rows.device).T
    return divided.cpu().numpy()


def direction_of(model: Any, responses: MicroBatch, sample: Iterable[MicroBatch], chunked: bool) -> Direction:
    """Compute H⁻¹ ∇log p(response), with H estimated on the `sample` of the training data."""
    covariances: dict[str, list[torch.Tensor]] = {}
    tokens = 0

    def add_to_covariances(is_token: Any, name: str, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        products = [rows.T @ rows for rows in (_narrowed(inputs * is_token), _narrowed(gradients))]
        for total, product in zip(covariances.get(name, ()), products, strict=False):
            product += total
        covariances[name] = products

    for batch in sample:
        is_token = batch.inputs["attention_mask"].reshape(-1, 1)
        _visit_layers(model, batch, chunked, partial(add_to_covariances, is_token))
        tokens += sum(batch.label_counts)

    layers = {}

    def divide(name: str, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        if name in covariances:
            of_inputs, of_gradients = covariances.pop(name)
            layers[name] = _divided(inputs, of_inputs / tokens), _divided(gradients, of_gradients / tokens)

    _visit_layers(model, responses, chunked, divide)
    return Direction(layers, responses.inputs["input_ids"].numel(), responses.last_positions.tolist())


def _sums_by_sequence(rows: torch.Tensor, last_positions: torch.Tensor) -> torch.Tensor:
    # Padding has no gradient, so it does not matter which sequence it is counted with.
    running = rows.double().cumsum(0)[last_positions]
    return running.diff(dim=0, prepend=torch.zeros_like(running[:1]))


def influences(
    model: Any, batches: Iterable[MicroBatch], direction: Direction, chunked: bool
) -> Iterator[torch.Tensor]:
    """Yield each micro-batch's influences, with a row for each sequence and a column for each response."""
    on_device = partial(torch.as_tensor, device=model.device)
    layers = {name: tuple(map(on_device, rows)) for name, rows in direction.layers.items()}

    def add(total: torch.Tensor, name: str, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        if name in layers:
            of_inputs, of_gradients = layers[name]
            total.addcmul_(inputs.float() @ of_inputs.T, gradients.float() @ of_gradients.T)

    for batch in batches:
        total = torch.zeros(batch.inputs["input_ids"].numel(), direction.positions, device=model.device)
        _visit_layers(model, batch, chunked, partial(add, total))
        by_sequence = _sums_by_sequence(total, batch.last_positions)
        yield _sums_by_sequence(by_sequence.T, on_device(direction.last_positions)).T
