"""`wb config plan`: estimate a run's memory and recommend settings. commands/config.py registers it."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from workbench.commands.common import options
from workbench.commands.common.output import out, print_findings, print_json
from workbench.commands.common.progress import working
from workbench.config.project import Project, file_settings
from workbench.config.schema import Settings
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.hardware import Hardware, detect
from workbench.memory.fit import GIB
from workbench.memory.networks import workload_of
from workbench.memory.recommend import Advice, advise
from workbench.memory.simulate import Scenario, simulate
from workbench.memory.workload import Network
from workbench.models.locate import locate_model
from workbench.views.memory import report

_ASSUMED_GPU_GIB = 80
"""The memory of a GPU whose size is neither given nor known."""
_GPUS_PER_NODE = 8


def _count_parameters(network: Network, settings: Settings) -> Network:
    # This imports torch, which is needed only where wb has no exact formula.
    from workbench.nn.parameter_count import counted

    return counted(network, settings)


def _machine(gpus: int | None, gpu_memory: float | None, host_memory: float | None) -> Hardware:
    """Return the machine that the flags describe. What they leave out comes from this one."""
    for flag, size in (("--gpu-memory", gpu_memory), ("--host-memory", host_memory)):
        if size is not None and not 0 < size < 1e6:
            raise WorkbenchError(f"{size:g} is not a size in GiB", where=flag, fix=f"Write {flag} 80.")
    machine = detect()
    gpu_bytes = machine.gpu_memory or _ASSUMED_GPU_GIB * GIB
    if machine.gpus and gpus != 0 and not (machine.gpu_memory or gpu_memory):
        message = f"the GPU does not tell the size of its memory, so {_ASSUMED_GPU_GIB} GiB is assumed"
        print_findings([Finding("warning", "", message, "Give the size with --gpu-memory.")])
    if gpu_memory:
        gpu_bytes = int(gpu_memory * GIB)
    if gpus == 0:
        if machine.gpus:
            machine = Hardware(host_memory=machine.host_memory)
    elif gpus or gpu_memory:
        # This is another machine, so its host memory is unknown.
        machine = Hardware(
            gpus=("GPU",) * (gpus or len(machine.gpus) or 1),
            native_dtypes=machine.native_dtypes if machine.gpus else frozenset(DTYPES),
            gpu_memory=gpu_bytes,
        )
    elif machine.gpus:
        machine = replace(machine, gpu_memory=gpu_bytes)
    if host_memory:
        machine = replace(machine, host_memory=int(host_memory * GIB))
    return machine


def _node_count(gpus: int | None) -> int:
    return gpus // _GPUS_PER_NODE if gpus and gpus % _GPUS_PER_NODE == 0 else 1


def _advice(project: Project, machine: Hardware, gpus: int | None) -> Advice:
    """Plan one project or stage. `gpus` is the total over all nodes, if --nproc gave one."""
    from workbench.launch.preflight import check_stored_format  # it imports numpy

    nodes = _node_count(gpus)
    if gpus:
        project = project.changed({"launch.nproc": gpus // nodes})
    # Settings that `wb train` would refuse are refused here too. The JSON itself is not needed.
    render(project, make_plan(project, machine, nodes)[0])
    if project.settings.lora.base_4bit and not project.settings.lora.rank:
        raise WorkbenchError("needs an adapter", where=project.where("lora.base_4bit"), fix="Set lora.rank.")
    check_stored_format(project, locate_model(project))
    return advise(project, workload_of(project, count=_count_parameters), machine, nodes)


def _with_simulations(advices: list[Advice], nodes: int) -> list[Advice]:
    with working("Simulating a run"):
        results = simulate([Scenario.of(advice.current.project, advice.machine, nodes) for advice in advices])
    return [replace(advice, simulation=result) for advice, result in zip(advices, results, strict=True)]


def _as_in_file(project: Project) -> Project:
    """Return the project without the command line's changes, since `wb config set` edits wb.yaml alone."""
    settings = file_settings(project.root, project.stage)
    return replace(project, settings=settings) if settings else project


def _print_reports(advices: list[Advice]) -> None:
    for index, advice in enumerate(advices):
        if index:
            out.print()
        commands = advice.commands(_as_in_file(advice.current.project))
        for part in report(advice, commands):
            out.print(part)
        for command in commands:
            out.print(f"  {command}", soft_wrap=True)


def _print_document(advices: list[Advice]) -> None:
    """Print the JSON of the stage that needs the most memory, with all stages under `stages`."""
    documents = [advice.as_json(_as_in_file(advice.current.project)) for advice in advices]
    largest = max(documents, key=lambda document: document["current"]["device_bytes"])
    print_json(largest | {"stages": documents if len(documents) > 1 else []})


def plan(
    gpus: Annotated[
        int | None,
        Option(
            "--nproc",
            "--gpus",
            metavar="N",
            min=0,
            max=1024,
            help="Ranks on all nodes, each with a GPU. 0: the CPU. Default: as `wb train` would here.",
        ),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        Option(metavar="GIB", help=f"Memory of each GPU. Default: this machine's, or {_ASSUMED_GPU_GIB}."),
    ] = None,
    host_memory: Annotated[float | None, Option(metavar="GIB", help="Memory of each node.")] = None,
    simulates: Annotated[
        bool, Option("--simulate", help="Also run a few steps of what is set, on imaginary GPUs.")
    ] = False,
    model: options.Model = None,
    dtype: options.Dtype = None,
    stage: options.Stage = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Estimate memory for each way to shard. It reads the model's config.json, and no weights.

    Example: wb config plan --model Qwen/Qwen2.5-7B --nproc 4 --gpu-memory 80
    """
    machine = _machine(gpus, gpu_memory, host_memory)
    projects = options.load_stages(assignments, required=not model, stage=stage, model=model, dtype=dtype)
    advices = [_advice(project, machine, gpus) for project in projects]
    if simulates:
        advices = _with_simulations(advices, _node_count(gpus))
    if as_json:
        _print_document(advices)
    else:
        _print_reports(advices)
