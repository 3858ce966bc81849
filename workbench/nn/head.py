"""Takes the output head out of a model's forward pass, so that it can be applied a chunk at a time.

Many models do more to their logits than apply the head: they scale them, cap them, or cut some off. The
model's own forward therefore runs to its end, with a stand-in for the head. That keeps the head's input,
and returns the logits of a single token, which record what is done to them. Each chunk then gets the same.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class _Operation(NamedTuple):
    """One call of a torch function on the logits."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    result: Any


class _RecordingLogits(torch.Tensor):
    """A tensor that notes every operation on itself, and on the tensors that are computed from it."""

    operations: list[_Operation]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = super().__torch_function__(function, types, arguments, options)
        recording = [given for given in (*arguments, *options.values()) if isinstance(given, cls)]
        if recording and (isinstance(result, cls) or function is torch.Tensor.__setitem__):
            recording[0].operations.append(_Operation(function, arguments, options, result))
            if result is not None:
                result.operations = recording[0].operations
        return result


class _StandIn(torch.nn.Module):
    """Takes the head's place in the model. It uses no weights, so ZeRO-3 gathers none for it."""

    def __init__(self, head: torch.nn.Module, vocabulary: int) -> None:
        super().__init__()
        self.calls: list[tuple[torch.Tensor, _RecordingLogits]] = []
        self._vocabulary = vocabulary
        vars(self)["_head"] = head  # not as a submodule

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_head"], name)  # some models read the dtype of its weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = hidden.new_zeros(1, 1, self._vocabulary).as_subclass(_RecordingLogits)
        logits.operations = []
        self.calls.append((hidden, logits))
        return logits


class Headless(NamedTuple):
    """A forward pass that has left out the head."""

    output: Any
    """What the model returned. All but its logits is real."""
    hidden: torch.Tensor
    """The input of the head, one row for each position."""
    after_head: Callable[[torch.Tensor], torch.Tensor]
    """Turns rows of the head's output into the model's logits."""


@contextmanager
def _replaced(model: torch.nn.Module, old: torch.nn.Module, new: torch.nn.Module) -> Iterator[None]:
    name = next(name for name, module in model.named_modules() if module is old)
    model.set_submodule(name, new)
    try:
        yield
    finally:
        model.set_submodule(name, old)


def _sum_gradients_in_place(logits: torch.Tensor) -> None:
    """Let autograd add in place to the gradient of the head that computed these logits.

    A linear layer's gradient is a transposed view, and autograd never adds to a view. The gradient of the
    next chunk, or of the tied embeddings, would therefore take a third matrix of the vocabulary's size.
    """

    def without_base(gradients: Any, _: Any) -> Any:
        return tuple(None if gradient is None else gradient.data for gradient in gradients)

    for node, _ in getattr(logits.grad_fn, "next_functions", ()):
        if node is not None and node.name() == "TBackward0":
            node.register_hook(without_base)


def _replay(operations: list[_Operation], first: Any, last: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the function that does to real logits what turned `first` into `last`."""

    def after_head(logits: torch.Tensor) -> torch.Tensor:
        _sum_gradients_in_place(logits)
        real = {id(first): logits[None]}
        for function, arguments, options, result in operations:
            real[id(result)] = function(
                *(real.get(id(value), value) for value in arguments),
                **{name: real.get(id(value), value) for name, value in options.items()},
            )
        return real[id(last)][0]

    return after_head


def _can_replay(logits: Any) -> bool:
    """Whether only the head's output and constants went into the logits, a token at a time."""
    if not isinstance(logits, _RecordingLogits) or not hasattr(logits, "operations"):
        return False
    given = [value for call in logits.operations for value in (*call.arguments, *call.options.values())]
    has_weights = any(isinstance(value, torch.nn.Parameter) for value in given)
    return logits.shape[:-1] == (1, 1) and not logits.requires_grad and not has_weights


def without_head(model: Any, inputs: dict[str, Any]) -> Headless | None:
    """Run a language model's own forward but for its head. Return None if the two cannot be taken apart."""
    head = model.get_output_embeddings()
    vocabulary = getattr(head, "out_features", None)
    if not vocabulary:
        return None
    stand_in = _StandIn(head, vocabulary)
    with _replaced(model, head, stand_in):
        output = model.forward(**inputs, use_cache=False)
    if len(stand_in.calls) != 1 or not _can_replay(output.logits):
        return None
    hidden, first = stand_in.calls[0]
    if hidden.shape[:-1] != inputs["input_ids"].shape:
        return None
    return Headless(output, hidden.flatten(0, 1), _replay(list(first.operations), first, output.logits))
