import pytest
from jinja2 import DictLoader, Environment

from tests.cli import call
from workbench.config.sandbox import render_within_limits

LOADER = DictLoader({"part": '"lr": {{ lr }}'})
VARIABLES = {"lr": 1e-4, "ranks": 8}


def loop(body, count=99999):
    return f"{{% for i in range({count}) %}}{body}{{% endfor %}}"


def grown(start, step):
    return f"{{% set n = namespace(x={start}) %}}" + loop(f"{{% set n.x = {step} %}}", 99) + "{{ n.x }}"


ENDLESS = {
    "nested empty loops": loop(loop("")),
    "many short loops": loop(loop(loop(loop("", 99), 99), 99), 99),
    "a loop that skips every item": loop("{% for j in range(99999) if false %}{% endfor %}"),
    "statements with no expression": loop("{% set x %}{% endset %}" * 100),
    "includes": loop("{% set x %}{% include 'part' %}{% endset %}"),
    "a macro that calls itself twice": (
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}"
    ),
    "a recursive loop": "{% for i in 'ab' recursive %}{{ loop('ab') if loop.depth < 50 }}{% endfor %}",
    "nested call blocks": (
        "{% macro twice() %}{{ caller() }}{{ caller() }}{% endmacro %}"
        + "{% call twice() %}" * 40
        + "{% endcall %}" * 40
    ),
    "tests inside a filter": loop("{% set x = range(99999) | select('odd') | list %}"),
    "a power": "{{ 9 ** (9 ** 9) }}",
    "repeated squaring": grown(3, "n.x * n.x"),
    "repeated text": "{{ 'a' * 10**12 }}",
    "a repeated list": "{{ 10**12 * [1] }}",
    "doubled text": grown("'a'", "n.x ~ n.x"),
    "a list that holds another twice": grown("[]", "[n.x, n.x]"),
    "a namespace that holds another twice": grown(1, "namespace(a=n.x, b=n.x)"),
    "padding by a filter": "{{ 'a' | center(10**12) }}",
    "padding by a mapped filter": "{{ ['a'] | map('center', 10**12) | list }}",
    "padding by a method": "{{ 'a'.ljust(10**12) }}",
    "a width after %": "{{ '%999999999999d' % 1 }}",
    "a width as an argument": "{{ '%*d' | format(10**12, 1) }}",
    "a width in braces": "{{ '{:{}}'.format(1, 10**12) }}",
    "rounding": "{{ 1 | round(-10**12) }}",
    "slices": "{{ [1] | slice(10**12) | list }}",
    "replacing": "{{ ('a' * 99999) | replace('a', 'b' * 99999) }}",
    "joining": "{{ ('a' * 99999).join(range(9999) | map('string')) }}",
    "summing lists": "{{ ([[1]] * 30000) | sum(start=[]) }}",
    "too much to compile": "{{ 1 }}" * 100_000,
}


@pytest.mark.parametrize("source", ENDLESS.values(), ids=list(ENDLESS))
def test_a_template_that_would_compute_for_long_is_refused(source):
    with pytest.raises(ValueError, match="the limit of"):
        render_within_limits(source, VARIABLES, LOADER)


ORDINARY = [
    "{% include 'part' %}{% include 'none' ignore missing %}{% block a %}b{% endblock %}{{ self.a() }}",
    "{% set a, b = 1, 2 %}{{ a + b }} {{ [1, 2, 3][1:] }} {{ x is defined }} {{ x | default(500000000) }}",
    "{{ 5 * 10**8 // ranks }} {{ 2 ** -3 }} {{ 1 ** 99999 }} {{ 7 % 3 }} {{ 5e8 | int }} {{ lr | round(5) }}",
    "{{ '%d %.2e' % (500000000, lr) }} {{ '{{\"a\": 500000000, \"b\": {:.3f}}}'.format(lr) }}",
    "{% filter upper | replace('A', 500000000) %}a{% endfilter %}{% set x | trim %} a {% endset %}{{ x }}",
    "{% macro m(a, b=2) %}{{ a, b, varargs, caller(3) }}{% endmacro %}{% call(c) m(1) %}{{ c }}{% endcall %}",
    "{% for k, v in {'a': 1, 'b': [2]}.items() %}{{ k.upper() }}{{ v | tojson(indent=2) }}{% endfor %}",
    "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a }}{% endfor %}",
    "{{ range(9) | select('odd') | map('string') | join(', ') }} {{ range(1000) | sum }}",
    "{% set n = namespace(sum=0) %}" + loop("{% set n.sum = n.sum + i %}", 5000) + "{{ n.sum }}",
]


@pytest.mark.parametrize("source", ORDINARY)
def test_an_ordinary_template_renders_as_in_plain_jinja(source):
    expected = Environment(loader=LOADER).from_string(source).render(VARIABLES)
    assert render_within_limits(source, VARIABLES, LOADER) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [(loop(loop("")), "100,000 steps"), ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion")],
    ids=["loops", "recursion"],
)
def test_the_command_names_the_line_that_went_on_too_long(tmp_path, monkeypatch, capsys, line, cause):
    (tmp_path / "wb.yaml").write_text("deepspeed: {template: own.j2}\n")
    (tmp_path / "own.j2").write_text(f"{{\n{line}\n}}")
    status, _, errors = call(monkeypatch, capsys, tmp_path, "config", "render")
    assert status == 2 and "own.j2:2" in errors and cause in errors
