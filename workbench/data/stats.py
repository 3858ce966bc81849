"""Counts that describe a data set."""

from typing import Any

import numpy as np

from workbench.data.dataset import Dataset, Examples

_SUMMED = ("rows", "examples", "tokens", "supervised_tokens", "truncated", "dropped", "skipped")


def totals(dataset: Dataset) -> dict[str, int]:
    """Over data.train, before any split."""
    return {name: sum(store.facts[name] for store in dataset.stores) for name in _SUMMED}


def duplicates(dataset: Dataset) -> int:
    """Rows whose tokens, before any cut, are those of an earlier row."""
    digests = np.sort(np.concatenate([store.row_digests for store in dataset.stores]))
    return int(np.count_nonzero(digests[1:] == digests[:-1]))


def _digests(examples: Examples) -> np.ndarray:
    return np.concatenate([store.index["digest"][chosen] for store, chosen in examples.parts])


def overlap(dataset: Dataset) -> int:
    """Evaluation examples that are also trained on."""
    if not dataset.eval:
        return 0
    if dataset.eval_stores and dataset.eval_stores[0].facts["kind"] == "text":
        # The same document falls into different blocks in two files, so documents are compared.
        trained = np.concatenate([store.row_digests for store in dataset.stores])
        evaluated = np.asarray(dataset.eval_stores[0].row_digests)
    else:
        trained = _digests(dataset.train)
        evaluated = np.concatenate([_digests(examples) for examples in dataset.eval.values()])
    trained.sort()
    return int(np.count_nonzero(trained.searchsorted(evaluated, "right") > trained.searchsorted(evaluated)))


def lengths(dataset: Dataset) -> np.ndarray:
    """Each example's length before any cut; for a pair, the longer side's."""
    indices = [store.index for store in dataset.stores]
    longer = [np.maximum(i["length"] + i["cut"], i["rejected_length"] + i["rejected_cut"]) for i in indices]
    return np.concatenate(longer).astype(np.int64)


def statistics(dataset: Dataset) -> dict[str, Any]:
    return totals(dataset) | {
        "block_size": dataset.block_size,
        "duplicates": duplicates(dataset),
        "overlap": overlap(dataset),
        "train_examples": len(dataset.train),
        "eval_examples": sum(map(len, dataset.eval.values())),
        "steps": dataset.steps,
    }
