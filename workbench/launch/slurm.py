"""Write the Slurm batch script of a run or a pipeline from `templates/slurm/`, and submit it."""

import json
import re
import shlex
import shutil
import subprocess
import sys

from jinja2 import Environment, PackageLoader, StrictUndefined

from workbench.config.project import Project
from workbench.errors import WorkbenchError
from workbench.findings import Place
from workbench.launch.allocation import default_cpus
from workbench.launch.pipeline.state import Pipeline

WARNING_SECONDS = 300
"""How long before the time limit Slurm signals the script, which then saves and requeues the job."""
_RESERVED_OPTIONS = {
    "nodes": "The number of nodes is --nnodes.",
    "ntasks": "Each node has one task, which starts launch.nproc ranks.",
    "ntasks-per-node": "Each node has one task, which starts launch.nproc ranks.",
    "chdir": "The job runs in the project's folder.",
    "requeue": "The job is requeued at its time limit, and then resumes.",
    "no-requeue": "The job is requeued at its time limit, and then resumes.",
    "wrap": "wb writes the job's script; --print shows it.",
    "array": "A job trains one run or pipeline, so submit each with its own --name.",
}
"""The options of sbatch that would break the script, each with what to tell a user who sets it."""


def default_name(project: Project, job_id: str) -> str:
    """Return the name of a run that was submitted without --name."""
    return f"{project.settings.objective}-job{job_id}"


def render_script(project: Project, name: str | None, nodes: int, resume: str | None) -> str:
    """Return the script of a single run. `resume` names the run that it resumes or forks.

    The script passes every setting with --set, so that editing wb.yaml while the job waits changes nothing.
    """
    assignments = []
    for key, value in project.settings.model_dump().items():
        # --set takes a path as it is typed, and anything else as YAML, of which JSON is a subset.
        text = value if key == "model" else json.dumps(value, ensure_ascii=False)
        assignments.append(f"{key}={text}")
    prefix = default_name(project, job_id="")  # the script appends its job's id
    return _render("run.sh.j2", project, name, nodes, resume=resume, settings=assignments, prefix=prefix)


def render_pipeline_script(pipeline: Pipeline, nodes: int) -> str:
    """Return the script of one job that runs all of a checked pipeline's remaining stages."""
    first, *later = (pipeline.project(stage) for stage in pipeline.todo)
    for project in later:
        if project.settings.launch.slurm != first.settings.launch.slurm:
            raise WorkbenchError(
                f"differs between stages {first.stage} and {project.stage}, which would be one job",
                where=project.where("launch.slurm"),
                fix="Set it once for all stages, or submit each with --stage.",
            )
    last_stage = list(pipeline.todo)[-1]
    return _render(
        "pipeline.sh.j2",
        first,
        pipeline.name,
        nodes,
        pipeline=pipeline.to_json(),
        last=pipeline.runs[last_stage],
        stop=pipeline.folder.request("stop").relative_to(pipeline.root),
    )


def submit(project: Project, script: str) -> str:
    """Hand the script to sbatch, and return the job's id."""
    if not shutil.which("sbatch"):
        raise WorkbenchError("sbatch is not on PATH", where="--slurm", fix="Add --print to see the script.")
    project.runs.mkdir(exist_ok=True)  # Slurm does not make the folder of its log
    result = subprocess.run(["sbatch", "--parsable"], input=script, capture_output=True, text=True)
    if result.returncode:
        raise WorkbenchError(result.stderr.strip(), where="sbatch", fix="Its options are in launch.slurm.")
    return result.stdout.strip().partition(";")[0]  # it prints ID or ID;CLUSTER


def _render(template: str, project: Project, name: str | None, nodes: int, **values: object) -> str:
    directives = [
        _directive(option, value, project.where(f"launch.slurm.{option}"))
        for option, value in _sbatch_options(project, name, nodes).items()
        if value is not False
    ]
    environment = Environment(
        loader=PackageLoader("workbench.templates", "slurm"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment.get_template(template).render(
        directives=directives, python=sys.executable, root=project.root, name=name, **values
    )


def _sbatch_options(project: Project, name: str | None, nodes: int) -> dict[str, object]:
    """Lay `launch.slurm` over wb's own options, refusing any that would break saving and requeueing."""
    asked = project.settings.launch.slurm
    for option, advice in _RESERVED_OPTIONS.items():
        if option in asked:
            where = project.where(f"launch.slurm.{option}")
            raise WorkbenchError("wb decides this itself", where=where, fix=f"Remove it. {advice}")
    options: dict[str, object] = {
        "job-name": name or "wb",
        "nodes": nodes,
        "ntasks-per-node": 1,
        "chdir": project.root,
        "output": "runs/slurm-%j.log",
        "open-mode": "append",  # a requeued job adds to its log
        "requeue": True,
        "signal": f"B:USR1@{WARNING_SECONDS}",  # `B:` signals only the batch script, and not the ranks
        **default_cpus(project),
        **asked,
    }
    if not str(options["signal"]).startswith("B:USR1"):
        fix = "Write B:USR1@SECONDS, with enough seconds for a step and a save."
        raise WorkbenchError("must warn the script", where=project.where("launch.slurm.signal"), fix=fix)
    return options


def _directive(option: str, value: object, where: Place) -> str:
    """Write an option for an #SBATCH line, where sbatch reads quotes and backslashes but expands nothing."""
    if not re.fullmatch(r"[a-z][a-z-]*", option) or not str(value).isprintable():
        raise WorkbenchError(
            "is not an option for sbatch",
            where=where,
            fix="Use its long name without the leading --, as in cpus-per-task, and a one-line value.",
        )
    if value is True:
        return f"--{option}"
    escaped = re.sub(r'(["\\])', r"\\\1", str(value))
    return f'--{option}="{escaped}"'
