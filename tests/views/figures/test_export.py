"""Figures as PNG, SVG and PDF files, at the width of a paper's column."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import plotly.io
import pytest
from PIL import Image
from plotly.offline import get_plotlyjs

from lensvllm import fit_figure, open_trace
from tests.release.surface import SAMPLE
from tests.views.figures.test_plots import FIGURES, draw

COLUMN = 324
TEXTS = """() => [...document.querySelectorAll("svg text")].filter((one) => one.textContent.trim())
  .filter((one) => !one.closest(".heatmap-label, .hoverlayer, #js-plotly-tester"))
  .map((one) => [one.textContent, one.getBoundingClientRect().toJSON()])"""


def assert_readable(page, height, name):
    """No text leaves the picture, or lies on another."""
    texts = page.evaluate(TEXTS)
    assert len(texts) > 5, name
    for text, box in texts:
        assert -2 <= box["left"] <= box["right"] <= COLUMN + 2, (name, text)
        assert -2 <= box["top"] <= box["bottom"] <= height + 2, (name, text)
    for (one, a), (other, b) in itertools.combinations(texts, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(across, down) < 3, (name, one, other)


def test_write_image_gives_a_readable_column_in_each_format(page, tmp_path, monkeypatch):
    # Kaleido would fetch MathJax from the web.
    (tmp_path / "none.js").touch()
    monkeypatch.setattr(plotly.io.defaults, "mathjax", (tmp_path / "none.js").as_uri())
    figure = open_trace(SAMPLE).plot.expert_utilization(by="domain", difference=True)
    before, height = figure.to_json(), fit_figure(figure, COLUMN).layout.height
    with ThreadPoolExecutor() as apart:
        for ending, scale in (("png", 3), ("svg", 1), ("pdf", 1)):
            write = partial(figure.write_image, tmp_path / f"a.{ending}", width=COLUMN, scale=scale)
            apart.submit(write).result()
        assert b'width="324"' in apart.submit(figure.to_image, "svg", COLUMN).result()
    assert figure.to_json() == before
    assert Image.open(tmp_path / "a.png").size == (3 * COLUMN, 3 * height)
    points = re.search(rb"MediaBox \[0 0 ([\d.]+)", (tmp_path / "a.pdf").read_bytes())[1]
    assert float(points) == pytest.approx(COLUMN * 72 / 96, abs=1)
    page.goto((tmp_path / "a.svg").as_uri())
    assert_readable(page, height, "facets")


def test_every_figure_fits_a_column(page, full):
    sample = open_trace(SAMPLE).select(position=slice(1, None))
    figures = {name: draw(full, name) for name in FIGURES}
    for name in ("load", "routing_map", "coactivation", "outlier_channels", "token_path"):
        figures[f"real {name}"] = draw(sample, name)
    figures["groups"] = sample.plot.token_dependence(by="domain")
    figures["small facets"] = sample.plot.expert_utilization(by=["domain", "generated"])
    page.set_content("<body style='margin:0'><div id='a'></div>")
    page.add_script_tag(content=get_plotlyjs())
    for name, figure in figures.items():
        fitted = fit_figure(figure, COLUMN)
        page.evaluate("async (f) => { await Plotly.newPlot('a', JSON.parse(f)) }", fitted.to_json())
        assert_readable(page, fitted.layout.height, name)
