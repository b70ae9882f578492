"""The table that every recipe ends in, and its file, ``report.json``."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recipes import files
from recipes.errors import AccuracyWarning, InputError
from recipes.measure import plots, render

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


@dataclass(frozen=True)
class Row:
    """One variant. Metrics are on a 0-1 scale. The original has no change, confidence interval or agreement."""

    variant: str
    metrics: dict[str, float]
    bytes: int
    change: float | None = None  # in the main metric, from the original; negative is a loss
    interval: tuple[float, float] | None = None  # the 95% confidence interval of that change
    agreement: float | None = None
    latency_ms: float | None = None  # median, for one call from text to outputs
    latency_p95_ms: float | None = None
    rows_per_second: float | None = None
    latency_mean_ms: float | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """``print`` gives text, a notebook shows a table and a plot, and ``report["original"]`` is one of the ``rows``."""

    rows: tuple[Row, ...]
    model: str
    data: str
    eval_rows: int
    metric: str  # the main one
    labelled: bool
    batch_size: int
    throughput_batch_size: int
    max_length: int
    environment: dict[str, str]
    max_drop: float | None = None
    verdict: str | None = None  # of the last row: "met", "unclear" or "missed"
    notes: tuple[str, ...] = ()
    goal: str | None = None  # this and the next three are set by compress
    writer: str | None = None
    float_layers: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # what was written to out
    task: str | None = None
    # How the last row differs from the first; docs/report.md has the keys.
    worst_classes: tuple[dict[str, Any], ...] = ()
    probability_shift: dict[str, float] | None = None
    threshold: dict[str, Any] | None = None
    retrieval: dict[str, float] | None = None
    reindex: bool | None = None  # for an embedder, whether to embed the documents again
    changed: tuple[dict[str, str], ...] | None = None  # None unless asked for
    candidates: tuple[dict[str, Any], ...] = ()  # the models that the goal speed or size tried, in order
    shown: bool | None = None  # whether the last row's whole confidence interval is within max_drop
    rows_needed: int | None = None  # if not, about how many held-out rows would settle it
    finite: bool | None = None  # whether all of the last row's outputs are finite
    provenance: dict[str, dict[str, Any]] | None = None  # for each variant, its commit on the hub or its files' hashes
    target: str | None = None  # this and the rest are set by compress
    standard_speed: dict[str, float] | None = None  # of a standard graph, over that of ONNX Runtime's own operators
    vocabulary: dict[str, Any] | None = None  # if it was trimmed
    pairs: bool | None = None  # whether the model was given pairs of texts
    classes: tuple[str, ...] = ()  # a name for each logit
    stages: tuple[dict[str, Any], ...] = ()  # if the last row is a cascade, the share of the rows that each answers
    curve: tuple[dict[str, Any], ...] = ()  # what else the goal speed could have delivered
    graph: Row | None = None  # the model.onnx that the goal size writes beside the model.h5 of the last row
    sizes: dict[str, dict[str, int]] | None = None  # of each of those two, the bytes to download, on disk and in memory

    def __getitem__(self, variant: str) -> Row:
        if variant not in self:
            raise KeyError(f"The report has no row {variant!r}, only {list(self)}.")
        return next(row for row in self.rows if row.variant == variant)

    def __iter__(self) -> Iterator[str]:
        return (row.variant for row in self.rows)

    def __repr__(self) -> str:
        return render.text(self)

    def _repr_html_(self) -> str:
        return render.html(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display({"text/plain": repr(self), "text/html": self._repr_html_()}, raw=True)
        display({"image/png": plots.png(self.plot()), "text/plain": "<plot of the report>"}, raw=True)
        if self.curve:
            display({"image/png": plots.png(self.plot_curve()), "text/plain": "<plot of the curve>"}, raw=True)

    def plot(self) -> Figure:
        return plots.report_figure(self)

    def plot_curve(self) -> Figure:
        if not self.curve:
            raise InputError("This report has no curve. compress gives one with the goal speed, once it has a student.")
        return plots.curve_figure(self)

    def to_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"format": FORMAT, **asdict(self)}
        for row in saved["rows"]:
            if row["latency_mean_ms"] is None:  # as in an older report, which is then saved as it was
                del row["latency_mean_ms"]
        return saved

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=lambda numpy_scalar: numpy_scalar.item()) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON to this file, or as ``report.json`` in this folder."""
        path = _file(path)
        with files.staging(path.parent) as folder:
            (folder / path.name).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a ``report.json``, or the one in a folder."""
        path = _file(path)
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if saved["format"] <= FORMAT:
                graph = saved.get("graph") and _build(Row, saved["graph"])
                return _build(cls, saved | {"rows": [_build(Row, row) for row in saved["rows"]], "graph": graph})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Can't read a report from {path} ({error}). Pass one that recipes wrote.") from error
        raise InputError(f"{path} has format {saved['format']}, newer than {FORMAT}. Upgrade compression-recipes.")

    def warn_unless_met(self) -> None:
        if self.verdict in ("unclear", "missed"):
            warnings.warn(render.verdict_line(self), AccuracyWarning, stacklevel=3)


def _file(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path / "report.json" if path.is_dir() else path


def _build(kind: Any, saved: dict[str, Any]) -> Any:
    known = {field.name: saved[field.name] for field in fields(kind) if field.name in saved}
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in known.items()})
