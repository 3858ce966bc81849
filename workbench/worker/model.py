"""A model of the run, trained or frozen, bound to the engine that runs it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import BitsAndBytesConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from workbench.data.dataset import Example
from workbench.ds.plan import Plan
from workbench.models.config import model_config
from workbench.models.packing import why_padded
from workbench.nn import forward, fusing, loading
from workbench.nn.allocator import releasing_freed_memory
from workbench.nn.batches import MicroBatch, collate, split_micro_batches
from workbench.nn.generation import Completion, sample
from workbench.nn.saving import save_model
from workbench.worker.context import Context
from workbench.worker.engine import InferenceEngine


@contextmanager
def sharding(deepspeed_config: dict[str, Any]) -> Iterator[None]:
    """Within it, from_pretrained shards each layer as it is made under ZeRO-3."""
    _kept_alive = HfDeepSpeedConfig(copy.deepcopy(deepspeed_config))
    try:
        with releasing_freed_memory():
            yield
    finally:
        unset_hf_deepspeed_config()


def _in_4_bits(plan: Plan) -> dict[str, Any]:
    return {
        "device_map": {"": torch.cuda.current_device() if plan.device == "cuda" else "cpu"},
        "quantization_config": BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=loading.torch_dtype(plan.dtype),
        ),
    }


class Model:
    engine: InferenceEngine
    """Set once the engine exists."""

    def __init__(self, context: Context, name: str, head: loading.Head, trained: bool = True) -> None:
        self.context, self.name = context, name
        settings, train = context.settings, context.settings.train
        longest = 10**9 if head == "classifier" else context.dataset.block_size
        self.is_packed = not why_padded(model_config(context.project, name), train, longest)
        self.has_adapter = trained and settings.lora.rank > 0
        config = context.deepspeed if trained else context.frozen_deepspeed
        options = _in_4_bits(context.plan) if self.has_adapter and settings.lora.base_4bit else {}
        self.module = loading.load_for_run(
            name,
            context.plan.dtype,
            head,
            settings,
            self.is_packed,
            self.has_adapter,
            sharding(config),
            **options,
        )
        self.network = self.module.get_base_model() if self.has_adapter else self.module
        if train.compile:
            fusing.compile_parts(self.network)
        elif context.plan.device == "cuda":
            fusing.fuse_norms(self.network)
        if trained and train.gradient_checkpointing:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        self.module.train(trained)
        if not trained:
            self.engine = InferenceEngine(self.module.requires_grad_(False), config)

    def split_micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        return split_micro_batches(examples, self.context.plan, dist.get_rank(), self.is_packed)

    def collate(self, examples: Sequence[Example], chosen: Sequence[int]) -> MicroBatch:
        self.context.progress()
        return collate([examples[index] for index in chosen], self.engine.device, self.is_packed)

    def predict(
        self, batch: MicroBatch, temperature: float = 1.0, entropy: bool = False
    ) -> forward.Predictions:
        outputs: list[Any] = self.engine.run(
            lambda: list(forward.predict(self.network, batch, temperature, entropy))
        )
        return forward.Predictions(*outputs)

    def scores(self, batch: MicroBatch) -> torch.Tensor:
        return self.engine.run(lambda: forward.scores(self.network, batch))

    def values(self, batch: MicroBatch) -> torch.Tensor:
        return self.engine.run(lambda: forward.values(self.network, batch))

    def sample(self, answers: Sequence[Completion], temperature: float = 1.0) -> None:
        """Called on every rank, with its own answers or with none."""
        context, was_training = self.context, self.module.training

        def anyone(has_work: bool) -> bool:
            context.progress()
            return self.engine.sum_over_ranks(has_work) > 0 if context.plan.zero_stage == 3 else has_work

        self.module.eval()  # gradient checkpointing would turn the cache off
        stops = {*context.dataset.stop_token_ids, context.tokenizer.eos_token_id}
        sample(self.network, answers, stops, self.engine.device, temperature, self.engine.run, anyone)
        self.module.train(was_training)

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        own_rates = {key: rate for _, key, rate in loading.dropout_rates(loading.read_config(self.name))}
        for holder, key, rate in list(loading.dropout_rates(self.network.config)):
            vars(holder)[key] = own_rates.get(key, rate)
        save_model(self.module, folder, weights, self.context.tokenizer, self.context.dataset.stop_token_ids)


class Reference:
    """The model as the run began. Under LoRA it is the same model, and otherwise a frozen copy."""

    def __init__(self, trained: Model) -> None:
        self.model = trained if trained.has_adapter else Model(trained.context, trained.name, "lm", False)

    @torch.no_grad()
    def log_probs(self, batch: MicroBatch, temperature: float = 1.0) -> torch.Tensor:
        if not self.model.has_adapter:
            return self.model.predict(batch, temperature).log_probs
        from workbench.nn.lora import as_it_started

        with as_it_started(self.model.module):
            return self.model.predict(batch, temperature).log_probs
