"""Rewrites a string's `format` and `pattern` as patterns that llguidance can compile."""

import re

from transom.services.router.pipeline.schemas.keywords import GiveUp, add_condition, listed_values
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.pipeline.schemas.regexes.lookarounds import without_lookarounds
from transom.services.router.pipeline.schemas.regexes.reading import Kind, RegexError, read

_MAX_LENGTH = (1 << 31) - 1
# A longer one is left to the worker as it is. Its tokens would take a hundred times its size.
_LONGEST_READ_PATTERN = 32 << 10

_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = rf"(?:(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:{_DAY})|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_ZONE = f"(?:Z|[+-]{_HOUR_AND_MINUTE})"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5]\d(?:\.\d+)?{_ZONE}"
_HEX = "[0-9a-fA-F]"
_BASE64 = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?$"

# llguidance's own have a 29 February in every year, a 60th second, and a lower-case T, which clients' parsers refuse.
_FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
}
_COMPILERS_FORMATS = frozenset({"duration", "email", "hostname", "ipv4", "ipv6", "uri"})
_KNOWN_FORMATS = _COMPILERS_FORMATS | _FORMAT_PATTERNS.keys()
_EMPTY_ZONE = re.compile(r"\(\?:Z\|[|)]")
_ZONELESS_ATOM = re.compile(r"[0-9T:-]|\\[d.:-]|\[[0-9.,-]+\]")

# pydantic's Decimal with max_digits, and zod's duration, have lookaheads in their middle.
_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)FRACTION0*$)")
    .replace("WHOLE", r"(?P<whole>\d{1,4})")
    .replace("LENGTH", r"(?P<length>\d{1,4})")
    .replace("FRACTION", r"(?:\\d\*\\\.\\d\*|\\d\{0,(?P=whole)\}\\\.\\d\{0,(?P<places>\d{1,4})\})")
)
_DURATION_WITHOUT_WEEKS = r"(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?"
_DURATION = rf"^P(?:(\d+W)|(?!.*W)(?=\d|T\d){_DURATION_WITHOUT_WEEKS})$"


def rewrite_string(schema: Schema, give_up: GiveUp) -> None:
    patterns = []
    if "pattern" in schema:
        try:
            patterns += enforceable_patterns(schema.pop("pattern"))
        except RegexError as error:
            give_up("pattern", str(error))

    # An encoding is only an annotation, so it gives way to whatever else says what the text is.
    is_described = patterns or listed_values(schema) is not None or schema.get("format") in _KNOWN_FORMATS
    if schema.pop("contentEncoding", None) == "base64" and not is_described:
        patterns.append(_BASE64)
    if "format" in schema and schema["format"] not in _COMPILERS_FORMATS:
        of_format = format_pattern(schema.pop("format"))
        if of_format is not None:
            is_local = any(map(_is_for_local_time, patterns))
            patterns.append(of_format.replace(_ZONE, f"{_ZONE}?") if is_local else of_format)
    if patterns:
        schema["pattern"] = patterns[0]
    for pattern in patterns[1:]:
        add_condition(schema, {"pattern": pattern})

    if schema.get("minLength", 0) > _MAX_LENGTH:
        give_up("minLength", f"it is over {_MAX_LENGTH}")
        del schema["minLength"]
    if "maxLength" in schema:
        schema["maxLength"] = min(schema["maxLength"], _MAX_LENGTH)


def enforceable_patterns(pattern: str) -> list[str]:
    """Return patterns such that a string which matches them all matches this one. Raises RegexError."""
    if len(pattern) > _LONGEST_READ_PATTERN:
        return [pattern]
    if pattern == _DURATION:
        return [pattern.replace(r"(?!.*W)(?=\d|T\d)", "").replace(r"(?=\d)", ""), "[^PT]$"]
    decimal = _DECIMAL.fullmatch(pattern)
    if decimal is not None:
        return _decimal_patterns(int(decimal["length"]) - 1, int(decimal["whole"]), decimal["places"])
    return without_lookarounds(read(pattern))


def format_pattern(name: str) -> str | None:
    return _FORMAT_PATTERNS.get(name)


def _is_for_local_time(pattern: str) -> bool:
    """zod gives a local time the format too, which asks for a zone. Its pattern has an empty one, or none."""
    if not pattern.endswith("$") or len(pattern) > _LONGEST_READ_PATTERN:
        return False
    atoms = [token.text for token in read(pattern) if token.kind is Kind.ATOM]
    return _EMPTY_ZONE.search(pattern) is not None or all(map(_ZONELESS_ATOM.fullmatch, atoms))


def _decimal_patterns(digits: int, whole_digits: int, places: str | None) -> list[str]:
    """Hold a Decimal to what pydantic validates. Its own pattern allows any text after the first digit."""
    if places is None:
        return [r"^[+-]?\d+(?:\.\d+)?$", rf"^[+-]?(?:0\.)?(?:\d\.?){{1,{max(digits, 1)}}}$"]
    most_places = min(int(places), digits)
    fraction = rf"\.\d{{1,{most_places}}}" if most_places else r"\.0"
    if whole_digits == 0:
        return [rf"^[+-]?0{fraction}$"]
    return [rf"^[+-]?\d{{1,{whole_digits}}}(?:{fraction})?$"]
