"""Rewrites a client's JSON schema as one that llguidance enforces in full."""

from transom.services.router.pipeline.schemas.limits import Schema, check_schemas


def enforceable(schema: Schema, field: str, is_strict: bool = True) -> Schema:
    """Return the schema to put into a grammar. Raises ApiError, which blames `field`."""
    if is_strict:
        check_schemas([schema], field)
    return {keyword: value for keyword, value in schema.items() if keyword != "x-guidance"}
