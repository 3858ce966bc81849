"""Estimate a rank's peak on a GPU, where freed memory is used again, as the fullest of a few moments.

The terms follow DeepSpeed's source, and tests/simulation holds them to simulated runs. The symbols are those
of `estimate.py`, and E is the size of the embedding, which is also that of the head.
"""

from dataclasses import dataclass
from typing import Any

from workbench.config.schema import Settings
from workbench.ds.plan import MIN_LIVE_PARAMETERS, Plan
from workbench.dtypes import DTYPES
from workbench.memory.groups import shared_group
from workbench.memory.long_context import instead_of_mlp, is_tiled
from workbench.memory.workload import (
    CHUNK_LOGITS,
    COMPARED_CHUNK_DIVISOR,
    FP32_BYTES,
    REUSE_DISTANCE,
    STAGE_0_BUCKET_ELEMENTS,
    Network,
    Workload,
    compared_logit_bytes,
    pinned_bytes,
)
from workbench.objectives import CRITIC, TEACHER

RUNTIME_BYTES = 1 << 29
"""Set aside for each rank: for its libraries in host memory, and again for its CUDA context on a GPU."""
USABLE_FRACTION = 0.9
"""The rest of the memory is assumed to be lost to fragmentation."""
_MARGIN = 1.02
"""For the small tensors that no term counts."""
_FLOAT64_BYTES = 8
_STATISTICS_BYTES_PER_ELEMENT = 24
_STATISTICS_ELEMENTS = 1 << 24
"""The parameters' statistics work through this many numbers at a time, in a few float64 copies."""
_SUB_GROUP_ELEMENTS = 1e9
"""DeepSpeed's default for `sub_group_size`: ZeRO-3 steps about this many parameters at a time."""
_NORM_ELEMENTS = 2.5e8
"""ZeRO-3 copies this much of an offloaded gradient to float64 at a time, for its norm."""
_FUSED_NORM_FAMILIES = ("llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")
"""Those whose RMSNorm `nn/fusing.py` replaces by CUDA's own."""


def usable_bytes(memory: int) -> float:
    """Return how much of a GPU's memory a run's tensors may take."""
    return USABLE_FRACTION * memory - RUNTIME_BYTES


@dataclass(frozen=True)
class Rank:
    """One rank of a run on GPUs, with the terms that are the same on any device."""

    workload: Workload
    settings: Settings
    plan: Plan
    zero: dict[str, Any]
    """The `zero_optimization` section of DeepSpeed's JSON."""
    gpu_memory: int
    has_flash: bool
    micro_batch_tokens: int
    accumulates: bool
    """Whether a step has several micro-batches, so that the gradients exist throughout the later ones."""
    weight_bytes: float
    """The weights that stay on the GPU."""
    optimizer_bytes: float
    """The optimizer's state that stays there, with ZeRO's master weights."""
    average_bytes: float
    """The moving average of the weights."""
    step_bytes: float
    """What the optimizer's own step takes besides."""


def _largest_matrix(network: Network) -> int:
    """Return the size of the largest weight inside a layer. All experts' matrices of a kind are one."""
    shape = network.shape
    linears = [linear.inputs * linear.outputs for linear in shape.linears]
    experts = [shape.experts * linear.inputs * linear.outputs for linear in shape.expert_linears]
    return max([*linears, *experts], default=0)


def _experts_of_a_layer(network: Network) -> int:
    shape = network.shape
    return shape.experts * sum(linear.inputs * linear.outputs for linear in shape.expert_linears[:2])


