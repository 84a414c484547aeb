"""Gets text past a template that would drop or change it, by way of a placeholder that is replaced afterwards."""

import secrets
from functools import cached_property


class Splices:
    """The texts to put into one prompt."""

    def __init__(self) -> None:
        self._held: list[tuple[str, str]] = []

    @cached_property
    def _tag(self) -> str:
        """No client can know this, so none can write a placeholder."""
        return f"x{secrets.token_hex(12)}x"

    def hold(self, text: str, ahead_of: str = "") -> str:
        """Return a placeholder for `text`. If the template writes `ahead_of` just before it, the text precedes that."""
        self._held.append((text, ahead_of))
        return f"{self._tag}{len(self._held) - 1}{self._tag}"

    def fill(self, prompt: str) -> str:
        """Put each text at the first place where its placeholder stands, and take all placeholders out."""
        if not self._held:
            return prompt
        waiting = {str(number): held for number, held in enumerate(self._held)}
        *pieces, end = prompt.split(self._tag)
        filled = []
        for before, number in zip(pieces[::2], pieces[1::2], strict=False):
            text, ahead_of = waiting.pop(number, ("", ""))
            start = before.removesuffix(ahead_of)
            filled += [start, text, before[len(start) :]]
        return "".join(filled) + end
