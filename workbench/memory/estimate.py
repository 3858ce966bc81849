"""Estimate one rank's peak memory in a run, term by term. docs/memory.md has the same formulas as a table.

The formulas use these symbols:

    N  ranks                w  bytes of one number in the training dtype
    P  trained parameters   T  tokens in the largest micro-batch
    L  a model's layers     S  the block size: every sequence is assumed to be this long

Weights, gradients and optimizer state follow ZeRO (Rajbhandari et al., 2020): stage 1 shards the optimizer
state over the ranks, stage 2 also the gradients, and stage 3 also the weights.

The terms are added up for a CPU, and to size micro-batches. A GPU's peak is worked out in `gpu_peak.py`.
"""

import math
from dataclasses import dataclass
from typing import Any

from workbench.config.optimizers import OPTIMIZERS
from workbench.config.schema import Settings
from workbench.ds.plan import Plan
from workbench.dtypes import DTYPES
from workbench.hardware import Hardware
from workbench.memory.gpu_peak import Moments, Rank
from workbench.memory.groups import shared_group
from workbench.memory.long_context import instead_of_mlp, is_tiled, offloaded_inputs
from workbench.memory.traffic import sent_bytes
from workbench.memory.workload import (
    CHUNK_LOGITS,
    COMPARED_CHUNK_DIVISOR,
    FP32_BYTES,
    REUSE_DISTANCE,
    STAGE_0_BUCKET_ELEMENTS,
    Network,
    Workload,
    compared_logit_bytes,
)
from workbench.objectives import TEACHER

_CPU_KERNEL_BYTES = 64 << 20
"""The parts of torch's libraries that are paged in only once training starts. peft takes as much again."""
_HEAP_HOLES_PER_ADAPTER_OUTPUT = 1.6
"""On a CPU an adapter's freed outputs leave holes that glibc does not fill. The factor is measured."""
_SAMPLING_BYTES_PER_LOGIT = 5 * FP32_BYTES
"""Sampling a token goes through about five fp32 tensors as wide as the vocabulary."""


@dataclass(frozen=True)
class Estimate:
    """The memory that one rank needs at its peak, and the disk space of a checkpoint."""

    parts: dict[str, int]
    """Bytes on the rank's GPU, or in host memory if it has none: `weights`, `gradients`, `optimizer`,
    `activations`, `logits`, `rollouts` and `buffers`."""
    offloaded_bytes: int
    """What a rank with a GPU keeps in host memory besides."""
    checkpoint_bytes: int
    """The size of one checkpoint, over all ranks."""
    model_bytes: int
    """The size of the saved policy or its adapter, which is also what keeping the best step takes."""
    micro_batch_tokens: int
    """The tokens in the largest micro-batch."""
    summed_parts: dict[str, int]
    """Each part at its own largest, as if all were there at once. On a CPU these are `parts`."""
    micro_batches: int
    """How many micro-batches a rank runs in an update."""
    sent_bytes: int
    """What a rank sends to the others in a step."""

    @property
    def device_bytes(self) -> int:
        """The sum of `parts`."""
        return sum(self.parts.values())


