"""Plays a workload against servers, and sums up what their clients saw."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from transom.services.cli.bench.client import Outcome, Target, connected
from transom.services.cli.bench.report import Figures, plot, progress_bar
from transom.services.cli.bench.workloads import Session, Synthetic, Trace

PERCENTILES = (50, 90, 99)


class Slo(NamedTuple):
    """The latency targets for goodput. A request meets them if its TTFT and each of its ITLs are within these."""

    ttft_ms: float
    itl_ms: float

    def is_met_by(self, outcome: Outcome) -> bool:
        return outcome.ttft_ms <= self.ttft_ms and max(outcome.itls_ms, default=0) <= self.itl_ms


@dataclass
class Run:
    """One pass of a workload against one server."""

    outcomes: list[tuple[str, Outcome]]
    """Each request's label, which is empty unless a trace gave one, and its outcome."""
    seconds: float

    def errors(self) -> list[str]:
        return [outcome.error for _, outcome in self.outcomes if outcome.error]

    def succeeded(self, label: str | None = None) -> list[Outcome]:
        """Return the outcomes without an error: all of them, or those with one label."""
        return [outcome for its_label, outcome in self.outcomes if not outcome.error and label in (None, its_label)]

    def figures(self, slo: Slo) -> Figures:
        """Sum up the run. The names are the keys of `--json`; `report.row_label` words them for the table."""
        succeeded = self.succeeded()
        within_slo = [outcome for outcome in succeeded if slo.is_met_by(outcome)]
        output_tokens = sum(outcome.usage["completion_tokens"] for outcome in succeeded)
        goodput_key = f"good requests/s (first token {slo.ttft_ms:g} ms, gaps {slo.itl_ms:g} ms)"
        figures: Figures = {
            "requests": len(self.outcomes),
            "errors": len(self.outcomes) - len(succeeded),
            "time for all, s": self.seconds,
            "prompt tokens": sum(outcome.usage.get("prompt_tokens", 0) for outcome in succeeded),
            "of them cached": sum(outcome.cached_tokens for outcome in succeeded),
            "output tokens/s": output_tokens / self.seconds,
            "requests/s": len(succeeded) / self.seconds,
            goodput_key: len(within_slo) / self.seconds,
        }
        labels = {label for label, _ in self.outcomes}
        for label in sorted(labels):
            outcomes = self.succeeded(label)
            figures |= _latency_figures(f"{label} first token".strip(), all_ttfts_ms(outcomes))
            figures |= _latency_figures(f"{label} gap".strip(), all_itls_ms(outcomes))
        return figures


def all_ttfts_ms(outcomes: list[Outcome]) -> list[float]:
    return [outcome.ttft_ms for outcome in outcomes]


def all_itls_ms(outcomes: list[Outcome]) -> list[float]:
    return [itl for outcome in outcomes for itl in outcome.itls_ms]


def _latency_figures(name: str, latencies_ms: list[float]) -> Figures:
    if not latencies_ms:
        return {}
    figures = {f"{name} mean, ms": float(np.mean(latencies_ms))}
    for percentile in PERCENTILES:
        figures[f"{name} p{percentile}, ms"] = float(np.percentile(latencies_ms, percentile))
    return figures


def plot_latencies(runs_by_url: dict[str, list[Run]], path: Path) -> None:
    """Plot each server's TTFT and ITL, over all its runs."""
    ttfts = {}
    itls = {}
    for url, runs in runs_by_url.items():
        outcomes = [outcome for run in runs for outcome in run.succeeded()]
        ttfts[url] = all_ttfts_ms(outcomes)
        itls[url] = all_itls_ms(outcomes)
    plot({"Time to first token (TTFT)": ttfts, "Inter-token latency (ITL)": itls}, path)


async def measure_load(
    urls: list[str],
    model: str | None,
    workload: Synthetic | Trace,
    concurrency: int | None,
    repeats: int,
    seed: int | None,
) -> list[list[Run]]:
    """Return each server's runs. The servers take turns with the same requests, which are new at each repeat."""
    runs_by_server: list[list[Run]] = [[] for _ in urls]
    rng = random.Random(seed)
    async with connected(urls, model) as targets:
        with progress_bar() as bar:
            task = bar.add_task("Requests")
            for _ in range(repeats):
                sessions = workload.sessions(rng)
                requests = sum(len(session.turns) for session in sessions)
                bar.update(task, total=requests * repeats * len(urls))
                for target, runs in zip(targets, runs_by_server, strict=True):
                    run = await _play(target, sessions, concurrency, on_reply=partial(bar.advance, task))
                    runs.append(run)
    return runs_by_server


async def _play(target: Target, sessions: list[Session], concurrency: int | None, on_reply: Callable[[], None]) -> Run:
    """Start each session at its time, with at most `concurrency` open at once."""
    outcomes = []
    slots = asyncio.Semaphore(len(sessions) if concurrency is None else concurrency)
    started_at = time.perf_counter()

    async def play_session(session: Session) -> None:
        await asyncio.sleep(started_at + session.starts_at - time.perf_counter())
        messages: list[dict[str, str]] = []
        async with slots:
            for turn in session.turns:
                if session.is_chat:
                    messages.append({"role": "user", "content": str(turn.prompt)})
                    outcome = await target.complete(messages, turn.output_tokens)
                    messages.append({"role": "assistant", "content": outcome.text})
                else:
                    outcome = await target.complete(turn.prompt, turn.output_tokens)
                outcomes.append((session.label, outcome))
                on_reply()

    await asyncio.gather(*map(play_session, sessions))
    return Run(outcomes, seconds=time.perf_counter() - started_at)
