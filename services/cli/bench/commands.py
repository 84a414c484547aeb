"""The subcommands of `transom bench`. Each imports what it needs when it runs."""

import asyncio
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from transom import TransomError
from transom.services.cli.flags import Url


def _writable(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Checked first, so that a long run is not lost at its end."""
    if path is not None and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path} cannot be written")
    return path


Count = click.IntRange(1)
one_url = click.argument("url", type=Url())
other_url = click.argument("other_url", type=Url(), required=False)
model_option = click.option("--model", help="The model to ask for. Default: the first that each server lists.")
json_option = click.option(
    "--json", "json_path", type=Path, callback=_writable, help="Also write the figures to this file."
)


@click.group(context_settings={"show_default": True})
def bench() -> None:
    """Measure an OpenAI-compatible server, or two in turn, or the transfer alone."""


@bench.command()
@one_url
@other_url
@model_option
@click.option("--prompt-tokens", type=Count, default=1024, help="Prompt length for prefill.")
@click.option("--output-tokens", type=click.IntRange(2), default=128, help="Reply length for decode.")
@click.option("--streams", type=Count, multiple=True, default=(1, 8), help="Streams at once. Repeats.")
@click.option("--repeats", type=Count, default=3, help="Runs to take the median of.")
@json_option
def rates(url: str, other_url: str | None, json_path: Path | None, **workload: Any) -> None:
    """The prefill and decode rates, each by itself."""
    from transom.services.cli.bench.rates import measure_rates
    from transom.services.cli.bench.report import show

    urls = [url, other_url] if other_url else [url]
    show(urls, asyncio.run(measure_rates(urls, **workload)), json_path)


@bench.command()
@one_url
@other_url
@model_option
@click.option("--requests", type=Count, default=32, help="Requests, or chats, in a run.")
@click.option(
    "--rate", type=click.FloatRange(0, min_open=True), help="Poisson arrivals a second. Default: all at once."
)
@click.option("--concurrency", type=Count, help="Most that are open at once. Waiting for a place is not timed.")
@click.option("--prompt-tokens", default="256", help="N, LOW-HIGH (uniform) or MEAN~DEVIATION (normal).")
@click.option("--output-tokens", default="64", help="The same for replies.")
@click.option("--prefix-tokens", type=click.IntRange(0), default=0, help="Shared tokens before each prompt.")
@click.option("--prefixes", type=Count, default=1, help="How many different prefixes there are.")
@click.option("--chat", is_flag=True, help="Send words to the chat route, not token ids.")
@click.option("--turns", type=Count, default=1, help="Turns of each chat. Above 1 it implies --chat.")
@click.option("--trace", type=Path, help="A JSONL file of requests, instead of those that the options above make.")
@click.option(
    "--good-first-token", default=2000.0, metavar="MS", help="For goodput: the longest wait for a first token."
)
@click.option("--good-gap", default=200.0, metavar="MS", help="For goodput: the longest gap between two tokens.")
@click.option("--repeats", type=Count, default=1, help="Runs to take the median of.")
@click.option("--seed", type=int, help="Makes the requests repeatable. A server's cache then flatters a second run.")
@json_option
@click.option(
    "--plot", "plot_path", type=Path, callback=_writable, help="SampleRow the latencies into a .png, .svg or .pdf file."
)
def load(
    url: str,
    other_url: str | None,
    model: str | None,
    concurrency: int | None,
    trace: Path | None,
    good_first_token: float,
    good_gap: float,
    repeats: int,
    seed: int | None,
    json_path: Path | None,
    plot_path: Path | None,
    **shape: Any,
) -> None:
    """Latency, throughput and goodput under load. The status is 1 if any request fails."""
    from transom.services.cli.bench.load import Goal, first_token_ms, gaps_ms, measure_load
    from transom.services.cli.bench.report import plot, show
    from transom.services.cli.bench.workloads import Lengths, Synthetic, Trace

    if plot_path and (plot_path.suffix not in (".png", ".svg", ".pdf") or not find_spec("matplotlib")):
        raise click.UsageError("--plot needs a .png, .svg or .pdf file, and matplotlib: pip install matplotlib")
    for name in ("prompt_tokens", "output_tokens"):
        try:
            shape[name] = Lengths(shape[name])
        except ValueError as error:
            raise click.UsageError(f"--{name.replace('_', '-')} {shape[name]}: {error}") from None
    urls, goal = [url, other_url] if other_url else [url], Goal(good_first_token, good_gap)
    runs = asyncio.run(
        measure_load(urls, model, Trace(trace) if trace else Synthetic(**shape), concurrency, repeats, seed)
    )
    show(urls, [[run.figures(goal) for run in some] for some in runs], json_path)
    sides = dict(zip(urls, runs, strict=True))
    if plot_path:
        done = {url: [each for run in some for each in run.succeeded()] for url, some in sides.items()}
        waits = {url: list(map(first_token_ms, some)) for url, some in done.items()}
        gaps = {url: [gap for each in some for gap in gaps_ms(each)] for url, some in done.items()}
        plot({"Time to first token": waits, "Gap between tokens": gaps}, plot_path)
    if failures := [f"{url} {error}" for url, some in sides.items() for run in some for error in run.errors()]:
        raise TransomError(f"requests failed; for one, {failures[0]}")


@bench.command()
@click.option("--pages", type=Count, default=256, help="Pages in a transfer.")
@click.option("--page-bytes", type=Count, default=256 << 10, help="The size of each.")
@click.option("--repeats", type=Count, default=3, help="Runs to take the median of.")
@json_option
def transfer(json_path: Path | None, **workload: Any) -> None:
    """The link between two processes on this machine, against memcpy and a plain socket."""
    from transom.services.cli.bench.report import show
    from transom.services.cli.bench.transfer import measure_transfer

    show(["Transom", "baseline"], measure_transfer(**workload), json_path)
