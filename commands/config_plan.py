"""`wb config plan`, which commands/config.py registers."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Option

from workbench.commands.common import options
from workbench.commands.common.output import out, print_json
from workbench.config.project import Project, file_settings
from workbench.ds.plan import make_plan
from workbench.ds.render import render
from workbench.dtypes import DTYPES
from workbench.errors import WorkbenchError
from workbench.hardware import Hardware, detect
from workbench.memory.fit import GIB
from workbench.memory.recommend import Advice, advise
from workbench.memory.sizes import workload_of
from workbench.models.shape import Shape
from workbench.views.memory import report

ASSUMED_GIB, GPUS_A_NODE = 80, 8


def _counted(config: dict[str, Any], shape: Shape) -> Shape:
    from workbench.nn.parameter_count import counted

    return counted(config, shape)


def _machine(gpus: int | None, gpu_memory: float | None, host_memory: float | None) -> Hardware:
    """This one, or the one that the flags describe."""
    for flag, size in (("--gpu-memory", gpu_memory), ("--host-memory", host_memory)):
        if size is not None and not 0 < size < 1e6:
            raise WorkbenchError(f"{size:g} is not a size in GiB", where=flag, fix=f"Write {flag} 80.")
    machine = detect()
    if gpus == 0:
        machine = Hardware(host_memory=machine.host_memory) if machine.gpus else machine
    elif gpus or gpu_memory:
        machine = Hardware(
            gpus=("GPU",) * (gpus or len(machine.gpus) or 1),
            native_dtypes=machine.native_dtypes if machine.gpus else frozenset(DTYPES),
            gpu_memory=int(gpu_memory * GIB) if gpu_memory else machine.gpu_memory or ASSUMED_GIB * GIB,
        )
    elif machine.gpus and not machine.gpu_memory:
        machine = replace(machine, gpu_memory=ASSUMED_GIB * GIB)
    return replace(machine, host_memory=int(host_memory * GIB)) if host_memory else machine


def _advice(project: Project, machine: Hardware, gpus: int | None) -> Advice:
    nodes = gpus // GPUS_A_NODE if gpus and gpus % GPUS_A_NODE == 0 else 1
    if gpus:
        project = project.changed({"launch.nproc": gpus // nodes})
    render(project, make_plan(project, machine, nodes)[0])
    if project.settings.lora.base_4bit and not project.settings.lora.rank:
        raise WorkbenchError("needs an adapter", where=project.where("lora.base_4bit"), fix="Set lora.rank.")
    return advise(project, workload_of(project, count=_counted), machine, nodes)


def plan(
    gpus: Annotated[
        int | None,
        Option(metavar="N", min=0, max=1024, help="Plan for so many GPUs; 0 is the CPU."),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        Option(metavar="GIB", help=f"Memory of each GPU. Default: this machine's, or {ASSUMED_GIB}."),
    ] = None,
    host_memory: Annotated[float | None, Option(metavar="GIB", help="Memory of each node.")] = None,
    model: options.Model = None,
    dtype: options.Dtype = None,
    stage: options.Stage = None,
    assignments: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Estimate memory for each way to shard. It reads the model's config.json, and no weights.

    Example: wb config plan --model Qwen/Qwen2.5-7B --gpus 4 --gpu-memory 80
    """
    machine = _machine(gpus, gpu_memory, host_memory)
    projects = options.load_stages(assignments, required=not model, stage=stage, model=model, dtype=dtype)
    documents = []
    for number, advice in enumerate([_advice(project, machine, gpus) for project in projects]):
        project = advice.current.project
        in_file = replace(project, settings=file_settings(project.root, project.stage) or project.settings)
        documents.append(advice.as_json(in_file))
        if not as_json:
            out.print("\n" * bool(number), end="")
            for part in report(advice, documents[-1]["commands"]):
                out.print(part)
            for command in documents[-1]["commands"]:
                out.print(f"  {command}", soft_wrap=True)
    if as_json:
        largest = max(documents, key=lambda document: document["current"]["device_bytes"])
        print_json(largest | {"stages": documents if len(documents) > 1 else []})
