"""What can be learnt, one file each. The loop knows them only as `base.Objective`."""

from workbench.worker.objectives.base import Objective
from workbench.worker.objectives.dpo import Dpo
from workbench.worker.objectives.grpo import Grpo
from workbench.worker.objectives.next_token import NextToken
from workbench.worker.objectives.ppo import Ppo
from workbench.worker.objectives.reward import RewardTraining

OBJECTIVES: dict[str, type[Objective]] = {
    "pretrain": NextToken,
    "sft": NextToken,
    "reward": RewardTraining,
    "dpo": Dpo,
    "ppo": Ppo,
    "grpo": Grpo,
}
