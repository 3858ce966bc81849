"""What a Slurm job asks for in `launch.slurm`, which is all that is known of its nodes before it starts."""

from collections.abc import Mapping

from workbench.config.project import Project
from workbench.dtypes import DTYPES
from workbench.findings import Finding
from workbench.hardware import Hardware

CPUS_PER_GPU = 4
"""For a rank's Python, for the threads of CUDA and NCCL, and for the supervisor and tokenizing."""
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "tres-per-task", "mincpus", "exclusive")
_GPU_OPTIONS = ("gpus-per-node", "gpus-per-task", "gpus-per-socket", "gpus")
_KEYS_THAT_DEPEND_ON_HARDWARE = ("dtype", "train.batch_size", "train.compile")


def _asks_for_gpus(options: Mapping[str, object]) -> bool:
    resources = str(options.get("gres", "")).split(",")  # each is NAME[:TYPE][:COUNT]
    names = [resource.partition(":")[0] for resource in resources]
    return "gpu" in names or any(options.get(option) for option in _GPU_OPTIONS)


def default_cpus(project: Project) -> dict[str, object]:
    """Return the option that gives the ranks CPUs of their own, unless `launch.slurm` asks for some.

    To Slurm a node's ranks are one task, and by default a task gets one CPU.
    """
    options = project.settings.launch.slurm
    if _asks_for_gpus(options) and not any(options.get(option) for option in _CPU_OPTIONS):
        return {"cpus-per-gpu": CPUS_PER_GPU}
    return {}


def stand_in_hardware(project: Project) -> Hardware:
    """Describe a node that has all that the settings ask for, and an unknown amount of memory."""
    launch = project.settings.launch
    gpus = 1 if launch.nproc == "auto" else launch.nproc
    return Hardware(("GPU",) * gpus if _asks_for_gpus(launch.slurm) else (), frozenset(DTYPES))


def findings_for_any_node(project: Project, plan_findings: list[Finding]) -> list[Finding]:
    """Keep those of a plan's findings that hold on whichever node the job gets, and add the job's own."""
    findings = [finding for finding in plan_findings if finding.where not in _KEYS_THAT_DEPEND_ON_HARDWARE]
    launch = project.settings.launch
    has_cpus = default_cpus(project) or any(launch.slurm.get(option) for option in _CPU_OPTIONS)
    if launch.nproc not in ("auto", 1) and not has_cpus:
        message = f"asks for no CPUs, so Slurm may give a node's {launch.nproc} ranks a single one"
        findings.append(Finding.at("warning", project.where("launch.slurm"), message, "Add cpus-per-task."))
    message = "whatever depends on the hardware, such as whether the run fits, is settled when the job starts"
    return [
        *findings,
        Finding("note", "--slurm", message, "`wb config plan --nproc N` estimates the memory."),
    ]
