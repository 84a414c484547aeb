"""Writes the grammar of a whole reply: a free thought, and then calls or an answer. It mirrors `text.parsers`."""

from collections.abc import Mapping

from transom.services.router.pipeline.grammars.calls import CallRules
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, quoted
from transom.services.router.text.formats import ThoughtFormat, harmony
from transom.services.router.text.formats.thoughts import Stage
from transom.services.router.text.parsers.expected import Content, ExpectedReply

# With any number of them, a model could put off its answer for ever.
_NEWLINES = r"/\n{1,3}/?"


def reply_grammar(
    grammar: GrammarWriter, expected: ExpectedReply, functions: Mapping[str, Parameters], answer_rule: str | None
) -> str:
    """`functions` are those that may be called, and `answer_rule` holds the content, unless that is free."""
    calls = CallRules(grammar, expected.format.calls, functions, expected.allows_several)
    answers = [grammar.rule("answer", answer_rule)] if answer_rule else []
    if expected.format.is_harmony:
        start = _harmony_reply(grammar, expected, [calls.one()] if functions else [], answers)
    elif expected.content is Content.FREE:
        start = _free_reply(grammar, expected, calls)
    else:
        start = _held_reply(grammar, expected, either([calls.alone(), *answers] if functions else answers))
    return grammar.finish(start)


def _held_reply(grammar: GrammarWriter, expected: ExpectedReply, body: str) -> str:
    """A reply that cannot end before it has a `body`."""
    thought = expected.thought
    if thought is None:
        return body
    padding = _NEWLINES if thought.padding else ""
    if expected.stage is Stage.ANSWERING:
        return body if expected.is_continued else f"{padding} {body}"
    rest_of_thought = f"{grammar.free_text_up_to(thought.closing)} {padding}"
    if expected.stage is Stage.THINKING:
        return f"{rest_of_thought} {body}"
    return f"({_opening(grammar, thought)} {rest_of_thought})? {body}"


def _free_reply(grammar: GrammarWriter, expected: ExpectedReply, calls: CallRules) -> str:
    """A reply that may end anywhere but in a call."""
    body = calls.among_text()
    thought = expected.thought
    if thought is None or expected.stage is Stage.ANSWERING:
        return body
    # A thought that the model opens is also a possible body, which looks out for calls.
    across = calls.lookouts() if expected.stage is Stage.UNDECIDED else []
    unfinished = grammar.free_text([thought.closing], across)
    from_thought = f"({unfinished} | {grammar.free_text_up_to(thought.closing, across=across)} {body})"
    return from_thought if expected.stage is Stage.THINKING else f"{_opening(grammar, thought)} {from_thought} | {body}"


def _opening(grammar: GrammarWriter, thought: ThoughtFormat) -> str:
    """Its text is lazy, or free text would go on across it."""
    marker, rest = grammar.split_opaque_marker(thought.opening)
    if not marker:
        return grammar.rule("opening", f"{_NEWLINES} {quoted(rest)}", "[lazy]")
    return f"{_NEWLINES} {grammar.text(marker)} {grammar.rule('opening', quoted(rest), '[lazy]') if rest else ''}"


def _harmony_reply(grammar: GrammarWriter, expected: ExpectedReply, calls: list[str], answers: list[str]) -> str:
    """A call ends the turn, so there is one at most. `calls` and `answers` have a rule each, or none."""
    header_markers = [harmony.START, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE]
    message = grammar.free_text_up_to(harmony.END, without=header_markers)
    message_and_next = f"{message} {grammar.text(harmony.ASSISTANT)}"

    if expected.content is Content.FREE:
        header = grammar.any_text([harmony.ANALYSIS_HEADER, harmony.COMMENTARY_HEADER, harmony.FINAL_HEADER])
        last_message = either([grammar.free_text(without=[harmony.END, *header_markers]), message])
        from_header = f"({header} {message_and_next})* {either([f'{header} {last_message}', *calls])}"
        if expected.stage is Stage.UNDECIDED:
            return from_header
        return f"{last_message} | {message_and_next} {from_header}"

    if expected.stage is Stage.ANSWERING:
        return either(answers or [f"{grammar.text(harmony.END + harmony.ASSISTANT)} {call}" for call in calls])
    final_header = grammar.any_text([harmony.FINAL_HEADER, harmony.FINAL_JSON_HEADER])
    body = either([*calls, *(f"{final_header} {answer}" for answer in answers)])
    if expected.stage is Stage.THINKING:
        return f"{message_and_next} {body}"
    return f"({grammar.text(harmony.ANALYSIS_HEADER)} {message_and_next})? {body}" if expected.thought else body
