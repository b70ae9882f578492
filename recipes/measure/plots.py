"""Figures. They are made without pyplot, so they need no display and leave no global state."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from recipes.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from recipes.measure.report import Report

GREY, BLUE = "#9aa0a6", "#1f77b4"


def bars(axes: Any, values: Mapping[str, float], label: str, form: str = "{:.1f}") -> None:
    """Labelled horizontal bars, from the top down. The first, which the others are compared with, is grey."""
    places = range(len(values))
    drawn = axes.barh(places, list(values.values()), color=[GREY, *[BLUE] * (len(values) - 1)], height=0.6)
    axes.set_yticks(places, [_literal(name) for name in values])
    axes.bar_label(drawn, fmt=form, padding=3)
    axes.set(xlabel=_literal(label), ylim=(len(values) - 0.5, -0.5))
    axes.margins(x=0.2)
    axes.spines[["top", "right"]].set_visible(False)


def report_figure(report: Report) -> Figure:
    """Latency, size, and the change in the main metric with its confidence interval."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.1 + 0.4 * len(report.rows)), layout="constrained", facecolor="white")
    speed, size, quality = figure.subplots(1, 3, sharey=True)
    latencies = {row.variant: (row.latency_mean_ms if report.stages else row.latency_ms) or 0 for row in report.rows}
    form = "{:.1f}" if min(latencies.values()) >= 1 else "{:.2f}"
    bars(speed, latencies, f"{'mean' if report.stages else 'median'} ms for a batch of {report.batch_size}", form)
    bars(size, {row.variant: row.bytes / 1e6 for row in report.rows}, "MB on disk")
    quality.axvline(0, color=GREY, linewidth=1)
    for position, row in enumerate(report.rows):
        if row.change is not None and row.interval is not None:
            quality.plot([100 * end for end in row.interval], [position] * 2, color=BLUE)
            quality.plot(100 * row.change, position, "o", color=BLUE)
    if report.max_drop is not None:
        quality.axvline(-100 * report.max_drop, color="#d62728", linestyle="--", linewidth=1)
        quality.set_title("dashed: max_drop", color="#d62728", fontsize="medium")
    quality.set_xlabel(f"change in {report.metric}, points (95% CI)")
    quality.spines[["top", "right"]].set_visible(False)
    return figure


def curve_figure(report: Report) -> Figure:
    """The estimated drop of each point against its time. A ring marks the one that was written."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained", facecolor="white")
    axes = figure.subplots()
    for label, colour, cascade in ("one model", GREY, False), ("cascade", BLUE, True):
        if own := [one for one in report.curve if (len(one["stages"]) > 1) == cascade]:
            axes.plot([one["ms"] for one in own], [100 * one["drop"] for one in own], "o", color=colour, label=label)
    for one in report.curve:
        place = one["ms"], 100 * one["drop"]
        axes.annotate(str(one["point"]), place, (5, 5), textcoords="offset points", fontsize="small")
        if one["chosen"]:
            axes.plot(*place, "o", markersize=13, fillstyle="none", color="black", label="written")
    axes.axhline(100 * (report.max_drop or 0), color="#d62728", linestyle="--", linewidth=1, label="max_drop")
    axes.set(xscale="log", xlabel=f"mean ms for a batch of {report.batch_size}", ylabel="estimated drop, points")
    axes.set_yscale("symlog", linthresh=2)  # the choice is among drops of about a point, and the fastest may lose 20
    axes.set_yticks([tick for tick in (0, 0.5, 1, 1.5, 2, 5, 10, 20, 50) if tick <= axes.get_ylim()[1]])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def _literal(name: object) -> str:
    """Matplotlib would read what stands between two dollar signs as a formula."""
    return printable(str(name)).replace("$", r"\$")


def png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100, bbox_inches="tight")
    return file.getvalue()
