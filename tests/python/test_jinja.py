"""braid's Jinja beside Python's, as transformers configures that; and its refusals and limits."""

import os
import random
import warnings

import pytest
from chat_probe import probe
from transformers.utils.chat_template_utils import _compile_jinja_template

COUNT = int(os.environ.get("BRAID_JINJA_CASES", "2000"))
VARIABLES = {
    "s": "\u00a0 Naïve 日本 it's\tA-b\u3000\n",
    "q": 'say "hi" \\ \x00\x7f\u200b🦜\r\nnext\u2028',
    "n": 7,
    "x": 2.5,
    "xs": [3, 1, 2, 1],
    "words": ["b", "A", "a", "É"],
    "d": {"z": 1, "a": [1e22, 1e-7, 100.0, None, True], "é": {}, "items": "own"},
    "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "calls": [{"id": 1}]}],
}

CASES = r"""
{{ 'a' "b" 'c\n\x41\u00e9\101\q\'' }} {{ 1_000 }} {{ 1e3 }} {{ 1.5E-7 }} {{ 1e16 }} {{ 1e15 }} {{ xs.0 }}
{{ d }} {{ q }} {{ [q, s, (1,), (), (1, 2), none, nothing] }} {{ 1, 2 }} {{ {'a': {'b': 1}}}}
{{ d|tojson }} {{ d|tojson(indent=2) }} {{ q|tojson(ensure_ascii=true) }} {{ {1: [], none: 2}|tojson(indent='\t') }}
{{ d|tojson(separators=(',', ':'), sort_keys=true) }} {{ xs|tojson(indent=0) }}
{{ d.items()|list }} {{ d['items'] }} {{ d.update is defined }} {{ messages[0]['keys'] is defined }} {{ s.x }}
{{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 7 / 2 }} {{ 2 ** 3 ** 2 }} {{ -x // 2 }} {{ 1 + 2 ~ 3 * 4 if 0 else +n }}
{{ 1 < n < 9 }} {{ 1 < n < 3 }} {{ n not in xs }} {{ not n in xs }} {{ '' or 0 or [] }} {{ n and s }} {{ 1 if 0 }}
{{ s[3] }} {{ s[-4:2:-2] }} {{ s[5:9] }} {{ s[::-1] }} {{ xs[-9:9] }} {{ xs[9] }} {{ s|length }} {{ '-' * 3 }}
{{ s.split() }} {{ s.split(none, 1) }} {{ s.rsplit(none, 2) }} {{ 'aaa'.rsplit('aa') }} {{ q.splitlines(true) }}
{{ s.title() }} {{ s|title }} {{ 'ßİ'|upper|lower }} {{ 'éA'|capitalize }} {{ s.strip('\u00a0 Na\n') }} {{ s|trim }}
{{ s.find('本') }} {{ s.rfind('t', 2) }} {{ s.count('') }} {{ s.partition('v') }} {{ s.rpartition('?') }}
{{ s.replace('', '-', 4) }} {{ s.startswith(('x', 'N'), 2) }} {{ 'ab'.removeprefix('a') }} {{ '12'.isdigit() }}
{{ '%s %d %r %.2f %%' % (s, x, q, x) }} {{ '{} {{}} {a}'.format(1, a=d) }} {{ '%s!'|format(xs) }} {{ '%s' % n }}
{{ words|sort }} {{ words|sort(true, true) }} {{ words|unique|list }} {{ words|max }} {{ xs|sum }} {{ d|dictsort }}
{{ messages|selectattr('role', 'equalto', 'user')|map(attribute='content')|join(',') }} {{ xs|reject('odd')|list }}
{{ messages|map(attribute='calls', default=0)|list }} {{ words|map('replace', 'a', 'b')|list }} {{ xs|select('>', 1)|first }}
{{ 1 if []|select else 0 }} {% set g = xs|select %}{{ g|first }}{{ g|list }}{{ g|list }} {{ xs|reverse|list }}
{{ '3.9'|int }} {{ 'x'|int(5) }} {{ ' 2 '|float }} {{ x|round }} {{ 2.675|round(2) }} {{ x|round(0, 'ceil') }} {{ -n|abs }}
{{ 'a\n\nb'|indent }} {{ 'a\n\nb'|indent('>', true, true) }} {{ no|default(1) }} {{ ''|d(2, true) }} {{ none|default(3) }}
{{ '<' + '<'|safe }} {{ '<' ~ '<'|safe }} {{ q|e }} {{ range(5, 0, -2)|list }} {{ dict(d, z=2) }} {{ dict([(1, 2)], **{'a': 1}) }}
{{ n is divisibleby 7 }} {{ true is number }} {{ true is integer }} {{ s is sequence }} {{ n is not in xs }} {{ 0 is sameas false }}
{% for a in xs if a > 1 %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.previtem }}{{ loop.last }}{{ loop.cycle('x', 'y') }}{% endfor %}
{% for k, v in d|items %}{% if k == 'a' %}{% continue %}{% elif k == 'items' %}{% break %}{% endif %}{{ k }}{% endfor %}
{% for a in [] %}x{% else %}empty{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}
{% set t = 0 %}{% for a in xs %}{{ t }}{% set t = t + a %}{{ t }}{% endfor %}{{ t }}{% if n %}{% set t = 9 %}{% endif %}{{ t }}
{% set ns = namespace(t=0) %}{% for a in xs %}{% set ns.t = ns.t + a %}{% endfor %}{{ ns.t }}{{ ns['t'] }}{{ ns.u }}
{% set a, b = 1, 2 %}{% set c | upper %}x{{ a }}{% set b = 3 %}{% endset %}{{ c }}{{ b }}{% filter trim %} a {% endfilter %}
{% macro f(a, b=a + 1, c=0) %}{{ a }}{{ b }}{{ c }}{{ late }}{{ f(a - 1) if a }}{% endmacro %}{% set late = '!' %}{{ f(2, c=5)|length }}
{% macro f(a) %}{{ a is defined }}{{ v }}{% endmacro %}{% for v in xs %}{{ f() }}{% endfor %}{% with n = n + 1 %}{{ n }}{% endwith %}{{ n }}
{% generation %}{% set n = 1 %}{{ n }}{% endgeneration %}{{ n }} {% raw %}{{ n }}{% if %}{% endraw %}{# {{ #}
""".strip().splitlines()  # noqa: E501