class Moments:
    """The bytes on the GPU at each moment of a run that may be its fullest."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.settings, self.plan, self.workload = rank.settings, rank.plan, rank.workload
        self.policy = policy = rank.workload.policy
        self.trained_networks = [network for network in rank.workload.networks if network.is_trained]
        self.stage, self.ranks = rank.plan.zero_stage, rank.plan.world_size
        self.dtype_bytes = DTYPES[rank.plan.dtype].bytes
        self.tokens = rank.micro_batch_tokens
        self.trained = rank.workload.trained_parameters
        self.shard = self.trained / self.ranks
        self.is_offloaded = rank.settings.deepspeed.offload != "none"
        self.recomputes = rank.settings.train.gradient_checkpointing
        self.gathers = self.stage == 3 and (self.ranks > 1 or rank.settings.deepspeed.offload == "all")
        # In bf16 DeepSpeed's stage 1 is another optimizer, which keeps whole fp32 gradients for good.
        self.is_bf16_optimizer = self.stage == 1 and rank.plan.dtype == "bf16" and not self.is_offloaded
        is_alone = self.ranks == 1 and self.stage in (1, 2) and not self.is_offloaded
        self.adds_directly = is_alone and not self.is_bf16_optimizer  # see worker/one_rank.py
        self.reduces_once = rank.plan.reduce_once and rank.accumulates  # see worker/local_sums.py
        self.bucket = float(rank.zero.get("reduce_bucket_size", 0))
        trains_embedding = not policy.lora_rank or policy.counts.largest_gradient >= policy.shape.embedding
        self.embedding = policy.shape.embedding if trains_embedding else 0
        """E if the embedding is trained, and else 0."""
        self.matrix = 0 if policy.lora_rank else _largest_matrix(policy)
        self.largest = max(self.embedding, self.matrix) or self.trained / policy.shape.layers
        """The size of the largest gradient."""

    def peak(self) -> float:
        """Return the bytes of the fullest moment."""
        moments = [self.sampling(), self.micro_batch(), self.optimizer_step() + self.rank.step_bytes]
        if self.reduces_once:
            moments.append(self._single_reduction())
        return max(_MARGIN * (self._held() + max(moments)), self.start())

    def parts(self, largest: dict[str, float]) -> dict[str, float]:
        """Share out the peak. Each part gets its `largest` size, as far as the earlier parts leave any.

        The parts that come and go are not all there at once, so the largest of them comes first.
        """
        sampling = self.sampling()
        sizes = largest | {
            "optimizer": self._optimizer(),
            "gradients": largest["gradients"] or self._gradient_sums(),
            "rollouts": sampling if sampling > self.micro_batch() else 0,
        }
        if not self.recomputes:  # CUDA's kernels keep less than a CPU's
            sizes["activations"] = sum(self._kept(each, each.shape.layers) for each in self.trained_networks)
        left = self.peak()
        passing = sorted(("gradients", "activations", "logits", "rollouts"), key=lambda name: -sizes[name])
        for name in ("weights", "optimizer", *passing):
            sizes[name] = min(sizes[name], left)
            left -= sizes[name]
        return sizes | {"buffers": left}

    def _optimizer(self) -> float:
        is_own_master = self.adds_directly and self.dtype_bytes == FP32_BYTES
        return self.rank.optimizer_bytes - (FP32_BYTES * self.trained if is_own_master else 0)

    def _held(self) -> float:
        """What never leaves the GPU."""
        held = self.rank.weight_bytes + self._optimizer() + self.rank.average_bytes
        if self.stage == 3:
            held += FP32_BYTES * (self.bucket + (0 if self.is_offloaded else self.shard))
        elif self.is_bf16_optimizer:
            held += FP32_BYTES * self.trained
        elif self.is_offloaded:  # a buffer through which gradients come back from the host
            held += self.dtype_bytes * self.largest
        return held

    def start(self) -> float:
        """Stages 1 and 2 copy the trained weights into one tensor, on the GPU if there is room for that."""
        networks = self.trained_networks
        frozen = sum(network.frozen_bytes(self.dtype_bytes, self.settings) for network in networks)
        size = _MARGIN * (frozen + 2 * self.dtype_bytes * self.trained)
        limit = usable_bytes(self.rank.gpu_memory)
        return min(size, limit) if self.stage in (1, 2) and size <= _MARGIN * limit else 0

    # Gradients

    def _gradient_sums(self) -> float:
        """What holds the sums of the gradients from one micro-batch to the next, beyond `_held`."""
        if self.stage == 3 or self.is_bf16_optimizer:
            return 0
        if self.stage < 2:
            return FP32_BYTES * self.trained
        if self.dtype_bytes < FP32_BYTES or self.adds_directly:
            return FP32_BYTES * self.shard  # even if the optimizer is offloaded
        if self.is_offloaded:
            return 0
        # In fp32 a rank keeps the whole of each gradient that reaches into its shard, and their sum apart.
        whole = min(max(self.shard + self.matrix, self.largest), self.trained)
        return FP32_BYTES * whole * (2 if self.rank.accumulates and not self.reduces_once else 1)

    def _gradients(self, done: float) -> float:
        """The gradients once a backward pass has reached `done` parameters, and the buckets beside them."""
        return FP32_BYTES * self.trained if self.reduces_once else self._deepspeeds_gradients(done)

    def _single_reduction(self) -> float:
        """The whole sum after the last backward pass, the shard that it goes to, and the copies between."""
        buckets = 2 if self.rank.zero.get("overlap_comm") is True else 1
        copies = FP32_BYTES * min(self.bucket, self.trained)
        if self.is_offloaded:  # a large gradient is cloned, and in fp32 its norm is taken at once
            norm = _FLOAT64_BYTES * min(self.largest, self.shard) if self.dtype_bytes == FP32_BYTES else 0
            copies = max(copies, FP32_BYTES * self.largest, norm)
        return FP32_BYTES * (self.trained + buckets * self.bucket) + self._gradient_sums() + copies

    def _deepspeeds_gradients(self, done: float) -> float:
        """What `_gradients` are in DeepSpeed's own hands."""
        if self.is_bf16_optimizer:
            return self.dtype_bytes * done
        sums = self._gradient_sums()
        if self.stage < 2 and not self.adds_directly and not self.rank.accumulates:
            sums = FP32_BYTES * done  # each is made when its turn comes
        if self.stage in (0, 3) or self.adds_directly:
            return sums
        buckets = 2 if self.rank.zero.get("overlap_comm") is True else 1
        return sums + buckets * self.bucket * (FP32_BYTES if self.stage == 1 else self.dtype_bytes)

    def _reduction(self, size: float) -> float:
        """The copies that are made of a gradient of `size` numbers, in order to add it to its sum."""
        converted = FP32_BYTES if self.dtype_bytes < FP32_BYTES else 0
        if self.adds_directly or self.reduces_once:
            return 0
        if self.stage < 2:
            return converted * size
        in_bucket = min(self.bucket, self.trained)
        if self.stage == 2:
            clone = self.dtype_bytes * size if self.is_offloaded else 0
            norm = _FLOAT64_BYTES if self.is_offloaded and not converted else 0  # in 16 bits it comes later
            alone = max(clone, (converted + norm) * min(size, self.shard))
            return max(alone, (self.dtype_bytes + converted) * in_bucket)
        part = size / self.ranks
        copies = converted * size if size > self.bucket else 0
        if self.is_offloaded:
            copies += FP32_BYTES * part + _FLOAT64_BYTES * min(part, _NORM_ELEMENTS)
        return copies

    # Activations

    def _has_fused_norms(self, network: Network) -> bool:
        return network.shape.family in _FUSED_NORM_FAMILIES

    def _layer_bytes(self, network: Network) -> float:
        """What autograd keeps of one token in one layer, where CUDA's kernels differ from a CPU's."""
        shape, dtype_bytes, block_size = network.shape, self.dtype_bytes, self.workload.block_size
        size = network.layer_bytes(dtype_bytes, network.scores_per_head(block_size))
        if self._has_fused_norms(network):  # only a norm's input is kept, and in the training dtype
            saved = FP32_BYTES - dtype_bytes if network.lora_rank else FP32_BYTES
            size -= saved * 2 * shape.hidden + FP32_BYTES * shape.extra_norm_width
        elif shape.family.startswith("gemma"):  # its norms multiply by their weight in fp32
            own = -dtype_bytes if network.lora_rank else FP32_BYTES - dtype_bytes
            size += own * shape.extra_norm_width + max(own, 0) * 2 * shape.hidden
        if not network.is_packed:
            size += dtype_bytes * block_size  # the token's row of the padding mask
        elif network.is_eager:
            size += dtype_bytes * shape.query_width  # the sequences' outputs, joined
        else:  # shared keys and values are repeated for every query head
            joined = -1 if self.rank.has_flash else 0
            size += dtype_bytes * (2 * (shape.query_width - shape.key_width) + joined * shape.query_width)
        if network.lora_rank and shape.experts and not network.counts.adapted_experts:
            # Frozen experts need no gradient of their weights, and so keep neither matrix's input.
            routed_width = (
                shape.experts_per_token * shape.expert_linears[-1].inputs if shape.expert_linears else 0
            )
            size -= dtype_bytes * (routed_width + shape.experts_per_token * shape.hidden)
        adapters = 8 * network.lora_rank
        return size + dtype_bytes * (shape.experts_per_token * shape.hidden + adapters)

    def _expert_copies(self, network: Network) -> float:
        """The copy of one layer's experts that autograd keeps: with their adapter added, or as gathered."""
        gathered = _experts_of_a_layer(network) if self.gathers and not self.recomputes else 0
        return self.dtype_bytes * max(network.counts.adapted_experts / network.shape.layers, gathered)

    def _whole_layer(self, network: Network) -> float:
        return self.tokens * self._layer_bytes(network) + self._expert_copies(network)

    def _kept(self, network: Network, layers: int) -> float:
        """What this many layers keep until their backward pass."""
        if not self.recomputes:
            return layers * self._whole_layer(network)
        if self.plan.offload_activations:  # the first layer's input stays, since it is the embeddings
            layers = min(layers, 1)
        return layers * self.tokens * self.dtype_bytes * network.shape.hidden

    def _layer_pass(self, network: Network) -> float:
        """One layer in its backward pass: its activations, and the largest of their gradients."""
        shape, dtype_bytes = network.shape, self.dtype_bytes
        mlp = 2 * dtype_bytes * (shape.mlp_width + shape.experts_per_token * shape.hidden)
        norm = 0 if self._has_fused_norms(network) else 5 * FP32_BYTES * shape.hidden
        scores = 0.0
        if network.is_eager:  # two fp32 gradients of the scores; packed sequences take turns
            share = self.workload.block_size / self.tokens if network.is_packed else 1
            scores = 2 * FP32_BYTES * shape.heads * self.workload.block_size * share - 2 * mlp
        per_token = max(mlp, norm, scores) + 2 * dtype_bytes * shape.hidden
        if is_tiled(network, self.plan):
            # By attention's turn the second norm's tensors are freed, so one state fewer is added.
            tiled = instead_of_mlp(network, self.plan, self.tokens) - dtype_bytes * shape.hidden
            largest = max(tiled, norm, scores + 2 * mlp if network.is_eager else 0)
            per_token = largest + 2 * dtype_bytes * shape.hidden - network.mlp_bytes(dtype_bytes)
        unpacked = dtype_bytes * _largest_matrix(network) if network.quantized_bytes(self.settings) else 0
        # Adapted experts get a whole gradient too. That of gate and up comes once down's copy is freed.
        adapted = dtype_bytes * network.counts.adapted_experts / shape.layers / 3
        return self._whole_layer(network) + self.tokens * per_token + unpacked + adapted

    def _gathered_at_head(self) -> float:
        """The weights that stage 3 keeps gathered from the end of a forward pass to the backward pass.

        A weight stays if the backward pass returns to it within the reuse distance. The way there and back is
        twice the parameters that come after it, among which DeepSpeed counts no experts.
        """
        if not self.gathers:
            return 0
        zero = self.rank.zero
        reach = (
            float(zero.get("stage3_max_reuse_distance", zero.get("max_reuse_distance", REUSE_DISTANCE))) / 2
        )
        parameters = 0.0
        for network in self.trained_networks:
            shape, block = network.shape, _experts_of_a_layer(network)
            dense = network.counts.held - block * len(shape.expert_linears) / 2
            after_embedding = dense if shape.tied else dense - shape.embedding
            if after_embedding <= reach:
                parameters += dense
            else:
                parameters += max(shape.embedding, reach) + self.bucket
            parameters += block
        return self.dtype_bytes * parameters

    def _prefetched(self, largest: float, in_whole_layers: bool = False) -> float:
        """What stage 3 holds if it prefetches up to its limit, which one weight of `largest` size passes."""
        zero = self.rank.zero
        limit = float(zero.get("stage3_max_live_parameters", zero.get("max_live_parameters", 0)))
        if not self.gathers or limit <= MIN_LIVE_PARAMETERS:  # the other terms cover as few as that
            return 0
        if in_whole_layers:
            limit -= limit % self.policy.shape.layer_parameters
        everything = sum(network.counts.held for network in self.trained_networks)
        return self.dtype_bytes * (min(limit + largest, everything) + self.bucket)

    def _gathered_in_layer(self, network: Network) -> float:
        """One layer, what is being prefetched, and the embedding if the head shares it."""
        shape = network.shape
        tied = shape.embedding if shape.tied else 0
        return self.dtype_bytes * (shape.layer_parameters + tied + self.bucket) if self.gathers else 0

    def _layer_moment(self, network: Network) -> float:
        """A layer's backward pass, with its weights' gradient and the copies that reduce it."""
        matrix = 0 if network.lora_rank else _largest_matrix(network)
        block = self.dtype_bytes * _experts_of_a_layer(network) if self.stage == 3 else 0
        if not block:
            return self._layer_pass(network) + self.dtype_bytes * matrix + self._reduction(matrix)
        # Stage 3 gathers a layer's experts as one and copies them apart. It reduces them once all are done.
        gradient = block if matrix else 0
        gathering = self._whole_layer(network) + (block if self.gathers else 0)
        mlp = 4 * self.dtype_bytes * network.shape.mlp_width * self.tokens
        reducing = self._whole_layer(network) - mlp + gradient + self._reduction(matrix)
        return max(gathering, self._layer_pass(network) + gradient, reducing)

    def _head(self) -> float:
        """The logits of one chunk, with the head's gradient from the others, or else two such gradients."""
        policy, sampling = self.policy, self.settings.sampling
        if policy.head != "lm":
            return 0
        tokens: float = self.tokens
        per_logit = 3 * FP32_BYTES  # the log-probabilities, their gradient, and the gradient of the logits
        chunk, teachers_head = CHUNK_LOGITS["cuda"], 0
        if sampling:  # the loss is on the completions alone
            group = shared_group(self.workload, self.settings) if self.plan.shared_tokens else None
            sequence = group.tokens / group.completions if group else self.workload.block_size
            tokens *= min(sampling.max_new_tokens / sequence, 1)
            if CRITIC not in self.settings.roles:  # the entropy is taken in the same pass
                per_logit = 4 * FP32_BYTES + self.dtype_bytes
        if TEACHER in self.settings.roles:
            per_logit = compared_logit_bytes(self.settings, self.dtype_bytes)
            chunk //= COMPARED_CHUNK_DIVISOR
            if self.gathers:
                teachers_head = self.dtype_bytes * self.workload.networks[-1].shape.embedding
        if policy.shape.caps_scores:  # such a model caps its logits too
            per_logit += self.dtype_bytes
        logits = min(tokens * policy.shape.vocabulary, chunk)
        earlier = self.dtype_bytes * self.embedding if logits < tokens * policy.shape.vocabulary else 0
        return teachers_head + earlier + max(per_logit * logits, self.dtype_bytes * (self.embedding + logits))

    def micro_batch(self) -> float:
        """The fullest moment of a forward and backward pass."""
        policy, dtype_bytes = self.policy, self.dtype_bytes
        shape = policy.shape
        kept = sum(self._kept(network, network.shape.layers) for network in self.trained_networks)
        states = self.tokens * dtype_bytes * shape.hidden
        gathered = max(self._gathered_at_head(), self._prefetched(_largest_matrix(policy)))
        earlier_sums = self._gradients(0) if self.rank.accumulates else 0
        final_states = (3 if self._has_fused_norms(policy) else 6) * states
        moments = [earlier_sums + kept + final_states + gathered + self._head()]

        # A weight that is gathered together with an adapter's is then copied apart from it.
        copied = _largest_matrix(policy) if policy.lora_rank else 0
        if with_head := self._prefetched(
            shape.embedding + copied
        ):  # during the last layers of the forward pass
            moments.append(kept + with_head + (self._whole_layer(policy) if self.recomputes else 0))

        head = self.embedding if policy.head == "lm" else 0
        waiting = dtype_bytes * head if shape.tied else 0  # until the embedding's gradient is added to it
        reduced = 0 if shape.tied else head
        if reduced:
            reducing = dtype_bytes * head + self._reduction(head)
            # The head's weights are let go by then, and nothing is prefetched in their place yet.
            left = max(self._gathered_at_head(), gathered - dtype_bytes * head)
            moments.append(self._gradients(0) + kept + final_states + left + reducing)

        if self.gathers and not shape.tied and policy.head == "lm":
            gathered -= dtype_bytes * shape.embedding  # the head is done with
        for network in self.trained_networks:
            in_layer = max(self._gathered_in_layer(network), self._prefetched(_largest_matrix(network)))
            last = self._gradients(reduced) + kept - self._kept(network, 1) + max(in_layer, gathered)
            # The embedding is prefetched once the layers that are left come under the limit.
            with_embedding = self._prefetched(network.shape.embedding, in_whole_layers=True)
            first = self._gradients(self.trained - self.embedding) + max(in_layer, with_embedding)
            moments.append(self._layer_moment(network) + waiting + max(last, first))

        own = dtype_bytes * self.embedding
        done = self.trained - self.embedding
        embedding = own + max(waiting, self._reduction(self.embedding)) + 2 * states
        moments.append(self._gradients(done) + embedding + (own if self.gathers else 0))
        return max(moments)

    def optimizer_step(self) -> float:
        """The fullest moment from the end of the last backward pass to the end of the step's statistics."""
        statistics = _STATISTICS_BYTES_PER_ELEMENT * min(_STATISTICS_ELEMENTS, self._largest_weight())
        if self.stage == 3:
            if self.is_offloaded:  # the new weights come back in fp32, a sub-group at a time
                stays = self.settings.deepspeed.offload == "all"
                return max(0 if stays else FP32_BYTES * min(self.shard, self._sub_group()), statistics)
            # The search for infinities copies the gradients, and makes a flag for each.
            return max((FP32_BYTES + 1) * self.shard, FP32_BYTES * self.shard + statistics)
        gradients = self._deepspeeds_gradients(self.trained)
        if self.stage == 0:
            bucket = FP32_BYTES * min(STAGE_0_BUCKET_ELEMENTS, self.trained)
            return gradients + max(_FLOAT64_BYTES * self.largest, bucket)
        if self.is_offloaded:  # each gradient is cloned to be reduced, and its norm is taken in float64
            clone, norm = FP32_BYTES * self.largest, _FLOAT64_BYTES * min(self.largest, self.shard)
            if self.dtype_bytes == FP32_BYTES:
                return gradients + max(clone + norm, statistics)
            reducing = gradients + max(FP32_BYTES * self.shard, clone) if self.stage == 1 else 0
            return max(reducing, FP32_BYTES * (self.shard + self.bucket) + norm, statistics)
        is_flat = self.is_bf16_optimizer or self.adds_directly
        is_flat |= self.stage == 2 and self.dtype_bytes < FP32_BYTES
        return gradients + statistics + (0 if is_flat else FP32_BYTES * self.shard)

    def _largest_weight(self) -> float:
        shape = self.policy.shape
        return max(shape.embedding, _largest_matrix(self.policy)) / self.ranks

    def _sub_group(self) -> float:
        return float(self.rank.zero.get("sub_group_size", _SUB_GROUP_ELEMENTS)) + self.largest / self.ranks

    # Sampling

    def sampling(self) -> float:
        """The fullest moment while completions are sampled, for the objective or for an evaluation."""
        scored, prompt_tokens = self.plan.eval_completions, self.workload.eval_prompt_tokens
        peak = self._sampling(scored, scored, prompt_tokens + self.settings.eval.max_new_tokens)
        if self.settings.spec.samples:
            prompts = self.plan.micro_batch_size
            completions = prompts * self.settings.spec.sequences_per_example(self.settings)
            peak = max(peak, self._sampling(prompts, completions, self.workload.block_size))
        if self.gathers and self.plan.gather_to_sample:
            whole = self.dtype_bytes * self.policy.counts.held
            is_on_host = self.settings.deepspeed.offload == "all"  # then the shards come over first
            return whole + max(peak, whole / self.ranks if is_on_host and self.ranks > 1 else 0)
        if self.gathers:
            largest = max(self.policy.shape.embedding, 2 * _experts_of_a_layer(self.policy))
            peak += self._gathered_at_head() + self.dtype_bytes * largest
        return peak

    def _sampling(self, prompts: int, completions: int, length: int) -> float:
        """The whole KV cache, and the largest of what exists beside it for a moment."""
        policy, shape, dtype_bytes = self.policy, self.policy.shape, self.dtype_bytes
        mlp_tensors = 4 if policy.lora_rank else 3
        layer = dtype_bytes * (
            mlp_tensors * shape.mlp_width + (4 + 3 * shape.experts_per_token) * shape.hidden
        )
        tokens = policy.prefill_tokens(prompts, length, "cuda")
        at_once = min(tokens, length) if policy.has_own_cache else tokens  # the queries of one attention
        prefill = tokens * layer + at_once * length  # with a mask
        repeated = 0
        if policy.is_eager:  # which stores scores, and copies a layer's cache for every query head
            prefill += at_once * shape.heads * length * (dtype_bytes + 2 * FP32_BYTES)
            repeated = completions * length * 2 * shape.query_width * dtype_bytes
        sampler = completions * shape.vocabulary * (dtype_bytes + FP32_BYTES + 2 * _FLOAT64_BYTES)
        return completions * policy.cache_bytes(dtype_bytes, length) + max(prefill, repeated, sampler)

    # The host

    def pinned_extra(self) -> float:
        """What an offload takes in host memory beyond the state itself, and two fp32 copies of the gradients.

        Those are buffers, and what torch adds by rounding each pinned tensor up to a power of two.
        """
        if not self.is_offloaded:
            return 0
        is_pinned = self.rank.zero.get("offload_optimizer", {}).get("pin_memory")
        size = pinned_bytes if is_pinned else round
        fp32_shard, shard = FP32_BYTES * self.shard, self.dtype_bytes * self.shard
        rounding = size(fp32_shard) - fp32_shard
        if self.stage < 3:
            # The master weights and the gradients are pinned, and so is a copy of the weights on their way.
            sums_here = self.dtype_bytes == FP32_BYTES and self.rank.accumulates and not self.reduces_once
            sums = size(shard) if sums_here else 0
            return 2 * rounding + size(shard) + sums + size(self.dtype_bytes * self.largest) - fp32_shard
        groups, rest = divmod(self.shard, float(self.rank.zero.get("sub_group_size", _SUB_GROUP_ELEMENTS)))
        in_groups = groups * size(FP32_BYTES * self._sub_group()) + size(FP32_BYTES * rest)
        extra = rounding + in_groups - fp32_shard + (FP32_BYTES + 1) * self.shard  # the search for infinities
        if self.settings.deepspeed.offload == "all":  # each weight is pinned, and the trained ones once more
            weights = sum(network.counts.held for network in self.workload.networks) / self.ranks
            extra += size(shard) + (self.dtype_bytes * weights / 2 if is_pinned else 0)
        return extra
