import json
from dataclasses import replace
from pathlib import Path

import pytest

from recipes import InputError, Report
from recipes.measure import render

FORMAT_1 = Path(__file__).parent / "fixtures" / "report-format-1.json"


@pytest.fixture
def report():
    return Report.load(FORMAT_1)


def test_a_format_1_file_opens_whole(report, tmp_path):
    report.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()).items() >= json.loads(FORMAT_1.read_text()).items()
    assert Report.load(tmp_path / "again.json") == report


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 99}', "Upgrade"), ('{"format": 1, "rows": []}', "Can't read"), ("[1]", "Can't read"), ("{", "Can't")],
)
def test_a_newer_or_foreign_file_is_refused(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(InputError, match=message):
        Report.load(tmp_path)


@pytest.mark.parametrize("style", [render.text, render.markdown, render.html])
def test_every_style_shows_the_figures_and_their_conditions(report, style):
    row = replace(report["int8"], change=-0.0125, interval=(-0.02, 0.005), agreement=0.9876, bytes=67_400_000)
    shown = style(replace(report, rows=(report["original"], row)))
    for expected in ("-1.25 (-2.00 to +0.50)", "98.8%", "67.4", "200 rows", "Verdict: met", "threads 2"):
        assert expected in shown


@pytest.mark.parametrize("style", [render.markdown, render.html])
def test_names_stay_text(report, style):
    rows = (replace(report.rows[0], variant="<script>"), report.rows[1])
    assert "<script>" not in style(replace(report, rows=rows, model="<script>", notes=("<script>",)))


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (
            {"width": 64, "heads": [1, 2], "units": [32, 0], "speed": 1.42, "strain": 0.6},
            "hidden size 64, with heads 1/2 and feed-forward neurons 32/0 by layer: 1.4x the speed of int8 alone. "
            "The estimated drop was 60% of max_drop.",
        ),
        (
            {"share": 0.5, "coarseness": 0.8},
            "50% of the weights in its layers. Quantized with a step size of about 0.8",
        ),
        ({"share": 1.0, "coarseness": 0.8}, "<br>Quantized with a step size of about 0.8"),
    ],
)
def test_only_the_chosen_candidate_is_described(report, candidate, expected):
    assert expected in render.html(replace(report, candidates=(candidate | {"chosen": True},)))
    assert render.html(replace(report, candidates=(candidate | {"chosen": False},))) == render.html(report)


def test_the_plot_draws_the_reports_numbers(report):
    speed, size, _ = report.plot().axes
    assert [bar.get_width() for bar in speed.patches] == pytest.approx([row.latency_ms for row in report.rows])
    assert [bar.get_width() * 1e6 for bar in size.patches] == pytest.approx([row.bytes for row in report.rows])
