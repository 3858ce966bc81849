"""Imports the user's functions, and tries the rewards on the references, before a run is made.

It is the only part of a launch that runs the user's code, so `wb config check` leaves it out.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain

from tokenizers import Tokenizer

from workbench.config.project import Project
from workbench.config.scorer_settings import Reward
from workbench.data.dataset import Dataset, Example
from workbench.data.tool_schemas import tool_functions
from workbench.errors import WorkbenchError
from workbench.findings import Finding
from workbench.scoring.checks import MISSING_COLUMN, require_columns
from workbench.scoring.forms import Progress
from workbench.scoring.scorers import Completed, RuleRewards, Scorers
from workbench.scoring.user_code import MISSING_MODULE, UserCode

ROWS_TRIED = 16
WRONG_ANSWER = "I do not know."
_WRITTEN_AS = (
    "\\boxed{ANSWER}",
    "#### ANSWER",
    "Answer: ANSWER",
    "<answer>ANSWER</answer>",
    "<think>\n...\n</think>\n<answer>\nANSWER\n</answer>",
)
"""The forms that rewards commonly ask for. The warning names the first under which the answer earns."""
_ALREADY_CHECKED = ("exact", "number", "json", "json_fields")
"""A reference passes these unless `reference_warnings` has named it."""

Score = Callable[[Sequence[str]], list[float | None]]
"""Gives one reward of a completion for each of the tried rows."""


def try_scorers(project: Project, dataset: Dataset, is_queued: bool) -> list[Finding]:
    """Refuse a function that lacks a column or a module. Warn of any other failure, and of idle rewards.

    Those are only warnings, since a function may need what only a worker has, such as a GPU or its rank.
    """
    findings: list[Finding] = []
    rollouts = project.settings.rollouts
    try:
        with closing(Scorers(project, project.settings.eval.metrics)) as metrics:
            require_columns(metrics.functions.values(), [held_out[0] for held_out in dataset.eval.values()])
    except WorkbenchError as error:
        findings.append(_as_warning(error, is_queued))
    if not rollouts:
        return findings
    try:
        with closing(RuleRewards(project, rollouts.rewards, False, rollouts.reward_timeout)) as rewards:
            stores = chain(dataset.stores, dataset.eval_stores)
            require_columns(rewards.functions.values(), [store[0] for store in stores if len(store)])
            findings += _try_rewards(project, rewards, dataset)
    except WorkbenchError as error:
        findings.append(_as_warning(error, is_queued))
    try:
        with closing(UserCode(project)) as code:
            for function in tool_functions(project).values():
                code.parameters(function)
    except WorkbenchError as error:
        findings.append(_as_warning(error, is_queued))
    return findings


def _as_warning(error: WorkbenchError, is_queued: bool) -> Finding:
    """Raise an error that the run would meet for certain, and make a warning of any other."""
    code = error.findings[0].code
    # A cluster's nodes may have modules that its login node lacks.
    if code == MISSING_COLUMN or (code == MISSING_MODULE and not is_queued):
        raise error
    return Finding.at("warning", error.place, f"in a trial before the run, it {error.message}", error.fix)


def _try_rewards(project: Project, rewards: RuleRewards, dataset: Dataset) -> list[Finding]:
    tried = {name: rule for name, rule in rewards.rules.items() if rule.check not in _ALREADY_CHECKED}
    if not tried:
        return []
    count = min(ROWS_TRIED, len(dataset.train))
    rows = [dataset.train[index * len(dataset.train) // count] for index in range(count)]
    rows = list(filter(_has_answer, rows)) or rows
    tokenizer = Tokenizer.from_file(str(dataset.tokenizer_file))
    findings = []
    for name, rule in tried.items():

        def score(texts: Sequence[str], name: str = name) -> list[float | None]:
            texts = [text.encode(errors="replace").decode() for text in texts]  # it may hold half a character
            ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
            batch = list(map(Completed, rows, texts, ids))
            return rewards.scores_by(name, batch, Progress(0, dataset.steps), {})

        try:
            if problem := _earns_nothing(rule, rows, score):
                where = project.where(project.settings.spec.key("rewards"))
                shown = rule.function or rule.check or f"the pattern {rule.pattern!r:.60}"
                message, fix = problem
                findings.append(Finding.at("warning", where, f"under {shown}, {message}", fix))
        except WorkbenchError as error:
            findings.append(_as_warning(error, is_queued=True))
    return findings


def _has_answer(row: Example) -> bool:
    """Tell whether a row's reference is a completion. A list or an object only describes the right ones."""
    return row.reference is not None and not row.row_values.get("is_structured")


def _is_nothing(right: float | None, wrong: float | None) -> bool:
    """Tell whether the right answer's score is no reward, given a wrong answer's.

    0 is one if a wrong answer gets less. A score below 0 that depends on the text is a cost, as of length.
    """
    if right is None or right > 0:
        return False
    return right == wrong or (right == 0 and (wrong or 0) >= 0)


def _earns_nothing(rule: Reward, rows: Sequence[Example], score: Score) -> tuple[str, str] | None:
    """Return what is wrong and its fix, if the reference earns nothing in most rows that get a score."""
    if not any(map(_has_answer, rows)):
        score([WRONG_ANSWER] * len(rows))  # which still shows whether it can be called
        return None
    right = score([str(row.reference) for row in rows])
    if all(value is None for value in right):
        fix = "Check that it reads the right column, and can parse what that holds."
        return f"the right answer earns nothing: it gives None in all {len(rows)} rows that were tried", fix
    if rule.weight <= 0 or all(value is None or value > 0 for value in right):
        return None
    wrong = score([WRONG_ANSWER] * len(rows))
    failing = [row for row, *scores in zip(rows, right, wrong, strict=True) if _is_nothing(*scores)]
    scored = sum(value is not None for value in right)
    if 2 * len(failing) <= scored:
        return None
    first = failing[0]
    message = (
        f"the right answer earns nothing in {len(failing)} of the {scored} rows that were tried, "
        f"such as {first.reference!r:.60} at {first.file}:{first.line}"
    )
    for form in _WRITTEN_AS:
        scores = score([form.replace("ANSWER", str(row.reference)) for row in rows])
        if 2 * sum(value is not None and value > 0 for value in scores) > scored:
            shown = form.replace("\n", "\\n")
            return message, f"It earns when written as {shown}, so make sure that the prompts ask for that."
    return message, "Check the reward, unless it is meant to judge only the form of a completion."
