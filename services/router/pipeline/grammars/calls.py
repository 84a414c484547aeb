"""Writes the rules for calls, by the description of their format."""

from collections.abc import Mapping

from llguidance import regex_to_lark

from transom.services.router.pipeline.grammars.arguments import arguments_rule
from transom.services.router.pipeline.grammars.parameters import Parameters
from transom.services.router.pipeline.grammars.writer import GrammarWriter, either, quoted
from transom.services.router.text.formats import CallFormat
from transom.services.router.text.formats.arguments import PythonArguments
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
        # So is what ends the name where there is no trigger, since only then is it known to be a tool's.
        self._is_pythonic = isinstance(calls.arguments, PythonArguments)
        self._name_end = "(" if self._is_pythonic else self._quote

    def one(self) -> str:
        """Match a single call, and what may end the turn after it."""
        return f"{self._call()} {self._end_of_turn()}"

    def alone(self) -> str:
        """Match a reply that has calls and nothing else."""
        opening = self._grammar.text(self._calls.opening)
        last_newline = self._grammar.text("\n") if self._calls.lead else ""
        wrappers = f"{self._grammar.any_text(self._calls.wrappers)}{{0,2}}" if self._calls.wrappers else ""
        section = f"{wrappers} {opening} {self._call()} {self._rest_of_section()} {wrappers}"
        return f"{section} {last_newline} {self._end_of_turn()}"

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
        names = either(quoted(name + self._name_end) for name in self._arguments)
        any_name = r"/[^(\[\xFF]+\(?|\(/" if self._is_pythonic else r'/[^"\xFF]+"?|"/'
        other_name = self._grammar.rule("OTHER_NAME", f"{any_name} & ~{names}")
        head = self._up_to_name()
        if self._is_pythonic:
            # Text that is no name may run into another bracket, which may open the list in its turn.
            head += " " + self._grammar.rule("TO_BRACKET", r"/[^(\[\xFF]*\[/") + "*"
        free = self._grammar.free_text()
        text = self._grammar.rule("content", f"{free} ({head} {other_name} {free})*")
        return f"{text} ({head})?", f"{text} {head}"

    def _up_to_name(self) -> str:
        beginnings = any_of(self._calls.opening + head for head in self._calls.heads)
        return self._grammar.lexeme_up_to(f"/{regex_to_lark(beginnings)}/")

    def _call(self) -> str:
        heads = self._grammar.any_text(head.removesuffix(self._quote) for head in self._calls.heads)
        return f"{heads} {self._from_name(self._quote)}"

    def _from_name(self, opening_quote: str) -> str:
        middle = self._grammar.any_text(middle.removeprefix(self._name_end) for middle in self._calls.middles)
        functions = [
            f"{quoted(opening_quote + name + self._name_end)} {middle} {arguments}"
            for name, arguments in self._arguments.items()
        ]
        return f"{self._grammar.rule('function', ' | '.join(functions))} {self._grammar.any_text(self._calls.tails)}"

    def _rest_of_section(self) -> str:
        separator = self._grammar.text(self._calls.separator)
        if not self._calls.needs_separator:
            separator = f"({separator})?"
        more = f"({separator} {self._call()})*" if self._allows_several else ""
        return f"{more} {self._grammar.text(self._calls.closing)}"

    def _end_of_turn(self) -> str:
        return f"({self._grammar.text(self._calls.end_of_turn)})?"
