"""Loads a case's model and computes its loss as `wb train` would, but on one device and without DeepSpeed.

The loss is the class that the objective's row in `workbench.objectives` names. Two things are stood in for:

- An objective with rewards has a loss that needs rewards and advantages, which the doctor does not compute.
  Its row names a stand-in loss, and that is the one used here, on completions that the model has sampled.
- The policy stands in for its reference model, as is exact at the first step.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import transformers

from workbench.data.dataset import Example
from workbench.data.stats import lengths
from workbench.data.teacher import check_teacher
from workbench.doctor import memory
from workbench.doctor.case import Case
from workbench.doctor.trial import LossScaleRange, TrialBatch
from workbench.ds.plan import Plan, make_plan
from workbench.ds.render import render
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import detect
from workbench.library_errors import first_line, is_out_of_memory
from workbench.memory.workload import CHUNK_LOGITS
from workbench.models.config import model_config
from workbench.models.locate import locate_model
from workbench.models.packing import why_padded
from workbench.nn import adapted, distillation, forward, four_bit, tokens
from workbench.nn.batches import collate
from workbench.nn.emulation import sums_in_fp32
from workbench.nn.losses import Outputs, loss_for
from workbench.nn.self_check import check_model, fastest_path
from workbench.objectives import TEACHER
from workbench.runs.self_check import FastPath

T = TypeVar("T")

DEFAULT_BLOCK_SIZE = 1024
"""The most tokens that an example is assumed to have, where no dataset says."""


class TrainingSetup:
    """How a case would be trained: its plan, its loss, and its model in any dtype."""

    def __init__(self, case: Case, plan: Plan | None = None, path: FastPath | None = None) -> None:
        """`plan` and `path` are those that a run recorded. Without them, they are chosen for this machine."""
        self.case = case
        self.settings = case.project.settings
        self.hardware = detect()
        self.hardware.require_usable()
        self.loss = loss_for(self.settings)
        self.device = torch.device("cuda" if self.hardware.gpus else "cpu")
        if case.dataset:
            block_size = case.dataset.block_size
            longest = int(lengths(case.dataset).max(initial=2))
        else:
            longest = block_size = self.settings.data.block_size or DEFAULT_BLOCK_SIZE
        if plan is None:
            plan = make_plan(case.project, self.hardware)[0]
            plan = memory.fitted_plan(case, plan, self.hardware, min(longest, block_size))
        self.plan = plan
        config = model_config(case.project, case.model)
        self.path = path or fastest_path(
            self.settings, not why_padded(config, self.settings.train, block_size)
        )
        """The shortcuts that training takes. Unless it was given, the first load of the model settles it."""
        self.findings: list[Finding] = []
        """What the self-check found."""
        self._is_checked = path is not None
        self._block_size = block_size
        self._teacher_name = self._locate_teacher()
        self._teacher: Any = None
        """It is loaded beside the model, in the same dtype."""

    def _locate_teacher(self) -> str | None:
        project, spec = self.case.project, self.settings.spec
        if TEACHER not in spec.roles:
            return None
        key = spec.key(str(TEACHER.setting))
        if not project.value(key):
            raise WorkbenchError("there is no teacher", where=project.where(key), fix="Name one.")
        teacher = locate_model(project, key)
        check_teacher(project, key, teacher, self.case.model)
        return teacher

    def loss_scale_range(self, dtype: str) -> LossScaleRange:
        """Return the loss scales that the run could reach if it were trained in `dtype`."""
        project = self.case.project
        plan = replace(self.plan, dtype=dtype, zero_stage=max(self.plan.zero_stage, 1))
        try:
            config, _ = render(project, plan)
        except WorkbenchError:  # the project's own DeepSpeed settings are for another dtype
            config, _ = render(project.changed({"deepspeed.template": None, "deepspeed.overrides": {}}), plan)
        return LossScaleRange.of(config[dtype], self.case.step_count)

    def with_model(self, dtype: str, use: Callable[[Any], T], name: str | None = None) -> T:
        """Load the case's model, or the model `name`, and return `use(model)`.

        The model is freed before this returns, so `use` must keep no reference to it.
        """
        is_emulated = dtype not in self.hardware.native_dtypes
        try:
            with sums_in_fp32(replace(self.plan, device=self.device.type, dtype=dtype, emulated=is_emulated)):
                model = self._load(name or self.case.model, dtype)
                if self._teacher_name:
                    self._teacher = self._load(self._teacher_name, dtype, is_teacher=True).requires_grad_(
                        False
                    )
                if not self._is_checked:
                    self._check(model)
                result = use(model)
                weights = [weakref.ref(weight) for weight in model.parameters()]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            fix = "Lower data.block_size or train.micro_batch_size with --set, or use a larger machine."
            if self.hardware.gpus:
                fix += " With CUDA_VISIBLE_DEVICES= it runs on the CPU."
            message = f"memory ran out in {dtype} ({first_line(error)})"
            if dtype == "fp32" and self.plan.dtype != "fp32":
                message += f". The doctor compares with fp32, and training in {self.plan.dtype} needs less"
            raise WorkbenchError(message, where=self.case.name, fix=fix) from None
        del model
        self._teacher = None
        # A collection is slow, so run one only if a reference cycle is keeping weights alive.
        if any(weight() is not None for weight in weights):
            gc.collect()
        return result

    def _check(self, model: Any) -> None:
        """Run the self-check. Where a run would stop, the examination goes on without any shortcut."""
        self._is_checked = True
        name = self.case.name
        try:
            checked = check_model(
                model, name, self.path, self._block_size, samples=self.settings.spec.samples
            )
        except WorkbenchError as error:
            self.path = FastPath(packed=False, chunked=False, cached=False)
            self.findings += error.findings
            return
        self.path = checked.path
        if checked.differences:  # or else the outputs are not finite, which the examination itself reports
            self.findings += [Finding("warning", name, f"self-check: {text}") for text in checked.warnings]

    def _load(self, name: str, dtype: str, is_teacher: bool = False) -> Any:
        """Load a transformers model in evaluation mode, with LoRA's layers inside it if the run has them."""
        has_adapter = self.settings.lora.rank > 0 and not is_teacher
        transformers.logging.disable_progress_bar()
        try:
            if dtype == "fp32":
                memory.require_room_for_fp32(self.case, self.hardware)
            model = adapted.load_for_run(
                name,
                dtype,
                self.settings.spec.head,
                self.settings,
                self.path.packed and not is_teacher,
                has_adapter,
                device_map={"": self.device},
            )
            if has_adapter:
                model = model.get_base_model()
            four_bit.keep_layout(model)
            return model.eval()
        except Exception as error:  # Hugging Face's libraries raise many kinds
            if isinstance(error, WorkbenchError) or is_out_of_memory(error):
                raise
            fix = "Check the name and the network, or the files with `wb inspect --check`."
            raise WorkbenchError(f"cannot be loaded: {first_line(error)}", where=name, fix=fix) from None

    def outputs(self, examples: Sequence[Example], model: Any) -> Outputs:
        """Run the model on one micro-batch. Its reference is the model itself, as at the first step."""
        batch = collate(examples, self.device, self.path.packed, self.path.shared)
        if self.settings.spec.head == "score":
            return Outputs(scores=forward.scores(model, batch)[:, 0])
        # Logits that fit in one chunk come from the model's own forward, so that all of it is watched.
        logit_count = batch.inputs["input_ids"].numel() * tokens.row_count(model)
        chunked = self.path.chunked and logit_count > CHUNK_LOGITS[self.device.type]
        if self._teacher is not None:
            lesson = distillation.teach(self._teacher, collate(examples, self.device))
            values = distillation.compare_with(lesson, model, batch, self.loss.compare, chunked, True)
            return Outputs(label_counts=batch.label_counts, comparisons=batch.sequence_sums(values))
        predictions = forward.predict(model, batch, chunked=chunked, is_watched=True)
        outputs = Outputs.of_predictions(batch, predictions, model.training)
        is_good = [example.is_good for example in examples]
        return replace(outputs, reference_log_probs=outputs.log_probs.detach(), is_good=is_good)

    def loss_sum(self, examples: Sequence[Example], model: Any) -> torch.Tensor:
        """Compute the objective's loss, or its stand-in, for one micro-batch."""
        recomputes = memory.recomputes(self.case, self.hardware)
        with memory.recomputing_layers(model) if recomputes else nullcontext():
            return self.loss(self.outputs(examples, model)).total

    def trial_batch(self, examples: Sequence[Example], step: Sequence[Example]) -> TrialBatch:
        """Prepare a micro-batch for a trial. `step` holds the examples of its whole step, on all ranks."""
        # DeepSpeed averages the ranks' gradients, so each rank's loss is multiplied by their number.
        loss_weight = self.plan.world_size / max(self.loss.count_terms(step), 1)
        return TrialBatch(partial(self.loss_sum, examples), self.loss.count_terms(examples), loss_weight)
