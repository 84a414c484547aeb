"""Narrows the branches of a `oneOf` until no value of one fits another. Then it means the same as `anyOf`."""

from collections import defaultdict
from itertools import combinations, product
from typing import Any, NamedTuple

from transom.services.router.pipeline.schemas.keywords import TYPES
from transom.services.router.pipeline.schemas.references import Schema
from transom.services.router.pipeline.schemas.shapes import Shape, Shapes

_MAX_PROPERTY_DEPTH = 8


class Narrowing(NamedTuple):
    """What a branch must ask of a value, beyond what it does."""

    is_object: bool = False
    required: frozenset[str] = frozenset()
    forbidden: frozenset[str] = frozenset()

    def joined(self, other: "Narrowing") -> "Narrowing":
        is_object = self.is_object or other.is_object
        return Narrowing(is_object, self.required | other.required, self.forbidden | other.forbidden)


NO_NARROWING = Narrowing()


def separate(schema: Schema, shapes: Shapes) -> list[Narrowing] | None:
    """Return a narrowing for each branch of the schema's `oneOf`, or None if none are found that would do."""
    siblings = shapes.without("oneOf", schema)
    branches = [shapes.common(siblings, shapes.of(branch)) for branch in schema["oneOf"]]
    shapes.budget.spend(sum(len(shape.values or ()) + 1 for branch in branches for shape in branch))
    means_object = [False] * len(branches)
    if _overlap_outside_objects(branches, means_object):
        # One that speaks of properties and has no type is meant for objects, though it allows all else too.
        means_object = [_is_untyped_object(shapes.of(branch)) for branch in schema["oneOf"]]
        if _overlap_outside_objects(branches, means_object):
            return None

    objects = [[shape for shape in branch if shape.type == "object"] for branch in branches]
    narrowings = _separate_objects(objects, _discriminator(schema), shapes)
    if narrowings is None:
        return None
    return [each._replace(is_object=is_object) for each, is_object in zip(narrowings, means_object, strict=True)]


def _is_untyped_object(branch: list[Shape]) -> bool:
    return len({shape.type for shape in branch}) == len(TYPES) and any(shape.parts for shape in branch)


def _overlap_outside_objects(branches: list[list[Shape]], means_object: list[bool]) -> bool:
    # Which branches allow some value of a type, every value of it, and one particular value.
    with_type: dict[str, set[int]] = defaultdict(set)
    with_whole_type: dict[str, set[int]] = defaultdict(set)
    with_value: dict[tuple[str, Any], set[int]] = defaultdict(set)
    others = [(index, shape) for index, branch in enumerate(branches) for shape in branch if shape.type != "object"]
    for index, shape in others:
        with_type[shape.type].add(index)
        if shape.values is None:
            with_whole_type[shape.type].add(index)
        for value in shape.values or ():
            with_value[shape.type, value].add(index)

    for index, shape in others:
        if shape.values is None:
            rivals = [with_type[shape.type]]
        else:
            rivals = [with_whole_type[shape.type], *(with_value[shape.type, value] for value in shape.values)]
        if not means_object[index] and not all(each <= {index} for each in rivals):
            return True
    return False


def _discriminator(schema: Schema) -> list[str]:
    """OpenAPI's name for the tag, if there is one. pydantic needs it in a value, even where it has a default."""
    discriminator = schema.get("discriminator")
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return [name] if isinstance(name, str) else []


def _separate_objects(objects: list[list[Shape]], discriminator: list[str], shapes: Shapes) -> list[Narrowing] | None:
    """Try the ways that narrow least first. A tag is a property whose value names the branch."""
    every_shape = [shape for branch in objects for shape in branch]
    if not every_shape:
        return [NO_NARROWING] * len(objects)
    always_required = _names(every_shape[0].required(), shapes)
    for shape in every_shape:
        always_required = {name: None for name in _names(shape.required(), shapes) if name in always_required}
    by_evident_tag = _by_tag([*discriminator, *always_required], objects, shapes)
    if by_evident_tag is not None:
        return by_evident_tag
    if _are_all_apart(objects, shapes):
        return [NO_NARROWING] * len(objects)
    return _by_tag(every_shape[0].declared(), objects, shapes) or _pair_by_pair(objects, shapes)


def _are_all_apart(objects: list[list[Shape]], shapes: Shapes) -> bool:
    with_objects = [branch for branch in objects if branch]
    pairs = (pair for some, others in combinations(with_objects, 2) for pair in product(some, others))
    return all(_are_apart(one, other, shapes, depth=0) for one, other in pairs)


def _by_tag(candidates: list[str], objects: list[list[Shape]], shapes: Shapes) -> list[Narrowing] | None:
    """Require the first of the candidates that is a tag."""
    for name in _names(candidates, shapes):
        if _is_tag(name, objects, shapes):
            lacks_it = [any(name not in _names(shape.required(), shapes) for shape in branch) for branch in objects]
            return [Narrowing(required=frozenset({name})) if lacks else NO_NARROWING for lacks in lacks_it]
    return None


def _is_tag(name: str, objects: list[list[Shape]], shapes: Shapes) -> bool:
    owners: dict[tuple[str, Any], int] = {}
    for index, branch in enumerate(objects):
        for shape in branch:
            tags = shapes.of_property(shape, name)
            shapes.budget.spend(sum(len(tag.values or ()) + 1 for tag in tags))
            if not tags or any(tag.values is None for tag in tags):
                return False
            values = [(tag.type, value) for tag in tags for value in tag.values or ()]
            if any(owners.setdefault(value, index) != index for value in values):
                return False
    return True


def _pair_by_pair(objects: list[list[Shape]], shapes: Shapes) -> list[Narrowing] | None:
    """Forbid in each branch a property that an overlapping branch requires, by preference one that it does not have."""
    indexed = [(index, shape) for index, branch in enumerate(objects) for shape in branch]
    shapes.budget.spend(len(indexed) ** 2)
    narrowings = []
    for index, branch in enumerate(objects):
        needed = _names([name for shape in branch for name in shape.required()], shapes)
        rivals = [shape for owner, shape in indexed if owner != index] if branch else []
        forbidden = set()
        for shape in branch:
            for rival in rivals:
                if _are_apart(shape, rival, shapes, depth=0):
                    continue
                # A value that lacks what the rival requires is not the rival's.
                declared = _names(shape.declared(), shapes)
                spare = [name for name in rival.required() if name not in needed]
                if not spare:
                    return None
                forbidden.add(min(spare, key=declared.__contains__))
        narrowings.append(Narrowing(forbidden=frozenset(forbidden)))
    return narrowings


def _are_apart(one: Shape, other: Shape, shapes: Shapes, depth: int) -> bool:
    """Whether it is certain that no value has both shapes."""
    if not shapes.common([one], [other]):
        return True
    if depth > _MAX_PROPERTY_DEPTH:
        return False
    for name in _names(one.required() + other.required(), shapes):
        ours, theirs = shapes.of_property(one, name), shapes.of_property(other, name)
        if not ours or all(_are_apart(our, their, shapes, depth + 1) for our in ours for their in theirs):
            return True
    return False


def _names(names: list[str], shapes: Shapes) -> dict[str, None]:
    """The names as a set that keeps their order, which is paid for."""
    shapes.budget.spend(len(names))
    return dict.fromkeys(names)
