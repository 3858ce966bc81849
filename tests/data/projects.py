"""Projects to prepare, and ways to read what comes out."""

import json
from itertools import groupby

import pytest

from workbench.config.project import Project
from workbench.config.schema import Settings
from workbench.data.encoding import open_reader
from workbench.data.prepare import examine, prepare
from workbench.data.sources import columns_of, find_source
from workbench.errors import WorkbenchError
from workbench.models.locate import locate_model


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def numbered(count, tag="q"):
    return [{"prompt": f"{tag}{number}", "completion": f"a{number}"} for number in range(count)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def project_of(root, rows=None, *, model="tiny", objective="sft", seed=0, run=None, **data):
    (root / "wb.yaml").touch()
    if rows is not None:
        write_rows(root / "rows.jsonl", rows)
    data = {"train": "rows.jsonl", "eval_fraction": 0} | data
    return Project(root, Settings(model=model, objective=objective, seed=seed, data=data, train=run or {}))


def prepared(root, rows=None, **settings):
    project = project_of(root, rows, **settings)
    return prepare(project, locate_model(project))


def examined(root, rows=None, **settings):
    project = project_of(root, rows, **settings)
    return examine(project, locate_model(project))


def read(root, name, content=None, **settings):
    """A file's rows, shaped but not tokenized, and the report on them."""
    if content is not None:
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    project = project_of(root, train=name, **settings)
    reader, report = open_reader(project, find_source(project, "data.train", name, columns_of(project)))
    return [row for batch in reader.batches() for row in batch], report


def turn_contents(root, name, content=None, **settings):
    """The contents of each row's turns."""
    rows, _ = read(root, name, content, **settings)
    return [[turn["content"] for turn in row.content.sides[0].messages] for row in rows]


def warnings_in(root, name, **settings):
    """The warnings from reading a file, one a line."""
    _, report = read(root, name, **settings)
    return "".join(f"{finding.message}\n" for finding in report.findings(8) if finding.level == "warning")


def refusal(call, *arguments, **settings):
    with pytest.raises(WorkbenchError) as caught:
        call(*arguments, **settings)
    assert caught.value.exit_code == 2
    return f"{caught.value}\n{caught.value.fix}"


def findings_of(dataset):
    return "\n".join(f"{finding.level}: {finding.where}: {finding.message}" for finding in dataset.findings)


def trained(example, tokenizer):
    """Each run of tokens with a loss, as text."""
    runs = groupby(example.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(run)) for has_loss, run in runs if has_loss]
