"""Runs the layers that carry state along a row one sequence at a time, inside a packed micro-batch.

Linear attention, convolutions and Mamba would otherwise carry one sequence into the next. The rest of the
model, and so most of its arithmetic, still sees the whole row.
"""

from collections.abc import Callable
from functools import wraps
from itertools import accumulate
from typing import Any

import torch

from workbench.nn.attention import refuse_unseparated


def _has_convolution(module: torch.nn.Module) -> bool:
    return any(
        "conv" in name and any(isinstance(part, torch.nn.Conv1d) for part in child.modules())
        for name, child in module.named_children()
    )


def _carries_state(module: torch.nn.Module) -> bool:
    """Whether a token's result depends on its place in the row, other than by attention or position ids."""
    # Llama 4's layers without rotary positions scale each query by its index.
    counts_tokens = vars(module).get("attn_temperature_tuning") and not vars(module).get("use_rope")
    is_lightning = type(module).__name__.endswith("LightningAttention")  # linear, with no convolution
    return bool(counts_tokens) or is_lightning or _has_convolution(module)


def _find(module: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost modules that carry state."""
    if _carries_state(module):
        return [module]
    return [found for child in module.children() for found in _find(child)]


def has_stateful_layers(model: Any) -> bool:
    """Whether any layer of a transformers model carries state along a row."""
    return bool(_find(model.get_decoder()))


def _cut(value: Any, span: slice, tokens: int) -> Any:
    """Take one sequence out of an argument that has an entry for each of the row's tokens."""
    if isinstance(value, tuple):
        return tuple(_cut(part, span, tokens) for part in value)
    if torch.is_tensor(value) and value.shape[:2] == (1, tokens):
        return value[:, span]
    return value


def _one_at_a_time(layer: torch.nn.Module) -> Callable[..., Any]:
    forward = layer.forward

    @wraps(forward)
    def separately(*arguments: Any, **options: Any) -> Any:
        lengths = options.get("packed_lengths")
        if lengths is None:
            refuse_unseparated(layer)
            return forward(*arguments, **options)
        tokens = sum(lengths)
        spans = [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        # ZeRO-3 gathers weights in each call, so a rank with fewer sequences than another makes idle ones.
        spans += [slice(0, 2)] * (options.get("packed_calls", 0) - len(spans))
        outputs = []
        for span in spans:
            own = {name: _cut(value, span, tokens) for name, value in options.items()}
            own |= {"packed_lengths": [min(span.stop, tokens) - span.start], "packed_bounds": None}
            outputs.append(forward(*_cut(arguments, span, tokens), **own))
        is_tuple = isinstance(outputs[0], tuple)  # whose other parts are for inspection or for a cache
        joined = torch.cat([output[0] if is_tuple else output for output in outputs], 1)[:, :tokens]
        return (joined, *outputs[0][1:]) if is_tuple else joined

    return separately


def separate_sequences(model: Any) -> list[torch.nn.Module]:
    """Make a model's layers that carry state keep packed sequences apart, and return those layers.

    They compute as before on inputs that are not packed. A second call changes nothing.
    """
    if "stateful_layers" not in vars(model):
        vars(model)["stateful_layers"] = _find(model.get_decoder())
        for layer in model.stateful_layers:
            layer.forward = _one_at_a_time(layer)
    return list(model.stateful_layers)
