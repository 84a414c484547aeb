"""Whatever a client sends reaches the prompt, on every family's template, and plain chats are left alone."""

import copy
import itertools
import random

import pytest

from support.chats import assistant, call, developer, result, system, tool, user
from support.templates import FAMILIES, template_of
from template_check.conversations import CONVERSATIONS, WORD, missing_words

pytestmark = pytest.mark.parametrize("family", FAMILIES)
TOOLS = [tool("look", "Looks", at={"type": "string"})]


def test_awkward_conversations_reach_the_prompt_and_are_not_changed(render, family):
    for name, conversation in CONVERSATIONS.items():
        messages, tools = copy.deepcopy(conversation)
        assert missing_words(render(family, *messages, tools=tools), conversation) == [], name
        assert (messages, tools) == conversation, name


def random_conversation(rng):
    words = ("W_" + "".join(letters) for letters in itertools.product("ABCDEFGH", repeat=3))
    ids = ["a", "b", "abcdefghi", None]

    def reply():
        calls = [call(rng.choice(ids), "look", {"at": next(words)}) for _ in range(rng.choice([0, 0, 1, 2]))]
        return assistant(rng.choice([next(words), None]), *calls, reasoning_content=rng.choice(["Hm.", None]))

    makers = [lambda role=role: role(next(words)) for role in (system, developer, user, user)]
    makers += [reply, reply, lambda: result(rng.choice(ids), next(words))] * 2
    return [rng.choice(makers)() for _ in range(rng.randint(1, 8))]


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.wide)])
def test_each_word_of_a_random_conversation_is_in_the_prompt_once(render, family, count):
    rng = random.Random(family)
    for _ in range(count):
        messages = random_conversation(rng)
        prompt = render(family, *messages, tools=rng.choice([TOOLS, []]))
        assert sorted(WORD.findall(prompt)) == sorted(WORD.findall(repr(messages))), messages


def test_a_plain_chat_is_rendered_as_transformers_does(render, bytewise, family):
    turns = [user("One"), assistant(" Two\n"), user(""), assistant("<think>Hm</think>Four"), user("Five")]
    for messages in (turns[:1], turns, *([[system("Zero"), *turns]] if family != "gemma2" else [])):
        expected = bytewise.pretrained.apply_chat_template(
            messages, chat_template=template_of(family), add_generation_prompt=True, tokenize=False
        )
        assert render(family, *messages) == expected


def test_a_continued_reply_ends_the_prompt(render, family):
    prompt = render(family, system("W_RULE"), user("W_ASK"), assistant("It is"), continue_final_message=True)
    assert prompt.endswith("It is")
    assert "W_RULE" in prompt

    with_call = assistant("W_WAIT", call("1", "look", {"at": "W_SKY"}))
    assert not missing_words(render(family, user("W_ASK"), with_call, continue_final_message=True), with_call)
