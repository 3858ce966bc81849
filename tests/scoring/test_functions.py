"""The user's functions: their forms, how their files are imported, and how their failures are reported."""

import re
import time
from types import SimpleNamespace

import psutil
import pytest

from tests.projects import project_at
from workbench.errors import WorkbenchError
from workbench.scoring.checks import check_scorers
from workbench.scoring.scorers import Completed, RuleRewards, Scorers
from workbench.scoring.user_code import CallFailed, UserCode

QUESTION = [{"role": "user", "content": "Q"}]


def completed(text, line=1, ids=(), **values):
    case = SimpleNamespace(messages=QUESTION, reference="7", file="d.jsonl", line=line, row_values=values)
    return Completed(case, text, ids)


def rewards_of(root, source, *entries, timeout=None):
    (root / "r.py").write_text(source)
    project = project_at(root, {"objective": "grpo", "grpo.rewards": list(entries or ["r.py:f"])})
    check_scorers(project, project.settings.grpo.rewards, "grpo.rewards")
    return RuleRewards(project, project.settings.grpo.rewards, timeout=timeout)


FORMS = """
import asyncio
import functools

def trl(prompts, completions, completion_ids, level, trainer_state, log_metric, **others):
    assert (prompts, completions, completion_ids) == (["Q", "Q"], ["a", "bb"], [[5], [6, 7]])
    assert (others["kind"], trainer_state.global_step, trainer_state.max_steps) == (["x", None], 3, 9)
    others["log_extra"]("seen", completions)
    log_metric("calls", 1)
    return [level[0], None]

def chat(prompts, completions):
    assert prompts == [[{"role": "user", "content": "Q"}]] * 2
    return (len(turn["content"]) for [turn] in completions if turn["role"] == "assistant")

def verl(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, extra_info) in [("sums", {"n": 1}), (None, {})]
    return {"score": ground_truth == {"target": [1]}, "size": len(solution_str), "said": solution_str}

def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [truth == "7" for truth in ground_truths]

def own(completion, level, unknown=10, **others):
    assert (others["prompt"], others["reference"]) == ("Q", "7")
    return level + unknown + ("kind" in others)

async def later(completions, **_):
    await asyncio.sleep(0)
    return [0.5, float("nan")]

def make(weight):
    return lambda completion_ids, **_: [weight * len(ids) for ids in completion_ids]

made = make(3)
bound = functools.partial(own, unknown=0)
"""


def test_each_form_gets_its_arguments_and_each_reward_is_kept_apart(tmp_path):
    names = ["trl", "verl", "verl_batch", "own", "later", "made", "bound"]
    entries = [f"r.py:{name}" for name in names] + [{"function": "r.py:chat", "chat": True, "weight": 2}]
    columns = {"level": 4, "kind": "x", "data_source": "sums", "extra_info": {"n": 1}}
    batch = [
        completed("a", ids=[5], columns=columns, ground_truth={"target": [1]}),
        completed("bb", ids=[6, 7], columns={"level": 1}),
    ]
    scores = rewards_of(tmp_path, FORMS, *entries).score(batch, step=3, steps=9)
    assert scores.by_name == [
        dict(trl=4, verl=1, verl_batch=0, own=15, later=0.5, made=3, bound=5, chat=1),
        dict(trl=None, verl=0, verl_batch=1, own=11, later=None, made=6, bound=1, chat=2),
    ]
    assert scores.totals == [30.5, 23]
    assert scores.logged == {"calls": [1], "size": [1, 2]}


def test_a_completion_with_no_score_has_no_total_and_is_left_out_of_a_metric(tmp_path):
    rewards = rewards_of(tmp_path, "def f(completions): return [len(text) or None for text in completions]")
    batch = [completed(""), completed("ab")]
    assert (rewards.score(batch).totals, rewards.score([]).totals) == ([None, 2], [])
    project = project_at(tmp_path, {"eval.metrics": ["r.py:f"]})
    assert Scorers(project, project.settings.eval.metrics).score_all(batch) == [{}, {"f": 2}]


