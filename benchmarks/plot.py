"""The benchmarks' plots."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter


def plot_against_batch(rows: Mapping[int, Mapping[str, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        batches = [m for m, row in rows.items() if name in row]
        style = {"floor": "k--", "fly": "ko-"}.get(name, ".-")
        axes.loglog(batches, [rows[m][name] for m in batches], style, label=name)
    axes.set(title=title, xlabel="rows of x", ylabel="microseconds", xticks=list(rows))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(ScalarFormatter())
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.legend()
    figure.savefig(path, dpi=110)


def plot_bars(
    panels: Mapping[str, Mapping[str, Mapping[str, float]]], title: str, path: Path
) -> None:
    """Each panel has a group of bars for each of its rows."""
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    figure.suptitle(title)
    for axes, (label, rows) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        columns = list(next(iter(rows.values())))
        width = 0.8 / len(columns)
        for offset, column in enumerate(columns):
            places = [at - 0.4 + (offset + 0.5) * width for at in range(len(rows))]
            axes.bar(places, [row[column] for row in rows.values()], width, label=column)
        axes.set(ylabel=label, xticks=range(len(rows)), xticklabels=list(rows))
        axes.legend()
    figure.savefig(path, dpi=110)
