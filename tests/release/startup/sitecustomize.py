"""Python runs this at the start of every process that these tests cause, supervisors and workers too.

It confines `workbench` to one source tree, and can hold a worker at a step so that a test stops it there.
"""

import os
import sys
import time
from pathlib import Path


class OneTree:
    """An import finder that takes `workbench` from one folder only.

    PYTHONPATH is not enough: an editable install supplies any module that the folder lacks.
    """

    def __init__(self, tree, witnesses):
        self.tree = Path(tree).resolve()
        self.witnesses = Path(witnesses)

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] != "workbench":
            return None
        for finder in sys.meta_path:
            if finder is self:
                continue
            spec = finder.find_spec(name, path, target)
            if spec and self._holds(spec):
                if name == "workbench":
                    (self.witnesses / str(os.getpid())).write_text(spec.origin)
                return spec
        raise ModuleNotFoundError(f"No module named {name!r} in {self.tree}", name=name)

    def _holds(self, spec):
        places = [spec.origin] if spec.origin else spec.submodule_search_locations
        return all(Path(place).resolve().is_relative_to(self.tree) for place in places)


def hold(attempt, step):
    """Make the worker wait at the end of `step`, as it writes the record, until it is asked to stop.

    The worker appends a line to rows.jsonl and then to records.jsonl for each step, and only afterwards looks
    for requests. An audit hook sees it open the second file, so none of wb's code has to be patched.
    """
    records = str(attempt / "records.jsonl")
    rows = attempt / "rows.jsonl"

    def on_event(event, arguments):
        if event != "open":
            return
        path, _, flags = arguments
        if str(path) != records or not flags & (os.O_WRONLY | os.O_RDWR):
            return
        if rows.exists() and len(rows.read_bytes().splitlines()) == step:
            (attempt / "held").touch()
            deadline = time.monotonic() + 300
            while not (attempt / "stop.request").exists() and time.monotonic() < deadline:
                time.sleep(0.02)

    sys.addaudithook(on_event)


sys.meta_path.insert(0, OneTree(os.environ["PIN_TREE"], os.environ["PIN_WITNESSES"]))
if "PIN_HOLD_STEP" in os.environ:
    hold(Path(os.environ["PIN_HOLD_ATTEMPT"]), int(os.environ["PIN_HOLD_STEP"]))
