"""One of a run's models, trained or frozen, together with the engine that runs it."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_module
from transformers import BitsAndBytesConfig
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from workbench.data.dataset import Example
from workbench.ds.plan import Plan
from workbench.models.config import model_config
from workbench.models.packing import why_padded
from workbench.models.quantization import stays_quantized
from workbench.nn import adapted, forward, four_bit, fusing, loading, lora, offloading, tiling
from workbench.nn.allocator import releasing_freed_memory, suit_micro_batch
from workbench.nn.batches import MicroBatch, collate, split_micro_batches
from workbench.nn.generation import Completion, sample_in_passes
from workbench.nn.saving import save_model, stop_tokens
from workbench.runs.self_check import FastPath
from workbench.worker import towers
from workbench.worker.context import Context
from workbench.worker.engine import Engine, InferenceEngine
from workbench.worker.gathering import whole_weights

_ANY_LENGTH = 10**9
_PROGRESS_SECONDS = 1.0
"""While sampling, progress is reported no more often than this, since each report writes a file."""


@contextmanager
def sharding(deepspeed_config: dict[str, Any]) -> Iterator[None]:
    """Within this context, and under ZeRO-3, from_pretrained shards each layer as soon as it is built."""
    _kept_alive = HfDeepSpeedConfig(copy.deepcopy(deepspeed_config))  # transformers holds a weak reference
    try:
        with releasing_freed_memory():
            yield
    finally:
        unset_hf_deepspeed_config()


def _qlora_options(plan: Plan) -> dict[str, Any]:
    """The arguments with which from_pretrained holds the base in 4 bits."""
    return {
        "device_map": {"": torch.cuda.current_device() if plan.device == "cuda" else "cpu"},
        "quantization_config": BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=loading.torch_dtype(plan.dtype),
        ),
    }


def _off_the_gpu(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copy to host memory the weights that are views of ZeRO's flat tensor. Tied weights stay tied.

    transformers would clone each such view where it lies, and so need room for a second model on the GPU.
    """
    copies: dict[tuple[int, torch.Size], torch.Tensor] = {}
    moved = dict(weights)
    for name, weight in weights.items():
        if weight.is_cuda and weight.untyped_storage().nbytes() > weight.nbytes:
            key = (weight.data_ptr(), weight.shape)
            if key not in copies:
                copies[key] = weight.cpu()
            moved[name] = copies[key]
    return moved


