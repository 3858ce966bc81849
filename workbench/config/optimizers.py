"""What each value of `train.optimizer` needs. The optimizers themselves are in `worker/optimizers/`."""

from dataclasses import dataclass

ADAMW_BYTES = 8
"""For each parameter: AdamW's two fp32 moments."""


@dataclass(frozen=True)
class OptimizerSpec:
    """An optimizer for the matrices of a model's layers. All other parameters always get AdamW in fp32."""

    matrix_bytes: float
    """The size of its state, for each element of a matrix."""
    highest_stage: int = 3
    """The highest ZeRO stage that it runs at."""
    can_offload: bool = False
    can_change_ranks: bool = False
    """Whether DeepSpeed can convert its sharded state for another number of ranks."""
    step_bytes: tuple[int, int] = (0, 0)
    """What a step takes besides, for each element of the largest matrix: on one rank, and on several."""

    def state_bytes(self, trained: int, in_matrices: int) -> int:
        """Return the size of the state of `trained` parameters, `in_matrices` of them in layers' matrices."""
        return round(self.matrix_bytes * in_matrices + ADAMW_BYTES * (trained - in_matrices))

    def runs_with(self, zero_stage: int, offload: str) -> bool:
        """Whether it can train with these values of `deepspeed.zero_stage` and `deepspeed.offload`."""
        return zero_stage <= self.highest_stage and (offload == "none" or self.can_offload)


OPTIMIZERS = {
    "adamw": OptimizerSpec(ADAMW_BYTES, can_offload=True, can_change_ranks=True),
    # Two moments of one byte each, with an fp32 scale for every 256.
    "adamw_8bit": OptimizerSpec(2 * (1 + 4 / 256)),
    # One fp32 momentum. On several ranks, each puts together up to two matrices of which it holds a part.
    "muon": OptimizerSpec(4, highest_stage=2, step_bytes=(12, 48)),
}
