"""A client's regexes, in a schema and by themselves, and its choices and Lark grammars."""

import itertools
import random
import re

import pytest
from llguidance import LLMatcher

from support.compiled_grammars import CompiledGrammar, schema_lark
from transom.services.router.errors import ApiError, LimitError
from transom.services.router.pipeline.schemas import constraints
from transom.services.router.pipeline.schemas.constraints import choice_rule, lark_rule, regex_rule
from transom.services.router.pipeline.schemas.enforceable import enforceable

SHORT_TEXTS = ["".join(text) for length in range(5) for text in itertools.product("ab-.", repeat=length)]


def of_pattern(pattern):
    return CompiledGrammar(schema_lark(enforceable({"type": "string", "pattern": pattern}, "tools")))


def of_rule(rule):
    """With something before it, as after a thought."""
    return CompiledGrammar(f'start: "<" answer\nanswer: {rule}\nother: "x"')


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*a)(?=.*b).{3,}$",
        r"^(?=a|b\.)",
        r"^(?!ab)",
        r"^(?!ab$).*$",
        r"^(?!$)",
        r"^(?!a|b-)[ab-]+$",
        r"^(?!(?:ab|b)$)\w+$",
        r"^(?!^[-.]*$).*$",
        r"^(?!a+$)",
        r"^(?!.*-)",
        r"^(?!\.)(?!.*\.\.)(?!.*\.$)[ab.]+$",
        r"^(?!.*[-.]{2})",
        r"^(?!-)[a-z-]+(?<!-)$",
    ],
)
def test_a_lookaround_at_either_end_keeps_its_meaning(pattern):
    grammar = of_pattern(pattern)
    assert list(filter(grammar.accepts_json, SHORT_TEXTS)) == list(filter(re.compile(pattern).search, SHORT_TEXTS))


@pytest.mark.parametrize(
    ("regex", "matching", "other"),
    [
        (r"\d{3}", "123", "١٢٣"),
        (r"a/b\/c\\/", "a/b/c\\/", "a"),
        ("a\nb", "a\nb", "ab"),
        (r"^yes$|^no$", "no", "yesno"),
        (r"\Aa{,2}\Z", "aa", "aaa"),
        (r"{a}", "{a}", "a"),
        (r"[^]+", "a\n", ""),
        (r"[^]a]", "b", "]"),
        (r"[a[]+", "a[", "]"),
        (r"[\s-x]", "-", "a"),
        (r"[[:upper:]][a-z&&[^b]]", "Aa", "Ab"),
        (r"\<(?<first>a)(?P<first>b)\>", "<ab>", "ab"),
        (r"\ud83d\ude00\u00e9\p{Lu}", "😀éA", "😀éa"),
        (r"(?i)a+?", "aA", "b"),
        ("(?x) a b # not (closed\n c", "abc", "a b c"),
        ("", "", "a"),
    ],
)
def test_a_regex_is_read_as_javascript_or_python_means_it(regex, matching, other):
    grammar = of_rule(regex_rule(regex, "guided_regex"))
    assert grammar.accepts(f"<{matching}") and not grammar.accepts(f"<{other}")


