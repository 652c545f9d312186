"""Pages with no kernel behind them: the report, and an exported notebook."""

import io
import re
import warnings

import nbformat
import numpy as np
import pytest
from nbconvert import HTMLExporter
from PIL import Image
from playwright.sync_api import expect
from plotly.offline import get_plotlyjs

from lensvllm import LensError, LensWarning
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.views.explorer.panels import PANELS
from tests.support.browser import offline_page
from tests.support.notebooks import run_notebook
from tests.support.traces import random_sites, random_trace, request, write_trace
from tests.views import cases
from tests.views.figures.test_plots import FIGURES
from tests.views.pointing import click_cell, coloured


def test_a_report_is_one_file_that_answers_clicks_offline(tmp_path, page, trace):
    report = trace.report(tmp_path / "new" / "run.html")
    assert list(report.parent.iterdir()) == [report]
    assert trace.path not in report.read_text()
    complaints = []
    page.on(
        "console", lambda message: complaints.append(message.text) if message.type == "error" else 0
    )
    page.goto(report.as_uri())
    expect(page.locator(".js-plotly-plot")).to_have_count(8)
    expect(page.locator(".js-plotly-plot").first.locator(".annotation-text")).to_have_text(
        ["code", "prose"]
    )

    click_cell(page.locator("[data-panel=heatmap]"), row=1, column=3)
    expect(coloured(page)).to_have_text(["cat"] * 3)
    expect(page.locator(".lens-passage").first).to_contain_text("38% of 8 tokens")
    coloured(page).first.click()
    expect(page.locator(".lens-tip")).to_have_text("␣cat · position 1 · weight 0.750")
    area = page.locator("[data-grid]").bounding_box()
    dots = [dot.bounding_box() for dot in page.locator(".lens circle").all()]
    assert [int((dot["x"] - area["x"]) / area["width"] * 4) for dot in dots] == [0, 1, 3, 0, 2, 1]
    page.keyboard.press("ArrowRight")
    expect(page.locator(".lens-chosen")).to_have_text("saw")
    assert page.locator(".modebar-btn").count() > 0
    assert page.locator('.modebar-btn[data-title^="Share"]').count() == 0
    assert page.errors == complaints == []


def test_a_report_with_features_still_answers_clicks(tmp_path, page, trace):
    page.goto(cases.encoded(trace).report(tmp_path / "run.html").as_uri())
    click_cell(page.locator("[data-panel=heatmap]").last, row=1, column=3)
    expect(page.locator(".lens").last.locator(".lens-passage").first).to_contain_text("38% of 8")
    assert page.errors == []


def test_a_report_that_may_run_no_script_has_stills_and_says_so(tmp_path, browser, trace):
    with offline_page(browser, java_script_enabled=False) as page:
        page.goto(trace.report(tmp_path / "run.html").as_uri())
        assert "Trust HTML" in page.locator("body").inner_text()
        heights = [still.bounding_box()["height"] for still in page.locator("figure svg").all()]
    assert len(heights) == 8
    assert min(heights) > 100


def test_a_report_of_a_selection_holds_no_other_text(tmp_path):
    words = ["open", " plain", " SECRET", " words", " PRIVATE", " again", " LAST"]
    vocabulary = Vocabulary.from_pieces([word.encode() for word in words])
    requests = [request(range(6), [6], prompt_index=n) for n in range(2)]
    sites = random_sites(12, rule=cases.RULE) | cases.inner(requests)
    # What the model predicts is its own, and stays.
    sites["lens_token_ids"] = 0 * sites["lens_token_ids"]
    options = {"rule": cases.RULE, "vocabulary": vocabulary, "attributes": cases.SCALED}
    whole = write_trace(tmp_path / "t.zarr", requests, sites, **options)
    whole.label_tokens(name={(0, 2): "SECRET", (0, 3): "words"})
    chosen = whole.select(position=[0, 1, 3, 5])
    with pytest.warns(LensWarning, match="with 4 tokens that this selection leaves out"):
        saved = chosen.save(tmp_path / "saved.zarr")
    for one in (chosen, saved):
        text = one.report(tmp_path / "r.html").read_text().replace(get_plotlyjs(), "")
        assert " again" in text
        assert re.findall("SECRET|PRIVATE|LAST", text) == []
    for one, options in ((chosen, {"context": True}), (whole, {})):
        assert (
            "PRIVATE" in one.report(tmp_path / "r.html", interactive=False, **options).read_text()
        )
    with warnings.catch_warnings(action="error", category=LensWarning):
        chosen.save(tmp_path / "known.zarr", context=True)
        whole.select(request=1).save(tmp_path / "one.zarr")


def test_a_dense_report_colours_the_text_by_a_channel(tmp_path, page, dense):
    page.goto(dense.report(tmp_path / "run.html", interactive=False).as_uri())
    click_cell(page.locator("[data-panel=heatmap]"), row=0, column=2, columns=5)
    expect(coloured(page)).to_have_text(["x", "=", "1", "2"])
    expect(page.locator("figure > svg")).to_have_count(4)


