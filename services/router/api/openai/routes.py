"""The routes of OpenAI's API."""

import time
from functools import partial

from fastapi import FastAPI, Request, Response

from transom.services.router.api.bodies import Json
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.openai.chat_completions import ChatReply, preprocess_chat_completion
from transom.services.router.api.openai.completions import CompletionReply, preprocess_completion
from transom.services.router.api.openai.requests import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from transom.services.router.api.openai.responses.reply import ResponsesReply
from transom.services.router.api.openai.responses.requests import ResponsesBody
from transom.services.router.api.openai.responses.translate import preprocess_response
from transom.services.router.api.openai.tokenization import answer_detokenize, answer_tokenize
from transom.services.router.api.openapi import PostRoute
from transom.services.router.pipeline.served_model import ServedModel


class OpenAIRoutes:
    """Ties each path to its body, its preprocessing and its reply. The handlers' names appear in `/openapi.json`."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._created = int(time.time())

    def add_get_routes(self, app: FastAPI) -> None:
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)

    def post_routes(self) -> dict[str, PostRoute]:
        return {
            "/v1/completions": PostRoute(self.completions, CompletionBody),
            "/v1/chat/completions": PostRoute(self.chat_completions, ChatBody),
            "/v1/responses": PostRoute(self.responses, ResponsesBody),
            "/tokenize": PostRoute(self.tokenize, TokenizeBody),
            "/detokenize": PostRoute(self.detokenize, DetokenizeBody),
        }

    async def models(self) -> Json:
        model = self._frontend.current_model()
        # The base keeps its name, even if a worker's flag gives that to an adapter.
        names = dict.fromkeys([model.name, *sorted(model.adapters)])
        return {"object": "list", "data": [self._describe(name, model) for name in names]}

    async def model(self, name: str) -> Json:
        return self._describe(name, self._frontend.current_model())

    def _describe(self, name: str, model: ServedModel) -> Json:
        is_adapter = model.check_name(name) is not None
        lineage = {"root": self._frontend.adapters[name].path, "parent": model.name} if is_adapter else {}
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "transom",
            "max_model_len": model.max_model_len,
            **lineage,
        }

    async def completions(self, request: Request) -> Response:
        return await self._frontend.generate(request, CompletionBody, preprocess_completion, CompletionReply)

    async def chat_completions(self, request: Request) -> Response:
        return await self._frontend.generate(request, ChatBody, preprocess_chat_completion, ChatReply)

    async def responses(self, request: Request) -> Response:
        new_reply = partial(ResponsesReply, keep_alive_seconds=self._frontend.sse_keep_alive)
        return await self._frontend.generate(request, ResponsesBody, preprocess_response, new_reply)

    async def tokenize(self, request: Request) -> Response:
        return await self._frontend.preprocess(request, TokenizeBody, answer_tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._frontend.preprocess(request, DetokenizeBody, answer_detokenize)
