"""Prepared data as training sees it: the training examples, the held-out ones, and each step's batch."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

import numpy as np

from workbench.config.project import Project
from workbench.data.order import Order, hold_out, in_slice
from workbench.data.store import IGNORED, Example, Store
from workbench.errors import WorkbenchError
from workbench.findings import Finding

__all__ = [
    "IGNORED",
    "Dataset",
    "Example",
    "Examples",
    "cache_folders",
    "cached_dataset",
    "indices_in_slice",
    "open_dataset",
    "reopen_dataset",
    "with_references",
]


class Examples(Sequence[Example]):
    """A selection of examples from several stores, one store after another."""

    def __init__(self, parts: list[tuple[Store, np.ndarray]]) -> None:
        self.parts = parts
        """Each store, with the indices of the examples that are selected from it."""
        self._starts = list(accumulate((len(indices) for _, indices in parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        # Indexing a range resolves slices and negative indices, and raises IndexError past the end.
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        store, indices = self.parts[part]
        return store[indices[index - self._starts[part]]]

    def select(self, positions: Sequence[int]) -> "Examples":
        """Return the examples at these ascending positions, without reading any."""
        wanted = np.asarray(positions, np.int64)
        by_part = np.split(wanted, wanted.searchsorted(self._starts[1:-1]))
        parts = zip(self.parts, by_part, self._starts, strict=False)
        return Examples([(store, indices[some - start]) for (store, indices), some, start in parts])


def with_references(examples: Iterable[Example]) -> list[Example]:
    """List the prompts, and the conversations with their last turn as the reference.

    Text is left out, and so is a completion that is labelled bad, which is nothing to be checked against.
    """
    cases = []
    for example in examples:
        if example.messages:
            cases.append(example)
        elif example.last_turn and example.is_good is not False:
            cases.append(replace(example, reference=example.last_turn["reference"]))
    return cases


def _all_of(store: Store) -> tuple[Store, np.ndarray]:
    return store, np.arange(len(store))


def indices_in_slice(store: Store, bounds: Sequence[float] | None) -> np.ndarray:
    """Return the indices of a store's examples whose rows are in `data.slice`, or all of them for None.

    The slice is taken of the rows, dropped ones included, since each stage may drop different rows.
    """
    if bounds is None:
        return np.arange(len(store))
    row_is_in_slice = in_slice(store.facts["rows"], bounds)
    return np.flatnonzero(row_is_in_slice[store.index["row"] - 1])


def _hold_out_rows(
    store: Store, indices: np.ndarray, fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Split the positions in `indices` as `hold_out` does, but keep the examples of a row together."""
    if store.kind not in ("conversations", "feedback"):
        return hold_out(len(indices), fraction, seed)
    rows, row_of_example = np.unique(store.index["row"][indices], return_inverse=True)
    is_held_out = np.isin(row_of_example, hold_out(len(rows), fraction, seed)[1])
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


class Dataset:
    """The data of one run, opened from its manifest and the token cache."""

    manifest: Mapping[str, Any]
    """What `prepare` recorded, and `job.json` keeps under `data`: where the stores are, their fingerprint,
    and the settings that decide the split and the order."""
    findings: list[Finding]
    """The notes and warnings about the data. Only `prepare` and `examine` fill them in."""
    tokenizer_file: Path
    """A `tokenizer.json` that decodes the examples."""
    stores: list[Store]
    """One store for each source of `data.train`."""
    eval_stores: list[Store]
    """The store of `data.eval`, if that is set."""
    stop_token_ids: list[int]
    """The tokens that end a completion or a document in the training data."""
    train: Examples
    eval: dict[str, Examples]
    """The evaluation examples of each source that has any, by the source's name."""
    draws: int
    """How many examples the whole run trains on, repeats included."""
    steps: int

    def __init__(self, manifest: Mapping[str, Any], cache: Path) -> None:
        self.manifest = manifest
        self.findings = []
        self.block_size: int = manifest["block_size"]
        self.tokenizer_file = cache / manifest["tokenizer"]
        self.stores = [Store(entry["name"], cache / entry["folder"]) for entry in manifest["train"]]
        self.eval_stores = [Store(entry["name"], cache / entry["folder"]) for entry in manifest["eval"]]
        stop_token_ids = [token for store in self.stores for token in store.facts["stop_token_ids"]]
        self.stop_token_ids = list(dict.fromkeys(stop_token_ids))

        eval_fraction = 0 if self.eval_stores else manifest["eval_fraction"]
        train_parts, eval_parts = [], []
        for store in self.stores:
            indices = indices_in_slice(store, manifest.get("slice"))
            kept, held_out = _hold_out_rows(store, indices, eval_fraction, manifest["seed"])
            train_parts.append((store, indices[kept]))
            eval_parts.append((store, indices[held_out]))
        eval_parts += [_all_of(store) for store in self.eval_stores]
        self.train = Examples(train_parts)
        self.eval = {store.name: Examples([(store, part)]) for store, part in eval_parts if len(part)}

        self._batch_size: int = manifest["batch_size"]
        if manifest["steps"] and self.train:
            self.draws = manifest["steps"] * self._batch_size
        else:
            self.draws = manifest["epochs"] * len(self.train)
        self.steps = (self.draws + self._batch_size - 1) // self._batch_size  # the last batch may be short

    @cached_property
    def examples(self) -> Examples:
        """All the examples of `data.train` in file order, before any are sliced off or held out."""
        return Examples([_all_of(store) for store in self.stores])

    @cached_property
    def order(self) -> Order:
        """The index into `train` for each position of the run."""
        manifest = self.manifest
        sizes = [len(indices) for _, indices in self.train.parts]
        stated_weights = [entry["weight"] for entry in manifest["train"]]
        # With no weight at all, sources are drawn in proportion to their sizes, as if they were one file.
        weights = [weight or 1 for weight in stated_weights] if any(stated_weights) else sizes
        return Order(sizes, weights, self.draws, manifest["seed"], manifest["global_sample_mapping"])

    def batch(self, step: int) -> list[int]:
        """Return the indices into `train` of a step's examples, for all ranks. Steps count from 1."""
        if not 1 <= step <= self.steps:
            raise IndexError(f"step {step} is not in a run of {self.steps}")
        positions = range((step - 1) * self._batch_size, min(step * self._batch_size, self.draws))
        return [self.order[position] for position in positions]


def cache_folders(project: Project) -> list[Path]:
    """List where a project's tokens may be: the cache that is written to, then any read-only `.wb/`."""
    return list(dict.fromkeys([project.cache, project.root / ".wb"]))


def open_dataset(manifest: Mapping[str, Any], cache: Path) -> Dataset:
    """Open what `prepare` made in this cache, without the source files or transformers."""
    return Dataset(manifest, cache)


def reopen_dataset(project: Project, manifest: Mapping[str, Any]) -> Dataset:
    """Open a run's data from whichever of the project's caches holds it."""
    writable, *read_only = cache_folders(project)
    for cache in read_only:
        with suppress(WorkbenchError):
            return open_dataset(manifest, cache)
    return open_dataset(manifest, writable)


def cached_dataset(project: Project, manifest: Mapping[str, Any]) -> Dataset | None:
    """Like `reopen_dataset`, but return None if the run recorded no data or its tokens are gone."""
    if not manifest:
        return None
    try:
        return reopen_dataset(project, manifest)
    except WorkbenchError:
        return None
