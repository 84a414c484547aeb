"""`transom bench`: prefill and decode rates of OpenAI-compatible servers, measured in turn."""

import asyncio
import json
import os
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import aiohttp
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from transom import TransomError

DECODE_PROMPT_TOKENS = 32
SILENCE_SECONDS = 600
# Ids that are plain tokens in every vocabulary. Prompts are random, so that no prefix cache helps.
PROMPT_IDS = range(20, 100)


class Workload(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    streams: tuple[int, ...]
    repeats: int


class Timing(NamedTuple):
    sent_at: float
    first_token_at: float
    last_token_at: float


class Target:
    def __init__(self, session: aiohttp.ClientSession, url: str, model: str | None) -> None:
        self.url = url.removesuffix("/v1")
        self._session, self._model = session, model

    async def warm_up(self) -> None:
        if self._model is None:
            async with self._session.get(f"{self.url}/v1/models") as response:
                await self._check(response)
                self._model = (await response.json())["data"][0]["id"]
        await self._complete(DECODE_PROMPT_TOKENS, 2)

    async def prefill_rate(self, prompt_tokens: int) -> float:
        timing = await self._complete(prompt_tokens, 1)
        return prompt_tokens / (timing.first_token_at - timing.sent_at)

    async def decode_rate(self, streams: int, output_tokens: int) -> float:
        """All tokens after each stream's first, over the time from the earliest token to the latest."""
        timings = await asyncio.gather(*(self._complete(DECODE_PROMPT_TOKENS, output_tokens) for _ in range(streams)))
        seconds = max(each.last_token_at for each in timings) - min(each.first_token_at for each in timings)
        if not seconds:
            raise TransomError(f"{self.url} does not stream its tokens")
        return streams * (output_tokens - 1) / seconds

    async def _complete(self, prompt_tokens: int, output_tokens: int) -> Timing:
        body = {
            "model": self._model,
            "prompt": random.choices(PROMPT_IDS, k=prompt_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_at, arrivals = time.perf_counter(), []
        usage: dict[str, Any] = {}
        async with self._session.post(f"{self.url}/v1/completions", json=body) as response:
            await self._check(response)
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise TransomError(f"{self.url} failed in mid-stream: {event['error']}")
                    if event.get("choices"):
                        arrivals.append(time.perf_counter())
                    usage = event.get("usage") or usage
        if not arrivals or usage.get("completion_tokens") != output_tokens:
            raise TransomError(
                f"{self.url} reported {usage.get('completion_tokens')} output tokens, not {output_tokens}; "
                "it must support ignore_eos and stream_options.include_usage"
            )
        return Timing(sent_at, arrivals[0], arrivals[-1])

    async def _check(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            raise TransomError(f"{response.url} answered {response.status}: {(await response.text())[:300]}")


def run_bench(urls: list[str], model: str | None, workload: Workload) -> None:
    try:
        rates = asyncio.run(_measure(urls, model, workload))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TransomError(f"a request failed: {error or 'the server was silent'}") from None
    except (LookupError, TypeError, ValueError) as error:
        raise TransomError(f"a server's answer is not in OpenAI's shape: {error!r}") from None
    table = Table(f"Tokens a second, median of {workload.repeats}")
    for heading in [*urls, "ratio"] if len(urls) == 2 else urls:
        table.add_column(heading, justify="right", overflow="fold")
    for measure, medians in rates.items():
        ratio = [f"{medians[0] / medians[1]:.2f}"] if len(medians) == 2 else []
        table.add_row(measure, *(f"{rate:.1f}" for rate in medians), *ratio)
    Console().print(table)


async def _measure(urls: list[str], model: str | None, workload: Workload) -> dict[str, list[float]]:
    measures: dict[str, Callable[[Target], Awaitable[float]]] = {
        f"prefill of {workload.prompt_tokens}": partial(Target.prefill_rate, prompt_tokens=workload.prompt_tokens)
    }
    for streams in workload.streams:
        measure = partial(Target.decode_rate, streams=streams, output_tokens=workload.output_tokens)
        measures[f"decode of {streams} stream{'s' * (streams > 1)}"] = measure
    rates: dict[str, list[list[float]]] = {name: [[] for _ in urls] for name in measures}
    key = os.environ.get("OPENAI_API_KEY")
    console = Console(stderr=True)
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        targets = [Target(session, url, model) for url in urls]
        for target in targets:
            await target.warm_up()
        # The servers take turns, so that a noisy machine affects both alike.
        with Progress(console=console, transient=True, auto_refresh=False, disable=not console.is_terminal) as bar:
            for name in bar.track(list(measures) * workload.repeats, description="Measuring"):
                for target, results in zip(targets, rates[name], strict=True):
                    results.append(await measures[name](target))
    return {name: [median(results) for results in columns] for name, columns in rates.items()}