class Model:
    """Offers the functions of `workbench.nn` for one model, each run inside the model's engine."""

    engine: InferenceEngine
    """A frozen model makes its own. For a trained one, the objective sets it."""

    def __init__(self, context: Context, name: str, head: loading.LoadAs, trained: bool = True) -> None:
        """Load the model `name`, which is a folder or a Hub name."""
        self.context = context
        self.name = name
        settings, train = context.settings, context.settings.train
        # A classifier has its own tokenizer, so the block size does not bound its inputs.
        self.longest = _ANY_LENGTH if head == "classifier" else context.dataset.block_size
        self.path = FastPath(packed=not why_padded(model_config(context.project, name), train, self.longest))
        """The shortcuts that it takes. The self-check has the last word on them."""
        self.has_adapter = trained and settings.lora.rank > 0
        config = context.deepspeed if trained else context.frozen_deepspeed
        options = _qlora_options(context.plan) if self.has_adapter and settings.lora.base_4bit else {}
        if trained and towers.resumes_text_only(context, name):
            options["text_only"] = True
        # A reference is held as its policy is, so that the two agree before step 1.
        options["unpack"] = not stays_quantized(settings, is_trained=head != "classifier")
        self.module = adapted.load_for_run(
            name,
            context.plan.dtype,
            head,
            settings,
            self.path.packed,
            self.has_adapter,
            sharding(config),
            context.run.checkpoint(context.job.start_step) if context.job.start_step else None,
            **options,
        )
        """What the engine is given: a PEFT model under LoRA, and otherwise `network` itself."""
        self.network = self.module.get_base_model() if self.has_adapter else self.module
        """The transformers model, with the adapter's layers inside it."""
        four_bit.keep_layout(self.network)
        if trained and not self.has_adapter:
            towers.freeze_towers(context, self.network)
        if train.compile:
            fusing.compile_parts(self.network)
        elif context.plan.device == "cuda":
            fusing.fuse_norms(self.network)
        if trained and train.gradient_checkpointing:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
        if context.plan.offload_activations:
            offloading.offload_layer_inputs(self.network)
        if context.plan.tiled_mlp:  # a reference's too, which has to round as the policy does
            self._tile_mlps()
        self.module.train(trained)
        if not trained:
            self.engine = InferenceEngine(self.module.requires_grad_(False), config)

    def _tile_mlps(self) -> None:
        mlps = tiling.tile_mlps(self.network)
        for mlp in mlps:
            # ZeRO-3 then gathers all its weights once, so the ranks need not have equally many tiles.
            set_z3_leaf_module(mlp, True)
        if not mlps:
            print(f"warning: train.tiled_mlp has no effect on {self.name}, which has no MLP that wb can tile")

    def split_micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return this rank's micro-batches, as indices into the examples of all ranks."""
        plan, path = self.context.plan, self.path
        return split_micro_batches(examples, plan, dist.get_rank(), path.packed, path.shared)

    def collate(self, examples: Sequence[Example], indices: Sequence[int]) -> MicroBatch:
        """Make the micro-batch of the examples at `indices`, and tell the supervisor of the progress."""
        self.context.progress()
        path = self.path
        batch = collate([examples[index] for index in indices], self.engine.device, path.packed, path.shared)
        if (plan := self.context.plan).device == "cpu":
            suit_micro_batch(batch.inputs["input_ids"].numel(), plan.is_frugal(self.context.settings.train))
        return batch

    def predict(
        self,
        batch: MicroBatch,
        temperature: float = 1.0,
        entropy: bool = False,
        foreseen: float | torch.Tensor | None = None,
    ) -> forward.Predictions:
        """Compute the log-probability of every token in the loss mask. See `forward.predict`."""
        chunked = self.path.chunked
        # A plain list goes through the engine, whose hooks rebuild the containers that they are given.
        outputs: list[Any] = self.engine.run(
            lambda: list(
                forward.predict(self.network, batch, temperature, entropy, chunked, foreseen=foreseen)
            )
        )
        return forward.Predictions(*outputs)

    def scores(self, batch: MicroBatch) -> torch.Tensor:
        """Compute a classifier's logits, a row for each sequence."""
        return self.engine.run(lambda: forward.scores(self.network, batch))

    def values(self, batch: MicroBatch) -> torch.Tensor:
        """Compute a critic's value before every token in the loss mask."""
        return self.engine.run(lambda: forward.values(self.network, batch))

    @cached_property
    def stop_token_ids(self) -> set[int]:
        """What ends a completion: the model's own stop tokens, those of the data, and the tokenizer's EOS."""
        context = self.context
        return set(
            stop_tokens(self.network, [*context.dataset.stop_token_ids, context.tokenizer.eos_token_id])
        )

    def _on_any_rank(self, is_true: bool) -> torch.Tensor:
        count = torch.tensor(int(is_true)).to(self.engine.device, non_blocking=True)
        dist.all_reduce(count)
        return count

    def sample(
        self, completions: Sequence[Completion], temperature: float = 1.0, batch_size: int | None = None
    ) -> None:
        """Fill in the completions, `batch_size` at a time. Call it on every rank, even on one with none."""
        engine, plan = self.engine, self.context.plan
        options: dict[str, Any] = {"cached": self.path.cached, "batch_size": batch_size}
        if not plan.gather_to_sample:
            options["run"] = engine.run
            if plan.zero_stage == 3:
                options["on_any_rank"] = self._on_any_rank
        was_training = self.module.training
        self.module.eval()  # in training mode, gradient checkpointing would turn the KV cache off
        reported = time.monotonic()
        assert isinstance(engine, Engine)
        with whole_weights(self.module, engine.optimizer) if plan.gather_to_sample else nullcontext():
            stops = self.stop_token_ids
            for _ in sample_in_passes(
                self.network, completions, stops, engine.device, temperature, **options
            ):
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    self.context.progress()
                    reported = time.monotonic()
        self.module.train(was_training)

    def save(self, folder: Path, weights: dict[str, torch.Tensor]) -> None:
        """Write the model with these unsharded weights, and with the dropout rates that it came with."""
        original = {key: rate for _, key, rate in loading.dropout_rates(loading.read_config(self.name))}
        for holder, key, rate in list(loading.dropout_rates(self.network.config)):
            vars(holder)[key] = original.get(key, rate)
        weights = _off_the_gpu(weights)
        save_model(self.module, folder, weights, self.context.tokenizer, self.context.dataset.stop_token_ids)


class Reference:
    """The policy as it was before step 1. Under LoRA it shares the policy's weights; else it is a copy."""

    def __init__(self, policy: Model) -> None:
        self.model = policy
        if not policy.has_adapter:
            self.model = Model(policy.context, policy.name, "lm", trained=False)

    @torch.no_grad()
    def log_probs(self, batch: MicroBatch, temperature: float = 1.0) -> torch.Tensor:
        """Compute the reference's log-probability of every token in the loss mask."""
        if not self.model.has_adapter:
            return self.model.predict(batch, temperature).log_probs
        with lora.as_reference(self.model.module):
            return self.model.predict(batch, temperature).log_probs