def estimate(
    workload: Workload, settings: Settings, plan: Plan, zero: dict[str, Any], machine: Hardware
) -> Estimate:
    """Add up one rank's peak memory. `zero` is the `zero_optimization` section of DeepSpeed's JSON."""
    terms = _Terms(workload, settings, plan, zero)
    parts = {
        "weights": terms.weights(),
        "gradients": terms.gradients(),
        "optimizer": terms.optimizer(),
        "activations": terms.activations(),
        "logits": terms.logits(),
    }
    # Sampling and training take turns, so sampling counts only as far as it exceeds a micro-batch.
    parts["rollouts"] = max(terms.rollouts() - (parts["activations"] + parts["logits"]), 0)
    offloaded = 0.0
    if plan.device == "cpu":
        parts["buffers"] = _cpu_buffers(terms)
        at_peak = parts
    else:
        parts["buffers"] = _gpu_buffers(terms, parts)
        offloaded = _offload(terms, parts) + offloaded_inputs(workload, plan, terms.micro_batch_tokens)
        moments = Moments(_rank(terms, parts, machine))
        at_peak = moments.parts(parts)
        offloaded += moments.pinned_extra()
    return Estimate(
        parts={name: round(size) for name, size in at_peak.items()},
        summed_parts={name: round(size) for name, size in parts.items()},
        offloaded_bytes=round(offloaded),
        checkpoint_bytes=terms.checkpoint(),
        model_bytes=terms.saved_model(),
        micro_batch_tokens=terms.micro_batch_tokens,
        micro_batches=terms.micro_batches,
        sent_bytes=sent_bytes(workload, settings, plan, terms.micro_batches),
    )


