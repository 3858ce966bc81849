"""Examines a case in every dtype, and writes the doctor's report.

The model is loaded in one dtype at a time, fp32 first. Only the readings of its tensors outlive each load.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from workbench.doctor import attention, machine
from workbench.doctor.batches import ChosenBatches, first_batches
from workbench.doctor.case import Case
from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.report import AttentionProbe, DoctorReport, Verdict
from workbench.doctor.training import TrainingSetup
from workbench.doctor.trial import (
    UNSCALED,
    LossScaleRange,
    Trial,
    run_trial,
    settle_loss_scale,
    subnormal_gradients,
)
from workbench.doctor.verdict import (
    DtypeProblem,
    early_underflow_problems,
    recommend,
    trial_problems,
    verdict_for,
)
from workbench.dtypes import DTYPES
from workbench.findings import Finding
from workbench.nn.batches import count_tokens

NEW_HEAD_STD = 1e-3
"""About the size that weights which start at zero have after some tens of Adam's steps."""
_LEVEL_ORDER = ("note", "warning", "error")

Say = Callable[[str], None]
"""Shows a line of progress."""


@torch.no_grad()
def _randomize_if_zero(head: torch.nn.Module) -> bool:
    """Give a new scoring head small weights, since zeros send no gradient back. Return whether it was new."""
    weights = [weight for weight in head.parameters() if weight.requires_grad and not weight.any()]
    for weight in weights:
        weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) * NEW_HEAD_STD)
    return bool(weights)


