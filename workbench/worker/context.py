"""Opens the job that the launcher wrote for an attempt."""

import json
from collections.abc import Callable
from pathlib import Path

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.dataset import reopen_dataset
from workbench.data.tokenizer import load_tokenizer
from workbench.ds.plan import Plan
from workbench.ds.render import render
from workbench.runs.job import Job
from workbench.runs.layout import Attempt


class Context:
    """The job's settings, plan, data and tokenizer, which every part of a worker shares."""

    def __init__(self, attempt: Attempt, progress: Callable[[], None]) -> None:
        self.run = attempt.run
        self.job = Job.read(attempt)
        self.progress = progress
        """Tells the supervisor that the worker has not stalled."""
        self.settings = Settings.model_validate(self.job.settings)
        self.project = Project(Path(self.job.project), self.settings)
        self.plan = Plan(**self.job.plan)
        self.dataset = reopen_dataset(self.project, self.job.data)
        self.tokenizer = load_tokenizer(self.project, self.job.model)
        self.deepspeed = json.loads(self.run.deepspeed_json.read_bytes())
        """The DeepSpeed config of the engine that trains."""
        self.frozen_deepspeed, _ = render(self.project, self.plan, "eval")
        """The DeepSpeed config of the engines of frozen models."""
        if self.plan.zero_stage == 3:  # the project's limits on gathered weights hold for those too
            zero = self.deepspeed["zero_optimization"]
            limits = {key: value for key, value in zero.items() if key.startswith("stage3_")}
            self.frozen_deepspeed["zero_optimization"] |= limits