@pytest.mark.parametrize(
    ("regex", "cause"),
    [
        ("(a", r"a \( that is not closed"),
        ("a)", r"a \) that closes nothing"),
        ("a[b", r"a \[ that is not closed, at character 2"),
        ("a\\", "a backslash at its end"),
        ("*a", "nothing to repeat"),
        ("a{3,2}", "impossible count"),
        ("(?#a)", "unknown kind of group"),
        (r"(a)\1", "backreference"),
        (r"\ba", "word boundary"),
        (r"\q", "unknown escape"),
        ("a(?=b)b", "lookaround"),
        ("a$b", "in its middle"),
        ("(a|^b)+", "repeated"),
        ("\ud800", "surrogate"),
        (r"[\ud800]", "surrogate"),
        ("(" * 300 + ")" * 300, "nested"),
    ],
    ids=ascii,
)
def test_a_bad_regex_is_refused_with_its_cause(regex, cause):
    with pytest.raises(ApiError, match=f"guided_regex: the regex cannot be enforced: .*{cause}") as refusal:
        regex_rule(regex, "guided_regex")
    assert (refusal.value.status, refusal.value.param) == (400, "guided_regex")
    with pytest.raises(ApiError, match=f"pattern at #: .*{cause}"):
        of_pattern(regex)


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.wide)])
def test_a_random_pattern_is_refused_only_if_llguidance_would_refuse_it(count):
    pieces = [*"aab^$|()()*+?.-{}", "(?:", "[ab]", "[^a]", "{2}", r"\d", r"\.", "(?i)"]
    chance = random.Random(0)
    patterns = ["".join(chance.choices(pieces, k=chance.randint(1, 7))) for _ in range(count)]
    # On these the two may differ: an anchor that is counted, and a group with no character in it.
    senseless = re.compile(r"[$^](\{2|\+[+*?{])|\((\?:)?([$^|]|\(\?i\))*\)")
    for pattern in itertools.filterfalse(senseless.search, patterns):
        schema = {"type": "string", "pattern": pattern}
        try:
            rewritten = enforceable(schema, "tools")
        except ApiError:
            assert LLMatcher.validate_grammar(schema_lark(schema)), schema
        else:
            assert not LLMatcher.validate_grammar(schema_lark(rewritten)), schema


def test_choices_are_text():
    choices = ["yes", "yes, but", "", 'a "b" \\ /c/', "}\nstart: x", "é😀\x7f", "</s>"]
    grammar = of_rule(choice_rule(choices, "guided_choice"))
    assert {text[1:] for text in grammar.samples(20)} <= set(choices)
    assert all(grammar.accepts(f"<{choice}") for choice in choices)


def test_as_many_choices_as_the_limit_allows_work():
    grammar = of_rule(choice_rule([f"label {index}" for index in range(constraints.MAX_CHOICES)], "guided_choice"))
    assert grammar.accepts("<label 9999") and not grammar.accepts("<label 99999")


def test_a_lark_grammar_keeps_its_names_and_may_have_braces_in_its_text():
    text = 'start: answer{2} other // }\nanswer: "}" | /[}\\/]x/ # "\nother: %json {"const": "}"}'
    grammar = of_rule(lark_rule(text, "guided_grammar"))
    assert grammar.accepts('<}/x"}"') and not grammar.accepts("<}}x")


@pytest.mark.parametrize(
    ("write", "value", "cause"),
    [
        (choice_rule, [], "at least one choice"),
        (choice_rule, ["\ud800"], "surrogate"),
        (lark_rule, 'root ::= "a"', 'no rule "start"'),
        (lark_rule, 'start: "a"\n} | %lark {\nstart: "b"', "unmatched } in line 2"),
        (lark_rule, 'start: %lark {\nstart: "b"', "unmatched {"),
        (lark_rule, 'start: "a', 'unmatched " in line 1'),
        (lark_rule, "start: /a", "unmatched / in line 1"),
    ],
)
def test_bad_choices_and_grammars_are_refused(write, value, cause):
    with pytest.raises(ApiError, match=f"field: .*{cause}"):
        write(value, "field")


@pytest.mark.parametrize(
    ("write", "make", "limit"),
    [
        (regex_rule, "a".__mul__, constraints.MAX_REGEX_CHARACTERS),
        (choice_rule, ["a"].__mul__, constraints.MAX_CHOICES),
        (choice_rule, lambda size: ["a" * size], constraints.MAX_CHOICES_CHARACTERS),
        (lark_rule, 'start: "a"'.ljust, constraints.MAX_LARK_CHARACTERS),
    ],
)
def test_a_constraint_has_a_limit(write, make, limit):
    assert write(make(limit), "field")
    with pytest.raises(LimitError, match=f"field: .*limit of {limit}"):
        write(make(limit + 1), "field")
