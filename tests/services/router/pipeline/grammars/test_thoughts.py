"""A thought is apart from the answer, and neither stop strings nor constraints apply to it."""

import pickle
from dataclasses import replace

import pytest

from support.replies import CALLS, EOS, FORMATS, FUNCTIONS, KINDS, OSLO, Reply, Rig, answer_of, thought_of
from transom.services.router.pipeline.grammars import Choice, JsonSchema, Lark, Regex
from transom.services.router.text.formats import harmony

THINKERS = ["hermes", "mistral", "gemma", "harmony"]
thinkers = pytest.mark.parametrize("family", THINKERS)
kinds = pytest.mark.parametrize("kind", KINDS)
NUMBER = JsonSchema({"type": "integer"})


@thinkers
@kinds
def test_a_thought_is_reasoning_whoever_opens_it(family, kind):
    opening = FORMATS[family].thought.opening + FORMATS[family].thought.padding
    text = thought_of(family, "First.\n\nThen.") + answer_of(family, "  42\n")
    assert Rig(family, kind).generate(text) == Reply("First.\n\nThen.", "  42\n")
    opened = Rig(family, kind, prompt="Hi" + opening)
    assert opened.generate(text.removeprefix(opening)) == Reply("First.\n\nThen.", "  42\n")
    assert opened.read("First, and") == Reply("First, and", "", [], "length")


@pytest.mark.parametrize(
    ("prompt", "continued", "text", "expected"),
    [
        ("What is <think>? assistant:", None, "A tag</think>", ("", "A tag</think>")),
        ("assistant:", None, "\n<think>Hm</think>\nYes", ("Hm", "Yes")),
        ("assistant:", None, "\nSay <think>Hm</think>", ("", "\nSay <think>Hm</think>")),
        ("assistant:<think>\n\n</think>\n\n", None, "Yes", ("", "Yes")),
        ("assistant:<think>\n", None, "<think>\nHm</think>Yes", ("Hm", "Yes")),
        ("assistant:<think></think>", None, "\nYes", ("", "Yes")),
        ("assistant:<think>One", "<think>One", "\nTwo</think>Yes", ("\nTwo", "Yes")),
        ("assistant:<think>a</think>One", "<think>a</think>One", "\nTwo", ("", "\nTwo")),
        ("assistant:One", "One", "<think>Two", ("", "<think>Two")),
        ("assistant:<think>\n", "", "Hm</think>Yes", ("Hm", "Yes")),
    ],
)
def test_only_the_end_of_the_prompt_tells_whether_a_thought_is_open(prompt, continued, text, expected):
    assert Rig("hermes", "added", prompt, continued).generate(text) == Reply(*expected)


@thinkers
def test_a_stop_string_stops_only_the_answer(family):
    rig = Rig(family, functions=FUNCTIONS)
    text = thought_of(family, "Stop?") + answer_of(family, "Go. Stop. Gone.") + EOS
    assert rig.read(text, stop=["x", "Stop"]) == Reply("Stop?", "Go. ")
    assert rig.deltas(text, stop=["x", "Stop"])[-1].stop_string == "Stop"
    assert rig.read(CALLS[family] + EOS, stop=["city", "}"]).calls[0] == OSLO


def test_text_that_a_stop_string_held_back_comes_before_the_call():
    deltas = Rig("mistral", functions=FUNCTIONS).deltas("Sto" + CALLS["mistral"] + EOS, stop=["Stop"])
    assert next(delta for delta in deltas if delta.calls).text == "Sto"


def test_a_thoughts_tokens_and_markers_count_as_reasoning():
    deltas = Rig("hermes").deltas("<think>one two</think>\nthree" + EOS)
    assert [delta.is_reasoning for delta in deltas] == [True] * 4 + [False] * 3