def expected(source):
    try:
        with warnings.catch_warnings(action="ignore"):
            return _compile_jinja_template(source).render(VARIABLES)
    except Exception:
        return None


def render(bin_dir, sources, variables=VARIABLES):
    return probe(bin_dir, [{"template": source, "variables": variables} for source in sources])


def test_each_feature_gives_pythons_text(bin_dir):
    for source, reply in zip(CASES, render(bin_dir, CASES), strict=True):
        assert reply == {"text": expected(source)}, source


def test_white_space_around_tags_is_pythons(bin_dir):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices([" ", "\n", "\t", "\r\n", "a", "\u00a0", "{ ", "}"], k=rng.randrange(4)))

    def tag(opening, inside, closing):
        signs = ["", "", "-", "+"]
        return f"{text()}{opening}{rng.choice(signs)} {inside} {rng.choice(signs)}{closing}{text()}"

    def piece():
        pair = rng.choice([("if n", "endif"), ("raw", "endraw"), ("for a in 'xy'", "endfor")])
        return rng.choice([tag("{{", "n", "}}"), tag("{#", "c", "#}"), "".join(tag("{%", s, "%}") for s in pair)])

    sources = ["".join(piece() for _ in range(3)) for _ in range(COUNT // 2)]
    for source, reply in zip(sources, render(bin_dir, sources), strict=True):
        assert reply.get("text") == expected(source), source


ATOMS = [*VARIABLES, "nothing", "none", "true", "0", "1", "-2", "0.5", "''", "'a'", "' '", "'role'", "[]", "(1, 'a')"]
# `if n` keeps Jinja from slicing constants while it compiles, which it does by other rules.
FORMS = [
    *(f"(@ {op} @)" for op in ["+", "-", "*", "/", "//", "%", "~", "==", "!=", "<", ">=", "in", "and", "or"]),
    *(f"(@ is {test})" for test in ["defined", "string", "mapping", "iterable", "sequence", "number", "none", "odd"]),
    *(f"@|{f}" for f in ["length", "trim", "tojson", "string", "list", "first", "last", "upper", "int", "float"]),
    *(f"@|{f}" for f in ["join(@)", "default(@)", "replace(@, @)", "items|list", "select|list", "sort", "min", "sum"]),
    *(f"(@).{m}" for m in ["strip()", "lstrip(@)", "split(@)", "get(@)", "endswith(@)", "count(@)", "role", "join(@)"]),
    *[
        "(@)[@]",
        "(@ if n)[@:@]",
        "(@ if n)[::@]",
        "(not @)",
        "(-(@))",
        "(@ if @ else @)",
        "[@, @]",
        "{'k': @}",
        "@|dictsort",
    ],
]


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(ATOMS)
    first, *rest = rng.choice(FORMS).split("@")
    return first + "".join(random_expression(rng, depth - 1) + part for part in rest)


def test_a_random_expression_that_python_takes_gives_its_text(bin_dir):
    rng = random.Random(0)
    sources = ["{{ " + random_expression(rng, rng.randint(1, 3)) + " }}" for _ in range(COUNT)]
    wrong, equal = [], 0
    for source, reply in zip(sources, render(bin_dir, sources), strict=True):
        theirs = expected(source)
        if theirs is not None and "not supported" not in reply.get("error", ""):
            equal += 1
            wrong += [] if reply.get("text") == theirs else [(source, reply, theirs)]
    assert not wrong
    assert equal > COUNT / 2


NESTED_LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
GROWING = "{% set ns = namespace(v=START) %}{% for a in range(NUMBER) %}{% set ns.v = STEP %}{% endfor %}"


def growing(start, step, number=99999):
    return GROWING.replace("START", start).replace("STEP", step).replace("NUMBER", str(number))


REFUSALS = {
    "a\n{% include 'other.jinja' %}": "line 2: the statement 'include' is not supported",
    "{% import 'a' as b %}": "the statement 'import' is not supported",
    "{% extends 'a' %}": "the statement 'extends' is not supported",
    "\n\n{{ s|wordwrap }}": "line 3: the filter 'wordwrap' is not supported",
    "{{ s is prime }}": "the test 'prime' is not supported",
    "{{ s.zfill(3) }}": "the method 'zfill' of a str is not supported",
    "{{ s.__class__.__mro__ }}": "'__class__' is undefined",
    "{{ xs.append(1) }}": "'append' is undefined",
    "{% if n %}\n{% endfor %}": "line 2: expected 'elif' or 'else' or 'endif', but found 'endfor'",
    "{% for a in xs %}": "the template ends before 'endfor'",
    "{{ 'a }}": "a string has no end",
    "{% break %}": "'break' is outside a loop",
    "\n{{ raise_exception('Roles must alternate') }}": "line 2: the template says: Roles must alternate",
    "{{ 'a' + messages[1].content }}": "'+' does not apply to str and None",
    "{{ 2 ** 64 }}": "beyond 64 bits",
    "{{ range(10 ** 9) }}": "more than 100000 numbers",
    "{{ " + "(" * 5000 + " }}": "the template ends before '}}'",
    "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}": "more than 100 levels deep",
    "{{ n" + "|abs" * 5000 + " }}": "more than 100 levels deep",
    "{% if n %}" * 5000: "more than 100 levels deep",
    "a" * (2 << 20): "at most 1048576 are allowed",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "macros call each other too deeply",
    NESTED_LOOPS.replace("BODY", ""): "steps, which is the limit",
    NESTED_LOOPS.replace("BODY", "text" * 100): "bytes, which is the limit",
    "{{ 1 ** 9999999999999 }}": "steps, which is the limit",
    "{{ 'a' * 9999999999999 }}": "which is the limit",
    growing("'a'", "ns.v + ns.v"): "which is the limit",
    growing("[1]", "ns.v + ns.v"): "which is the limit",
    growing("[]", "[ns.v]"): "more than 128 levels deep",
    growing("[]", "[ns.v, ns.v]", 100) + "{{ ns.v }}": "which is the limit",
}


@pytest.mark.parametrize("source", REFUSALS, ids=range(len(REFUSALS)))
def test_a_template_is_refused_with_its_line_and_the_cause(bin_dir, source):
    (reply,) = render(bin_dir, [source])
    assert reply["error"].startswith("line ")
    assert REFUSALS[source] in reply["error"]


def test_the_limits_grow_with_the_input(bin_dir):
    messages = [{"content": "word " * 200}] * 5000
    source = "{% for m in messages %}{% for w in m.content.split() %}{{ w|upper }} {% endfor %}{% endfor %}"
    assert render(bin_dir, [source], {"messages": messages}) == [{"text": "WORD " * 1_000_000}]
