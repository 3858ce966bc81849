"""Prepared data as training sees it: examples, the held-out ones, and each step's batch."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

import numpy as np

from workbench.data.order import Order, hold_out, in_slice
from workbench.data.store import IGNORED, Example, Store
from workbench.findings import Finding

__all__ = ["IGNORED", "Dataset", "Example", "Examples", "open_dataset"]


class Examples(Sequence[Example]):
    """Chosen examples of several stores, one store after another."""

    def __init__(self, parts: list[tuple[Store, np.ndarray]]) -> None:
        self.parts = parts
        self._starts = list(accumulate((len(chosen) for _, chosen in parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        store, chosen = self.parts[part]
        return store[chosen[index - self._starts[part]]]


def _whole(store: Store) -> tuple[Store, np.ndarray]:
    return store, np.arange(len(store))


def sliced(store: Store, bounds: Sequence[float] | None) -> np.ndarray:
    """The examples whose rows are in the slice. Rows that were dropped count, since that varies by stage."""
    if bounds is None:
        return np.arange(len(store))
    return np.flatnonzero(in_slice(store.facts["rows"], bounds)[store.index["row"] - 1])


class Dataset:
    def __init__(self, manifest: dict[str, Any], cache: Path) -> None:
        self.manifest = manifest
        self.findings: list[Finding] = []
        self.block_size: int = manifest["block_size"]
        self.tokenizer_file = cache / manifest["tokenizer"]
        self.stores = [Store(entry["name"], cache / entry["folder"]) for entry in manifest["train"]]
        self.eval_stores = [Store(entry["name"], cache / entry["folder"]) for entry in manifest["eval"]]
        self.stop_token_ids: list[int] = list(
            dict.fromkeys(token for store in self.stores for token in store.facts["stop_token_ids"])
        )
        fraction = 0 if self.eval_stores else manifest["eval_fraction"]
        splits = []
        for store in self.stores:
            chosen = sliced(store, manifest.get("slice"))
            kept, held = hold_out(len(chosen), fraction, manifest["seed"])
            splits.append((store, chosen[kept], chosen[held]))
        self.train = Examples([(store, kept) for store, kept, _ in splits])
        held_out = [(store, held) for store, _, held in splits] + [
            _whole(store) for store in self.eval_stores
        ]
        self.eval = {store.name: Examples([(store, held)]) for store, held in held_out if len(held)}
        self._batch_size: int = manifest["batch_size"]
        steps = manifest["steps"] if self.train else None
        self.draws: int = steps * self._batch_size if steps else manifest["epochs"] * len(self.train)
        self.steps: int = -(-self.draws // self._batch_size)

    @cached_property
    def examples(self) -> Examples:
        """Those of data.train in file order, before any are held out."""
        return Examples([_whole(store) for store in self.stores])

    @cached_property
    def order(self) -> Order:
        sizes = [len(kept) for _, kept in self.train.parts]
        given = [entry["weight"] for entry in self.manifest["train"]]
        weights = [weight or 1 for weight in given] if any(given) else sizes
        return Order(
            sizes, weights, self.draws, self.manifest["seed"], self.manifest["global_sample_mapping"]
        )

    def batch(self, step: int) -> list[int]:
        """The indices into `train` of a step, counted from 1."""
        if not 1 <= step <= self.steps:
            raise IndexError(f"step {step} is not in a run of {self.steps}")
        positions = range((step - 1) * self._batch_size, min(step * self._batch_size, self.draws))
        return [self.order[position] for position in positions]


def open_dataset(manifest: dict[str, Any], cache: Path) -> Dataset:
    """Reopen what `prepare` made, without the source files or the tokenizer."""
    return Dataset(manifest, cache)
