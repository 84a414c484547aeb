"""The ids under which a prompt shows past calls. Any provider may have made the ones that a client sends."""

import re
import string
from enum import Enum, auto
from hashlib import sha256

from transom.services.router.text.templates.chat import Call

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_ALPHABET = string.ascii_letters + string.digits


class IdStyle(Enum):
    ANY = auto()
    SHORT = auto()
    """Nine letters or digits, as Mistral's templates demand."""
    NUMBERED = auto()
    """The function's name and the number of calls before it in the conversation, as Kimi writes them."""
    NUMBERED_IN_TURN = auto()
    """The same, for a template that makes a call's id by itself, and counts anew in each turn."""


class CallIds:
    """Names one conversation's calls. An id depends only on the calls before it, so it stays as more are added."""

    def __init__(self, style: IdStyle) -> None:
        self._style = style
        self._count = 0
        self._short_ids: dict[str, str] = {}
        self._taken: set[str] = set()

    def next(self, call: Call, place: int) -> str:
        """Return the id for the conversation's next call, which is at `place` in its turn."""
        self._count += 1
        if self._style in (IdStyle.NUMBERED, IdStyle.NUMBERED_IN_TURN):
            number = self._count - 1 if self._style is IdStyle.NUMBERED else place
            return f"functions.{call['function']['name']}:{number}"
        given: str = call.get("id") or f"call_{self._count}"
        if self._style is IdStyle.ANY:
            return given
        if given not in self._short_ids:
            self._short_ids[given] = self._unused_short_id(given)
        return self._short_ids[given]

    def _unused_short_id(self, given: str) -> str:
        short = given if _SHORT_ID.fullmatch(given) else _hashed(given)
        while short in self._taken:
            short = _hashed(given + short)
        self._taken.add(short)
        return short


def _hashed(text: str) -> str:
    digest = sha256(text.encode(errors="surrogatepass")).digest()
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])
