"""Prefill and decode rates, each by itself. Prompts are random, so that no prefix cache helps."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import product

from transom import TransomError
from transom.services.cli.bench.client import PROMPT_IDS, Target, connected
from transom.services.cli.bench.report import Figures, progress_bar

DECODE_PROMPT_TOKENS = 32


async def measure_rates(
    urls: list[str], model: str | None, prompt_tokens: int, output_tokens: int, streams: tuple[int, ...], repeats: int
) -> list[list[Figures]]:
    """Return each server's runs. The servers take turns at each measure, so that a noisy machine affects both alike."""
    measures: list[tuple[str, Callable[[Target], Awaitable[float]]]] = [
        (f"prefill of {prompt_tokens}, tokens/s", partial(_prefill_rate, prompt_tokens=prompt_tokens))
    ]
    for count in streams:
        decode_rate = partial(_decode_rate, streams=count, output_tokens=output_tokens)
        measures.append((f"decode of {count}, tokens/s", decode_rate))
    rounds = list(product(range(repeats), measures))

    runs_by_server: list[list[Figures]] = [[{} for _ in range(repeats)] for _ in urls]
    async with connected(urls, model) as targets:
        with progress_bar() as bar:
            for repeat, (name, measure) in bar.track(rounds, description="Measuring"):
                for target, runs in zip(targets, runs_by_server, strict=True):
                    runs[repeat][name] = await measure(target)
    return runs_by_server


async def _prefill_rate(target: Target, prompt_tokens: int) -> float:
    prompt = random.choices(PROMPT_IDS, k=prompt_tokens)
    outcome = await target.complete_or_raise(prompt, output_tokens=1)
    return prompt_tokens / outcome.ttft_seconds


async def _decode_rate(target: Target, streams: int, output_tokens: int) -> float:
    """Divide all tokens after each stream's first by the time from the earliest token to the latest."""
    prompts = [random.choices(PROMPT_IDS, k=DECODE_PROMPT_TOKENS) for _ in range(streams)]
    requests = [target.complete_or_raise(prompt, output_tokens) for prompt in prompts]
    outcomes = await asyncio.gather(*requests)
    earliest = min(outcome.token_times[0] for outcome in outcomes)
    latest = max(outcome.token_times[-1] for outcome in outcomes)
    if latest == earliest:
        raise TransomError(f"{target.url} does not stream its tokens")
    return streams * (output_tokens - 1) / (latest - earliest)
