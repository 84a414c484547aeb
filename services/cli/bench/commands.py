"""The subcommands of `transom bench`. Each imports what it needs when it runs."""

import asyncio
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from transom import TransomError
from transom.services.cli.flags import Url, flag_name


def _check_writable(_: click.Context, __: click.Parameter, path: Path | None) -> Path | None:
    """Refuse an output file before the run, so that a long run is not lost at its end."""
    if path is None:
        return None
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise click.BadParameter(f"{path} cannot be written")
    return path


Count = click.IntRange(1)
url_argument = click.argument("url", type=Url())
other_url_argument = click.argument("other_url", type=Url(), required=False)
model_option = click.option("--model", help="The model to ask for. Default: the first that each server lists.")
json_option = click.option(
    "--json", "json_path", type=Path, callback=_check_writable, help="Also write every run to this file, as JSON."
)


@click.group(context_settings={"show_default": True})
def bench() -> None:
    """Measure an OpenAI-compatible server, or compare two, or measure the KV transfer alone."""


@bench.command()
@url_argument
@other_url_argument
@model_option
@click.option("--prompt-tokens", type=Count, default=1024, help="Prompt length for prefill.")
@click.option("--output-tokens", type=click.IntRange(2), default=128, help="Output length for decode.")
@click.option(
    "--streams", type=Count, multiple=True, default=(1, 8), help="Concurrent requests for decode. Can be repeated."
)
@click.option("--repeats", type=Count, default=3, help="Runs to take the median of.")
@json_option
def rates(url: str, other_url: str | None, json_path: Path | None, **workload: Any) -> None:
    """Measure prefill and decode throughput, each by itself."""
    from transom.services.cli.bench.rates import measure_rates
    from transom.services.cli.bench.report import show

    urls = _one_or_two(url, other_url)
    runs_by_server = asyncio.run(measure_rates(urls, **workload))
    show(urls, runs_by_server, json_path)


@bench.command()
@url_argument
@other_url_argument
@model_option
@click.option("--requests", type=Count, default=32, help="Requests, or chats, in a run.")
@click.option(
    "--rate",
    type=click.FloatRange(0, min_open=True),
    help="Requests per second, as Poisson arrivals. Default: all at once.",
)
@click.option(
    "--concurrency", type=Count, help="Maximum requests, or chats, in flight. The wait for a slot is not timed."
)
@click.option("--prompt-tokens", default="256", help="Prompt length: N, LOW-HIGH (uniform) or MEAN~DEVIATION (normal).")
@click.option("--output-tokens", default="64", help="Output length, in the same forms.")
@click.option(
    "--prefix-tokens", type=click.IntRange(0), default=0, help="Length of a shared prefix before each prompt."
)
@click.option("--prefixes", type=Count, default=1, help="How many different prefixes there are.")
@click.option(
    "--chat", is_flag=True, help="Send text to /v1/chat/completions, instead of token ids to /v1/completions."
)
@click.option("--turns", type=Count, default=1, help="Turns of each chat. Above 1 it implies --chat.")
@click.option("--trace", type=Path, help="Replay the requests of this JSONL file, instead of random ones.")
@click.option(
    "--good-first-token", default=2000.0, metavar="MS", help="For goodput: the longest TTFT that a request may have."
)
@click.option("--good-gap", default=200.0, metavar="MS", help="For goodput: the longest ITL that a request may have.")
@click.option("--repeats", type=Count, default=1, help="Runs to take the median of.")
@click.option("--seed", type=int, help="Makes the requests repeatable. A second run may then hit the prefix cache.")
@json_option
@click.option(
    "--plot", "plot_path", type=Path, callback=_check_writable, help="Plot TTFT and ITL into a .png, .svg or .pdf file."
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
    **synthetic: Any,
) -> None:
    """Measure TTFT, ITL, throughput and goodput under load. The exit status is 1 if any request fails."""
    from transom.services.cli.bench.load import Slo, measure_load, plot_latencies
    from transom.services.cli.bench.report import show
    from transom.services.cli.bench.workloads import Lengths, Synthetic, Trace

    if plot_path:
        _check_can_plot(plot_path)
    for name in ("prompt_tokens", "output_tokens"):
        try:
            synthetic[name] = Lengths(synthetic[name])
        except ValueError as error:
            raise click.UsageError(f"{flag_name(name)} {synthetic[name]}: {error}") from None
    workload = Trace(trace) if trace else Synthetic(**synthetic)
    urls = _one_or_two(url, other_url)
    runs_by_server = asyncio.run(measure_load(urls, model, workload, concurrency, repeats, seed))

    slo = Slo(ttft_ms=good_first_token, itl_ms=good_gap)
    figures_by_server = [[run.figures(slo) for run in runs] for runs in runs_by_server]
    show(urls, figures_by_server, json_path)
    runs_by_url = dict(zip(urls, runs_by_server, strict=True))
    if plot_path:
        plot_latencies(runs_by_url, plot_path)
    for server_url, runs in runs_by_url.items():
        errors = [error for run in runs for error in run.errors()]
        if errors:
            raise TransomError(f"requests failed; for one, {server_url} {errors[0]}")


@bench.command()
@click.option("--pages", type=Count, default=256, help="KV pages in a transfer.")
@click.option("--page-bytes", type=Count, default=256 << 10, help="Bytes in each page.")
@click.option("--into-run", is_flag=True, help="Let the scattered pages land side by side, rather than scattered too.")
@click.option("--repeats", type=Count, default=3, help="Runs to take the median of.")
@json_option
def transfer(json_path: Path | None, **workload: Any) -> None:
    """Measure a UCX transfer between two processes on this machine, against memcpy and a plain socket."""
    from transom.services.cli.bench.report import show
    from transom.services.cli.bench.transfer import measure_transfer

    runs_by_side = measure_transfer(**workload)
    show(["Transom", "baseline"], runs_by_side, json_path)


def _one_or_two(url: str, other_url: str | None) -> list[str]:
    return [url, other_url] if other_url else [url]


def _check_can_plot(path: Path) -> None:
    if path.suffix not in (".png", ".svg", ".pdf") or not find_spec("matplotlib"):
        raise click.UsageError("--plot needs a .png, .svg or .pdf file, and matplotlib: pip install matplotlib")
