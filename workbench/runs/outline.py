"""Read a run quickly, by skipping the records of steps at which nothing else happened."""

from workbench.runs.lines import parse
from workbench.runs.reader import RunReader


def _is_plain_step(line: bytes) -> bool:
    return line.startswith(b'{"kind":"step"') and b'"skipped":false' in line and b'"eval_' not in line


class RunOutline(RunReader):
    """A run with the same status, step, summary and newest values as in `RunReader`, but gaps in `metrics`.

    It serves commands that open every run of a project.
    """

    def _read_records(self) -> bool:
        if self.is_external:  # any of its records may be the last to have some metric
            return super()._read_records()
        has_new_records = False
        for lines in self._records.read():
            # A step is kept if an evaluation or a save follows it, since those refer to it.
            is_plain = [*map(_is_plain_step, lines), False]
            triples = zip(lines, is_plain, is_plain[1:], strict=False)
            self._add(parse(line) for line, plain, next_plain in triples if not (plain and next_plain))
            has_new_records |= bool(lines)
        return has_new_records