@pytest.mark.parametrize("interactive", [True, False])
def test_markup_stays_text_in_a_report(tmp_path, page, awkward, interactive):
    title = "</title><script>window.pwned=1</script>"
    report = awkward.report(tmp_path / "r.html", title=title, theme="dark", interactive=interactive)
    page.goto(report.as_uri())
    assert page.title() == page.locator("h1").inner_text() == title
    words = "".join(cases.AWKWARD).replace("\n", "↵") + "猫"
    expect(page.locator('[data-request="0"]')).to_have_text(words)
    expect(page.locator("figure").first).to_contain_text(cases.AWKWARD_LABEL)
    expect(page.locator("figure").nth(2)).to_contain_text("<b></script>")
    assert page.errors == []


def test_a_report_shows_the_lens_and_attention_with_markup_as_text(tmp_path, page, awkward_inside):
    page.goto(awkward_inside.report(tmp_path / "r.html").as_uri())
    lens, heads = (
        page.locator(".js-plotly-plot", has_text=title) for title in ("Logit lens", "Attention in")
    )
    expect(lens.locator(".heatmap-label").nth(0)).to_have_text("<script>w…")
    expect(lens.locator(".heatmap-label", has_text="%{x}")).to_have_count(3)
    area = heads.locator(".nsewdrag").nth(1)
    box = area.bounding_box()
    # The first key and the fifth query have ticks, whose text must not replace their names.
    for key, query, said in ((4, 5, "“$x$” at position 4"), (0, 4, "“<b>” at position 0")):
        place = {"x": (key + 0.5) * box["width"] / 14, "y": (query + 0.5) * box["height"] / 14}
        area.hover(position=place, force=True)
        weight = "100.0%" if key else "0.0%"
        expect(heads.locator(".hovertext")).to_contain_text(
            f"“{cases.AWKWARD[query]}” at position {query}gives {weight} to {said}"
        )
    assert page.errors == []


def test_a_report_does_not_grow_with_the_trace(tmp_path):
    small, large = (
        random_trace(tmp_path / f"{n}.zarr", ["abcd" * 120] * n)
        .report(tmp_path / f"{n}.html", interactive=False)
        .stat()
        .st_size
        for n in (12, 120)
    )
    assert large < 1.1 * small < 1e6


def test_a_report_that_cannot_be_written_says_why_and_leaves_nothing(tmp_path, trace):
    (tmp_path / "file").write_text("kept")
    for path, message in [
        (trace.path, r"ends in \.html"),
        (tmp_path / "file", r"ends in \.html"),
        (tmp_path / "file" / "run.html", "Choose another place"),
        (None, "must be a file's path"),
    ]:
        with pytest.raises(LensError, match=message):
            trace.report(path, interactive=False)
    empty = write_trace(tmp_path / "t.zarr", [], random_sites(0))
    with pytest.raises(LensError, match="no rows"):
        empty.report(tmp_path / "run.html")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "t.zarr"]


def test_an_exported_notebook_shows_every_view_offline_and_is_small(tmp_path, page, full):
    arguments = {"coactivation": "5", "transitions": "5"} | dict.fromkeys(
        ["projection", "token_projection"], "[1, 0, 0, 0]"
    )
    figures = [f"trace.plot.{name}({arguments.get(name, '')})" for name in FIGURES]
    figures.append("trace.plot.load().update_layout(title='Mine').show()")
    widgets = ["trace.explore()", *(f"trace.widgets.{name}()" for name in PANELS)]
    widgets.remove("trace.widgets.token_features()")
    opening = f"import lensvllm\ntrace = lensvllm.open_trace({full.path!r})\ntrace"
    notebook = run_notebook([opening, *figures, *widgets], tmp_path)
    assert "widgets" not in notebook.metadata
    assert len(nbformat.writes(notebook)) < 450_000

    # nbconvert's own template would fetch these three, whatever the notebook holds.
    blank = "data:text/javascript,"
    exporter = HTMLExporter(require_js_url=blank, mathjax_url=blank, mermaid_js_url=blank)
    (tmp_path / "n.html").write_text(exporter.from_notebook_node(notebook)[0])
    page.goto((tmp_path / "n.html").as_uri())
    repr_cell, *cells = page.locator(".jp-Cell-outputWrapper").all()
    expect(repr_cell).to_contain_text("2 requests, 12 rows")
    for code, cell in zip(figures + widgets, cells, strict=True):
        widths = cell.locator("img:visible").evaluate_all(
            "all => all.map(image => image.naturalWidth)"
        )
        assert all(widths), code
        shown = "Logit lens" if "logit_lens" in code else "Layer 5, expert 2"
        assert widths or shown in cell.locator(".lens").inner_text(), code
        assert cell.bounding_box()["height"] > 120, code
    expect(coloured_still := cells[len(figures)].locator(".lens-passage [style]")).to_have_count(4)
    expect(coloured_still.first).to_be_visible()
    expect(cells[len(figures)].locator(".jp-RenderedSVG")).to_be_hidden()

    # This is what JupyterLab's own export does by default.
    exporter.sanitize_html = True
    (tmp_path / "n.html").write_text(exporter.from_notebook_node(notebook)[0])
    page.reload()
    for code, cell in zip(figures + widgets, cells, strict=True):
        assert not cell.inner_text().strip(), code
        expect(picture := cell.locator("img:visible")).to_have_count(1)
        pixels = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("L"))
        assert (pixels < 200).sum() > 300, code
