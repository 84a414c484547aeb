"""Plays a workload against servers, and sums up what their clients saw."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from transom.services.cli.bench.client import Outcome, Target, connected
from transom.services.cli.bench.report import Figures
from transom.services.cli.bench.workloads import Session, Synthetic, Trace


class Goal(NamedTuple):
    """A request is good if its first token, and each later one, comes within these."""

    first_token_ms: float
    gap_ms: float


@dataclass
class Run:
    outcomes: list[tuple[str, Outcome]]
    seconds: float

    def errors(self) -> Counter[str]:
        return Counter(outcome.error for _, outcome in self.outcomes if outcome.error)

    def succeeded(self, label: str | None = None) -> list[Outcome]:
        return [outcome for own, outcome in self.outcomes if not outcome.error and label in (None, own)]

    def figures(self, goal: Goal) -> Figures:
        done = self.succeeded()
        good = [
            each
            for each in done
            if first_token_ms(each) <= goal.first_token_ms and max(gaps_ms(each), default=0) <= goal.gap_ms
        ]
        cached = ((each.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for each in done)
        figures: Figures = {
            "requests": len(self.outcomes),
            "errors": len(self.outcomes) - len(done),
            "time for all, s": self.seconds,
            "prompt tokens": sum(each.usage.get("prompt_tokens", 0) for each in done),
            "of them cached": sum(cached),
            "output tokens/s": sum(each.usage["completion_tokens"] for each in done) / self.seconds,
            "requests/s": len(done) / self.seconds,
            f"good requests/s (first token {goal.first_token_ms:g} ms, gaps {goal.gap_ms:g} ms)": len(good)
            / self.seconds,
        }
        for label in sorted({label for label, _ in self.outcomes}):
            some = self.succeeded(label)
            times = {
                "first token": list(map(first_token_ms, some)),
                "gap": [gap for each in some for gap in gaps_ms(each)],
            }
            for name, values in times.items():
                if values:
                    levels = {"mean": np.mean(values)} | {
                        f"p{level}": np.percentile(values, level) for level in (50, 90, 99)
                    }
                    figures |= {f"{label} {name} {level}, ms".strip(): float(value) for level, value in levels.items()}
        return figures


def first_token_ms(outcome: Outcome) -> float:
    return (outcome.arrivals[0] - outcome.sent_at) * 1000


def gaps_ms(outcome: Outcome) -> list[float]:
    return [(later - earlier) * 1000 for earlier, later in pairwise(outcome.arrivals)]


async def measure_load(
    urls: list[str],
    model: str | None,
    workload: Synthetic | Trace,
    concurrency: int | None,
    repeats: int,
    seed: int | None,
) -> list[list[Run]]:
    """Each server's runs. In turn the servers get the same requests, which are new at each repeat."""
    runs, chance = [list[Run]() for _ in urls], random.Random(seed)
    async with connected(urls, model) as (targets, bar):
        task = bar.add_task("Requests")
        for _ in range(repeats):
            sessions = workload.sessions(chance)
            bar.update(task, total=sum(len(each.turns) for each in sessions) * repeats * len(urls))
            for target, results in zip(targets, runs, strict=True):
                results.append(await _play(target, sessions, concurrency, partial(bar.advance, task)))
    return runs


async def _play(target: Target, sessions: list[Session], concurrency: int | None, on_reply: Callable[[], None]) -> Run:
    outcomes, room, started_at = [], asyncio.Semaphore(concurrency or len(sessions)), time.perf_counter()

    async def play(session: Session) -> None:
        await asyncio.sleep(started_at + session.starts_at - time.perf_counter())
        messages: list[dict[str, str]] = []
        async with room:
            for prompt, output_tokens in session.turns:
                if session.is_chat:
                    messages.append({"role": "user", "content": str(prompt)})
                outcome = await target.complete(messages or prompt, output_tokens)
                outcomes.append((session.label, outcome))
                on_reply()
                messages.append({"role": "assistant", "content": outcome.text})

    await asyncio.gather(*map(play, sessions))
    return Run(outcomes, time.perf_counter() - started_at)
