"""Direct preference optimisation: an answer's reward is beta times its log-ratio to the reference."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from workbench.data.dataset import Example
from workbench.data.store import digest_of
from workbench.nn.batches import sides
from workbench.worker.context import Context
from workbench.worker.engine import UpdateBatch
from workbench.worker.metrics import Metrics
from workbench.worker.model import Reference
from workbench.worker.objectives.base import Offline
from workbench.worker.objectives.reward import preference_loss

STATE = "reference.json"


def _key(pair: Example) -> str:
    return str(digest_of(*(array for side in sides(pair) for array in (side.input_ids, side.labels))))


class Dpo(Offline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reference = Reference(self.model)
        self.frozen.append(self.reference.model)
        # The reference reads each pair once. Its rounding depends on the pass, so checkpoints keep these.
        self._trained: dict[str, list[float]] = {}
        self._held_out: dict[str, list[float]] = {}

    def _known(self) -> dict[str, list[float]]:
        return self._trained if self.module.training else self._held_out

    def _consult_reference(self, examples: Sequence[Example]) -> None:
        new = [pair for pair in examples if _key(pair) not in self._known()]
        if not new:
            return
        sums = torch.zeros(len(new), 2, dtype=torch.float64, device=self.engine.device)
        for chosen in self.model.split_micro_batches(new):
            batch = self.model.collate(new, chosen)
            sums[chosen] = batch.sums(self.reference.log_probs(batch)).view(-1, 2)
        dist.all_reduce(sums)
        self._known().update(zip(map(_key, new), sums.tolist(), strict=True))

    def updates(self, step: int, examples: Sequence[Example], tally: Metrics) -> Iterator[UpdateBatch]:
        self._consult_reference(examples)
        return super().updates(step, examples, tally)

    def evaluate(self, examples: Sequence[Example], tally: Metrics) -> None:
        self._consult_reference(examples)
        super().evaluate(examples, tally)

    def loss_sum(self, examples: Sequence[Example], chosen: list[int], tally: Metrics) -> torch.Tensor:
        settings, batch = self.context.settings.dpo, self.model.collate(examples, chosen)
        known = [value for index in chosen for value in self._known()[_key(examples[index])]]
        reference = torch.tensor(known, dtype=torch.float64).to(self.engine.device, non_blocking=True)
        rewards = settings.beta * (batch.sums(self.model.predict(batch).log_probs) - reference)
        return preference_loss(rewards, chosen, tally, settings.label_smoothing)

    def save_state(self, folder: Path) -> None:
        super().save_state(folder)
        if dist.get_rank() == 0:
            (folder / STATE).write_text(json.dumps(self._trained))

    def load_state(self, folder: Path) -> None:
        self._trained = json.loads((folder / STATE).read_bytes())
