"""What other trainers call their settings, so that an unknown key in wb.yaml gets the right advice.

The names are those of transformers' TrainingArguments, PEFT, TRL and axolotl. `explain.suggest_key` looks up
`SECTION_NAME` first and then `NAME`, so `lora_r` also stands for `r` in the `lora` section.
"""

ANY_OBJECTIVE = "*"
"""Stands in a key for the section of each objective that has a setting of that name."""

# For each key of wb.yaml, the other names of the same setting.
_OTHER_NAMES = {
    "objective": "rl",
    "model": "model_name_or_path base_model base_model_name_or_path model_name",
    "dtype": "bf16 fp16 bfloat16 float16 torch_dtype mixed_precision precision",
    "seed": "data_seed",
    "data.train": "datasets dataset dataset_name train_dataset train_file data_files data_path data_file",
    "data.eval": "eval_data test_datasets eval_dataset eval_file validation_file data_validation data_test",
    "data.eval_fraction": "eval_fraction val_set_size test_size validation_split_percentage",
    "data.columns.text": "dataset_text_field text_column data_text",
    "data.columns.messages": "field_messages data_messages",
    "data.columns.prompt": "field_instruction data_prompt",
    "data.columns.response": "field_output data_response data_completion",
    "data.columns.system": "field_system",
    "data.system": "system system_prompt system_message default_system_message",
    "data.format": "formatting_func prompt_template prompt_format no_input_format",
    "data.chat_template": "chat_template_path chat_template_jinja",
    "data.train_on_prompt": "train_on_inputs",
    "data.too_long": "excess_length_strategy truncation_mode",
    "data.block_size": "max_length max_seq_length max_seq_len sequence_len seq_length model_max_length",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_steps num_steps",
    "train.batch_size": "train_batch_size global_batch_size total_batch_size",
    "train.micro_batch_size": "train_micro_batch_size_per_gpu",
    "train.lr": "learning_rate",
    "train.schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.optimizer": "optim optimizer optim_args",
    "train.betas": "betas adam_betas adam_beta1 adam_beta2 beta1 beta2",
    "train.max_grad_norm": "gradient_clipping grad_clip",
    "train.dropout": "disable_dropout",
    "train.attention": "attn_implementation sdp_attention",
    "train.packing": "sample_packing padding_free",
    "train.compile": "torch_compile",
    "train.gradient_checkpointing": "activation_checkpointing",
    "train.eval_every": "eval_every eval_steps eval_strategy evaluation_strategy evals_per_epoch",
    "train.save_every": "save_steps save_strategy saves_per_epoch",
    "train.keep_checkpoints": "save_total_limit",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.targets": "target_modules lora_target_modules lora_target_linear",
    "lora.dropout": "lora_dropout",
    "lora.dora": "use_dora peft_use_dora",
    "lora.rslora": "use_rslora peft_use_rslora",
    "lora.modules_to_save": "modules_to_save lora_modules_to_save",
    "lora.base_4bit": "load_in_4bit qlora lora_qlora",
    "eval.metrics": "compute_metrics eval_causal_lm_metrics eval_metric eval_scorers",
    "eval.max_new_tokens": "generation_max_length eval_max_new_tokens",
    "eval.best_by": "metric_for_best_model",
    "eval.patience": "early_stopping_patience early_stopping",
    "monitor.tensorboard": "use_tensorboard report_to",
    "monitor.wandb": "wandb_project use_wandb report_to",
    "deepspeed.zero_stage": "deepspeed_stage deepspeed_zero zero",
    "deepspeed.offload": "offload_optimizer offload_param cpu_offload",
    "deepspeed.template": "deepspeed_config deepspeed_config_file",
    "launch.nproc": "nproc_per_node num_processes num_gpus launch_gpus",
    "launch.slurm.account": "launch_account",
    "launch.slurm.partition": "launch_partition",
    "launch.slurm.time": "launch_time",
    # TRL's `beta` is the KL coefficient in its trainers that sample.
    "*.kl_coef": "beta init_kl_coef kl_coeff",
    "*.beta": "rl_beta",
    "*.reward_model": "reward_model_path reward_model_name_or_path",
    "*.teacher": "teacher_model teacher_model_name_or_path",
    "*.rewards": "reward_funcs reward_weights",
    "*.max_new_tokens": "max_completion_length response_length",
    "*.clip_range": "epsilon cliprange",
    "*.epochs": "num_iterations",
    "*.group_size": "num_generations",
    "*.value_clip": "cliprange_value",
    "*.value_coef": "vf_coef",
    "*.lam": "gae_lambda",
}

