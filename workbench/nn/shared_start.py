"""Reads only once the tokens that all rows of a batch begin with, such as a system prompt.

On short rows those are most of the tokens. Their keys and values are copied to each row, and the rest of the
rows is then read on top of that KV cache. Not every model can take several tokens on top of a cache, so a row
or two of every batch are also read whole, and the shortcut is given up for good if they differ. Only fp32 is
precise enough for that comparison, so a 16-bit model never takes the shortcut.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from workbench.data.dataset import IGNORED, Example
from workbench.library_errors import is_out_of_memory
from workbench.nn import forward
from workbench.nn.batches import collate, count_tokens, sequences_of
from workbench.runs.self_check import FastPath

T = TypeVar("T")

MAX_COST = 0.75
"""The shortcut is taken if, with its check, it reads at most this share of the tokens."""
TOLERANCE = 3e-4
"""How far a log-probability may differ, absolutely and relatively. Rounding moves one by about 1e-5."""
_BY_COLUMN = ("input_ids", "attention_mask", "position_ids")


def _common_length(sequences: Sequence[np.ndarray]) -> int:
    """Count the tokens that all sequences begin with. Each keeps at least one token beyond them."""
    length = min(map(len, sequences)) - 1
    starts = np.stack([sequence[:length] for sequence in sequences])
    return int((starts == starts[0]).all(0).cumprod().sum())


def _length_before_loss(sequences: Sequence[Example]) -> int:
    """Count the common tokens that come before every position whose prediction has a loss."""
    first_label = min(int((sequence.labels[1:] != IGNORED).argmax()) for sequence in sequences)
    return min(first_label, _common_length([sequence.input_ids for sequence in sequences]))


class _Unfit(Exception):
    """The model cannot take the shortcut."""


def _require_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE):
        raise _Unfit


def _copied(cache: Any, rows: torch.Tensor) -> Any:
    """Return the cache with the given row in each place. It must hold nothing but keys and values."""
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers):
        raise _Unfit
    cache.reorder_cache(rows)
    return cache


class SharedStartModel:
    """Stands in for a language model in `nn.generation.sample`, and reads log-probabilities too."""

    def __init__(self, model: Any, path: FastPath) -> None:
        self._model = model
        self._path = path
        accepted = inspect.signature(model.forward).parameters.keys()
        # The name differs between versions of transformers.
        self._cache_name = "cache" if "cache" in accepted else "past_key_values"
        self.shares = (
            path.cached
            and model.dtype == torch.float32
            and accepted >= {*_BY_COLUMN, self._cache_name, "logits_to_keep"}
        )
        """Whether the shortcut is still on offer."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _try(self, shortcut: Callable[[], T | None]) -> T | None:
        """Return what the shortcut gives, or None if it does not pay or the model cannot take it."""
        try:
            return shortcut() if self.shares else None
        except Exception as error:  # a family may refuse it in any way
            if is_out_of_memory(error):
                raise
            self.shares = False
            return None

    @property
    def forward(self) -> Callable[..., Any]:
        """The model's own forward, with its signature, which takes the shortcut on left-padded prompts."""

        @wraps(self._model.forward)
        def sharing(**inputs: Any) -> Any:
            output = None
            if inputs["use_cache"] and self._cache_name not in inputs:
                output = self._try(lambda: self._read_prompts(inputs))
            return self._model.forward(**inputs) if output is None else output

        return sharing

    def _read_prompts(self, inputs: dict[str, Any]) -> Any:
        """Cut the prompts at the column where the longest one's common tokens end, and read the two parts.

        Left of that column, prompts of one length have the same padding and tokens, so one stands for all.
        """
        ids, mask = inputs["input_ids"].cpu().numpy(), inputs["attention_mask"].cpu().numpy()
        count, width = ids.shape
        cut = _common_length([row[is_token] for row, is_token in zip(ids, mask, strict=True)])
        _, distinct, copies = np.unique(mask.sum(1), return_index=True, return_inverse=True)
        checked = np.unique(distinct[[0, -1]])  # the shortest and the longest
        if len(distinct) * cut + count * (width - cut) + len(checked) * width > MAX_COST * count * width:
            return None

        def part(rows: Any, columns: slice) -> dict[str, Any]:
            return inputs | {name: inputs[name][rows, columns] for name in _BY_COLUMN}

        start = self._model.forward(**part(distinct, slice(cut)))
        cache = _copied(start[self._cache_name], torch.from_numpy(copies).to(self._model.device))
        rest = part(slice(None), slice(cut, None)) | {"attention_mask": inputs["attention_mask"]}
        output = self._model.forward(**rest | {self._cache_name: cache})
        whole = self._model.forward(**part(checked, slice(None)))
        _require_close(output.logits[checked, -1].log_softmax(-1), whole.logits[:, -1].log_softmax(-1))
        return output

    def would_share(self, examples: Sequence[Example]) -> bool:
        """Tell whether these examples have enough in common for the shortcut, if none needs padding."""
        sequences = [sequence for example in examples for sequence in sequences_of(example)]
        saved = _length_before_loss(sequences) * len(sequences)
        return self.shares and saved > (1 - MAX_COST) * count_tokens(examples)

    def log_probs(self, examples: Sequence[Example]) -> torch.Tensor:
        """Compute, for each sequence, the log-probability of its loss mask and the number of those tokens."""
        batch = collate(examples, self._model.device, self._path.packed)
        log_probs = self._try(lambda: self._log_probs_after_start(examples))
        if log_probs is None:
            log_probs = forward.predict(self._model, batch, chunked=self._path.chunked).log_probs
        sums = batch.sequence_sums(log_probs)
        return torch.stack([sums, sums.new_tensor(batch.label_counts)], 1)

    def _log_probs_after_start(self, examples: Sequence[Example]) -> torch.Tensor | None:
        """Read the common start, and then the rest of each sequence, padded on the right."""
        model, device, chunked = self._model, self._model.device, self._path.chunked
        sequences = [replace(side, rejected=None) for example in examples for side in sequences_of(example)]
        lengths = [len(sequence.input_ids) for sequence in sequences]
        cut, width = _length_before_loss(sequences), max(lengths)
        if cut + len(sequences) * (width - cut) + width > MAX_COST * sum(lengths):
            return None

        ids = torch.tensor(sequences[0].input_ids[None, :cut], device=device)
        start = model.forward(input_ids=ids, use_cache=True, logits_to_keep=1)
        cache = _copied(start[self._cache_name], ids.new_zeros(len(sequences)))
        rests = [
            replace(each, input_ids=each.input_ids[cut:], labels=each.labels[cut:]) for each in sequences
        ]
        batch = collate(rests, device)
        mask = torch.nn.functional.pad(batch.inputs["attention_mask"], (cut, 0), value=True)
        batch = replace(batch, inputs=batch.inputs | {"attention_mask": mask, self._cache_name: cache})
        log_probs = forward.predict(model, batch, chunked=chunked).log_probs

        longest = lengths.index(width)
        whole = forward.predict(model, collate([sequences[longest]], device), chunked=chunked)
        _require_close(log_probs.split(batch.label_counts)[longest], whole.log_probs)
        return log_probs
