"""Cases for the TypeScript in which Kimi K2.5 is told of its tools, on schemas that no client should send."""

from fuzzing.mutations import mutated
from fuzzing.values import schema
from support.chats import tool
from transom.services.router.text.templates.built_in.kimi import as_typescript, with_required_first, with_sorted_keys


def declare_tools(rng, _):
    odd = tool("odd", "Is odd", first=schema(rng), second=schema(rng))
    odd["function"]["parameters"] = mutated(rng, odd["function"]["parameters"], [{}, "#", "object", "array"])
    yield odd
    assert repr(with_sorted_keys(with_required_first(odd))) == repr(with_sorted_keys(odd))
    declared = as_typescript(with_sorted_keys([odd, tool("now")]))
    assert declared is None or ("// Is odd\n" in declared and declared.endswith("type now = (_: {}) => any;\n}\n"))
