"""The routes of OpenAI's API."""

import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from transom.services.router.api.bodies import Json, Strict
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.openai.chat_completions import ChatReply, preprocess_chat_completion
from transom.services.router.api.openai.completions import CompletionReply, preprocess_completion
from transom.services.router.api.openai.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.services.router.api.openai.tokenization import answer_detokenize, answer_tokenize

Handler = Callable[[Request], Awaitable[Response]]

_SCHEMAS = "#/components/schemas/"


class OpenAIRoutes:
    """Ties each path to its body, its preprocessing and its reply. The handlers' names appear in `/openapi.json`."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    def add_to(self, app: FastAPI) -> None:
        """Add the routes to the app. Call this last: it writes the OpenAPI document, which misses later routes."""
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        post_routes: dict[str, tuple[Handler, type[Strict]]] = {
            "/v1/completions": (self.completions, CompletionBody),
            "/v1/chat/completions": (self.chat_completions, ChatBody),
            "/tokenize": (self.tokenize, TokenizeBody),
            "/detokenize": (self.detokenize, DetokenizeBody),
        }
        # The handlers parse their own bodies, off the event loop, so FastAPI has to be told the types.
        for path, (handler, body_type) in post_routes.items():
            app.post(path, openapi_extra=_openapi_request_body(body_type))(handler)
        _add_openapi_schemas(app, [body_type for _, body_type in post_routes.values()])

    async def models(self) -> Json:
        description = await self.model(self._frontend.model.name)
        return {"object": "list", "data": [description]}

    async def model(self, name: str) -> Json:
        model = self._frontend.current_model()
        model.check_name(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "transom",
            "max_model_len": model.max_model_len,
        }

    async def completions(self, request: Request) -> Response:
        return await self._frontend.generate(request, CompletionBody, preprocess_completion, CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return await self._frontend.generate(request, ChatBody, preprocess_chat_completion, ChatReply)

    async def tokenize(self, request: Request) -> Response:
        return await self._frontend.preprocess(request, TokenizeBody, answer_tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._frontend.preprocess(request, DetokenizeBody, answer_detokenize)


def _openapi_request_body(body_type: type[Strict]) -> Json:
    schema = {"$ref": _SCHEMAS + body_type.__name__}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _add_openapi_schemas(app: FastAPI, body_types: list[type[Strict]]) -> None:
    _, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types], ref_template=_SCHEMAS + "{model}"
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]
