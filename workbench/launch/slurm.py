"""A Slurm batch script for a run, and its submission."""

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
from workbench.launch.pipeline import Pipeline

WARNING_SECONDS = 300
_OWN_OPTIONS = {"nodes", "ntasks", "ntasks-per-node", "chdir", "requeue", "no-requeue", "wrap", "array"}


def _directive(name: str, value: object, where: Place) -> str:
    """sbatch reads these lines itself. It knows quotes and backslashes, and expands nothing."""
    if not re.fullmatch(r"[a-z][a-z-]*", name) or not str(value).isprintable():
        raise WorkbenchError(
            "is not an option for sbatch",
            where=where,
            fix="Use its long name without dashes, and a one-line value.",
        )
    escaped = re.sub(r'(["\\])', r"\\\1", str(value))
    return f"--{name}" if value is True else f'--{name}="{escaped}"'


def default_name(project: Project, job: str) -> str:
    return f"{project.settings.objective}-job{job}"


def render_script(project: Project, name: str | None, nodes: int, resume: str | None) -> str:
    settings = [
        f"{key}={value if key == 'model' else json.dumps(value, ensure_ascii=False)}"
        for key, value in project.settings.model_dump().items()
    ]
    prefix = default_name(project, "")
    return _render("run.sh.j2", project, name, nodes, resume=resume, settings=settings, prefix=prefix)


def render_pipeline_script(pipeline: Pipeline, nodes: int) -> str:
    first, *later = (pipeline.project(stage) for stage in pipeline.todo)
    for project in later:
        if project.settings.launch.slurm != first.settings.launch.slurm:
            raise WorkbenchError(
                f"differs between stages {first.stage} and {project.stage}, which would be one job",
                where=project.where("launch.slurm"),
                fix="Set it once for all stages, or submit each with --stage.",
            )
    last = pipeline.runs[list(pipeline.todo)[-1]]
    stop = pipeline.folder.request("stop").relative_to(pipeline.root)
    return _render(
        "pipeline.sh.j2", first, pipeline.name, nodes, pipeline=pipeline.to_json(), last=last, stop=stop
    )


def _render(template: str, project: Project, name: str | None, nodes: int, **values: object) -> str:
    asked = project.settings.launch.slurm
    if clash := sorted(_OWN_OPTIONS & set(asked)):
        fix = "Remove it. The number of nodes is --nnodes."
        raise WorkbenchError("wb sets this itself", where=project.where(f"launch.slurm.{clash[0]}"), fix=fix)
    options = {
        "job-name": name or "wb",
        "nodes": nodes,
        "ntasks-per-node": 1,
        "chdir": project.root,
        "output": "runs/slurm-%j.log",
        "open-mode": "append",
        "requeue": True,
        "signal": f"B:USR1@{WARNING_SECONDS}",
    } | asked
    if not str(options["signal"]).startswith("B:USR1"):
        fix = "Write B:USR1@SECONDS, with enough of them for a step and a save."
        raise WorkbenchError("must warn the script", where=project.where("launch.slurm.signal"), fix=fix)
    environment = Environment(
        loader=PackageLoader("workbench.templates", "slurm"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment.get_template(template).render(
        directives=[
            _directive(key, value, project.where(f"launch.slurm.{key}"))
            for key, value in options.items()
            if value is not False
        ],
        python=sys.executable,
        root=project.root,
        name=name,
        **values,
    )


def submit(project: Project, script: str) -> str:
    """Returns the job's number."""
    if not shutil.which("sbatch"):
        raise WorkbenchError("sbatch is not on PATH", where="--slurm", fix="Add --print to see the script.")
    project.runs.mkdir(exist_ok=True)
    result = subprocess.run(["sbatch", "--parsable"], input=script, capture_output=True, text=True)
    if result.returncode:
        raise WorkbenchError(result.stderr.strip(), where="sbatch", fix="Its options are in launch.slurm.")
    return result.stdout.strip().partition(";")[0]
