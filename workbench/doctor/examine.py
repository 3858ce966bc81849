"""The examination: the model is loaded in one dtype after another, and only samples outlive it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from workbench.doctor import attention, machine, masks
from workbench.doctor import verdict as verdicts
from workbench.doctor.batches import Batches, first_batches
from workbench.doctor.case import Case
from workbench.doctor.comparison import DtypeComparison
from workbench.doctor.report import AttentionProbe, DoctorReport, Verdict
from workbench.doctor.training import Training
from workbench.doctor.trial import Scaling, Trial, faint, run_trial, settle
from workbench.doctor.verdict import Problem
from workbench.dtypes import DTYPES
from workbench.findings import Finding
from workbench.nn.batches import count_tokens

NEW_HEAD_SIZE = 1e-3  # what some tens of Adam's steps make of zero
Say = Callable[[str], None]


@torch.no_grad()
def _fill_if_zero(head: torch.nn.Module) -> bool:
    """A new reward head is zero, and would send no gradient into the model."""
    weights = [weight for weight in head.parameters() if weight.requires_grad and not weight.any()]
    for weight in weights:
        weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) * NEW_HEAD_SIZE)
    return bool(weights)


class Examination:
    def __init__(self, training: Training, choose: Callable[[torch.nn.Module], Batches]) -> None:
        self.training, self.choose = training, choose
        self.verdicts: dict[str, Verdict] = {}
        self.problems: dict[str, list[Problem]] = {}
        self.probes: list[AttentionProbe] = []
        self.has_new_head = False

    def run(self, say: Say) -> None:
        for dtype in DTYPES:
            say(f"Running in {dtype}")
            self.training.with_model(dtype, partial(self._in_dtype, dtype))

    def _in_dtype(self, dtype: str, model: torch.nn.Module) -> None:
        if self.training.settings.spec.head == "score":
            self.has_new_head |= _fill_if_zero(model.get_submodule("score"))
        if dtype == "fp32":
            self.batches = self.choose(model)
            self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
            self.reference = run_trial(model, self.batches.passes)
        trial, scaling = self._trial(dtype, model)
        comparison = DtypeComparison(self.reference, trial, dtype)
        found = verdicts.problems(dtype, comparison, trial, scaling)
        if all(problem.level != "error" for problem in found) and scaling.start < trial.scale:
            found += self._while_climbing(dtype, model, scaling, trial.scale)
        device = self.training.device
        own = list(attention.probe_model(model, dtype, self.batches.examples[0].input_ids))
        probes = attention.blame_fills([*own, *attention.probe_torch(dtype, device)], self.probes)
        found += masks.problems(probes, bool(self.training.settings.rollouts))
        self.probes += probes
        self.problems[dtype], self.verdicts[dtype] = found, verdicts.verdict(dtype, comparison, trial, found)

    def _trial(self, dtype: str, model: torch.nn.Module) -> tuple[Trial, Scaling]:
        attempt = partial(run_trial, model, self.batches.passes, masks=self.reference.masks)
        if DTYPES[dtype].loss_scaling:
            scaling = self.training.scaling(dtype)
            return settle(attempt, scaling, self.reference, dtype), scaling
        return self.reference if dtype == "fp32" else attempt(), Scaling(1, 1, 1)

    def _while_climbing(
        self, dtype: str, model: torch.nn.Module, scaling: Scaling, top: float
    ) -> list[Problem]:
        if not faint(self.reference, scaling.start, dtype):
            return []
        at_start = DtypeComparison(
            self.reference, run_trial(model, self.batches.passes, scaling.start), dtype
        )
        return list(filter(None, [verdicts.slow_start(dtype, at_start, scaling, top)]))

    def findings(self, used: str | None, other: str | None) -> Iterator[Finding]:
        """What is wrong in fp32 is wrong in every dtype, and is said once."""
        in_fp32 = {(problem.module, problem.summary) for problem in self.problems["fp32"]}
        for dtype, problems in self.problems.items():
            for problem in problems:
                if dtype == "fp32" or not (
                    self.reference.fault or (problem.module, problem.summary) in in_fp32
                ):
                    is_used = used in (dtype, "auto") or (dtype == "fp32" and used is not None)
                    yield problem.finding(is_used, other if other != dtype else None)

    def _stand_ins(self) -> Iterator[Finding]:
        settings = self.training.settings
        if self.has_new_head:
            yield Finding("note", "score", "the new head was given small random weights, as after some steps")
        if settings.lora.rank and settings.lora.base_4bit:
            yield Finding("note", "lora.base_4bit", "the base was examined as it is stored, not in 4 bits")
        if settings.rollouts:
            message = "only the policy was examined, on short answers of its own with an advantage of 1"
            judge = settings.rollouts.reward_model and "Examine the reward model with `wb doctor` too."
            yield Finding("note", "objective", message, judge or "")

    def report(self, used: str | None) -> DoctorReport:
        """`used` is the project's dtype. Another's fault is only a warning."""
        case, hardware = self.training.case, self.training.hardware
        device = "GPU" if hardware.gpus else "CPU"
        recommended, recommendation = verdicts.recommend(self.verdicts, hardware.native_dtypes, device)
        other = "bf16" if recommended and self.verdicts["bf16"].problem is None else recommended
        here = machine.describe(hardware, case.project.root)
        kept = case.project.settings.train.keep_checkpoints
        found = [
            *case.notes,
            *self._stand_ins(),
            *masks.torch_findings(self.probes),
            *machine.findings(here, self.trained, self.training.plan.dtype, kept),
            *self.findings(used, other),
        ]
        return DoctorReport(
            model=case.name,
            data=case.source,
            objective=self.training.settings.objective,
            batches=len(self.batches.passes),
            tokens=count_tokens(self.batches.examples),
            machine=here,
            dtypes=self.verdicts,
            attention=self.probes,
            recommended=recommended,
            recommendation=recommendation,
            findings=sorted(found, key=lambda finding: ("note", "warning", "error").index(finding.level)),
        )


def examine(case: Case, say: Say, batches: int | None = None) -> DoctorReport:
    training = Training(case)
    examination = Examination(training, partial(first_batches, training, batches))
    examination.run(say)
    return examination.report(case.project.settings.dtype)
