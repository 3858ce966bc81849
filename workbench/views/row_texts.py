"""Gives the text of a run's training examples, decoded from the tokens that it trained on."""

from pathlib import Path

from rich.text import Span, Text
from tokenizers import Tokenizer

from workbench.config.project import Project
from workbench.data.dataset import Dataset, Example, cache_folders, open_dataset
from workbench.errors import WorkbenchError
from workbench.runs.job import Job
from workbench.runs.layout import Run
from workbench.views.data_preview import CLOSE, OPEN, TRAINED_STYLE, marked_text
from workbench.views.palette import Palette
from workbench.views.text import literal

MAX_GIST_CHARACTERS = 400


class RowTexts:
    """A run's training examples as text, by their index in `dataset.train`."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.tokenizer = Tokenizer.from_file(str(self.dataset.tokenizer_file))
        self._gists: dict[int, str] = {}

    @classmethod
    def of_run(cls, run: Run, job: Job) -> "RowTexts":
        """Open a run's tokens. Raise `WorkbenchError` if they are no longer cached."""
        return cls(open_dataset(job.data, _find_cache(run, job)))

    def last_prompt(self, index: int) -> str:
        """Return one line of the turn before an example's last completion. Plain text has none."""
        turn = self.dataset.train[index].last_turn
        content = turn["messages"][-1].get("content") if turn and turn["messages"] else ""
        return " ".join(str(content or "").split())[:MAX_GIST_CHARACTERS]

    def full_text(self, index: int, palette: Palette) -> Text:
        """Return an example in full: both sides of a pair, or a prompt with its reference."""
        example = self.dataset.train[index]
        text = self._side(example, palette)
        if example.rejected:
            rejected = self._side(example.rejected, palette)
            text = Text.assemble(("chosen\n", "bold"), text, ("\n\nrejected\n", "bold"), rejected)
        if example.reference is not None:
            text = Text.assemble(text, ("\n\nreference\n", "bold"), literal(example.reference))
        return text

    def one_line(self, index: int) -> str:
        """Return one line for a table: the text in the loss mask, or the prompt if there is none."""
        if index not in self._gists:
            text = marked_text(self.dataset.train[index], self.tokenizer)
            trained = [
                text.plain[start:end].strip(OPEN + CLOSE)
                for start, end, style in text.spans
                if style == TRAINED_STYLE
            ]
            words = " ".join(trained or [text.plain]).split()
            self._gists[index] = " ".join(words)[:MAX_GIST_CHARACTERS]
        return self._gists[index]

    def _side(self, example: Example, palette: Palette) -> Text:
        """Decode one token sequence, in the dashboard's colours."""
        text = marked_text(example, self.tokenizer)
        has_loss = any(span.style == TRAINED_STYLE for span in text.spans)
        context_style = palette.muted if has_loss else ""  # a prompt is all context, so it is not dimmed
        text.spans = [
            Span(start, end, palette.blue if style == TRAINED_STYLE else context_style)
            for start, end, style in text.spans
        ]
        if example.cut:
            text.append(f" ✂ {example.cut:,} more tokens were cut", palette.orange)
        return text


def _find_cache(run: Run, job: Job) -> Path:
    """Find the cache that holds the run's tokens."""
    needed = [job.data["tokenizer"], *(source["folder"] for source in job.data["train"])]
    # The project may have been moved since the launch, or be mounted elsewhere on this host.
    for root in (run.path.parent.parent, Path(job.project)):
        for cache in cache_folders(Project(root)):
            if all((cache / name).exists() for name in needed):
                return cache
    raise WorkbenchError("the project's token cache is gone")
