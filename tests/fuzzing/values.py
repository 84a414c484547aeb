"""Well-formed values, from which the bodies of all APIs are made."""

from fuzzing.mutations import NUMBERS, TEXTS, odd_size
from support.checkpoints import VOCAB


def schema(rng, depth=0):
    """Draw a JSON schema. Its references stay within it."""
    match rng.randrange(10 if depth < 3 else 6):
        case 0:
            return {"type": rng.choice(["string", "integer", "number", "boolean", "null", "object", "array"])}
        case 1:
            bound = rng.choice(["minimum", "maximum", "exclusiveMinimum", "multipleOf"])
            return {"type": rng.choice(["integer", "number"]), bound: rng.choice(NUMBERS)}
        case 2:
            pattern = rng.choice(["a+", "^(a|b)*c$", "(", "(a{99}){99}", "(a*)*b", "\\p{L}{500}", "[^\\s\\S]", "(?=a)"])
            return {"type": "string", "pattern": pattern}
        case 3:
            keyword = rng.choice(
                [{"format": rng.choice(["date", "path"])}, {"minLength": odd_size(rng)}, {"maxLength": odd_size(rng)}]
            )
            return {"type": "string", **keyword}
        case 4:
            record = {"type": "object", "propertyNames": {"type": "string"}}
            return rng.choice([{"enum": rng.sample(TEXTS, 3)}, {"const": rng.choice(TEXTS)}, {"not": {}}, record])
        case 5:
            return {"$ref": rng.choice(["#", "#/$defs/d0", "#/properties/p0", "#/nowhere"])}
        case 6:
            return {"type": "array", "items": schema(rng, depth + 1), "minItems": odd_size(rng)}
        case 7:
            return {rng.choice(["anyOf", "oneOf", "allOf"]): [schema(rng, depth + 1) for _ in range(rng.randrange(4))]}
        case 8:
            count = min(odd_size(rng), 3000)
            links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(count)}
            return {"$ref": "#/$defs/d0", "$defs": links | {f"d{count}": schema(rng, depth + 1)}}
        case _:
            properties = {f"p{i}": schema(rng, depth + 1) for i in range(rng.randrange(4))}
            return {"type": "object", "properties": properties, "required": list(properties)[: rng.randrange(4)]}


def some_of(rng, **fields):
    return {name: value for name, value in fields.items() if rng.random() < 0.25}


def tokens(rng):
    return rng.choices(range(VOCAB), k=rng.randint(1, 40))


def text(rng):
    return "".join(rng.choices(TEXTS, k=rng.randint(1, 5)))


def retention(rng):
    cut = rng.choice([1, 2, 5, 9])
    ranges = [
        {"token_start": start, "token_end": end, "priority": rng.choice([0, 20, 35, 90])}
        | some_of(rng, duration_ms=rng.choice([0, 50, 60_000]))
        for start, end in [(0, cut), (cut, None)][: rng.randint(1, 2)]
    ]
    reply = some_of(rng, decode_retention_priority=rng.choice([0, 100]), decode_duration_ms=1000, transfer_mode="DRAM")
    return {"token_range_retention_configs": ranges} | reply
