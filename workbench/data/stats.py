"""Computes the counts that describe a prepared data set, from its stores' indices alone."""

from typing import Any

import numpy as np

from workbench.data.dataset import Dataset, Examples
from workbench.data.likeness import Likeness
from workbench.findings import Place

_SUMMED_FACTS = ("rows", "examples", "tokens", "supervised_tokens", "truncated", "dropped", "skipped")


def totals(dataset: Dataset) -> dict[str, int]:
    """Sum the counts of rows, examples and tokens over `data.train`, before any slice or split."""
    return {name: sum(store.facts[name] for store in dataset.stores) for name in _SUMMED_FACTS}


def _row_digests(dataset: Dataset) -> np.ndarray:
    return np.concatenate([store.row_digests for store in dataset.stores])


def _example_digests(examples: Examples) -> np.ndarray:
    return np.concatenate([store.index["digest"][indices] for store, indices in examples.parts])


def duplicates(dataset: Dataset) -> int:
    """Count the rows of `data.train` whose tokens, before truncation, are those of an earlier row."""
    digests = np.sort(_row_digests(dataset))
    return int(np.count_nonzero(digests[1:] == digests[:-1]))


def overlap(dataset: Dataset) -> int:
    """Count the evaluation examples that are also trained on."""
    if not dataset.eval:
        return 0
    if dataset.eval_stores and dataset.eval_stores[0].kind == "text":
        # The same document falls into different blocks in two files, so documents are compared.
        trained = _row_digests(dataset)
        evaluated = np.asarray(dataset.eval_stores[0].row_digests)
    else:
        trained = _example_digests(dataset.train)
        evaluated = np.concatenate([_example_digests(examples) for examples in dataset.eval.values()])
    trained.sort()
    times_trained = trained.searchsorted(evaluated, "right") - trained.searchsorted(evaluated, "left")
    return int(np.count_nonzero(times_trained))


def lengths(dataset: Dataset) -> np.ndarray:
    """Return the tokens in each example of `data.train` before truncation; for a pair, in its longer side."""
    per_store = []
    for store in dataset.stores:
        chosen = store.index["length"] + store.index["cut"]
        rejected = store.index["rejected_length"] + store.index["rejected_cut"]
        per_store.append(np.maximum(chosen, rejected))
    return np.concatenate(per_store).astype(np.int64)


def _as_json(place: Place) -> dict[str, Any]:
    return {"file": place.file, "line": place.line}


def statistics(dataset: Dataset, likeness: Likeness) -> dict[str, Any]:
    """Return the object that `wb data stats --json` prints."""
    return totals(dataset) | {
        "block_size": dataset.block_size,
        "duplicates": duplicates(dataset),
        "overlap": overlap(dataset),
        "train_examples": len(dataset.train),
        "eval_examples": sum(map(len, dataset.eval.values())),
        "steps": dataset.steps,
        "near_duplicates": len(likeness.near_duplicates),
        "near_duplicate_rows": [
            {"held_out": _as_json(held_out), "trained": _as_json(trained), "similarity": round(similarity, 3)}
            for held_out, trained, similarity in likeness.near_duplicates
        ],
        "held_out_not_compared": likeness.held_out_rows - likeness.held_out_compared,
        "conflicts": likeness.conflicts,
        "conflicting_rows": [[_as_json(place) for place in places] for places in likeness.first_conflicts],
    }
