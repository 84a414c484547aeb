"""Compares what a release had with what today's code has. Additions are allowed; nothing else is."""


def assert_kept(old, new, subject, lists_are_sets=False):
    """With `lists_are_sets` a list may gain items, except for one named `required`, which may only lose some."""
    assert old, f"nothing was recorded of {subject}"
    losses = list(_losses(old, new, [], lists_are_sets))
    if losses:
        raise AssertionError("\n  ".join([f"today's code breaks the release's {subject}:", *losses]))


def _losses(old, new, path, lists_are_sets):
    place = " > ".join(path)
    are_lists = isinstance(old, list) and isinstance(new, list)
    if isinstance(old, dict) and isinstance(new, dict):
        for name, value in old.items():
            if name in new:
                yield from _losses(value, new[name], [*path, name], lists_are_sets)
            else:
                yield f"{' > '.join([*path, name])} is missing"
    elif are_lists and lists_are_sets and path[-1:] == ["required"]:
        yield from (f"{place} has gained {item!r}" for item in new if item not in old)
    elif are_lists and lists_are_sets:
        yield from (f"{place} has lost {item!r}" for item in old if item not in new)
    elif are_lists and len(old) == len(new):
        for index, items in enumerate(zip(old, new, strict=True)):
            yield from _losses(*items, [*path, str(index)], lists_are_sets)
    elif old != new:
        yield f"{place} was {old!r}, and is {new!r}"
