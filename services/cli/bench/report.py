"""Shows a benchmark's figures: as a table, as JSON, or as a plot."""

import json
import re
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

Figures = dict[str, float]
"""The results of one run. The keys go into `--json`, so programs rely on them."""

# Patterns in the keys, and what the table says instead. A trace's label may stand before a latency's name.
_ROW_LABELS = {
    r"first token (mean|p\d+), ms$": r"TTFT \1, ms",
    r"gap (mean|p\d+), ms$": r"ITL \1, ms",
    r"^good requests/s \(first token (\S+) ms, gaps (\S+) ms\)$": r"goodput, requests/s (TTFT \1 ms, ITL \2 ms)",
}


def progress_bar() -> Progress:
    """Make a bar that shows only on a terminal, and is redrawn too seldom to disturb the measurement."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, refresh_per_second=1, disable=not console.is_terminal)


def row_label(key: str) -> str:
    for pattern, label in _ROW_LABELS.items():
        key = re.sub(pattern, label, key)
    return key


def show(names: list[str], runs_by_side: list[list[Figures]], json_path: Path | None) -> None:
    """Print the medians of one or two sides, such as two servers. With `json_path`, also write every run there."""
    medians_by_side = [_medians(runs) for runs in runs_by_side]
    table = _table(names, medians_by_side, repeats=len(runs_by_side[0]))
    Console(markup=False).print(table)
    if json_path is not None:
        sides = [
            {"name": name, "median": medians, "runs": runs}
            for name, medians, runs in zip(names, medians_by_side, runs_by_side, strict=True)
        ]
        json_path.write_text(json.dumps(sides, indent=2) + "\n")


def _all_keys(all_figures: list[Figures]) -> list[str]:
    """List each key once, in order. A run lacks the latencies of a label whose requests all failed."""
    return list(dict.fromkeys(key for figures in all_figures for key in figures))


def _medians(runs: list[Figures]) -> Figures:
    return {key: median(run[key] for run in runs if key in run) for key in _all_keys(runs)}


def _table(names: list[str], medians_by_side: list[Figures], repeats: int) -> Table:
    """Lay out a column for each side. With two sides, a third column has the first's figure over the second's."""
    has_ratio = len(names) == 2
    headings = [*names, "ratio"] if has_ratio else names
    table = Table(f"Median of {repeats}")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for key in _all_keys(medians_by_side):
        values = [medians.get(key) for medians in medians_by_side]
        if has_ratio:
            values.append(_ratio(*values))
        table.add_row(row_label(key), *map(_format_number, values))
    return table


def _ratio(first: float | None, second: float | None) -> float | None:
    if first is None or not second:
        return None
    return first / second


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def plot(latencies_ms: dict[str, dict[str, list[float]]], path: Path) -> None:
    """Draw a panel for each kind of latency, with each server's cumulative distribution."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, len(latencies_ms), sharey=True)
    for axes, (title, by_server) in zip(panels, latencies_ms.items(), strict=True):
        for name, values in by_server.items():
            if values:
                axes.ecdf(values, label=name)
                axes.legend(loc="lower right")
        axes.set(xlabel=f"{title}, ms", xscale="log", ylabel="Share at or below")
    figure.savefig(path)
