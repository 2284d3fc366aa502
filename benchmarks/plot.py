"""The plot of time against batch size."""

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
