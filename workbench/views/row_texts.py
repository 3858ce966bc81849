"""The text of a run's training examples, decoded from the tokens that it really saw."""

from pathlib import Path

from rich.text import Span, Text
from tokenizers import Tokenizer

from workbench.config.project import Project
from workbench.data.dataset import Example, open_dataset
from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.views.data_preview import CLOSE, OPEN, TRAINED, marked_text
from workbench.views.palette import Palette
from workbench.views.text import literal


class RowTexts:
    def __init__(self, run: Run, job: Job) -> None:
        # The project may have been moved since, or be mounted elsewhere on this host.
        caches = [Project(root).cache for root in (run.path.parent.parent, Path(job.project))]
        needed = [job.data["tokenizer"], *(source["folder"] for source in job.data["train"])]
        cache = next((cache for cache in caches if all((cache / name).exists() for name in needed)), None)
        if cache is None:
            raise WorkbenchError("the project's token cache is gone")
        self.dataset = open_dataset(job.data, cache)
        self.tokenizer = Tokenizer.from_file(str(self.dataset.tokenizer_file))
        self._gists: dict[int, str] = {}

    def _side(self, example: Example, palette: Palette) -> Text:
        text = marked_text(example, self.tokenizer)
        has_loss = any(span.style == TRAINED for span in text.spans)
        text.spans = [
            Span(start, end, palette.blue if style == TRAINED else palette.muted if has_loss else "")
            for start, end, style in text.spans
        ]
        return text.append(f" ✂ {example.cut:,} more tokens were cut" if example.cut else "", palette.orange)

    def whole(self, index: int, palette: Palette) -> Text:
        example = self.dataset.train[index]
        text = self._side(example, palette)
        if example.rejected:
            rejected = self._side(example.rejected, palette)
            text = Text.assemble(("chosen\n", "bold"), text, ("\n\nrejected\n", "bold"), rejected)
        if example.reference is not None:
            text = Text.assemble(text, ("\n\nreference\n", "bold"), literal(example.reference))
        return text

    def gist(self, index: int) -> str:
        """What the loss fell on, or else the prompt, on one line."""
        if index not in self._gists:
            text = marked_text(self.dataset.train[index], self.tokenizer)
            trained = [
                text.plain[start:end].strip(OPEN + CLOSE)
                for start, end, style in text.spans
                if style == TRAINED
            ]
            self._gists[index] = " ".join(" ".join(trained or [text.plain]).split())[:400]
        return self._gists[index]