@thinkers
@kinds
@pytest.mark.parametrize(
    ("constraint", "fitting", "unfitting"),
    [
        (NUMBER, "42", "4.5"),
        pytest.param(Regex(r"é.\d", "regex"), "éü1", "éü", marks=pytest.mark.wide),
        pytest.param(Choice(("yes", 'n"o'), "choice"), 'n"o', "maybe", marks=pytest.mark.wide),
        pytest.param(Lark('start: "a"+ "b"\n%ignore " "', "grammar"), "a a b", "a b a", marks=pytest.mark.wide),
    ],
)
def test_the_thought_is_free_and_the_answer_is_held(family, kind, constraint, fitting, unfitting):
    rig = Rig(family, kind, constraint=constraint)
    thought = thought_of(family, "Any <text> {")
    assert rig.generate(thought + answer_of(family, fitting)) == Reply("Any <text> {", fitting)
    assert rig.generate(answer_of(family, fitting)) == Reply("", fitting)
    assert rig.refused(thought + answer_of(family, unfitting) + EOS)
    assert rig.refused(FORMATS[family].thought.opening + "Hm" + EOS) == EOS


def test_a_regex_matches_characters_after_a_thought_that_the_prompt_opened():
    rig = Rig("hermes", prompt="<think>\n", constraint=Regex("a.", "regex"))
    assert rig.generate("Hm\n</think>\n\naé") == Reply("Hm", "aé")
    assert rig.refused("aé" + EOS) == EOS


def test_no_thought_can_begin_after_one_that_the_prompt_closed():
    assert Rig("hermes", prompt="<think></think>", constraint=NUMBER).refused("<think>") == "<think>"


def test_a_thought_may_be_unfinished_if_nothing_must_follow_it():
    assert Rig("hermes", prompt="<think>", functions=FUNCTIONS).generate("Hm") == Reply("Hm")


@thinkers
@kinds
def test_without_a_reasoning_parser_the_text_is_raw(family, kind):
    raw = replace(FORMATS[family], splits_thought=False)
    text = thought_of(family, "Hm") + answer_of(family, "Yes")
    assert Rig(raw, kind).generate(text) == Reply("", text)
    held = Rig(raw, kind, constraint=NUMBER)
    assert held.generate(answer_of(family, "42")) == Reply("", "42")
    assert held.refused(text)


@pytest.mark.parametrize("family", FORMATS)
def test_a_reply_runs_on_past_the_end_of_its_turn_without_a_grammar(family):
    rig = Rig(family, functions=FUNCTIONS, runs_on=True)
    assert rig.plan.grammar is None
    tokens = rig.tokens(f"{CALLS[family]}{EOS}<|start|>user<|message|></think><|return|>]}} and on")
    assert len(rig.deltas(tokens)) == len(tokens)
    reply = rig.read(tokens)
    assert (reply.calls[0], reply.finish) == (OSLO, "length") and reply.content.endswith("and on")


@pytest.mark.parametrize("reply_format", [FORMATS["llama"], FORMATS["hermes"]])
def test_special_tokens_are_skipped_unless_the_client_wants_them(reply_format):
    text = "a<|im_start|>b [ARGS] c"
    assert Rig(reply_format).generate(text).content == "ab  c"
    assert Rig(reply_format, skip_special_tokens=False).generate(text).content == text


@kinds
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (' to=functions.weather<|channel|>commentary json<|message|>{"city": "Øslo", "days": 3}', [OSLO]),
        ('<|channel|>analysis to=functions.weather<|message|>{"city": "Øslo", "days": 3}<|call|>', [OSLO]),
    ],
)
def test_harmony_names_the_recipient_before_or_after_the_channel(kind, text, expected):
    assert Rig("harmony", kind, functions=FUNCTIONS).generate(text) == Reply("", "", expected, "tool_calls")


def test_harmony_goes_on_with_a_final_message_that_the_prompt_began():
    rig = Rig("harmony", prompt=f"{harmony.FINAL_HEADER}One", continued="One", functions=FUNCTIONS)
    assert rig.generate(" to=two") == Reply("", " to=two")
    assert Rig("harmony", prompt=harmony.FINAL_HEADER, constraint=NUMBER).generate("42") == Reply("", "42")


def test_a_plan_can_come_from_another_process():
    plan = pickle.loads(pickle.dumps(Rig("qwen-xml", functions=FUNCTIONS).plan))
    assert plan.new_parser().add(CALLS["qwen-xml"], is_last=True).calls[0].arguments == OSLO[1]
