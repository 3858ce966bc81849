"""What every part of a worker may need to know about its job."""

import json
from collections.abc import Callable
from pathlib import Path

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.dataset import open_dataset
from workbench.data.tokenizer import load_tokenizer
from workbench.ds.plan import Plan
from workbench.ds.render import render
from workbench.runs.job import Job
from workbench.runs.layout import Attempt


class Context:
    def __init__(self, attempt: Attempt, progress: Callable[[], None]) -> None:
        self.run, self.job = attempt.run, Job.read(attempt)
        self.progress = progress
        """Tells the supervisor that the worker has not stalled."""
        self.settings = Settings.model_validate(self.job.settings)
        self.project = Project(Path(self.job.project), self.settings)
        self.plan = Plan(**self.job.plan)
        self.dataset = open_dataset(self.job.data, self.project.cache)
        self.tokenizer = load_tokenizer(self.project, self.job.model)
        self.deepspeed = json.loads(self.run.deepspeed_json.read_bytes())
        self.frozen_deepspeed, _ = render(self.project, self.plan, "eval")
        # What the project asks of ZeRO-3's gathering holds for the frozen models too.
        sharding = self.deepspeed["zero_optimization"]
        if self.plan.zero_stage == 3:
            gathering = {key: value for key, value in sharding.items() if key.startswith("stage3_")}
            self.frozen_deepspeed["zero_optimization"] |= gathering
