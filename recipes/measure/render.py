"""A report as text, Markdown or HTML."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from recipes.errors import printable

if TYPE_CHECKING:
    from recipes.measure.report import Report, Row

_WRITERS = {
    "direct": "Graph: written directly from the weights, with attention, GELU and LayerNorm fused.",
    "torch.onnx.export": "Graph: traced by torch.onnx.export, the fallback, so attention is not fused.",
}


def text(report: Report) -> str:
    below = [textwrap.fill(printable(line), 110, subsequent_indent="  ") for line in _lines_below(report)]
    return "\n".join([printable(_title(report)), "", _table(report, "simple", "\n"), "", *below, *_curve(report)])


def markdown(report: Report) -> str:
    below = [f"- {_not_markdown(line)}" for line in _lines_below(report)]
    return "\n".join([_not_markdown(_title(report)), "", _table(report, "pipe"), "", *below, *_curve(report, "pipe")])


def provenance(report: Report) -> str:
    """A Markdown section that says which models were measured."""
    lines = [f"- {_not_markdown(line)}" for each in (report.provenance or {}).items() for line in _origin(*each)]
    return "\n".join(["", "## Provenance", "", *lines, ""]) if lines else ""


def _origin(variant: str, found: dict[str, Any]) -> Iterator[str]:
    if "repository" in found:
        yield f"{variant}: {found['repository']} at commit {found['commit']}"
    for name, digest in found.get("sha256", {}).items():
        yield f"{variant}: {name} has SHA-256 {digest}"
    if "base_model" in found:
        yield from _origin(f"The base model of {variant}", found["base_model"])


def html(report: Report) -> str:
    below = "<br>".join(escape(printable(line)) for line in _lines_below(report))
    title, curve = escape(printable(_title(report))), "".join(_curve(report, "html"))
    return f"<p><b>{title}</b></p>{_table(report, 'html')}<p><small>{below}</small></p>{curve}"


def _curve(report: Report, style: str = "simple") -> list[str]:
    if not report.curve:
        return []
    cells = [
        [
            f"{one['point']}{' (written)' * one['chosen']}",
            ", ".join(one["stages"]),
            f"{one['ms']:.2f}",
            f"{one['agreement']:.1%}",
            f"{100 * one['drop']:.2f}",
            "" if one["bound"] is None else f"{100 * one['bound']:.2f}",
        ]
        for one in report.curve
    ]
    headers = "point", "stages", "mean ms", "agreement", "estimated drop", "upper bound"
    lead = "The curve, on the tuning rows. To write another point, repeat the call with point=N, or --point N."
    return ["", lead, "", tabulate(cells, headers, style, disable_numparse=True, colalign=["left"] * 2 + ["right"] * 4)]


def verdict_line(report: Report) -> str:
    row, detail = report.rows[-1], ""
    if report.verdict == "unclear":
        detail = " These rows can't tell whether the limit holds."
    elif report.verdict == "missed" and report.finite is False:
        detail = " Its outputs are not all finite."
    elif report.verdict == "missed" and report.goal == "size":
        detail = " Try a larger max_mb, or more minutes."
    elif report.verdict == "missed" and report.curve:
        detail = " Try a slower point of the curve, or more minutes."
    elif report.verdict == "missed" and report.goal is not None:
        detail = " Try batch_invariant, tuning rows more like the held-out ones, or a larger max_drop."
    return (
        f"Verdict: {report.verdict}. The change in {report.metric} is {_change(row)} points, "
        f"and max_drop allows a loss of {(report.max_drop or 0) * 100:g}.{detail}"
    )


def _shown_line(report: Report) -> str:
    claim = "shown to be within max_drop at 95% confidence"
    if report.shown:
        return f"The drop is {claim}."
    more = f"; about {report.rows_needed:,} held-out rows would settle it" if report.rows_needed else ""
    if report.verdict == "met" and not more:
        more = ", and it is so near the limit that more rows may not settle it"
    return f"The drop is not {claim}{more}."


def _not_markdown(line: str) -> str:
    marks = r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#>+-]|:(?=//)|(?<=www)\.)"  # an _ inside a word is no mark
    return re.sub(marks, r"\\\1", escape(printable(" ".join(line.split())), quote=False))


def _title(report: Report) -> str:
    return f"{report.model or 'The model'} on {report.data}, {report.eval_rows:,} rows"


def _table(report: Report, style: str, gap: str = " ") -> str:
    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    metrics = list(report.rows[0].metrics)
    headers = ["variant", *metrics, f"change, points{gap}(95% CI)", "agreement", "MB"]
    headers += [*[f"mean{gap}ms"] * bool(report.stages), f"median{gap}ms", f"p95{gap}ms", "rows/s"]
    cells = [
        [
            _not_markdown(row.variant) if style == "pipe" else printable(row.variant),
            *(number(row.metrics[name], ".4f") for name in metrics),
            _change(row),
            number(row.agreement, ".1%"),
            number(row.bytes / 1e6, ".1f" if row.bytes >= 1e6 else ".3f"),
            *[number(row.latency_mean_ms, ".2f")] * bool(report.stages),
            number(row.latency_ms, ".2f"),
            number(row.latency_p95_ms, ".2f"),
            number(row.rows_per_second, ",.0f"),
        ]
        for row in filter(None, (*report.rows, report.graph))
    ]
    align = ["left", *["right"] * (len(headers) - 1)]
    return str(tabulate(cells, headers, style, disable_numparse=True, colalign=align))


def _change(row: Row) -> str:
    if row.change is None or row.interval is None:
        return ""
    return f"{row.change * 100:+.2f} ({row.interval[0] * 100:+.2f} to {row.interval[1] * 100:+.2f})"


def _lines_below(report: Report) -> list[str]:
    lines, first, last = [], report.rows[0], report.rows[-1]
    if report.verdict:
        lines.append(verdict_line(report))
        if report.shown is not None:
            lines.append(_shown_line(report))
        if report.goal == "size":
            lines += _size_lines(report)
        elif report.stages and first.latency_mean_ms and last.latency_mean_ms:
            lines.append(
                f"{last.variant} has {first.latency_mean_ms / last.latency_mean_ms:.2f}x the speed of {first.variant} "
                f"on average, in {last.bytes / first.bytes:.0%} of its bytes."
            )
        elif first.latency_ms and last.latency_ms:
            lines.append(
                f"{last.variant} has {first.latency_ms / last.latency_ms:.2f}x the speed of {first.variant}, "
                f"in {last.bytes / first.bytes:.0%} of its bytes."
            )
    if cost := report.standard_speed:
        lines.append(
            f"Graph: standard ONNX operators alone, with int8 weights and float activations. In ONNX Runtime it has "
            f"{cost['latency']:.2f}x the speed of the default target at a batch of {report.batch_size}, and "
            f"{cost['throughput']:.2f}x in large batches."
        )
    elif report.writer and report.target != "standard":
        lines.append(_WRITERS[report.writer])
    if report.stages:
        lines.append(f"Cascade, with the share that each stage answers: {'; '.join(map(_stage, report.stages))}.")
    lines += [_candidate_line(one, bool(report.curve)) for one in report.candidates if one["chosen"]]
    if report.vocabulary:
        lines.append(vocabulary_line(report.vocabulary))
        if report.verdict != "met" and -report.vocabulary["change"] > (report.max_drop or 0) / 2:
            lines.append("To lose less by trimming, pass more training text, or name scripts to keep.")
    if report.float_layers:
        lines.append(f"Kept in float (mixed precision) to stay within max_drop: {', '.join(report.float_layers)}.")
    return [
        *lines,
        *_error_analysis_lines(report),
        *report.notes,
        f"Times are from text to outputs: ms for a batch of {report.batch_size}, and rows/s in batches of up to "
        f"{report.throughput_batch_size} sorted by length.",
        "; ".join(f"{name} {value}" for name, value in report.environment.items()),
    ]


def _size_lines(report: Report) -> Iterator[str]:
    first, last = report.rows[0], report.rows[-1]
    graph = " model.onnx has the same weights." * bool(report.graph)
    yield f"model.h5 is {first.bytes / last.bytes:.1f}x smaller than the {first.variant}, and computes in float.{graph}"
    places = {"download": "to download (gzipped, with the tokenizer)", "disk": "on disk", "memory": "in memory"}
    for name, sizes in (report.sizes or {}).items():
        parts = [f"{sizes[key] / 1e6:,.2f} MB {place}" for key, place in places.items() if key in sizes]
        yield f"{name} takes {', '.join(parts)}."


def vocabulary_line(vocabulary: dict[str, Any]) -> str:
    return (
        f"The vocabulary was trimmed from {vocabulary['before']:,} tokens to {vocabulary['after']:,}, and "
        f"{vocabulary['split_differently']:.2%} of the held-out rows' tokens are now split differently. That alone "
        f"changes the score by {100 * vocabulary['change']:+.2f} points. The tokens have new ids, so use only the "
        "tokenizer that comes with this model."
    )


def _stage(one: dict[str, Any]) -> str:
    agreement = "" if one["agreement"] is None else f" at {one['agreement']:.1%} agreement"
    return f"{one['stage']} {one['share']:.1%}{agreement}"


def _candidate_line(one: dict[str, Any], has_curve: bool) -> str:
    """The model that the search chose. docs/report.md explains the keys."""
    if one.get("speed") is not None:
        heads, neurons = ("/".join(map(str, one[key])) for key in ("heads", "units"))
        return (
            f"Pruned to hidden size {one['width']}, with heads {heads} and feed-forward neurons {neurons} by layer: "
            f"{one['speed']:.1f}x the speed of int8 alone."
        ) + ("" if has_curve else f" The estimated drop was {one['strain']:.0%} of max_drop.")
    pruned = f"Pruned to {one['share']:.0%} of the weights in its layers. " if one["share"] < 1 else ""
    return f"{pruned}Quantized with a step size of about {one['coarseness']:.2g} standard deviations of the weights."


def _error_analysis_lines(report: Report) -> Iterator[str]:
    if report.worst_classes:
        form = "{class} {f1_before:.3f} to {f1_after:.3f} (n={count:,})"
        yield f"Classes that lost most F1: {'; '.join(form.format_map(one) for one in report.worst_classes)}."
    if shift := report.probability_shift:
        yield f"A row's probabilities moved by {shift['mean']:.4f} on average, and by {shift['largest']:.4f} at most."
    if threshold := report.threshold:
        sides = [threshold[side] for side in ("before", "after")[: len(report.rows)]]
        coverage, precision = (
            " and then ".join("undefined" if side[key] is None else f"{side[key]:.1%}" for side in sides)
            for key in ("coverage", "precision")
        )
        yield f"At a probability of {threshold['value']:g} or more, coverage is {coverage}; precision is {precision}."
    if found := report.retrieval:
        scores = (
            f"ndcg@10 is {found['old_index']:.4f} with the old document vectors and {found['new_index']:.4f} with new"
        )
        action = "Re-index" if report.reindex else "No need to re-index"
        if not report.reindex and report.verdict in ("unclear", "missed"):
            action = "To re-index would not help"
        yield f"Top-10 overlap with the original's results, shown as agreement, is {found['top10_overlap']:.1%}."
        yield f"{action}: {scores} ones."
    if report.changed == ():
        yield "No prediction changed."
    for change in report.changed or ():
        yield "Changed from {before!r} to {after!r}: {text!r}".format_map(change)
