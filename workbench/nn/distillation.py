"""Compares a student's next-token distributions with a teacher's, while neither's whole logits exist.

The teacher runs first, and leaves the input of its head at each loss position. The two heads are then applied
side by side, a chunk of positions at a time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import linear

from workbench.memory.workload import COMPARED_CHUNK_DIVISOR
from workbench.nn import forward
from workbench.nn.batches import MicroBatch

Compare = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
"""Turns rows of the student's logits, and the same rows of the teacher's, into one value for each."""


class Lesson(NamedTuple):
    """What a teacher says at a micro-batch's loss positions. It no longer needs the teacher's engine."""

    states: torch.Tensor
    """One row for each position."""
    logits_of: Callable[[torch.Tensor], torch.Tensor]
    """Turns any of those rows into logits."""

    def beside(self, student_logits: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """Return the logits of some states. Any beyond the student's only pad the head, and are left out."""
        return self.logits_of(states)[:, : student_logits.shape[1]]


@torch.no_grad()
def teach(teacher: Any, batch: MicroBatch, chunked: bool = True) -> Lesson:
    """Run the teacher up to its head. If that is no plain linear layer, the states are the logits."""
    head = teacher.get_output_embeddings()
    headless, output = forward.up_to_head(teacher, batch, chunked and type(head) is torch.nn.Linear)
    if not headless:
        return Lesson(output.logits.flatten(0, 1)[batch.loss_positions], lambda logits: logits)

    weights: list[torch.Tensor] = []

    def hold_weights(states: torch.Tensor) -> torch.Tensor:
        # ZeRO-3 gathers them only for a call of the head. These views copy nothing, and outlive that call.
        weights.extend(weight.detach() for weight in head.parameters())
        return states

    states = forward.as_forward_of(head, head, hold_weights, headless.hidden[batch.loss_positions])
    after_head = headless.after_head
    return Lesson(states, lambda rows: after_head(linear(rows, *weights)))


def compare_with(
    lesson: Lesson,
    student: Any,
    batch: MicroBatch,
    compare: Compare,
    chunked: bool = True,
    is_watched: bool = False,
    foreseen: float | None = None,
) -> torch.Tensor:
    """Return what `compare` gives at each loss position. `forward.predict` explains the last three."""

    def read(logits: torch.Tensor, states: torch.Tensor) -> list[torch.Tensor]:
        return [compare(logits, lesson.beside(logits, states))]

    reading = forward.Reading(read, lesson.states, COMPARED_CHUNK_DIVISOR, foreseen)
    (values,), _ = forward.read_logits(student, batch, reading, chunked, is_watched)
    return values


@torch.no_grad()
def measure(lesson: Lesson, student: Any, batch: MicroBatch, chunked: bool) -> list[torch.Tensor]:
    """Return at each loss position the student's log-probability of the token, and KL(teacher || student)."""

    def read(logits: torch.Tensor, rows: torch.Tensor) -> list[torch.Tensor]:
        own = logits.float().log_softmax(-1)
        teacher = lesson.beside(logits, lesson.states[rows]).float().log_softmax(-1)
        return [own.gather(-1, batch.targets[rows, None])[:, 0], kl_divergence(teacher, own)]

    rows = torch.arange(len(batch.targets), device=batch.targets.device)
    reading = forward.Reading(read, rows, COMPARED_CHUNK_DIVISOR)
    return forward.read_logits(student, batch, reading, chunked, is_watched=False)[0]


def kl_divergence(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    """Compute KL(p || q) = Σ p (log p - log q) for each row of two matrices of log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)
