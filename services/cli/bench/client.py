"""Sends one streaming request, and notes when each token comes."""

import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

from transom import TransomError

READ_TIMEOUT_SECONDS = 600
# Ids that are plain tokens in every vocabulary.
PROMPT_IDS = range(20, 100)

Prompt = list[int] | str | list[dict[str, str]]
"""Token ids, text, or a chat's messages."""


@dataclass
class Outcome:
    """What the client saw of one request. Times are readings of `time.perf_counter`."""

    sent_at: float
    token_times: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @property
    def ttft_seconds(self) -> float:
        return self.token_times[0] - self.sent_at

    @property
    def ttft_ms(self) -> float:
        return self.ttft_seconds * 1000

    @property
    def itls_ms(self) -> list[float]:
        return [(later - earlier) * 1000 for earlier, later in pairwise(self.token_times)]

    @property
    def cached_tokens(self) -> int:
        # Servers leave these fields out, or send null.
        details = self.usage.get("prompt_tokens_details") or {}
        return details.get("cached_tokens") or 0


class Target:
    """An OpenAI-compatible server that is being measured."""

    def __init__(self, session: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self.url = url.removesuffix("/v1")
        self._session = session
        self._model = model

    async def warm_up(self) -> None:
        """Find the model's name if none was given, and send one request that is not measured."""
        if self._model is None:
            self._model = await self._first_listed_model()
        await self.complete_or_raise(list(PROMPT_IDS[:32]), output_tokens=2)

    async def complete_or_raise(self, prompt: Prompt, output_tokens: int) -> Outcome:
        outcome = await self.complete(prompt, output_tokens)
        if outcome.error:
            raise TransomError(f"{self.url} {outcome.error}")
        return outcome

    async def complete(self, prompt: Prompt, output_tokens: int) -> Outcome:
        """Stream a greedy completion of exactly `output_tokens`. A failure is not raised, but put in the outcome."""
        outcome = Outcome(sent_at=time.perf_counter())
        try:
            await self._stream(prompt, output_tokens, outcome)
        except (aiohttp.ClientError, TimeoutError) as error:
            # A timeout may have no message.
            cause = str(error) or "it was silent"
            outcome.error = f"gave no whole reply: {cause}"
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            outcome.error = f"sent an event that is not in OpenAI's shape: {error!r}"
        if not outcome.error and not _has_all_tokens(outcome, output_tokens):
            outcome.error = "gave another number of tokens than asked; it must support ignore_eos and include_usage"
        # Some servers end with an empty chunk, which is no token.
        del outcome.token_times[output_tokens:]
        return outcome

    async def _first_listed_model(self) -> str:
        try:
            async with self._session.get(f"{self.url}/v1/models", raise_for_status=True) as response:
                listing = await response.json()
            name: str = listing["data"][0]["id"]
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            raise TransomError(f"{self.url}/v1/models gives no model: {error}") from None
        return name

    async def _stream(self, prompt: Prompt, output_tokens: int, outcome: Outcome) -> None:
        is_chat = isinstance(prompt[0], dict)
        route = "chat/completions" if is_chat else "completions"
        prompt_field = "messages" if is_chat else "prompt"
        body = {
            "model": self._model,
            prompt_field: prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._session.post(f"{self.url}/v1/{route}", json=body) as response:
            if response.status != 200:
                text = await response.text()
                outcome.error = f"answered {response.status}: {text[:300]}"
                return
            async for line in response.content:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data != b"[DONE]":
                    _record_event(json.loads(data), outcome)


def _has_all_tokens(outcome: Outcome, output_tokens: int) -> bool:
    return bool(outcome.token_times) and outcome.usage.get("completion_tokens") == output_tokens


def _record_event(event: dict[str, Any], outcome: Outcome) -> None:
    """Add one server-sent event, of either route, to the outcome."""
    if "error" in event:
        outcome.error = f"failed in mid-stream: {event['error']}"
    if event.get("usage"):
        outcome.usage = event["usage"]
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        # Most servers announce the role before they have a token.
        is_only_the_role = not text and "role" in delta and not choice.get("finish_reason")
        if not is_only_the_role:
            outcome.token_times.append(time.perf_counter())
            outcome.text += text


@asynccontextmanager
async def connected(urls: list[str], model: str | None) -> AsyncIterator[list[Target]]:
    """Yield a warmed-up target for each URL."""
    api_key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=READ_TIMEOUT_SECONDS),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    ) as session:
        targets = [Target(session, url, model) for url in urls]
        for target in targets:
            await target.warm_up()
        yield targets
