"""Launch one stage of a pipeline, by the same path as any other run."""

from collections.abc import Iterator
from contextlib import contextmanager

from workbench.config.project import Project, build
from workbench.errors import WorkbenchError
from workbench.launch.create import create_attempt
from workbench.launch.decide import LaunchSpec
from workbench.launch.pipeline.state import Pipeline
from workbench.launch.prepare import PreparedLaunch
from workbench.runs.layout import Attempt


@contextmanager
def errors_of_stage(stage: str) -> Iterator[None]:
    """Print the stage's name before the place of any `WorkbenchError` that the block raises.

    The error's `findings` keep their own codes and places, for code that has to tell errors apart.
    """
    try:
        yield
    except WorkbenchError as error:
        where = f"stage {stage}: {error.where}" if error.where else f"stage {stage}"
        raise WorkbenchError(
            error.message, where=where, fix=error.fix, exit_code=error.exit_code, findings=error.findings
        ) from None


def stage_spec(pipeline: Pipeline, project: Project) -> LaunchSpec:
    """Describe the launch of the stage that `project` is for: a resume if its run exists, else a new run."""
    stage = str(project.stage)
    # A run records what wb.yaml says without the command line, so that a resume can tell what was edited
    # since. The pipeline's copy of the file is read, because the file itself may have been edited by now.
    try:
        file_settings = build(pipeline.root, pipeline.document, stage=stage).settings
    except WorkbenchError:
        # The file has an error that a --set corrects, so the settings with that --set are recorded instead.
        file_settings = project.settings
    return LaunchSpec.decide(
        project, pipeline.runs[stage], pipeline.reader(stage), file_settings=file_settings.model_dump()
    )


def sliced_rows(prepared: PreparedLaunch) -> list[int]:
    """Count the rows of each data source that `data.slice` divides. Without a slice, return no counts."""
    dataset = prepared.inputs.dataset
    if "slice" not in dataset.manifest:
        return []
    return [store.facts["rows"] for store in dataset.stores]  # a store is one source's cached tokens


def create_stage_attempt(pipeline: Pipeline, prepared: PreparedLaunch) -> Attempt:
    """Create a stage's attempt, unless its slice of the data has shifted since the pipeline was launched."""
    project = prepared.spec.project
    if sliced_rows(prepared) != pipeline.rows[str(project.stage)]:
        raise WorkbenchError(
            "has gained or lost rows since the launch, so this slice would overlap the earlier stages'",
            where=project.where("data.train"),
            fix="Put back the files that the pipeline began with, and run it again.",
        )
    return create_attempt(prepared)
