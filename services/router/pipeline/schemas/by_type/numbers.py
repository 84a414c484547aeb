"""Brings numbers within what llguidance computes exactly. It reads each as a double, and bounds as 64-bit integers."""

import math
import sys
from typing import Any

from transom.services.router.pipeline.schemas.keywords import GiveUp
from transom.services.router.pipeline.schemas.references import Schema

# The largest double that is also a 64-bit integer.
_LARGEST = (1 << 63) - 1024
# From here on, a bound needs another on the opposite side.
_HUGE = 10**18
# Each digit of a bound nests its regex deeper.
_TINY = 1e-20
_MAX_MULTIPLE_DIGITS = (1 << 32) - 1
_SIDES = [("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)]


def rewrite_number(schema: Schema, give_up: GiveUp) -> None:
    _rewrite_bounds(schema, give_up)
    if "multipleOf" in schema and not _is_usable_multiple(schema["multipleOf"]):
        give_up("multipleOf", "it is 0, or has too many digits as a double")
        del schema["multipleOf"]
    for keyword in ("const", "enum"):
        if keyword in schema and not _is_exact(schema[keyword]):
            give_up(keyword, "it has a number that a double cannot hold")
            del schema[keyword]


def _rewrite_bounds(schema: Schema, give_up: GiveUp) -> None:
    is_huge = False
    for inclusive, exclusive, inwards in _SIDES:
        # Draft 4 has a flag that makes the other keyword exclusive.
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)
        for keyword in (inclusive, exclusive):
            if keyword not in schema:
                continue
            if schema[keyword] * inwards > _LARGEST:
                give_up(keyword, "it allows only numbers beyond 64-bit integers")
                del schema[keyword]
            else:
                schema[keyword] = inwards * _usable_minimum(inwards * schema[keyword])
                is_huge |= abs(schema[keyword]) >= _HUGE
    for inclusive, exclusive, inwards in _SIDES:
        if is_huge and inclusive not in schema and exclusive not in schema:
            schema[inclusive] = -inwards * _LARGEST


def _usable_minimum(bound: float) -> float:
    """The nearest bound that allows no more."""
    if 0 < abs(bound) < _TINY:
        return _TINY if bound > 0 else 0
    bound = max(bound, -_LARGEST)
    return bound if float(bound) >= bound else math.nextafter(bound, math.inf)


def _is_usable_multiple(multiple: float) -> bool:
    """Shift out the fraction in floating point, as llguidance does. For 0.07 that gives 16 digits."""
    digits = abs(multiple)
    while digits % 1:
        digits *= 10
    return 0 < digits <= _MAX_MULTIPLE_DIGITS


def _is_exact(value: Any) -> bool:
    unseen = [value]
    while unseen:
        value = unseen.pop()
        if isinstance(value, dict | list):
            unseen += value.values() if isinstance(value, dict) else value
        elif type(value) in (int, float) and not (abs(value) <= sys.float_info.max and float(value) == value):
            return False
    return True