class Examination:
    """Runs the same micro-batches in each dtype, and gathers the verdicts. Call `run`, and then `report`."""

    # These three are set while the model is loaded in fp32.
    _chosen: ChosenBatches
    _fp32_trial: Trial
    _trained_parameters: int

    def __init__(
        self, setup: TrainingSetup, choose_batches: Callable[[torch.nn.Module], ChosenBatches]
    ) -> None:
        """`choose_batches` is given the model in fp32, since it may have to sample completions."""
        self.setup = setup
        self.verdicts: dict[str, Verdict] = {}
        self._choose_batches = choose_batches
        self._problems: dict[str, list[DtypeProblem]] = {}
        self._probes: list[AttentionProbe] = []
        self._has_new_head = False

    def run(self, say: Say) -> None:
        """Examine every dtype, and fill in `verdicts`."""
        for dtype in DTYPES:
            say(f"Running in {dtype}")
            self.setup.with_model(dtype, partial(self._examine_dtype, dtype))

    def _examine_dtype(self, dtype: str, model: torch.nn.Module) -> None:
        if self.setup.settings.spec.head == "score":
            self._has_new_head |= _randomize_if_zero(model.get_submodule("score"))
        if dtype == "fp32":
            self._chosen = self._choose_batches(model)
            self._trained_parameters = sum(each.numel() for each in model.parameters() if each.requires_grad)
            self._fp32_trial = run_trial(model, self._chosen.batches)
        trial, reachable = self._trial_in(dtype, model)
        comparison = DtypeComparison(self._fp32_trial, trial, dtype)
        problems = trial_problems(dtype, comparison, trial, reachable)
        is_safe = all(problem.level != "error" for problem in problems)
        if is_safe and reachable.start < trial.scale:
            problems += self._early_underflow(dtype, model, reachable.start, trial.scale)
        problems += self._probe_attention(dtype, model)  # last, since it switches the implementation
        self._problems[dtype] = problems
        self.verdicts[dtype] = verdict_for(dtype, comparison, trial, problems)

    def _trial_in(self, dtype: str, model: torch.nn.Module) -> tuple[Trial, LossScaleRange]:
        """Return the trial at the loss scale that a run would settle on, and the scales that it can reach."""
        if dtype == "fp32":
            return self._fp32_trial, UNSCALED
        run_at = partial(run_trial, model, self._chosen.batches, mask_modules=self._fp32_trial.mask_modules)
        if not DTYPES[dtype].loss_scaling:
            return run_at(1.0), UNSCALED
        reachable = self.setup.loss_scale_range(dtype)
        return settle_loss_scale(run_at, reachable, self._fp32_trial, dtype), reachable

    def _early_underflow(
        self, dtype: str, model: torch.nn.Module, start: float, settled: float
    ) -> list[DtypeProblem]:
        if not subnormal_gradients(self._fp32_trial, start, dtype):  # which saves a trial
            return []
        at_start = DtypeComparison(self._fp32_trial, run_trial(model, self._chosen.batches, start), dtype)
        return early_underflow_problems(dtype, at_start, start, settled)

    def _probe_attention(self, dtype: str, model: torch.nn.Module) -> list[DtypeProblem]:
        probes = list(attention.probe_model(model, dtype, self._chosen.examples[0].input_ids))
        probes += attention.probe_torch(dtype, self.setup.device)
        probes = attention.mark_fill_overflows(probes, self._probes)
        self._probes += probes
        return attention.attention_problems(probes, self.setup.settings.spec.samples)

    def _dtype_findings(self, project_dtype: str | None, suggested: str | None) -> Iterator[Finding]:
        """A problem in fp32 is one in every dtype, so it is reported once, whichever the project uses."""
        in_fp32 = {(problem.module, problem.summary) for problem in self._problems["fp32"]}
        for dtype, problems in self._problems.items():
            is_used = project_dtype in (dtype, "auto") or (dtype == "fp32" and project_dtype is not None)
            for problem in problems:
                is_repeat = self._fp32_trial.failure or (problem.module, problem.summary) in in_fp32
                if dtype == "fp32" or not is_repeat:
                    yield problem.finding(is_used, suggested if suggested != dtype else None)

    def _stand_in_notes(self) -> Iterator[Finding]:
        """Say where the examination differs from training."""
        settings = self.setup.settings
        if self._has_new_head:
            yield Finding("note", "score", "the new head was given small random weights, as after some steps")
        if settings.lora.rank and settings.lora.base_4bit:
            message = "QLoRA's base model was examined as it is stored, not in 4 bits"
            yield Finding("note", "lora.base_4bit", message)
        if settings.rollouts:
            message = (
                "only the policy was examined, on short completions of its own. No rewards were computed, so "
                f"{type(self.setup.loss).__name__} stood in for the loss of {settings.objective}"
            )
            others = " and the ".join(role.name for role in settings.named_models.values())
            fix = f"Examine the {others} with `wb doctor` too." if others else ""
            yield Finding("note", "objective", message, fix)

    def report(self, project_dtype: str | None) -> DoctorReport:
        """Gather the results. Only a problem in a dtype that `project_dtype` allows is an error."""
        case = self.setup.case
        hardware = self.setup.hardware
        device = "GPU" if hardware.gpus else "CPU"
        recommended, recommendation = recommend(self.verdicts, hardware.native_dtypes, device)
        # A fix is written to wb.yaml, which also serves other machines, so it prefers bf16 to fp32.
        suggested = "bf16" if recommended and self.verdicts["bf16"].problem is None else recommended
        this_machine = machine.describe(hardware, case.project.root)
        keep_checkpoints = self.setup.settings.train.keep_checkpoints
        findings = [
            *case.notes,
            *self.setup.findings,
            *self._stand_in_notes(),
            *attention.torch_attention_notes(self._probes),
            *machine.findings(
                this_machine, self._trained_parameters, self.setup.plan.dtype, keep_checkpoints
            ),
            *self._dtype_findings(project_dtype, suggested),
        ]
        return DoctorReport(
            model=case.name,
            data=case.data_name,
            objective=self.setup.settings.objective,
            batches=len(self._chosen.batches),
            tokens=count_tokens(self._chosen.examples),
            machine=this_machine,
            dtypes=self.verdicts,
            attention=self._probes,
            recommended=recommended,
            recommendation=recommendation,
            findings=sorted(findings, key=lambda finding: _LEVEL_ORDER.index(finding.level)),
        )


def examine(case: Case, say: Say, batch_count: int | None = None) -> DoctorReport:
    """Examine a case on the first micro-batches of training."""
    setup = TrainingSetup(case)
    examination = Examination(setup, partial(first_batches, setup, batch_count))
    examination.run(say)
    return examination.report(case.project.settings.dtype)
