"""A KV cache that is allocated once, in which each row is at a position of its own.

It serves a model that takes packed micro-batches and has no layer that carries state. Such a model's tokens
meet only in `attention.attend`, so the cache stands there, and the model is run as if it had none. A forward
pass gets its new tokens end to end, each with its position.

A row holds one prompt, and has *seats* for that many completions of it. Their tokens follow the prompt in
turns, here for a prompt of three tokens and two seats, a and b:

    column    0  1  2  3  4  5  6
    holds     p  p  p  a  b  a  b
    position  0  1  2  3  3  4  4

Under a sliding window a layer's rows are only as wide as the window needs, and the columns wrap around.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from workbench.nn import attention
from workbench.nn.prefixes import common_length
from workbench.nn.stateful import has_stateful_layers

_ALIGNMENT = 16
"""CUDA's attention would copy a mask whose width is no multiple of this."""

Forward = Callable[..., torch.Tensor]
"""Runs the model on keyword arguments, and returns the logits at the columns `kept`, or at all."""


def can_serve(model: Any) -> bool:
    """Whether a transformers model can be sampled with this cache."""
    is_packed = model.config.get_text_config()._attn_implementation == attention.PACKED
    # This family lays a pattern over its masks that is only as long as the tokens of the present pass.
    has_overlay = model.config.model_type == "gemma4_unified"
    return is_packed and not has_overlay and not has_stateful_layers(model)


def _distinct_tokens(prompts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Find the tokens to compute: all but those with which a prompt begins as the one before it does.

    Return their indices into the joined prompts, and for each token of those, which of them stands for it.
    """
    is_new, stand_ins, count = [], [np.empty(0, np.int64)], 0
    for before, prompt in zip([prompts[0][:0], *prompts], prompts, strict=False):
        shared = common_length(before, prompt)
        is_new.append(np.arange(len(prompt)) >= shared)
        stand_ins.append(np.append(stand_ins[-1][:shared], count + np.arange(len(prompt) - shared)))
        count += len(prompt) - shared
    return np.flatnonzero(np.concatenate(is_new)), np.concatenate(stand_ins)


def _window_and_pattern(mask: torch.Tensor | None) -> tuple[int, torch.Tensor | None]:
    """Read a packed micro-batch's mask, which `attention.py` describes."""
    return (mask.shape[3], None) if mask is not None and not mask.numel() else (0, mask)


@dataclass
class _Pass:
    """What the layers of one forward pass have in common."""

    calls: int = 0
    """How often attention has run. It numbers the layers, even where a model runs one module twice."""
    made: dict[Any, Any] = field(default_factory=dict)
    """The masks and indices that one layer made, and those like it can use."""

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]