class _Terms:
    """The terms of the estimate. Each method returns bytes on one rank, before anything is offloaded."""

    def __init__(self, workload: Workload, settings: Settings, plan: Plan, zero: dict[str, Any]) -> None:
        self.workload = workload
        self.settings = settings
        self.plan = plan
        self.zero = zero
        self.policy = workload.policy
        self.stage = plan.zero_stage
        self.offload = settings.deepspeed.offload
        self.ranks = plan.world_size  # N
        self.dtype_bytes = DTYPES[plan.dtype].bytes  # w
        self.trained = workload.trained_parameters  # P
        self.block_size = workload.block_size  # S
        self.sequences_per_example = settings.spec.sequences_per_example(settings)
        examples_per_rank = math.ceil(settings.train.batch_size / self.ranks)
        self.step_tokens = examples_per_rank * self.sequences_per_example * self.block_size
        self.micro_batch_tokens = self._micro_batch_tokens()  # T
        sequences = self.micro_batch_tokens // self.block_size
        self.micro_batches = math.ceil(self.step_tokens / (sequences * self.block_size))
        if plan.shared_tokens and (group := shared_group(workload, settings)):
            self.step_tokens = examples_per_rank * group.tokens
            self.micro_batch_tokens = max(plan.shared_tokens, self.block_size)
            self.micro_batches = group.micro_batches(examples_per_rank, self.micro_batch_tokens)
        self.reduces_once = plan.reduce_once and self.micro_batches > 1

    def _micro_batch_tokens(self) -> int:
        # A loss over pairs needs an example's sequences in one micro-batch. Any other can take them singly.
        indivisible = self.block_size
        if self.settings.spec.loss_unit == "pair":
            indivisible *= self.sequences_per_example
        if self.plan.pass_tokens is None:  # train.micro_batch_size is a number
            return self.plan.micro_batch_size * indivisible
        return min(self.step_tokens, max(self.plan.pass_tokens, indivisible))

    def weights(self) -> float:
        """w bytes for each parameter of each model (fewer if it is quantised), divided by N at stage 3."""
        networks = self.workload.networks
        frozen = sum(network.frozen_bytes(self.dtype_bytes, self.settings) for network in networks)
        unsharded = self.trained * self.dtype_bytes + frozen
        return unsharded / self.ranks if self.stage == 3 else unsharded

    def gradients(self) -> float:
        """The fp32 sums of the gradients during a backward pass: 4 P, divided by N from stage 2 up."""
        is_fp32 = self.dtype_bytes == FP32_BYTES
        if self.stage < 2:
            # In 16 bits autograd's own gradients, w P, exist beside the sums.
            per_parameter = FP32_BYTES if is_fp32 else FP32_BYTES + self.dtype_bytes
            return self.trained * per_parameter
        if self.reduces_once:  # the shard is made once the activations are freed, which a CPU does not reuse
            return FP32_BYTES * self.trained + (self.gradient_shard() if self.plan.device == "cpu" else 0)
        # In fp32, stage 2 holds a micro-batch's gradients beside the sum of the earlier ones.
        accumulates = self.micro_batch_tokens < self.step_tokens
        copies = 2 if self.stage == 2 and is_fp32 and accumulates else 1
        return self.trained * (copies * FP32_BYTES / self.ranks)

    def optimizer(self) -> float:
        """The optimizer's state. For AdamW it is 12 P / N, or 8 P at stage 0."""
        unsharded = self._unsharded_optimizer()
        return unsharded / self.ranks if self.stage else unsharded

    def _unsharded_optimizer(self) -> int:
        in_layers = sum(network.trained_in_layers(self.settings) for network in self.workload.networks)
        state = OPTIMIZERS[self.settings.train.optimizer].state_bytes(self.trained, in_layers)
        masters = FP32_BYTES * self.trained if self.stage else 0  # ZeRO's fp32 copy of the weights
        return state + masters

    def optimizer_scratch(self) -> float:
        """What an optimizer other than AdamW takes during its step, besides its state."""
        name, shape, rank = self.settings.train.optimizer, self.policy.shape, self.policy.lora_rank
        if name == "adamw":
            return 0
        sizes = [
            rank * max(layer.inputs, layer.outputs) if rank else layer.inputs * layer.outputs
            for layer in (*shape.linears, *shape.expert_linears)
        ]
        alone, sharded = OPTIMIZERS[name].step_bytes
        scratch: float = max(sizes, default=0) * (sharded if self.ranks > 1 and self.stage else alone)
        if self.plan.device == "cpu" and self.settings.train.stats_every:
            # The statistics copy the weights to the host, since only AdamW's step can be undone.
            scratch += FP32_BYTES * self.trained / self.ranks
        return scratch

    def activations(self) -> float:
        """T (L kept + layer) for each trained model, and the copies of its adapted experts.

        `layer` is what one layer keeps of one token. `kept` is the same, or only the layer's input under
        gradient checkpointing. The one layer more is the layer that is being computed.
        """
        per_token = copies = 0.0
        for network in self.workload.networks:
            if not network.is_trained:
                continue
            layer = self._layer_bytes(network)
            layer_input = self.dtype_bytes * network.shape.hidden
            kept = layer_input if self.settings.train.gradient_checkpointing else layer
            if self.plan.offload_activations and self.plan.device == "cuda":
                kept = 0
            if is_tiled(network, self.plan):
                layer -= network.mlp_bytes(self.dtype_bytes)
                layer += instead_of_mlp(network, self.plan, self.micro_batch_tokens)
            per_token += network.shape.layers * kept + layer
            copies += self._expert_copies(network)
        return self.micro_batch_tokens * per_token + copies

    def _expert_copies(self, network: Network) -> float:
        """w bytes for each weight of the adapted experts, on every rank and at every stage.

        peft adds the adapter to fused experts before it applies them, and autograd keeps that sum: of every
        layer, or of one under gradient checkpointing. The backward pass adds one layer's gradient of it.
        """
        layers = network.shape.layers
        kept = 1 if self.settings.train.gradient_checkpointing else layers
        return self.dtype_bytes * network.counts.adapted_experts * (kept + 1) / layers

    def _layer_bytes(self, network: Network) -> float:
        size = network.layer_bytes(self.dtype_bytes, network.scores_per_head(self.block_size))
        if not network.is_packed:
            size += self.dtype_bytes * self.block_size  # the token's row of the padding mask
        if self.plan.device == "cpu":
            outputs = network.counts.adapted_outputs
            size += _HEAP_HOLES_PER_ADAPTER_OUTPUT * self.dtype_bytes * outputs / network.shape.layers
        return size

    def logits(self) -> float:
        """12 bytes for each of the policy's logits that exist at once, or more beside a teacher's."""
        if TEACHER in self.settings.roles:
            chunk = CHUNK_LOGITS[self.plan.device] // COMPARED_CHUNK_DIVISOR
            logits = min(self.micro_batch_tokens * self.policy.shape.vocabulary, chunk)
            return logits * compared_logit_bytes(self.settings, self.dtype_bytes)
        return self.policy.logit_bytes(self.micro_batch_tokens, self.plan.device)

    def rollouts(self) -> float:
        """The peak while completions are sampled, for the objective or for the scores of an evaluation."""
        scored, prompt_tokens = self.plan.eval_completions, self.workload.eval_prompt_tokens
        peak = self._sampling(
            scored, prompt_tokens, scored, prompt_tokens + self.settings.eval.max_new_tokens
        )
        if self.settings.spec.samples:  # its completions have to fit in the block
            prompts = self.plan.micro_batch_size
            completions = prompts * self.sequences_per_example
            peak = max(peak, self._sampling(prompts, self.block_size, completions, self.block_size))
        if self.plan.gather_to_sample and (self.ranks > 1 or self.offload == "all"):
            peak += self.dtype_bytes * self.policy.counts.held
        return peak

    def _sampling(self, prompts: int, prompt_tokens: int, completions: int, length: int) -> float:
        """The KV cache, the prompts' prefill, and the sampler. `length` counts a prompt and its completion.

        On a CPU it is an upper bound, since completions that are short beside their prompt share its keys.
        """
        policy, shape = self.policy, self.policy.shape
        cache = completions * policy.cache_bytes(self.dtype_bytes, length)
        scores = prompt_tokens if policy.is_eager else 0  # prompts may be padded, whatever the window
        tokens = policy.prefill_tokens(prompts, prompt_tokens, self.plan.device)
        prefill = tokens * policy.layer_bytes(self.dtype_bytes, scores)
        sampler = completions * shape.vocabulary * _SAMPLING_BYTES_PER_LOGIT
        return cache + prefill + sampler

    def gradient_shard(self) -> float:
        """This rank's part of the fp32 gradients under ZeRO: 4 P / N, or nothing at stage 0."""
        return FP32_BYTES * self.trained / self.ranks if self.stage else 0

    def optimizer_step(self) -> float:
        """What the optimizer's step adds to `gradients`: it makes a flat copy of the gradient shard."""
        if self.stage < 2 or self.reduces_once:
            return self.gradient_shard()
        # By then only the shard and its copy are left of the gradients.
        return 2 * self.gradient_shard() - self.gradients()

    def bucket(self) -> float:
        """The fp32 bucket in which gradients are reduced: 4 reduce_bucket_size."""
        if not self.stage:
            return FP32_BYTES * min(STAGE_0_BUCKET_ELEMENTS, self.trained)
        elements = float(self.zero.get("reduce_bucket_size", 0))
        if self.plan.device == "cpu":  # pages that are never written take no memory
            elements = min(elements, self.trained)
        return FP32_BYTES * elements

    def reduction(self) -> float:
        """The peak while gradients are reduced: the buckets, and the largest gradient before it is split."""
        if not self.stage:
            return self.bucket()
        buckets = 2  # the bucket, and the copy that is sent
        if self.stage < 3 and self.zero.get("overlap_comm") is True:
            buckets += 1  # the next one fills meanwhile
        return buckets * self.bucket() + FP32_BYTES * self.policy.counts.largest_gradient

    def gathered_weights(self) -> float:
        """The weights that stage 3 leaves unsharded: w (reuse distance / 2 + embedding), at most all.

        A layer stays gathered after its forward pass if the backward pass returns to it within the reuse
        distance. The way there and back is twice the parameters that come after the layer.
        """
        is_already_on_device = self.ranks == 1 and self.offload != "all"
        if self.stage < 3 or is_already_on_device:
            return 0
        distance = self.zero.get("max_reuse_distance", REUSE_DISTANCE)
        distance = float(self.zero.get("stage3_max_reuse_distance", distance))
        parameters = min(self.policy.base_parameters, distance / 2 + self.policy.shape.embedding)
        return self.dtype_bytes * parameters

    def _unsharded_ema(self) -> int:
        """The fp32 moving average of the policy's trained weights, if the run keeps one."""
        if not self.settings.of_objective(self.settings.spec.ema_setting):
            return 0
        return FP32_BYTES * self.policy.trained_parameters

    def persistent_buffers(self) -> float:
        """The buffers that are held throughout a step: gathered weights, and the moving average's shard."""
        return self.gathered_weights() + self._unsharded_ema() / self.ranks

    def checkpoint(self) -> int:
        """A checkpoint's size over all ranks: optimizer state, moving average and, below stage 3, w P."""
        size = self._unsharded_optimizer() + self._unsharded_ema()
        if self.stage < 3:  # stage 3 saves only the master copy of the weights
            size += self.trained * self.dtype_bytes
        return size

    def saved_model(self) -> int:
        """w bytes for each parameter of the policy, or of its adapter alone."""
        policy = self.policy
        return self.dtype_bytes * (policy.trained_parameters if policy.lora_rank else policy.base_parameters)


