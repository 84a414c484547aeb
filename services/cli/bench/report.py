"""Shows a benchmark's figures: as a table, as JSON, or as a plot."""

import json
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

Figures = dict[str, float]


def medians(runs: list[Figures]) -> Figures:
    return {name: median(run[name] for run in runs if name in run) for run in runs for name in run}


def show(names: list[str], runs: list[list[Figures]], json_path: Path | None) -> None:
    """With two sides, the ratio is the first's over the second's."""
    columns = list(map(medians, runs))
    table = Table(f"Median of {len(runs[0])}")
    for heading in [*names, "ratio"] if len(names) == 2 else names:
        table.add_column(heading, justify="right", overflow="fold")
    for measure in dict.fromkeys(name for column in columns for name in column):
        values = [column.get(measure) for column in columns]
        if len(values) == 2:
            values.append(values[0] / values[1] if values[0] is not None and values[1] else None)
        table.add_row(
            measure, *("" if each is None else f"{each:.0f}" if each >= 1000 else f"{each:.4g}" for each in values)
        )
    Console(markup=False).print(table)
    if json_path is not None:
        sides = [
            {"name": name, "median": column, "runs": some}
            for name, column, some in zip(names, columns, runs, strict=True)
        ]
        json_path.write_text(json.dumps(sides, indent=2) + "\n")


def plot(times: dict[str, dict[str, list[float]]], path: Path) -> None:
    """A panel for each kind of time, with each server's cumulative distribution."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (title, by_server) in zip(figure.subplots(1, len(times), sharey=True), times.items(), strict=True):
        for name, values in by_server.items():
            if values:
                axes.ecdf(values, label=name)
                axes.legend(loc="lower right")
        axes.set(xlabel=f"{title}, ms", xscale="log", ylabel="Share at or below")
    figure.savefig(path)
