"""Takes the output head's gradient in the forward pass, so that no chunk of logits is computed twice.

That is possible where it is known beforehand how much each token weighs in the loss. Each chunk then has its
backward pass at once, and only the gradients of the head's input and weight are kept. The operations and
their order are those of a backward pass that recomputes the chunks, so the bits are the same too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch


class _AlreadyTaken(torch.autograd.Function):
    """Joins values to the graph of the tensors whose gradients have been taken for them."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, foreseen: torch.Tensor, taken: list[Any], *_sources: torch.Tensor
    ) -> torch.Tensor:
        ctx.foreseen, ctx.taken = foreseen, taken
        return values.clone()

    @staticmethod
    def backward(ctx: Any, actual: torch.Tensor) -> tuple[Any, ...]:
        taken = vars(ctx).pop("taken")  # autograd adds in place only to a gradient that nothing else holds
        # The engine gives a loss that is not finite a gradient of NaN, so that the step is skipped. This
        # passes that on, and any other surprise too, without making the host wait for a GPU.
        is_foreseen = actual.isclose(ctx.foreseen, rtol=1e-5, atol=0).all()
        for gradient in taken:
            if gradient is not None:
                gradient[0].masked_fill_(~is_foreseen, torch.nan)
        return None, None, None, *taken


def suits(head: Any, states: torch.Tensor) -> bool:
    """Whether there is a gradient to take, and the head is a plain matrix product.

    A trained bias is left out. Its gradient and the weight's might reach ZeRO in another order than on a rank
    that has a single chunk.
    """
    if type(head) is not torch.nn.Linear or (head.bias is not None and head.bias.requires_grad):
        return False
    return torch.is_grad_enabled() and (states.requires_grad or head.weight.requires_grad)


def read_chunks(
    head: torch.nn.Linear,
    states: torch.Tensor,
    cuts: Sequence[int],
    read: Callable[[torch.Tensor, torch.Tensor], list[torch.Tensor]],
    beside: torch.Tensor,
    foreseen: torch.Tensor,
) -> list[torch.Tensor]:
    """Return what `read` makes of each chunk's logits and its rows of `beside`, joined over the chunks.

    Only the first result has a gradient. `foreseen` is the one that the backward pass is going to give it,
    with fp16's loss scale, without which the logits' gradients would underflow.
    """
    weight = head.weight.detach().requires_grad_(head.weight.requires_grad)
    parts = [part.requires_grad_(states.requires_grad) for part in states.detach().tensor_split(cuts)]
    chunks = list(zip(parts, beside.tensor_split(cuts), foreseen.tensor_split(cuts), strict=True))
    results: list[list[torch.Tensor]] = []
    for part, own_beside, gradient in reversed(chunks):
        result = read(torch.nn.functional.linear(part, weight, head.bias), own_beside)
        result[0].backward(gradient)
        results.insert(0, [column.detach() for column in result])
    values, *others = (torch.cat(column) for column in zip(*results, strict=True))
    gradients: list[Any] = [part.grad for part in parts]
    taken = [torch.cat(gradients) if states.requires_grad else None, weight.grad]
    weight.grad = None
    return [_AlreadyTaken.apply(values, foreseen, taken, states, head.weight), *others]