# For each piece of advice, the names that it is for. wb has no key that means the same as these.
_NO_EQUIVALENT = {
    "wb has no key for Adam's epsilon. Set deepspeed.overrides.optimizer.params.eps.": (
        "eps adam_eps adam_epsilon train_epsilon"
    ),
    "DeepSpeed's own keys go under deepspeed.overrides.": "zero_optimization",
    "Set train.batch_size, which counts a step's examples over all ranks. wb works out the accumulation.": (
        "gradient_accumulation_steps"
    ),
    "Set train.micro_batch_size for each rank, and train.batch_size for a whole step over all ranks.": (
        "per_device_train_batch_size per_device_batch_size"
    ),
    "wb has no separate batch size for evaluation. train.micro_batch_size applies to it too.": (
        "per_device_eval_batch_size eval_batch_size"
    ),
    "The loss mask covers only the assistant's turns unless data.train_on_prompt is true.": (
        "completion_only_loss assistant_only_loss roles_to_train"
    ),
    "wb has no separate limit for prompts. data.block_size limits a whole example.": "max_prompt_length",
    "wb has no key for a final learning rate. train.schedule decays to zero, unless it is constant.": (
        "min_lr min_lr_ratio cosine_min_lr_ratio lr_scheduler_kwargs"
    ),
    "Write a Hugging Face data set as OWNER/NAME[:CONFIG][@SPLIT] in data.train or data.eval.": (
        "split dataset_config dataset_config_name dataset_train_split dataset_test_split"
    ),
    "A lora.rank above 0 turns LoRA on, and lora.base_4bit makes it QLoRA.": (
        "adapter use_peft use_lora peft_config lora_enabled"
    ),
    "wb has no such key. Make the adapter with peft and name it as `model`, or remove the key.": (
        "lora_bias init_lora_weights rank_pattern alpha_pattern layers_to_transform exclude_modules"
    ),
    "wb has no such key: `objective` decides the task. Remove it.": "task_type lora_task_type",
    "wb has no such key. Its only quantization is lora.base_4bit (QLoRA), which uses NF4.": (
        "load_in_8bit quantization_config bnb_4bit_quant_type bnb_4bit_compute_dtype"
    ),
    "wb has no such key. train.attention chooses between sdpa and eager.": "flash_attention flash_attn",
    "wb has no such key. It shards with ZeRO: see deepspeed.zero_stage.": "fsdp fsdp_config",
    "wb has no such key: it never runs a model's own code. Remove it.": "trust_remote_code",
    "wb has no such key: it always keeps the best step's weights, which `--step best` opens. Remove it.": (
        "load_best_model_at_end greater_is_better"
    ),
    "wb has no such key: it records every step. Remove it.": "logging_steps logging_strategy log_every",
    "wb has no such key. `wb train --name NAME` writes to runs/NAME.": "output_dir run_name logging_dir",
    "wb has no such key. `wb train --resume NAME` resumes a run.": (
        "resume resume_from_checkpoint auto_resume_from_checkpoints"
    ),
    "wb has no such key. Give `wb train --nnodes N`.": "nnodes num_nodes num_machines launch_nodes",
    "wb has no such key: it uploads nothing. `wb export` writes a Hugging Face folder.": (
        "push_to_hub hub_model_id"
    ),
    "wb has no such key: its next-token loss has no label smoothing. Remove it.": "label_smoothing_factor",
}


def _by_other_name(table: dict[str, str]) -> dict[str, list[str]]:
    inverted: dict[str, list[str]] = {}
    for entry, names in table.items():
        for name in names.split():
            inverted.setdefault(name, []).append(entry)
    return inverted


EQUIVALENTS = _by_other_name(_OTHER_NAMES)
"""For another trainer's name, the dotted keys of wb.yaml that can mean the same."""
ADVICE = {name: advice for name, [advice] in _by_other_name(_NO_EQUIVALENT).items()}
"""For another trainer's name that wb has no key for, what to do instead."""
