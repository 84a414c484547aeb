"""The lists of modules in a quantization config, which each maker spells in its own way."""

import fnmatch
import re
from collections.abc import Iterable
from itertools import combinations

from transom import TransomError

# What transformers may put before the name of a module of the text model. Longer ones come first.
_WRAPPERS = (
    "language_model.model.",
    "model.language_model.",
    "model.text_model.",
    "language_model.",
    "transformer.",
    "backbone.",
    "model.",
    "",
)
# Most makers leave the output head wide without saying so. DeepSeek V4 has the second name for it.
OUTPUT_HEAD = ("lm_head", "head")


class ModuleSet:
    """Each entry is a regular expression after `re:`, a glob, or some parts of a name, such as `layers.3` or `gate`."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._names: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(_compiled(entry.removeprefix("re:")))
            elif "*" in entry:
                # A glob also covers what is inside the modules that it names.
                self._patterns.append(re.compile(f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"))
            else:
                wrapper = next(filter(entry.startswith, _WRAPPERS))
                self._names.add(entry.removeprefix(wrapper).strip("."))

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[start:end]) for start, end in combinations(range(len(parts) + 1), 2))
        if not self._names.isdisjoint(runs):
            return True
        return any(pattern.match(wrapper + module) for pattern in self._patterns for wrapper in _WRAPPERS)


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise TransomError(f"the quantization config's pattern {expression!r} is not valid: {error}") from None
