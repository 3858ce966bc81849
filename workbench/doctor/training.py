"""A case as `wb train` would compute it: its model in any dtype, its loss, and fp16's loss scaling."""

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
import transformers

from workbench.data.dataset import Example
from workbench.doctor.case import Case
from workbench.doctor.trial import Scaling, TrialBatch, first_line
from workbench.ds.plan import Plan, make_plan
from workbench.ds.render import render
from workbench.errors import WorkbenchError
from workbench.hardware import detect
from workbench.library_errors import is_out_of_memory
from workbench.models.config import model_config
from workbench.models.packing import why_padded
from workbench.nn import forward, loading
from workbench.nn.batches import collate
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.losses import Outputs, loss_for

T = TypeVar("T")


class Training:
    def __init__(self, case: Case, plan: Plan | None = None) -> None:
        self.case, self.settings, self.hardware = case, case.project.settings, detect()
        self.loss = loss_for(self.settings)
        self.plan = plan or make_plan(case.project, self.hardware)[0]
        self.device = torch.device("cuda" if self.hardware.gpus else "cpu")
        block_size = case.dataset.block_size if case.dataset else self.settings.data.block_size or 1024
        self.is_packed = not why_padded(
            model_config(case.project, case.model), self.settings.train, block_size
        )

    def _require_memory(self) -> None:
        """A CPU's process would be killed with no word, and after the download."""
        config = loading.read_config(self.case.model)
        if self.hardware.gpus or not loading.is_causal(config):
            return
        with torch.device("meta"):
            hollow = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        if (needed := 4 * hollow.num_parameters()) > (total := psutil.virtual_memory().total):
            message = (
                f"takes {needed / 1e9:,.1f} GB in fp32, and this machine has {total / 1e9:,.1f} GB of memory"
            )
            raise WorkbenchError(message, where=self.case.name, fix="Run the doctor on a larger machine.")

    def scaling(self, dtype: str) -> Scaling:
        project = self.case.project
        plan = replace(self.plan, dtype=dtype, zero_stage=max(self.plan.zero_stage, 1))
        try:
            config, _ = render(project, plan)
        except WorkbenchError:  # the project's own DeepSpeed settings are for another dtype
            config, _ = render(project.changed({"deepspeed.template": None, "deepspeed.overrides": {}}), plan)
        return Scaling.of(config[dtype], self.case.length)

    def with_model(self, dtype: str, use: Callable[[Any], T], name: str | None = None) -> T:
        """The model is gone when this returns, so `use` must keep none of it."""
        is_emulated = dtype not in self.hardware.native_dtypes
        try:
            with sums_in_fp32(replace(self.plan, device=self.device.type, dtype=dtype, emulated=is_emulated)):
                model = self._load(name or self.case.model, dtype)
                result, weights = use(model), [*map(weakref.ref, model.parameters())]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fix = "Lower data.block_size or train.micro_batch_size with --set, or use a larger machine."
            if self.hardware.gpus:
                fix += " With CUDA_VISIBLE_DEVICES= it runs on the CPU."
            message = f"memory ran out in {dtype} ({first_line(error)})"
            raise WorkbenchError(message, where=self.case.name, fix=fix) from None
        del model
        if any(weight() is not None for weight in weights):  # held by a cycle
            gc.collect()
        return result

    def _load(self, name: str, dtype: str) -> Any:
        """With the adapter's layers in it, if it trains one. Dropout is off until `train()`."""
        settings, has_adapter = self.settings, self.settings.lora.rank > 0
        transformers.logging.disable_progress_bar()
        try:
            if dtype == "fp32":
                self._require_memory()
            model = loading.load_for_run(
                name,
                dtype,
                settings.spec.head,
                settings,
                self.is_packed,
                has_adapter,
                device_map={"": self.device},
            )
            return (model.get_base_model() if has_adapter else model).eval()
        except Exception as error:  # Hugging Face's libraries raise many kinds
            if isinstance(error, WorkbenchError) or is_out_of_memory(error):
                raise
            fix = "Check the name and the network, or the files with `wb inspect --check`."
            raise WorkbenchError(f"cannot be loaded: {first_line(error)}", where=name, fix=fix) from None

    def outputs(self, examples: Sequence[Example], model: Any) -> Outputs:
        """Run the model on one micro-batch. Its reference is the model itself, as at the first step."""
        batch = collate(examples, self.device, self.is_packed)
        if self.settings.spec.head == "score":
            return Outputs(scores=forward.scores(model, batch)[:, 0])
        # Not in chunks, since the hooks that watch for overflow have to see the head's output.
        outputs = Outputs.of_predictions(batch, forward.predict(model, batch, chunked=False), model.training)
        return replace(outputs, reference_log_probs=outputs.log_probs.detach())

    def loss_sum(self, examples: Sequence[Example], model: Any) -> torch.Tensor:
        """Compute the objective's loss for one micro-batch, with the code that training uses."""
        return self.loss(self.outputs(examples, model)).total

    def as_pass(self, examples: Sequence[Example], step: Sequence[Example]) -> TrialBatch:
        factor = self.plan.world_size / max(self.loss.count_terms(step), 1)
        return TrialBatch(partial(self.loss_sum, examples), self.loss.count_terms(examples), factor)
