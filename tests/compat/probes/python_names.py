"""Prints the public Python names: the two `__all__` lists, and the members that docs/cache-api.md calls public."""

import inspect
import json
from array import array
from inspect import Parameter

import transom
from transom import kvcache

PUBLIC_MEMBERS = {
    "Layout": ["page_shape", "page_bytes", "slots", "tokens_per_block"],
    "Layout.slots[i]": ["group", "pages_per_block", "column", "layer"],
    "Keys": ["tokens", "append"],
    "CacheManager": ["open", "grow", "take_moves", "advance", "release", "close", "__enter__", "__exit__"],
    "Lease": ["written", "tables"],
    "Lease.tables[group]": ["pages", "first"],
    "Move": ["source", "source_pages", "target", "target_pages"],
    "Tier": ["DEVICE", "HOST"],
}
CONSTRUCTED_BY_USERS = ["Layout", "Keys", "CacheManager"]
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def examples():
    """An object of each kind, since most members exist only on instances."""
    layout = kvcache.Layout([8, None], 1, 1, 1, 4)
    cache = kvcache.CacheManager(layout, 50)
    first = cache.open(kvcache.Keys(array("i", range(7)), 4))
    cache.advance(first, cache.grow(first, 7))
    cache.release(first)
    # It shares a part of a block with the first, which takes a copy.
    keys = kvcache.Keys(array("i", [*range(6), 9, 9]), 4)
    lease = cache.open(keys)
    return {
        "Layout": layout,
        "Layout.slots[i]": layout.slots[0],
        "Keys": keys,
        "CacheManager": cache,
        "Lease": lease,
        "Lease.tables[group]": lease.tables[0],
        "Move": cache.take_moves()[0],
        "Tier": kvcache.Tier,
    }


def signature(function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.kind not in VARIADIC]
    description = {"required": [each.name for each in parameters if each.default is Parameter.empty]}
    for position, parameter in enumerate(parameters):
        facts = description[f"argument {parameter.name}"] = {}
        if parameter.kind is not Parameter.KEYWORD_ONLY:
            facts["position"] = position
        if parameter.kind is not Parameter.POSITIONAL_ONLY:
            facts["can_be_named"] = True
        if parameter.default is not Parameter.empty:
            facts["default"] = repr(parameter.default)
    return description


def describe(member):
    return signature(member) if callable(member) else "a value"


names = {
    f"{module.__name__}.__all__": [name for name in module.__all__ if hasattr(module, name)]
    for module in (transom, kvcache)
}
names["TransomError's bases"] = [base.__name__ for base in transom.TransomError.__mro__[1:]]
names |= {f"{name}()": signature(getattr(kvcache, name)) for name in CONSTRUCTED_BY_USERS}
for kind, example in examples().items():
    names[kind] = {name: describe(getattr(example, name)) for name in PUBLIC_MEMBERS[kind] if hasattr(example, name)}
print(json.dumps(names))
