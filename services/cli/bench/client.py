"""Sends one streaming request, and notes when each token comes."""

import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from rich.console import Console
from rich.progress import Progress

from transom import TransomError

SILENCE_SECONDS = 600
# Ids that are plain tokens in every vocabulary.
PROMPT_IDS = range(20, 100)

Prompt = list[int] | str | list[dict[str, str]]
"""Token ids, text, or a chat's messages."""


@dataclass
class Outcome:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


class Target:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self.url = url.removesuffix("/v1")
        self._session, self._model = session, model

    async def warm_up(self) -> None:
        if self._model is None:
            try:
                async with self._session.get(f"{self.url}/v1/models", raise_for_status=True) as response:
                    self._model = (await response.json())["data"][0]["id"]
            except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
                raise TransomError(f"{self.url}/v1/models gives no model: {error}") from None
        await self.complete_or_raise(list(PROMPT_IDS[:32]), 2)

    async def complete_or_raise(self, prompt: Prompt, output_tokens: int) -> Outcome:
        if (outcome := await self.complete(prompt, output_tokens)).error:
            raise TransomError(f"{self.url} {outcome.error}")
        return outcome

    async def complete(self, prompt: Prompt, output_tokens: int) -> Outcome:
        is_chat, outcome = isinstance(prompt[0], dict), Outcome(time.perf_counter())
        body = {"model": self._model, "messages" if is_chat else "prompt": prompt, "max_tokens": output_tokens}
        options = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        try:
            async with self._session.post(
                f"{self.url}/v1/{'chat/' * is_chat}completions", json=body | options
            ) as reply:
                if reply.status != 200:
                    outcome.error = f"answered {reply.status}: {(await reply.text())[:300]}"
                    return outcome
                async for line in reply.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                        _note(json.loads(data), outcome)
        except (aiohttp.ClientError, TimeoutError) as error:
            outcome.error = f"gave no whole reply: {error or 'it was silent'}"
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            outcome.error = f"sent an event that is not in OpenAI's shape: {error!r}"
        if not outcome.error and (not outcome.arrivals or outcome.usage.get("completion_tokens") != output_tokens):
            outcome.error = "gave another number of tokens than asked; it must support ignore_eos and include_usage"
        del outcome.arrivals[output_tokens:]  # some servers end with an empty chunk
        return outcome


def _note(event: dict[str, Any], outcome: Outcome) -> None:
    if "error" in event:
        outcome.error = f"failed in mid-stream: {event['error']}"
    outcome.usage = event.get("usage") or outcome.usage
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        text = choice.get("text") or delta.get("content") or ""
        # Most servers announce the role before they have a token.
        if text or "role" not in delta or choice.get("finish_reason"):
            outcome.arrivals.append(time.perf_counter())
            outcome.text += text


@asynccontextmanager
async def connected(urls: list[str], model: str | None) -> AsyncIterator[tuple[list[Target], Progress]]:
    key, console = os.environ.get("OPENAI_API_KEY"), Console(stderr=True)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        targets = [Target(session, url, model) for url in urls]
        for target in targets:
            await target.warm_up()
        with Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal) as bar:
            yield targets, bar
