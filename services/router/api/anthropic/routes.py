"""The routes of Anthropic's API."""

from functools import partial

from fastapi import Request, Response

from transom.services.router.api.anthropic.reply import MessageReply
from transom.services.router.api.anthropic.requests import CountTokensBody, MessagesBody
from transom.services.router.api.anthropic.translate import answer_count_tokens, preprocess_message
from transom.services.router.api.frontend import Frontend
from transom.services.router.api.openapi import PostRoute

_ROOT = "/v1/messages"


class AnthropicRoutes:
    """Ties each path to its body, its preprocessing and its reply."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def post_routes(self) -> dict[str, PostRoute]:
        return {
            _ROOT: PostRoute(self.messages, MessagesBody),
            f"{_ROOT}/count_tokens": PostRoute(self.count_tokens, CountTokensBody),
        }

    async def messages(self, request: Request) -> Response:
        new_reply = partial(MessageReply, keep_alive_seconds=self._frontend.sse_keep_alive)
        return await self._frontend.generate(request, MessagesBody, preprocess_message, new_reply)

    async def count_tokens(self, request: Request) -> Response:
        return await self._frontend.preprocess(request, CountTokensBody, answer_count_tokens)


def is_anthropic_path(path: str) -> bool:
    """Tell whether a client that asks for this path, which need not exist, expects Anthropic's errors."""
    return path == _ROOT or path.startswith(f"{_ROOT}/")
