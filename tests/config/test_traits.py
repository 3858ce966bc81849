from typing import Annotated

import pytest

from workbench.config.explain import leaf_keys
from workbench.config.schema import Data, check_token_traits, keys_with
from workbench.config.traits import (
    KEEPS_TOKENS,
    MAY_CHANGE_IN_FORK,
    MAY_CHANGE_ON_RESUME,
    PATH,
    SHAPES_TOKENS,
)

EXPECTED = {
    PATH: """
        model data.train data.eval data.chat_template deepspeed.template
        ppo.reward_model ppo.pretrain_data grpo.reward_model distill.teacher
    """,
    SHAPES_TOKENS: """
        data.block_size data.encoding data.skip_bad_rows data.chat_template data.train_on_prompt data.too_long
        data.columns data.chat_template_kwargs data.split_turns data.add_tokens data.format data.system
    """,
    MAY_CHANGE_ON_RESUME: """
        launch.nproc launch.stall_seconds launch.slurm deepspeed.template deepspeed.overrides
        data.train data.eval ppo.pretrain_data eval.metrics eval.max_new_tokens eval.patience
        train.micro_batch_size train.attention train.eval_every train.save_every train.packing train.compile
        train.deterministic eval.metric_timeout ppo.reward_timeout grpo.reward_timeout grpo.tool_timeout
        train.gradient_checkpointing train.keep_checkpoints train.stats_every train.max_skipped_steps
        train.tiled_mlp train.offload_activations deepspeed.reduce_once
        samples.prompts samples.every samples.max_new_tokens monitor.tensorboard monitor.wandb
    """,
    MAY_CHANGE_IN_FORK: """
        train.lr train.schedule train.warmup train.steps train.epochs train.dropout lora.dropout eval.best_by
    """,
}


@pytest.mark.parametrize("trait", EXPECTED)
def test_exactly_these_keys_have_the_trait(trait):
    assert keys_with(trait) == set(EXPECTED[trait].split())


def test_every_key_of_data_either_shapes_or_keeps_the_tokens():
    declared = [*keys_with(SHAPES_TOKENS), *keys_with(KEEPS_TOKENS)]
    assert sorted(declared) == sorted(key for key in leaf_keys() if key.startswith("data."))


@pytest.mark.parametrize("annotation", [bool, Annotated[bool, SHAPES_TOKENS, KEEPS_TOKENS]])
def test_a_new_key_of_data_has_to_declare_one_of_the_two(annotation):
    class Extended(Data):
        added: annotation = False

    with pytest.raises(TypeError, match=r"data\.added must declare exactly one"):
        check_token_traits(Extended)