class KvCache:
    """The keys and values of all layers, with the two kinds of forward pass that fill them in."""

    def __init__(
        self, forward: Forward, device: torch.device, rows: int, seats: int, columns: int, longest: int
    ) -> None:
        """`longest` is the most tokens in a prompt with one completion."""
        self._forward, self._device = forward, device
        self._seats, self._columns, self._longest = seats, columns, longest
        self._layers: list[list[torch.Tensor]] = []
        """Each layer's keys and values, `[rows, key heads, width, size]`. The first pass allocates them."""
        self._prompt_lengths = np.zeros(rows, np.int64)
        self._steps = np.zeros(rows, np.int64)
        """For each row, how many tokens of each of its completions have been read."""
        self._inputs = torch.zeros(3, rows * seats, dtype=torch.int64, device=device)
        """All that changes from one step to the next: each seat's token, prompt length and step."""

    def _on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device, non_blocking=True)

    def _run(
        self, ids: torch.Tensor, positions: torch.Tensor, attend: Any, kept: torch.Tensor | None = None
    ) -> torch.Tensor:
        with attention.packed_masks([self._longest]):
            return self._forward(
                kept,
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=torch.ones_like(ids[None], dtype=torch.bool),  # as in `batches.collate`
                use_cache=False,
                through_cache=attend,
            )[0]

    def _next_layer(self, current: _Pass, states: list[torch.Tensor], window: int) -> list[torch.Tensor]:
        if current.calls == len(self._layers):
            width = min(self._columns, window * self._seats or self._columns)
            width += -width % _ALIGNMENT
            shapes = [(len(self._steps), new.shape[1], width, new.shape[3]) for new in states]
            self._layers.append([new.new_zeros(shape) for new, shape in zip(states, shapes, strict=True)])
        current.calls += 1
        return self._layers[current.calls - 1]

    def read_prompts(self, prompts: Sequence[np.ndarray], rows: Sequence[Sequence[int]]) -> torch.Tensor:
        """Put each prompt in its rows, in place of what they held. Return the logits after each prompt."""
        lengths = np.array([len(prompt) for prompt in prompts])
        ends = lengths.cumsum()
        positions = np.concatenate([np.arange(length) for length in lengths])
        distinct, stand_ins = _distinct_tokens(prompts)
        all_rows = np.concatenate(rows)
        prompt_of_row = np.arange(len(prompts)).repeat([len(own) for own in rows])
        self._prompt_lengths[all_rows], self._steps[all_rows] = lengths[prompt_of_row], 0

        def places(width: int) -> torch.Tensor:
            """The row, the column and the index in the joined prompts, of each token that is stored."""
            ahead = lengths[prompt_of_row, None] - np.arange(lengths.max())
            row, position = ((ahead > 0) & (ahead <= width)).nonzero()
            source = (ends - lengths)[prompt_of_row[row]] + position
            return self._on_device(np.stack([all_rows[row], position % width, source]))

        current, shares_start = _Pass(), len(distinct) < len(stand_ins)
        replaced, computed, copies = map(self._on_device, (all_rows, distinct, stand_ins))
        bounds = self._on_device(np.append(0, ends).astype(np.int32))

        def attend(module: Any, states: list[torch.Tensor], mask: Any, options: dict[str, Any]) -> Any:
            if shares_start:  # attention alone sees every prompt whole
                states = [state.transpose(1, 2)[:, copies].transpose(1, 2) for state in states]
            layer = self._next_layer(current, states[1:], _window_and_pattern(mask)[0])
            width = layer[0].shape[2]
            row, column, source = current.once(width, lambda: places(width).unbind())
            for stored, new in zip(layer, states[1:], strict=True):
                stored.index_fill_(0, replaced, 0)  # a NaN that was left behind would get past the mask
                stored[row, :, column] = new[0].transpose(0, 1)[source]
            packed = {"packed_lengths": lengths.tolist(), "packed_bounds": bounds}
            query, key, value = states
            output, _ = attention.attend(module, query, key, value, mask, **options | packed)
            return output[:, computed] if shares_start else output

        ids = np.concatenate(prompts).astype(np.int64)
        inputs = self._on_device(np.stack([ids, positions])[:, distinct].copy())
        return self._run(inputs[0], inputs[1], attend, kept=self._on_device(stand_ins[ends - 1]))

    def read_tokens(self, seats: np.ndarray, tokens: Sequence[int], fixed: bool) -> torch.Tensor:
        """Add a token to each of these seats, which count through the rows. Return the logits after each.

        With `fixed`, there are logits for every seat, and every call runs the same operations on tensors of
        the same shapes, whatever the host knows. Otherwise empty seats and columns are left out.
        """
        is_used = np.zeros(len(self._steps), bool)
        is_used[seats // self._seats] = True
        lengths, steps = self._prompt_lengths * is_used, self._steps * is_used
        self._steps += is_used
        inputs = np.stack([np.zeros_like(steps), lengths, steps]).repeat(self._seats, 1)
        inputs[0, seats] = tokens
        self._inputs.copy_(torch.from_numpy(inputs), non_blocking=True)
        if fixed:
            return self._step(None, None)
        used_columns = int((lengths + (steps + 1) * self._seats).max())
        return self._step(None if len(seats) == inputs.shape[1] else self._on_device(seats), used_columns)

    def _step(self, seats: torch.Tensor | None, used_columns: int | None) -> torch.Tensor:
        """Run the model on `_inputs`, at these seats or at all."""
        ids, lengths, steps = self._inputs
        seat = torch.arange(len(ids), device=self._device)
        by_seat = [
            ids,
            lengths + steps,
            seat // self._seats,
            lengths + steps * self._seats + seat % self._seats,
        ]
        ids, positions, rows, columns = by_seat if seats is None else [each[seats] for each in by_seat]
        current = _Pass()

        def attend(module: Any, states: list[torch.Tensor], mask: Any, options: dict[str, Any]) -> Any:
            window, pattern = _window_and_pattern(mask)
            layer = self._next_layer(current, states[1:], window)
            width = layer[0].shape[2]
            column = current.once(width, lambda: columns % width)
            query, *new_states = (state[0].transpose(0, 1) for state in states)  # [tokens, heads, size]
            for stored, new in zip(layer, new_states, strict=True):
                stored[rows, :, column] = new
            if seats is not None:
                query = query.new_zeros(len(seat), *query.shape[1:]).index_copy_(0, seats, query)
            key, value = layer if used_columns is None else (each[:, :, :used_columns] for each in layer)

            def make_bias() -> torch.Tensor:
                is_seen = self._seen_columns(width, key.shape[2], window, pattern)
                return query.new_zeros(is_seen.shape).masked_fill_(~is_seen, -torch.inf)

            bias = current.once(("bias", window), make_bias) if pattern is None else make_bias()
            output = _attend_by_row(module, query, key, value, bias, options)
            return (output if seats is None else output[seats])[None]

        return self._run(ids, positions, attend)

    def _seen_columns(self, width: int, count: int, window: int, pattern: torch.Tensor | None) -> Any:
        """Say which of the first `count` columns each seat attends to, as `[rows, seats, count]`."""
        _, lengths, steps = self._inputs.view(3, -1, self._seats, 1)
        newest = lengths + (steps + 1) * self._seats - 1
        column = newest - (newest - torch.arange(count, device=self._device)) % width  # before wrapping
        beyond = column - lengths
        is_own = beyond % self._seats == torch.arange(self._seats, device=self._device)[:, None]
        is_seen = (column >= 0) & ((beyond < 0) | is_own)
        position = column.where(beyond < 0, lengths + beyond // self._seats)
        if window:
            is_seen &= lengths + steps - position < window
        if pattern is not None:
            is_seen &= pattern[0, 0][lengths + steps, position.clamp(min=0)]
        return is_seen

    def keep_rows(self, rows: np.ndarray) -> None:
        """Give up all other rows, and number these anew."""
        kept = self._on_device(rows)
        for layer in self._layers:
            layer[:] = [stored[kept] for stored in layer]
        self._prompt_lengths, self._steps = self._prompt_lengths[rows], self._steps[rows]
        self._inputs = self._inputs.new_zeros(3, len(rows) * self._seats)


def _attend_by_row(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    bias: torch.Tensor,
    options: dict[str, Any],
) -> torch.Tensor:
    """Attend from each seat to its row. The query and the result are `[rows × seats, heads, size]`."""
    (rows, seats, _), key_heads = bias.shape, key.shape[1]
    query = query.unflatten(0, (rows, seats))
    if attention.needs_eager(options):
        states = [query.transpose(1, 2), key, value]
        return attention.attend_densely(module, states, bias[:, None], options).flatten(0, 1)
    # All the queries that share a key head pass for one sequence, so that its keys are read once.
    query = query.unflatten(2, (key_heads, -1)).transpose(1, 2)
    bias = bias[:, None, :, None].expand(-1, -1, -1, query.shape[3], -1).flatten(2, 3)
    output = torch.nn.functional.scaled_dot_product_attention(
        query.flatten(2, 3), key, value, bias, scale=options.get("scaling")
    )
    return output.unflatten(2, (seats, -1)).transpose(1, 2).reshape(rows * seats, -1, value.shape[3])