def test_every_entry_has_a_name_of_its_own(tmp_path):
    entries = ["exact", "exact", {"pattern": "a"}, {"pattern": "b", "name": "pattern"}]
    assert rewards_of(tmp_path, "", *entries).names == ["exact", "exact_2", "pattern_2", "pattern"]


POOLED = """
import multiprocessing, signal
from dataclasses import dataclass
{imports}

@dataclass
class Size:
    value: "int"

def measure(text):
    return Size(len(text) * FACTOR)

def f(completions):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which only the main thread may do
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        return [size.value for size in pool.map(measure, completions)]

if __name__ == "__main__":
    raise SystemExit("run as a script")
"""


@pytest.mark.parametrize(
    ("file", "imports", "method"),
    [
        ("own/pooled.py", "from factor import FACTOR", "spawn"),
        ("package/pooled.py", "from .factor import FACTOR", "spawn"),
        ("own/math.py", "from math import floor; FACTOR = floor(2.5)", "fork"),
    ],
)
def test_a_file_is_an_ordinary_module(tmp_path, file, imports, method):
    path = tmp_path / file
    path.parent.mkdir()
    path.write_text(POOLED.format(imports=imports, method=method))
    path.with_name("factor.py").write_text("FACTOR = 2")
    if path.parent.name == "package":
        path.with_name("__init__.py").touch()
    assert rewards_of(tmp_path, "", f"{file}:f").score([completed("abc")]).totals == [6]


HANGS = """import re, subprocess, pathlib
def f(completions):
    if "stuck" in completions:
        pathlib.Path(__file__).with_name("pid").write_text(str(subprocess.Popen(["sleep", "99"]).pid))
        re.match("(a*)*b", "a" * 99)
    return [1] * len(completions)
"""


def has_ended(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_a_function_that_hangs_is_ended_with_what_it_started_and_its_row_is_named(tmp_path):
    rewards = rewards_of(tmp_path, HANGS, timeout=0.7)
    with pytest.raises(
        WorkbenchError, match=r"r\.py:f: did not return within 0.7 s .* d\.jsonl:8$"
    ) as raised:
        rewards.score([completed("fine", 7), completed("stuck", 8), completed("fine", 9)])
    assert raised.value.fix.startswith("Correct line 5 of r.py, or raise grpo.reward_timeout")
    assert has_ended(int((tmp_path / "pid").read_text()))
    assert rewards.score([completed("fine")]).totals == [1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1 / len(text) for text in completions]", r"raised ZeroDivisionError.* d\.jsonl:2 .*line 2"),
        ("return [len(text) or os._exit(3) for text in completions]", r"with status 3 .* d\.jsonl:2 "),
        ("return [1 / (len(completions) - 2)]", r"on a batch of 2, which begins at d\.jsonl:1"),
        ("return [1]", "returned a list of 1 for a batch of 2"),
        ("return lambda: 1", "returned '<function>'"),
        ("return [1, 1.7e308]", r"returned 1.7e\+308 for the prompt at d\.jsonl:2"),
        ("return [each[0]['content'] for each in completions]", "write {function: r.py:f, chat: true}"),
    ],
)
def test_a_failure_in_a_batch_is_traced_to_its_row(tmp_path, body, message):
    rewards = rewards_of(tmp_path, f"import os\ndef f(completions): {body}")
    with pytest.raises(WorkbenchError) as raised:
        rewards.score([completed("a", 1), completed("", 2)])
    assert re.search(message, f"{raised.value} {raised.value.fix}")


def test_a_call_survives_a_schedulers_signal_and_gives_any_result_as_text(tmp_path):
    (tmp_path / "t.py").write_text(
        "import os, pathlib\n"
        "def f(name):\n"
        "    if not os.path.exists(name):\n"
        "        pathlib.Path(name).touch()\n"
        "        os.kill(os.getpid(), 15)\n"
        "    return {1}\n"
    )
    code = UserCode(project_at(tmp_path))
    assert code.call("t.py:f", {"name": str(tmp_path / "signalled")}, 60, as_text=True) == "{1}"
    with pytest.raises(CallFailed) as raised:
        code.call("t.py:f", {}, 60)
    assert raised.value.problem.startswith("raised TypeError")
