"""Adds the routes that take a body to the app, and their bodies to `/openapi.json`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from transom.services.router.api.bodies import Strict

_SCHEMAS = "#/components/schemas/"


class PostRoute(NamedTuple):
    """The handler's name appears in `/openapi.json`."""

    handler: Callable[[Request], Awaitable[Response]]
    body_type: type[Strict]


def add_post_routes(app: FastAPI, routes: Mapping[str, PostRoute]) -> None:
    """Call this last: it writes the OpenAPI document, which misses later routes."""
    # The handlers parse their own bodies, off the event loop, so FastAPI has to be told the types.
    for path, route in routes.items():
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + route.body_type.__name__}}}
        app.post(path, openapi_extra={"requestBody": {"required": True, "content": content}})(route.handler)
    _, schemas = models_json_schema(
        [(route.body_type, "validation") for route in routes.values()], ref_template=_SCHEMAS + "{model}"
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]
