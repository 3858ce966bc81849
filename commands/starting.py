"""`wb train` for a single run: a new one, a resume or a fork."""

from collections.abc import Sequence
from typing import Self

from workbench.commands.common.follow import Display, Interrupts
from workbench.commands.common.output import err, print_findings
from workbench.commands.common.progress import tokenizing, working
from workbench.config.project import Override, load
from workbench.config.root import runs_folder
from workbench.launch.cluster import Cluster
from workbench.launch.create import create_attempt
from workbench.launch.decide import LaunchSpec
from workbench.launch.prepare import PreparedLaunch, prepare_launch
from workbench.launch.process.spawn import start_supervisor
from workbench.runs.layout import Attempt, find_run
from workbench.views import data as data_view
from workbench.views.text import literal


class Start(LaunchSpec):
    """A launch that comes from a command line, and that shows its progress and findings on stderr."""

    @classmethod
    def of(cls, overrides: Sequence[Override], name: str | None, resume: str | None) -> Self:
        """Describe the launch that the flags ask for. `name` and `resume` are --name and --resume."""
        if resume is None:
            return cls.decide(load(overrides), name)
        return cls.continuing(find_run(resume, runs_folder()), overrides, name)

    def prepare(self, cluster: Cluster) -> PreparedLaunch:
        """Check the launch and build its Job, under a spinner."""
        with working("Preparing the data") as say:
            return prepare_launch(self, cluster, tokenizing(say), say)

    def attempt(self, cluster: Cluster) -> Attempt:
        """Prepare the launch and create its attempt, without starting any process."""
        prepared = self.prepare(cluster)
        with err.status("Starting"):
            attempt = create_attempt(prepared)
        print_launch(prepared)
        return attempt


def print_launch(prepared: PreparedLaunch, with_notes: bool = True) -> None:
    """Print a launch's findings, and a summary of its data."""
    print_findings(finding for finding in prepared.findings if with_notes or finding.level != "note")
    err.print(literal(data_view.summary(prepared.inputs.dataset)))


def train_run(start: Start, cluster: Cluster, display: Display) -> None:
    """Start this node's part of a run, and show it until it ends or the user leaves."""
    if cluster.node == 0:
        attempt = start.attempt(cluster)
    else:
        err.print(literal(f"Waiting for node 0 to start the run in {start.project.runs}"))
        attempt = cluster.await_attempt(start.project.runs, [start.name] if start.name else [])
    interrupts = Interrupts(attempt)
    start_supervisor(attempt, cluster.node)
    reader = display.follow(attempt, interrupts, quiet=cluster.node > 0)
    display.conclude(reader, interrupts)
