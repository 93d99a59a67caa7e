"""Draw the throughput chart: one panel of bars for each workload."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.comparison import Row
from benchmarks.workloads import WORKLOADS


def draw(results: Mapping[str, Sequence[Row]], caption: str, path: Path) -> None:
    """Write the chart in the format that the suffix of `path` names."""
    columns = min(2, len(results))
    lines = math.ceil(len(results) / columns)
    figure = Figure(figsize=(5.5 * columns, 2.7 * lines + 0.5), layout="constrained")
    figure.get_layout_engine().set(hspace=0.06)
    for number, (workload, rows) in enumerate(results.items(), start=1):
        _draw_panel(figure.add_subplot(lines, columns, number), workload, rows)
    figure.supxlabel(caption, fontsize=9, color="#555555")
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Axes, workload: str, rows: Sequence[Row]) -> None:
    rows = sorted(rows, key=lambda row: (row.contender == "limit", row.rate))
    for row in rows:
        bar = axes.barh(row.title, row.rate, height=0.72, **_style(row))
        axes.bar_label(bar, [f"{row.rate:,.0f}"], padding=3, fontsize=9)
    chosen = WORKLOADS[workload]
    title = f"{chosen.title}, batch {chosen.batch_size}"
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlim(0, 1.27 * max(row.rate for row in rows))
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _style(row: Row) -> dict[str, str]:
    if row.contender == "limit":
        return {"color": "white", "edgecolor": "#888888", "linestyle": "--"}
    if row.contender == "aloader":
        return {"color": "#1565c0" if row.best else "#7fb0e6"}
    return {"color": "#a8adb3"}
