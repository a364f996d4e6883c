import math
from xml.etree import ElementTree

import matplotlib as mpl
import numpy as np
import pytest
from report.synthetic import curve, oddities, report_of, row

from kq.report.page import charts, colours
from kq.report.page.svg import HEIGHT, WIDTH, svg
from kq.report.rows import by_quantity


def drawn(report):
    every = (rows for metric in report.metrics for rows in by_quantity(report, metric).values())
    return [ElementTree.fromstring(svg(chart)) for rows in every for chart in charts.charts_of(report, rows)]


def place(text):
    return [float(x) for x in text.get("transform").removeprefix("translate(").partition(")")[0].split()]


def test_a_dot_lies_at_its_layer_and_its_value():
    [chart] = drawn(report_of([*curve([1, 3]), row(2, layer="rough", status="not_converged")]))
    ticks = {text.text: place(text) for text in chart.findall("{*}text")}
    dots = [(float(x.get("cx")), float(x.get("cy")), x.get("fill") == "#fff") for x in chart.findall("{*}circle")]
    wanted = [("L0", "1", False), ("L1", "3", False), ("rough", "2", True)]
    assert dots == [(ticks[layer][0], ticks[value][1], is_open) for layer, value, is_open in wanted]


@pytest.mark.parametrize("values", [[0, 0], [5, 5], [1e6, 1e6 + 1], [-1e308, 1e308], [1e-320, 0], [math.inf, 1]])
def test_any_values_stay_inside_and_have_ticks_that_differ(values):
    [chart] = drawn(report_of(curve(values, error=0)))
    labels = [text.text for text in chart.findall("{*}text")]
    assert len(set(labels)) == len(labels) >= 4
    assert all(0 < float(x.get("cx")) < WIDTH and 0 < float(x.get("cy")) < HEIGHT for x in chart.findall("{*}circle"))


def test_names_stay_text_and_gaps_leave_no_nan():
    [chart] = drawn(report_of([row(1, layer="<b>&\0"), row(2, layer="b")]))
    assert any(text.text.startswith("<b>&") for text in chart.findall("{*}text"))
    shapes = [x for chart in drawn(oddities()) for x in chart if not x.get("href")]
    assert shapes and not any("nan" in value for x in shapes for value in x.attrib.values())


@pytest.mark.parametrize(("ramp", "name"), [(colours.MAGMA, "magma"), (colours.VIRIDIS, "viridis")])
def test_the_page_and_the_figure_agree_on_colours(ramp, name):
    levels = np.linspace(0, 1, 100)
    assert np.abs(ramp(levels).astype(int) - mpl.colormaps[name](levels, bytes=True)).max() <= 10
