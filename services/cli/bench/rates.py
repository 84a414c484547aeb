"""Prefill and decode rates, each by itself. Prompts are random, so that no prefix cache helps."""

import asyncio
import random

from transom import TransomError
from transom.services.cli.bench.client import PROMPT_IDS, Target, connected
from transom.services.cli.bench.report import Figures

DECODE_PROMPT_TOKENS = 32


async def measure_rates(
    urls: list[str], model: str | None, prompt_tokens: int, output_tokens: int, streams: tuple[int, ...], repeats: int
) -> list[list[Figures]]:
    """Each server's runs. The servers take turns, so that a noisy machine affects both alike."""
    runs: list[list[Figures]] = [[{} for _ in range(repeats)] for _ in urls]
    async with connected(urls, model) as (targets, bar):
        for repeat, count in bar.track(
            [(i, count) for i in range(repeats) for count in (0, *streams)], description="Measuring"
        ):
            for target, results in zip(targets, runs, strict=True):
                if count:
                    results[repeat][f"decode of {count}, tokens/s"] = await _decode_rate(target, count, output_tokens)
                else:
                    outcome = await target.complete_or_raise(random.choices(PROMPT_IDS, k=prompt_tokens), 1)
                    rate = prompt_tokens / (outcome.arrivals[0] - outcome.sent_at)
                    results[repeat][f"prefill of {prompt_tokens}, tokens/s"] = rate
    return runs


async def _decode_rate(target: Target, streams: int, output_tokens: int) -> float:
    """All tokens after each stream's first, over the time from the earliest token to the latest."""
    prompts = (random.choices(PROMPT_IDS, k=DECODE_PROMPT_TOKENS) for _ in range(streams))
    outcomes = await asyncio.gather(*(target.complete_or_raise(prompt, output_tokens) for prompt in prompts))
    if not (seconds := max(each.arrivals[-1] for each in outcomes) - min(each.arrivals[0] for each in outcomes)):
        raise TransomError(f"{target.url} does not stream its tokens")
    return streams * (output_tokens - 1) / seconds
