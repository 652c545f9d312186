"""The explorer and the figures in a real JupyterLab, with real clicks."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import jupyterlab
from tests.views import cases
from tests.views.pointing import click_cell, coloured

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as running:
        yield running


def opening(**traces):
    lines = [f"{name} = lensvllm.open_trace({trace.path!r})" for name, trace in traces.items()]
    return "\n".join(["import lensvllm", *lines])


def test_clicks_lead_from_the_heatmap_to_a_token_and_a_picture_outlives_the_kernel(
    lab, page, trace
):
    lab.run(page, [opening(trace=trace), "trace.explore()"])
    live, still = page.locator(".lens-live"), page.locator(".lens:not(.lens-live)")
    text, routing = (live.locator(f"[data-panel={name}]") for name in ("text", "token_routing"))
    expect(text).to_contain_text("Layer 5, expert 2 in the text")
    expect(still).to_be_hidden()

    click_cell(live.locator("[data-panel=heatmap]"), row=1, column=3)
    expect(coloured(live)).to_have_text(["cat"] * 3)
    expect(live.locator(".lens-tip")).to_have_text(
        "Layer 5, expert 3 25.0% of the tokens, 0.50 times chance"
    )

    live.locator('[data-request="1"] [data-position="2"]').click()
    expect(routing).to_contain_text("request 1, position 2")
    expect(routing).to_contain_text("In layer 5 2 0.75 0 0.25")
    page.keyboard.press("ArrowRight")
    expect(routing).to_contain_text("request 1, position 3")
    click_cell(routing, row=2, column=3)
    expect(coloured(live)).to_have_text(["2"])

    live.locator("[name=by]").select_option(label="domain")
    expect(live).to_contain_text("Experts by domain")
    click_cell(live.locator("[data-panel=heatmap]"), row=2, column=3)
    expect(live.locator(".lens-tip")).to_contain_text("code leads by 25.0 points")

    live.locator("[name=domain]").select_option(label="prose")
    expect(live.locator(".lens-bar")).to_contain_text("8 of 12 tokens")
    live.locator("[name=generated]").select_option(label="generated")
    expect(live).to_contain_text("No token passes these filters")
    live.locator("[name=domain]").select_option(label="all")
    expect(live.locator("[data-position]")).to_have_text(["2"])
    live.locator("[name=generated]").select_option(label="all")
    expect(live.locator("[data-position]")).to_have_count(12)

    live.locator("[name=request]").fill("9")
    page.keyboard.press("Enter")
    expect(live.locator(".lens-notice")).to_contain_text("this trace has requests 0, 1")
    live.locator("[name=request]").fill("1")
    page.keyboard.press("Enter")
    expect(live.locator("[data-position]")).to_have_count(4)
    expect(live.locator(".lens-notice")).to_be_hidden()
    live.locator("[name=view]").select_option(label="resid_post")
    expect(text).to_contain_text("Layer 11, norm in the text")

    lab.use_theme(page, "dark")
    ink = text.locator("b").evaluate("e => getComputedStyle(e).color.match(/\\d+/g).slice(0, 3)")
    assert min(map(int, ink)) > 200

    lab.command(page, "docmanager:save")
    page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    page.reload()
    expect(still).to_be_visible()
    expect(still).to_contain_text("the cat saw the cat saw the cat")
    assert page.errors == []


def test_markup_and_formulas_stay_text_in_reprs_widgets_and_figures(lab, page, awkward):
    cells = [
        "awkward",
        "awkward.explore(request=0)",
        "awkward.plot.routing_map()",
        "awkward.plot.expert_utilization(by='domain')",
    ]
    lab.run(page, [opening(awkward=awkward), *cells])
    live, figures = page.locator(".lens-live"), page.locator(".js-plotly-plot")
    expect(live.locator(".lens-words")).to_have_text(
        "".join(cases.AWKWARD).replace("\n", "↵") + "猫"
    )
    live.locator('[data-position="11"]').click()
    expect(live).to_contain_text("Experts of part of 猫")

    figures.nth(0).scroll_into_view_if_needed()
    ticks = ["<b>", "</script>", "<script>windo…", "<img src=x on…", "$x$", "%{x}", "↵", "&amp;"]
    expect(figures.nth(0).locator(".xtick")).to_have_text([*ticks, '"', "你好", "😀", *"猫猫猫"])
    for column, token in ((0, "<b>"), (4, "$x$"), (5, "%{x}")):
        area = figures.nth(0).locator(".nsewdrag")
        width = area.bounding_box()["width"]
        area.hover(position={"x": (column + 0.5) * width / 14, "y": 10}, force=True)
        expect(figures.nth(0).locator(".hovertext")).to_contain_text(f"“{token}” at position")

    figures.nth(1).scroll_into_view_if_needed()
    expect(figures.nth(1).locator(".annotation-text")).to_have_text([cases.AWKWARD_LABEL, "plain"])
    expect(figures.nth(1).locator(".gtitle-subtitle")).to_contain_text("<u>$m$")
    figures.nth(1).locator(".nsewdrag").first.hover(force=True)
    expect(figures.nth(1).locator(".hovertext .name")).to_have_text(cases.AWKWARD_LABEL)

    expect(page.locator(".jp-RenderedHTML").first).to_contain_text(cases.AWKWARD_LABEL)
    assert page.locator("mjx-container").count() == 0
    assert page.errors == []


def test_the_lens_and_attention_follow_clicks_on_each_other_and_on_the_text(lab, page, full):
    lab.run(page, [opening(full=full), "full.explore(request=0, layer=5, head=1)"])
    live = page.locator(".lens-live")
    text, lens, attention = (
        live.locator(f"[data-panel={name}]") for name in ("text", "logit_lens", "attention")
    )
    text.locator('[data-position="2"]').click()
    expect(lens).to_contain_text("Layer 5, after ␣saw → ␣saw 50% ␣the 25%")
    expect(attention).to_contain_text("Head 1 looks at ␣cat 100% at 1")

    lens.locator("tr").last.locator("td").nth(4).click()
    expect(text.locator(".lens-chosen")).to_have_attribute("data-position", "4")
    expect(attention).to_contain_text("Head 1 looks at the 100% at 0")
    attention.locator("rect").first.click()
    expect(attention).to_contain_text("Head 0 looks at the 20% at 0")
    attention.locator('[data-position="3"]').click()
    expect(lens).to_contain_text("Layer 11, after ␣the → ␣cat 90%")
    attention.get_by_label("Previous layer").click()
    expect(lens).to_contain_text("Layer 5, after ␣the → ␣the 50%")

    live.locator("[name=view]").select_option(label="lens")
    expect(live).to_contain_text("Logit lens by layer")
    click_cell(live.locator("[data-panel=heatmap]"), row=2, column=4, columns=5)
    expect(live.locator(".lens-tip")).to_have_text("Layer 11, entropy mean 0.5")
    expect(text).to_contain_text("Layer 11, entropy in the text")
    assert page.errors == []
