"""Writes the rules for calls, by the description of their format."""

from collections.abc import Mapping

from llguidance import regex_to_lark

from transom.services.router.pipeline.grammars.arguments import arguments_rule
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, quoted
from transom.services.router.text.formats import CallFormat
from transom.services.router.text.parsers.patterns import any_of


class CallRules:
    """The rules for calls to some functions, given by name."""

    def __init__(
        self, grammar: GrammarWriter, calls: CallFormat, functions: Mapping[str, Parameters], allows_several: bool
    ) -> None:
        self._grammar = grammar
        self._calls = calls
        self._allows_several = allows_several
        self._arguments = {name: arguments_rule(grammar, calls.arguments, each) for name, each in functions.items()}
        # A name's quotes are part of its lexeme, as they are in the JSON that may be the other choice.
        self._quote = '"' if calls.heads[0].endswith('"') else ""

    def one(self) -> str:
        """Match a single call, and what may end the turn after it."""
        return f"{self._call()} {self._end_of_turn()}"

    def alone(self) -> str:
        """Match a reply that has calls and nothing else."""
        opening = self._grammar.text(self._calls.opening)
        last_newline = self._grammar.text("\n") if self._calls.lead else ""
        return f"{opening} {self._call()} {self._rest_of_section()} {last_newline} {self._end_of_turn()}"

    def among_text(self) -> str:
        """Match any text, in which a call that has begun must go on as a valid one."""
        text, first_head = self._text_before_trigger() if self._calls.trigger else self._text_before_name()
        # Without a section around them, further calls are found as the first was.
        rest = self._rest_of_section() if self._calls.closing else ""
        calls = f"{first_head} {self._from_name(opening_quote='')} {rest}"
        return self._grammar.rule("body", f"({calls})* {text}" if self._allows_several else f"{calls} | {text}")

    def lookouts(self) -> list[str]:
        """Return the lexemes that look out for a call in free text."""
        if self._calls.trigger is None:
            return [self._up_to_name()]
        return [self._grammar.lexeme_up_to(quoted(trigger)) for trigger in self._calls.heads_by_trigger]

    def _text_before_trigger(self) -> tuple[str, str]:
        """Match text without calls, and text that goes as far as a call's name."""
        triggers = self._calls.heads_by_trigger
        first_heads = [
            f"{self._grammar.free_text_up_to(trigger, without=triggers)} {self._grammar.any_text(heads)}"
            for trigger, heads in triggers.items()
        ]
        return self._grammar.free_text(without=triggers), either(first_heads)

    def _text_before_name(self) -> tuple[str, str]:
        """The same without a trigger: what begins as a call does is still text if it goes on with another name."""
        names = either(quoted(name + self._quote) for name in self._arguments)
        other_name = self._grammar.rule("OTHER_NAME", rf'/[^"\xFF]+"?|"/ & ~{names}')
        free = self._grammar.free_text()
        text = self._grammar.rule("content", f"{free} ({self._up_to_name()} {other_name} {free})*")
        return f"{text} {self._up_to_name()}?", f"{text} {self._up_to_name()}"

    def _up_to_name(self) -> str:
        return self._grammar.lexeme_up_to(f"/{regex_to_lark(any_of(self._calls.heads))}/")

    def _call(self) -> str:
        heads = self._grammar.any_text(head.removesuffix(self._quote) for head in self._calls.heads)
        return f"{heads} {self._from_name(self._quote)}"

    def _from_name(self, opening_quote: str) -> str:
        middle = self._grammar.any_text(middle.removeprefix(self._quote) for middle in self._calls.middles)
        functions = [
            f"{quoted(opening_quote + name + self._quote)} {middle} {arguments}"
            for name, arguments in self._arguments.items()
        ]
        return f"{self._grammar.rule('function', ' | '.join(functions))} {self._grammar.any_text(self._calls.tails)}"

    def _rest_of_section(self) -> str:
        more = f"({self._grammar.text(self._calls.separator)} {self._call()})*" if self._allows_several else ""
        return f"{more} {self._grammar.text(self._calls.closing)}"

    def _end_of_turn(self) -> str:
        return f"({self._grammar.text(self._calls.end_of_turn)})?"
