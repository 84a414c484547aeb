"""Odd values, and ways to damage a well-formed input with them."""

import copy

NUMBERS = [0, 1, -1, 2, 20, 21, 128, 129, 255, 256, 257, 299, 300, 2**31, 2**63 - 1, -(2**63), 2**64 - 1]
NUMBERS += [0.0, -0.0, 0.5, 2.0, -2.0, 100.0, 5e-324, 1e-40, 1e39, 1.7e308, float("inf"), float("nan")]
TEXTS = ["", " ", "a", "0", "-1", "\0", "\n", '"', "\\", "é", "𓀀", "\ufffd", "<s>", "</s>", "<tool_call>", "<text>"]
TEXTS += ["{{ 1 }}", "%s {0}", "{}", "[", '{"a": [1]}', "user", "assistant", "tool", "function", "auto", "required"]
TEXTS += ["<start_of_image>", "<image_soft_token>"]
# Twice the limit of a body. Copies of a large value would otherwise take gigabytes of the fuzzer's own memory.
MOST_REPEATED_CHARACTERS = 32 << 20


def odd_value(rng, scalars, depth=0):
    """Draw a value of any type and, now and then, of a large size. `scalars` are those that only its format has."""
    match rng.randrange(12 if depth < 3 else 7):
        case 0:
            return rng.choice([None, True, False])
        case 1 | 2:
            return rng.choice(NUMBERS)
        case 3 | 4:
            return rng.choice(TEXTS)
        case 5:
            return rng.choice(scalars)
        case 6:
            return rng.choice(TEXTS) * odd_size(rng)
        case 7 | 8:
            return [odd_value(rng, scalars, depth + 1) for _ in range(rng.randrange(4))]
        case 9:
            return {rng.choice(TEXTS): odd_value(rng, scalars, depth + 1) for _ in range(rng.randrange(4))}
        case 10:
            return {str(key): rng.choice([1, "a"]) for key in range(odd_size(rng))}
        case _:
            value = rng.choice(TEXTS)
            for _ in range(rng.choice([5, 100, 195, 205])):
                value = [value] if rng.random() < 0.5 else {"a": value}
            return value


def odd_size(rng):
    """Most are small. The others lie at and around the limits."""
    if rng.random() < 0.7:
        return rng.randrange(6)
    return rng.choice([64, 65, 255, 512, 513, 1024, 1025, 2048, 2049, 16385, 70_000])


def mutated(rng, original, scalars):
    """Copy a tree of dicts and lists, with up to three places replaced, removed or repeated."""
    tree = copy.deepcopy(original)
    for _ in range(rng.randrange(4)):
        if not tree:
            break
        parent, key = _some_place(rng, tree)
        value = parent[key]
        action = rng.random()
        if action < 0.1:
            del parent[key]
        elif action < 0.3 and isinstance(value, list | str | bytes):
            head = value[:8]
            parent[key] = head * min(odd_size(rng), MOST_REPEATED_CHARACTERS // len(repr(head)))
            break  # A list's copies are one object, so a further change would be multiplied.
        elif action < 0.7 and type(value) in (int, float):
            parent[key] = rng.choice(NUMBERS)
        else:
            parent[key] = odd_value(rng, scalars)
            if isinstance(parent[key], list | dict | str) and len(str(parent[key])) > 1000:
                break
    return tree


def _some_place(rng, parent):
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        child = parent[key]
        if not (isinstance(child, dict | list) and child) or rng.random() < 0.3:
            return parent, key
        parent = child


def damaged(rng, data):
    """Replace, repeat or cut off a few of the bytes."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.randrange(5)
        match rng.randrange(5):
            case 0:
                del data[start:]
            case 1:
                data[start:end] *= odd_size(rng)
            case _:
                data[start:end] = rng.randbytes(rng.randrange(5))
    return bytes(data)


def in_pieces(rng, whole):
    cuts = sorted(rng.choices(range(len(whole) + 1), k=rng.randrange(30)))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
