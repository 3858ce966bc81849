"""Loading a Hugging Face causal model for training, and saving the result."""

import copy
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations import HfDeepSpeedConfig

from workbench.config.schema import Train
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.files import atomic, sync
from workbench.worker.allocator import releasing_freed_memory


def _dropout_rates(config: Any) -> Iterator[tuple[Any, str, float]]:
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _dropout_rates(value)
        elif re.search("dropout|pdrop", name) and type(value) in (int, float):
            yield config, name, value


def _refuse_unless_causal(config: Any, name: str) -> None:
    # transformers loads BERT and its kin as "causal" models, in which every token sees the answer.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
        config, "is_decoder", 0
    )
    if (
        sees_ahead
        or config.is_encoder_decoder
        or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    ):
        raise WorkbenchError(
            f"{config.model_type} is not a causal language model",
            where=name,
            fix="Set `model` to a decoder-only one, such as a Llama, Qwen or GPT-2.",
        )


class Pretrained:
    @releasing_freed_memory()
    def __init__(self, name: str, dtype: str, train: Train, deepspeed_config: dict[str, Any]) -> None:
        # While this object lives, from_pretrained shards each layer as it is made under ZeRO-3.
        self._sharding = HfDeepSpeedConfig(copy.deepcopy(deepspeed_config))
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        _refuse_unless_causal(config, name)
        self._own_dropout = {key: rate for _, key, rate in _dropout_rates(config)}
        if train.dropout is not None:
            for holder, key, _ in list(_dropout_rates(config)):
                vars(holder)[key] = train.dropout  # setattr would refuse a float where the default is 0
        self.module, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=getattr(torch, DTYPES[dtype].torch_name),
            attn_implementation=None if train.attention == "auto" else train.attention,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(loading["missing_keys"]):
            raise WorkbenchError(
                f"{len(missing)} of its weights are missing and would start at random, such as {missing[0]}",
                where=name,
                fix="Use a whole checkpoint of a causal language model.",
            )
        if loading["error_msgs"]:
            raise WorkbenchError(
                loading["error_msgs"][0], where=name, fix="Its weights and config.json disagree."
            )
        self.module.train()

    def save(self, folder: Path, weights: Any, tokenizer: Any, stop_token_ids: list[int]) -> None:
        for holder, key, rate in list(_dropout_rates(self.module.config)):
            vars(holder)[key] = self._own_dropout.get(key, rate)
        generation = self.module.generation_config
        known = generation.eos_token_id
        stops = list(dict.fromkeys([*(known if isinstance(known, list) else [known]), *stop_token_ids]))
        stops = [token for token in stops if token is not None]
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
        try:
            generation.validate(strict=True)
        except ValueError:
            # Published models carry flags that transformers loads but refuses to save; they have no effect.
            self.module.generation_config = transformers.GenerationConfig(
                **{
                    f"{name}_token_id": getattr(generation, f"{name}_token_id")
                    for name in ("bos", "eos", "pad")
                }
            )
        with atomic(folder) as temporary:
            self.module.save_pretrained(temporary, state_dict=weights)
            tokenizer.save_pretrained(temporary)
            for weights_file in temporary.glob(
                "*.safetensors"
            ):  # which are made readable to their owner alone
                shutil.copymode(temporary / "config.json", weights_file)
            sync(*temporary.rglob("*"), temporary)
