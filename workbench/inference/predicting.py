"""Completes the prompts that the output of `wb predict` still lacks."""

import numpy as np

from workbench.data.dataset import Examples
from workbench.errors import WorkbenchError
from workbench.inference.evaluation import Advance, completed_rows, generation_for, not_finite
from workbench.inference.examples import EvaluationSet
from workbench.inference.predictions_file import PredictionsFile
from workbench.inference.replicas import Replicas
from workbench.inference.stored_model import StoredModel
from workbench.inference.task import Task


def fill_in(
    output: PredictionsFile, source: StoredModel, data: EvaluationSet, task: Task, advance: Advance
) -> None:
    """Append each missing row to the output, a batch at a time."""
    assert isinstance(data.examples, Examples)
    ((store, _),) = data.examples.parts
    numbers = store.index["row"].tolist()
    missing = [index for index, number in enumerate(numbers) if number not in output]
    examples = Examples([(store, np.array(missing))])
    action = f"Generating with {source.name}"
    with Replicas(source, examples, generation_for(source, data, task)) as replicas:
        advance(action, len(output), len(numbers))
        for rows, is_finite in completed_rows(source, replicas, examples, task):
            if not is_finite:
                error = not_finite(source)
                raise WorkbenchError(error.message, where=error.place, fix=error.fix, exit_code=1)
            output.add({numbers[missing[index]]: row for index, row in rows.items()})
            advance(action, len(output), len(numbers))
