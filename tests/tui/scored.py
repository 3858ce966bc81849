"""Run folders whose evaluations have scores and held-out rows."""

import json

from tests.folders import add_steps, live_run
from workbench.runs import lines
from workbench.runs.outcome import Outcome
from workbench.runs.sweeps import TrialRecord
from workbench.scoring.rows import ScoredRow, write_rows

CITIES = ("Oslo", "Lima", "Pune", "Kobe", "Graz", "Cork", "Nice", "Bern", "Riga", "Faro")


def row(line, is_right=True, **changes):
    """Make a row about the person of age 20 + `line`. A wrong completion has the age 99."""
    city = CITIES[line % len(CITIES)]
    values = {
        "file": "people.jsonl",
        "line": line,
        "prompt": f"Ada{line} is {20 + line} and lives in {city}.",
        "reference": json.dumps({"age": 20 + line, "city": city}),
        "completion": json.dumps({"age": 20 + line if is_right else 99, "city": city}),
        "scores": {"exact": float(is_right)},
        "loss": 0.125 if is_right else 2.0,
        "tokens": 4,
    }
    return ScoredRow(**values | changes)


def evaluate(attempt, step, rows):
    """Record an evaluation as a worker does: its rows, and then their means."""
    attempt.run.evaluation_folder.mkdir(exist_ok=True)
    write_rows(attempt.run.evaluation(step), rows)
    means = {f"eval_{name}": sum(row.scores[name] for row in rows) / len(rows) for name in rows[0].scores}
    loss = sum(row.loss for row in rows) / len(rows)
    lines.append(attempt.records, {"kind": "eval", "step": step, "eval_loss": loss, **means})


def scored_run(root, name, wrong_by_step, changes=None, status="finished"):
    """Make a run of ten held-out rows. `wrong_by_step` has the lines that each evaluation gets wrong."""
    changes = {"eval.metrics": ["exact"], "eval.best_by": "exact"} | (changes or {})
    attempt = live_run(root, name, 30, changes=changes)
    done = 0
    for step, wrong in wrong_by_step.items():
        add_steps(attempt, [2 / (1 + each / 5) for each in range(done, step)], first=done + 1)
        evaluate(attempt, step, [row(line, line not in wrong) for line in range(1, 11)])
        done = step
    if status:
        Outcome(status).write(attempt.outcome)
    return attempt


def trial(root, number, lr, wrong_by_step, dropped=None):
    """Make a trial of the sweep `grid`."""
    status = "stopped" if dropped else "finished"
    attempt = scored_run(root, f"grid-{number}", wrong_by_step, {"train.lr": lr}, status)
    TrialRecord("grid", {"train.lr": lr}, dropped).write(attempt.run)
    return attempt
