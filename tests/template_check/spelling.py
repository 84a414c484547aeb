"""Writes replies as a template's model would. The template itself says how, wherever it can show such a reply."""

import json
import re
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from support.chats import assistant, call, result, user
from support.templates import markers_in
from transom.services.router.text.formats import Call
from transom.services.router.text.formats.calls import INDEX
from transom.services.router.text.templates.built_in.kimi import with_sorted_keys
from transom.services.router.text.templates.template import Template

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
QUESTION = user("W_ASK")
FOLLOW_UP = user("W_AGAIN")
_IDS = ["aB3dE6gH9", "Jk2Lm5Np8"]
# The last is of a template that puts quotes around numbers and constants too.
_GARBLED = re.compile(r"""'W_|\\"W_|="(True|None)"\)""")


class Reply(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()
    """Each has a name, and its arguments as an object."""


class Spelled(NamedTuple):
    text: str
    end: str
    """The marker with which the model then ends its turn."""
    is_from_template: bool


def next_messages(ids):
    """What a client sends after a reply: the results of its calls, or else another question."""
    return [result(each, f"W_RESULT{'AB'[place]}") for place, each in enumerate(ids)] or [FOLLOW_UP]


def shared_length(first, second):
    """Count the characters with which two texts both begin."""
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class Speller:
    """Runs a template as it is, without any of the router's rewriting."""

    def __init__(self, source, reply_format, tools, thinks):
        self._template = Template(source, SPECIAL_TOKENS)
        self._format = reply_format
        self._tools = tools
        # Nemotron Nano v2's template has no switch but this word.
        self._question = user("W_ASK /no_think") if "/no_think" in source and not thinks else QUESTION
        self._variables = {"enable_thinking": thinks, "thinking": thinks}
        self._marker = re.compile("|".join(map(re.escape, [*markers_in(source), SPECIAL_TOKENS["eos_token"]])))
        self._prompt = self._render([], add_generation_prompt=True)
        self._answer = self._render_ending_in(assistant("W_REPLY"))
        self.ends = self._find_ends()

        thought = reply_format.thought
        self._is_thinking = thought is not None and self._prompt.rstrip().endswith(thought.opening)
        may_think = thought is not None or bool(self._histories(Reply("W_THOUGHT", "W_REPLY"), []))
        self.has_thought = self._is_thinking or (thinks and may_think)

    def _render(self, messages, add_generation_prompt):
        """Return the prompt of the question and these messages, or nothing if the template raises."""
        variables = self._variables | {"add_generation_prompt": add_generation_prompt}
        with suppress(Exception):
            return self._template.render([self._question, *messages], self._tools, **variables)
        return ""

    def _render_ending_in(self, reply):
        """Nemotron Nano v2's template takes a last reply for one to go on with. So another turn must follow."""
        if not self._render([assistant("W_REPLY")], add_generation_prompt=True).endswith("W_REPLY"):
            return self._render([reply], add_generation_prompt=False)
        follow_up = self._render([FOLLOW_UP], False).removeprefix(self._render([], False))
        return self._render([reply, FOLLOW_UP], add_generation_prompt=False).removesuffix(follow_up)

    def _find_ends(self):
        """List the markers that end a turn: first an answer's, and last that of calls."""
        if end := self._marker.search(self._answer.partition("W_REPLY")[2]):
            return [end[0], *filter(None, [self._format.calls.end_of_turn])]
        # GLM ends its turn by beginning the next.
        ends = []
        for following in (FOLLOW_UP, result(_IDS[0], "W_RESULT")):
            text = self._render([assistant("W_REPLY"), following], add_generation_prompt=False)
            ends += self._marker.findall(text.partition("W_REPLY")[2])[:1]
        return ends or [SPECIAL_TOKENS["eos_token"]]

    def _histories(self, reply, ids):
        """Render a reply in each shape that some template wants, and keep the prompts that have all of it."""
        prompts = [self._render_ending_in(message) for message in _shapes_of(reply, self._own_ids(reply, ids))]
        # A shape that the template did not expect comes out quoted, or as Python prints it.
        return [text for text in prompts if _shows(text, reply) and not _GARBLED.search(text)]

    def _own_ids(self, reply, ids):
        """Kimi names a function only in the call's id, which its later templates copy."""
        if INDEX not in self._format.calls.call:
            return ids
        return [f"functions.{name}:{place}" for place, (name, _) in enumerate(reply.calls)]

    def in_declared_order(self, reply):
        """A model writes arguments as its prompt lists them. Kimi's sorts them, and these tools require all or none."""
        if self._template.schema_sorter(self._tools) is None:
            return reply
        return reply._replace(calls=tuple((name, with_sorted_keys(arguments)) for name, arguments in reply.calls))

    def spell(self, reply):
        for text in self._histories(reply, _IDS):
            # gpt-oss's template writes content beside a call as a thought.
            is_mistaken = reply.content and self._format.thought and self._format.thought.opening + "W_WAIT" in text
            spelled = self._cut_at_end(text.removeprefix(self._prompt), reply)
            if spelled and text.startswith(self._prompt) and not is_mistaken:
                return spelled

        thought = self._spell_thought(reply.reasoning)
        if not reply.calls:
            return Spelled(thought + reply.content, self.ends[0], is_from_template=False)
        calls = self._spell_calls(reply.calls)
        return calls._replace(text=thought + self._format.preamble(reply.content) + calls.text)

    def _spell_thought(self, reasoning):
        if not reasoning:
            return ""
        thought = self._format.thought
        written = thought.write(reasoning)
        return written.removeprefix(thought.opening + thought.padding) if self._is_thinking else written

    def _spell_calls(self, calls):
        """Calls begin where the template's text for them parts from that for an answer."""
        reply = Reply(calls=calls)
        for text in self._histories(reply, _IDS):
            if spelled := self._cut_at_end(text[shared_length(text, self._answer) :], reply):
                return spelled
        described = [Call(name, arguments, each) for (name, arguments), each in zip(calls, _IDS, strict=False)]
        return Spelled(self._format.calls.write(described), self.ends[-1], is_from_template=False)

    def _cut_at_end(self, text, reply):
        for end in self.ends:
            if text.rstrip().endswith(end):
                return Spelled(text.rstrip().removesuffix(end), end, is_from_template=True)
        has_no_ends = self._answer.rstrip().endswith("W_REPLY")
        return Spelled(text, self.ends[-1 if reply.calls else 0], is_from_template=True) if has_no_ends else None

    def least_lost(self, reply, text, ids):
        """Count the characters of a turn that the template, left to itself, fails to write again in the next prompt."""
        generated = self._prompt + text
        ids = self._own_ids(reply, ids)
        following = next_messages(ids)
        prompts = [self._render([message, *following], True) for message in _shapes_of(reply, ids)]
        kept = max(shared_length(generated, prompt) for prompt in prompts)
        # Half a marker is no token.
        cut_markers = [marker for marker in self._marker.finditer(generated) if marker.start() < kept < marker.end()]
        return len(generated) - (cut_markers[0].start() if cut_markers else kept)


def _shapes_of(reply, ids):
    contents = [reply.content or "", reply.content or None]
    fields = {}
    if reply.reasoning:
        fields = {"reasoning_content": reply.reasoning}
        contents.append([{"type": "thinking", "thinking": reply.reasoning}, {"type": "text", "text": reply.content}])
    for content, convert in product(contents, [dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)]):
        calls = [
            call(each, name, convert(arguments)) for (name, arguments), each in zip(reply.calls, ids, strict=False)
        ]
        yield assistant(content, *calls, **fields)


def _shows(text, reply):
    """Tell whether a prompt has the reply's words, in the order in which a model writes them."""
    words = re.findall(r"W_[A-Z]+", repr(reply))
    return re.search(".*".join(words), text, re.DOTALL) is not None