def _rank(terms: _Terms, parts: dict[str, float], machine: Hardware) -> Rank:
    return Rank(
        terms.workload,
        terms.settings,
        terms.plan,
        terms.zero,
        gpu_memory=machine.gpu_memory,
        # FlashAttention came with the same GPUs as bf16.
        has_flash="bf16" in machine.native_dtypes and terms.dtype_bytes < FP32_BYTES,
        micro_batch_tokens=terms.micro_batch_tokens,
        accumulates=terms.micro_batch_tokens < terms.step_tokens,
        weight_bytes=parts["weights"],
        optimizer_bytes=parts["optimizer"],
        average_bytes=terms.persistent_buffers() - terms.gathered_weights(),
        step_bytes=terms.optimizer_scratch(),
    )


def _cpu_buffers(terms: _Terms) -> float:
    """Return the `buffers` part on a CPU, where every short-lived buffer counts in full.

    The allocator hands nothing back to the system, and a large block seldom fits the holes that others left.
    """
    overhead: float = _CPU_KERNEL_BYTES
    if terms.policy.lora_rank:
        overhead += _CPU_KERNEL_BYTES
    if terms.offload != "none":  # there is nowhere to offload to, so an offload only adds its two copies
        overhead += 2 * terms.gradient_shard()
    persistent = terms.persistent_buffers() + overhead
    step = terms.optimizer_step() + terms.optimizer_scratch() + terms.bucket()
    return persistent + max(terms.reduction() + step, 0)


def _gpu_buffers(terms: _Terms, parts: dict[str, float]) -> float:
    """Return the `buffers` part on a GPU, where memory that has been freed is used again.

    Reducing and stepping happen at different moments, and after the logits and rollouts are freed. Only the
    larger of the two counts, and only as far as it exceeds those.
    """
    step = 0.0  # an offloaded optimizer steps on the host
    if terms.offload == "none":
        step = terms.optimizer_step() + terms.optimizer_scratch()
        step -= parts["activations"]  # those are freed too by then
    transient = max(terms.reduction(), step) - parts["logits"] - parts["rollouts"]
    return terms.persistent_buffers() + max(transient, 0)


def _offload(terms: _Terms, parts: dict[str, float]) -> float:
    """Set the offloaded `parts` to zero, and return the bytes that the rank holds in host memory instead."""
    if terms.offload == "none":
        return 0
    moved = parts["optimizer"]
    parts["optimizer"] = 0
    if terms.offload == "all":
        moved += parts["weights"]
        parts["weights"] = 0
    if terms.stage >= 2 and not terms.reduces_once:  # each bucket goes to the host as soon as it is reduced
        parts["gradients"] = 0
    return 2 * terms.gradient_shard() + moved  # the host has the gradient shard and its flat copy
