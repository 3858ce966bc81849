"""What `number`, `json` and `math` take a text's answer to be."""

import json
import random
import signal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench.errors import WorkbenchError
from workbench.scoring.json_answers import MAX_DEPTH, json_equal, json_fields, json_valid
from workbench.scoring.math_answers import MathVerifier, delimited
from workbench.scoring.number_answers import final_number, same_number

NUMBERS = {
    "48/2 = 24\n#### 72": "72", "It costs $1,234.50.": "1234.5", "so x = -3": "-3", "10-3": "3",
    "a loss of -$5": "-5", "−7 degrees": "-7", "1,2,3": "3", "about .5": "0.5", "Done.5": "5",
    r"\boxed{18}": "18", r"\boxed{18} in 3 days": "18", r"\boxed{1}, no: \boxed{2} of 3": "2",
    r"7, in \boxed{}": "7", r"\boxed{\frac{1}{2}}": "1/2", r"-\dfrac{3}{4}": "-3/4", r"\frac{-3}{4}": "-3/4",
    r"\frac12": "1/2", "7/2": "3.5", "2 1/2 cups": "2.5", r"2\frac{1}{2}": "2.5", "2½": "2.5", "-¾": "-3/4",
    "step 2 7/2": "3.5", "on 12/25/2020": "2020", "$5/hour": "5", r"\boxed{1{,}000}": "1000", r"-\$5": "-5",
    "1.5e-3": "0.0015", r"3 \times 10^{4}": "30000", "25 m^2": "25", r"\boxed{25 \text{ m}^{2}}": "25",
    r"90^\circ": "90", r"90^{\circ}": "90", "78.5, using π": "78.5", "50%": "50",
}  # fmt: skip


@pytest.mark.parametrize("text", NUMBERS)
def test_the_final_number(text):
    assert final_number(text) == Fraction(NUMBERS[text])


@pytest.mark.parametrize(
    ("completion", "reference", "is_right"),
    [
        ("7/2", r"\frac{1}{2}", False), (r"\boxed{\frac{1}{2}}", "0.5", True), ("2/4", r"\frac12", True),
        ("0.333", "1/3", False), ("none", "none", False), ("2", r"\sqrt{2}", False), ("3", r"3\pi", False),
        ("2", r"\frac{\sqrt{3}}{2}", False), (r"so \dfrac{\sqrt{3}}{2}.", r"\frac{\sqrt{3}}{2}", True),
        (r"-\sqrt{2}", r"\sqrt{2}", False), ("2^{10}", "10", False), ("30 m^2", "25 m^2", False),
        ("x^2", "x^2", True), ("1/0", "0", False), ("9" * 5000, "9" * 4999 + "8", False),
    ],
    ids=lambda value: str(value)[:20],
)  # fmt: skip
def test_numbers_are_compared_by_value(completion, reference, is_right):
    assert same_number(completion, reference) == is_right


def test_every_spelling_of_a_fraction_has_its_value():
    rng = random.Random(0)
    for _ in range(200):
        top, bottom, sign = rng.randrange(2000), rng.randrange(1, 2000), rng.choice(["", "-"])
        for spelt in (f"{top:,}/{bottom:,}", rf"\frac{{{top}}}{{{bottom}}}"):
            for text in (f"Of 3, it is {sign}{spelt}.", rf"$\boxed{{{sign}{spelt}}}$ in 3 days"):
                assert final_number(text) == Fraction(f"{sign}{top}/{bottom}"), text


def test_no_jumble_of_symbols_raises():
    parts = [*'0123 .,/-^{}[]$e"\\:½π√٣', r"\frac", r"\boxed", r"\sqrt", r"\times", "10^", "```", "\n"]
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randrange(14)))
        assert same_number(text, text) == (final_number(text) is not None)
        assert json_equal(text, text) == json_valid(text)


REFERENCE = '{"name": "Ann", "age": 1, "pets": ["cat", "dog"]}'


