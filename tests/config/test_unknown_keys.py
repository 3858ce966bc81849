import re
from pathlib import Path

import pytest

from workbench.config.document import Document
from workbench.config.explain import known_keys, suggest_key
from workbench.config.foreign_keys import ADVICE, EQUIVALENTS
from workbench.config.project import Override, build
from workbench.config.schema import Settings, types_at
from workbench.errors import WorkbenchError


def fix_for(key, text=""):
    with pytest.raises(WorkbenchError, match="unknown key") as caught:
        build(Path("/"), Document(text, "wb.yaml"), [Override.parse(key, "1", "--set")])
    return caught.value.fix


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("lora.r", "lora.rank"),
        ("lora_r", "lora.rank"),
        ("lora_dropout", "lora.dropout"),
        ("lora.use_dora", "lora.dora"),
        ("lora.lora_alpha", "lora.alpha"),
        ("lora.target_modules", "lora.targets"),
        ("lora.target_module", "lora.targets"),
        ("load_in_4bit", "lora.base_4bit"),
        ("base_model", "model"),
        ("sequence_len", "data.block_size"),
        ("train.max_seq_length", "data.block_size"),
        ("data.val_set_size", "data.eval_fraction"),
        ("data.path", "data.train"),
        ("data.template", "data.chat_template"),
        ("data.dataset_text_field", "data.columns.text"),
        ("data.system_prompt", "data.system"),
        ("data.batch_size", "train.batch_size"),
        ("train.bf16", "dtype"),
        ("train.seed", "seed"),
        ("train.Learning-Rate", "train.lr"),
        ("train.learnig_rate", "train.lr"),
        ("train.warmup_ratio", "train.warmup"),
        ("train.lr_scheduler_type", "train.schedule"),
        ("train.save_steps", "train.save_every"),
        ("train.save_total_limit", "train.keep_checkpoints"),
        ("adam_beta2", "train.betas"),
        ("train.optim", "train.optimizer"),
        ("epochs", "train.epochs"),
        ("batchsize", "train.batch_size"),
        ("deepspeed.stage", "deepspeed.zero_stage"),
        ("launch.account", "launch.slurm.account"),
        ("grpo.beta", "grpo.kl_coef"),
        ("grpo.epsilon", "grpo.clip_range"),
        ("grpo.num_generations", "grpo.group_size"),
        ("ppo.vf_coef", "ppo.value_coef"),
        ("train.kl_coef", "ppo.kl_coef or grpo.kl_coef"),
    ],
)
def test_the_key_that_was_meant_is_suggested(key, meant):
    assert fix_for(key) == f"Did you mean {meant}?"


@pytest.mark.parametrize(("objective", "meant"), [("dpo", "dpo.beta"), ("GRPO", "grpo.kl_coef")])
def test_the_projects_objective_decides_between_two_meanings(objective, meant):
    assert fix_for("train.beta", f"objective: {objective}") == f"Did you mean {meant}?"


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("train.adam_epsilon", "deepspeed.overrides.optimizer.params.eps"),
        ("lora.rank_pattern", "Make the adapter with peft"),
        ("train.gradient_accumulation_steps", "Set train.batch_size"),
        ("train.per_device_train_batch_size", "Set train.micro_batch_size for each rank"),
        ("output_dir", "wb train --name"),
    ],
)
def test_a_setting_that_wb_lacks_points_to_the_way_that_works(key, advice):
    fix = fix_for(key)
    assert advice in fix
    assert "Did you mean" not in fix


@pytest.mark.parametrize(
    "key", ["dpo.alpha", "grpo.gamma", "samples.temperature", "data.prompts", "lora.lrr", "monitor.every"]
)
def test_a_look_alike_in_another_section_is_not_suggested(key):
    assert fix_for(key).startswith("The keys here are")


def test_an_item_of_a_list_is_compared_with_its_own_keys():
    assert suggest_key(("grpo", "rewards", 0, "patern")) == "Did you mean grpo.rewards.0.pattern?"


def test_every_key_that_the_tables_name_exists():
    sections = "|".join(Settings.model_fields)
    for name in [*EQUIVALENTS, *ADVICE]:
        fix = suggest_key((name,))
        assert fix == ADVICE.get(name) or fix.startswith("Did you mean"), name
        for key in re.findall(rf"\b(?:{sections})(?:\.\w+)+", fix):
            parts = tuple(key.split("."))
            assert ".".join(parts[:2]) in known_keys() and types_at(parts[:3]), (name, key)