@pytest.mark.parametrize(
    ("completion", "is_valid", "share"),
    [
        ('{"pets":["cat","dog"],"age":1.0,"name":"\\u0041nn"}', True, 1),
        (f"Here it is:\n```json\n{REFERENCE}\n```\nSee [1].", True, 1),
        (f"Fill {{name}} in: {REFERENCE} [1]", True, 1),
        (f'<think>{{"a": [</think>{REFERENCE}', True, 1),
        (REFERENCE.replace("1", "true"), True, 3 / 4),
        (REFERENCE.replace("1", '"1"'), True, 3 / 4),
        (REFERENCE.replace("1", "[1, 2]"), True, 3 / 4),
        (REFERENCE.replace("1", "1.00000000000000000001"), True, 3 / 4),
        ('{"name": "Ann", "age": 1, "pets": ["dog", "cat"]}', True, 2 / 4),
        ('{"name": "Ann", "age": 1, "pets": []}', True, 2 / 4),
        ('{"name": "Ann"}', True, 1 / 4),
        (REFERENCE[:-1] + ', "city": "a } b"}', True, 4 / 5),
        (f"[{REFERENCE}]", True, 0),
        (REFERENCE[:-1], False, 0),  # cut short, around a list that is valid by itself
        (REFERENCE[:-1] + ",}", False, 0),
        (REFERENCE.replace('"', "'"), False, 0),
        (REFERENCE.replace("1", "NaN"), False, 0),
        ("", False, 0),
    ],
)
def test_json_is_valid_equal_or_partly_right(completion, is_valid, share):
    assert json_valid(completion) == is_valid
    assert json_fields(completion, REFERENCE) == share
    assert json_equal(completion, REFERENCE) == (share == 1)


def test_json_may_be_nested_to_a_limit():
    depths = [MAX_DEPTH, MAX_DEPTH + 1, 20_000]
    assert [json_valid("[" * depth + "1" + "]" * depth) for depth in depths] == [True, False, False]


VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, "", "0", "}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("0a"), inner, max_size=2),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=60)
@given(VALUES, VALUES)
def test_json_is_equal_exactly_when_its_canonical_text_is(first, second):
    fenced = f"Sure:\n```json\n{json.dumps(first, indent=2)}\n```"
    assert json_equal(fenced, json.dumps(first))
    is_equal = json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)
    assert json_equal(fenced, json.dumps(second)) == is_equal


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"2\sqrt{3}", r"$2\sqrt{3}$"), ("2 sin x", "$2 sin x$"), (r"5\text{ feet }", r"$5\text{ feet }$"),
        (r"\$18", r"$\$18$"), ("$18", "$18$"), ("Pay $2 and $3.\n#### 5", "$5$"), ("$x$", "$x$"),
        (r"\boxed{1}", r"\boxed{1}"), ("It is 42", "It is 42"), ("", ""), ("xy + 1", "$xy + 1$"),
        (r"It is 2 \pi.", r"It is $2 \pi$"),
    ],
)  # fmt: skip
def test_only_a_bare_formula_is_put_between_dollars(text, expected):
    assert delimited(text) == expected


@pytest.fixture(scope="module")
def verifier():
    verifier = MathVerifier(time_limit=2)
    yield verifier
    verifier.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("completion", "reference", "is_right"),
    [
        (r"So $\boxed{\sqrt{12}}$.", r"2\sqrt{3}", True), ("The answer is 2", r"2\sqrt{3}", False),
        (r"\boxed{0.5}", r"\frac{1}{2}", True), ("7/2", r"\frac{1}{2}", False), ("1+2x", "2x+1", True),
        ("2x+1", "1", False), (r"\boxed{\{2,1\}}", r"\{1,2\}", True), (r"\boxed{(2,1)}", "(1,2)", False),
        (r"\boxed{[0,1)}", "[0,1]", False), ("She has 1,200 left.", "3*400 = 1200\n#### 1,200", True),
        (r"It is 2\sqrt{3}.", "2", False), (r"It is 2\sqrt{3}.", r"\sqrt{12}", True), ("east", "east", True),
        ("east", "west", False), ("So it is **42**.", "42", True), ("答案是42。", "42", True),
        ("It is 42.", "The answer is 42", True), ("no idea\ud800\n", "1", False), ("", "", False),
        (r"\begin{pmatrix}1\\2\end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", True),
    ],
    ids=ascii,
)  # fmt: skip
def test_math_is_compared_by_value(verifier, completion, reference, is_right):
    assert verifier.is_equal(completion, reference) == is_right


@pytest.mark.slow
def test_one_process_serves_until_it_runs_out_of_time_or_is_killed(verifier):
    assert verifier.is_equal("1", "1")
    first = verifier._process
    assert not verifier.is_equal("1", "2") and verifier._process is first

    with pytest.raises(TimeoutError):
        verifier.is_equal(r"\boxed{9^{9^{9^9}}}", "1")
    assert first.returncode == -signal.SIGPROF
    assert verifier.is_equal("2/4", "0.5")

    verifier._process.terminate()
    verifier._process.wait()
    assert verifier.is_equal("3", "3")


def test_a_broken_math_verify_is_an_error_and_not_a_wrong_answer(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('wrong antlr')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(WorkbenchError, match="status 1: ImportError: wrong antlr"):
        MathVerifier().is_equal("1", "1")
