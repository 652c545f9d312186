"""The explorer and the figures in a real JupyterLab, with real clicks."""

from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect

from lensvllm import SAE, open_trace
from tests.support.browser import jupyterlab
from tests.support.examples import SAMPLE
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


def test_keys_go_where_they_are_meant_and_no_input_is_lost_to_a_busy_kernel(lab, page, trace):
    notebook = lab.run(page, [opening(trace=trace), "trace.explore(layer=5, expert=3)", "1"])
    live, gate = page.locator(".lens-live"), lab.folder / "go on"
    routing, bar = live.locator("[data-panel=token_routing]"), live.locator(".lens-bar")
    live.locator('[data-request="0"] [data-position="0"]').click()
    expect(routing).to_contain_text("request 0, position 0")

    with page.expect_response(
        lambda reply: reply.request.method == "PUT" and "contents" in reply.url
    ):
        page.keyboard.press("Control+s")
    assert "lens-body" in notebook.read_text()

    @contextmanager
    def busy():
        gate.unlink(missing_ok=True)
        code = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.05)"
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        page.evaluate(f"code => {{ {kernel}.requestExecute({{code}}) }}", code)
        page.wait_for_function(f"{kernel}.status === 'busy'")
        yield
        gate.touch()

    with busy():
        for _ in range(9):
            page.keyboard.press("ArrowRight")
    expect(routing).to_contain_text("request 1, position 1")
    with busy():
        live.locator("[name=domain]").select_option(label="code")
        live.locator("[name=generated]").select_option(label="prompt")
    expect(bar).to_contain_text("3 of 12 tokens")

    menu = live.locator("[name=domain]")
    menu.focus()
    for key, amount in (("ArrowDown", "8 of 12"), ("ArrowUp", "3 of 12"), ("p", "8 of 12")):
        page.keyboard.press(key)
        expect(bar).to_contain_text(amount)
        expect(menu).to_be_focused()
    page.keyboard.press("m")
    assert page.locator(".jp-MarkdownCell").count() == 0
    live.get_by_label("Back").click()
    expect(bar).to_contain_text("3 of 12")
    assert page.errors == []


def test_a_reader_finds_text_types_a_cell_and_copies_the_code(lab, page, trace):
    lab.run(page, [opening(trace=trace), "trace.explore()"])
    live = page.locator(".lens-live")
    routing, bar = live.locator("[data-panel=token_routing]"), live.locator(".lens-bar")
    live.get_by_label("Find").fill("T SAW")
    for key, place, position in (("Enter", 1, 1), ("Enter", 2, 4), ("Shift+Enter", 1, 1)):
        page.keyboard.press(key)
        expect(bar).to_contain_text(f"{place} / 2")
        expect(routing).to_contain_text(f"request 0, position {position}")
    expect(live.locator(".lens-found")).to_have_text(["cat", "saw"] * 2)

    live.locator("[name=column]").fill("3")
    page.keyboard.press("Enter")
    expect(coloured(live)).to_have_text(["cat"] * 3)
    live.get_by_text("Strongest snippets").click()
    live.locator(".lens-snippets > div > :nth-child(2)").nth(1).click()
    expect(routing).to_contain_text("request 0, position 4")
    expect(live.locator(".lens-snippets")).to_be_visible()
    click_cell(routing, row=1, column=3)
    expect(live.locator(".lens-tip")).to_have_text("Layer 5, expert 3 weight 0.750")

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    live.get_by_label("Copy the code").click()
    code = "trace.explore(layer=5, expert=3, token=(0, 4), search='T SAW')"
    assert page.evaluate("navigator.clipboard.readText()") == code
    live.get_by_label("Find").fill("/(/")
    page.keyboard.press("Enter")
    expect(live.locator(".lens-notice")).to_contain_text("no regular expression")

    live.locator("[name=view]").select_option(label="resid_post")
    expect(live).to_contain_text("Largest channels of resid_post")
    click_cell(live.locator("[data-panel=heatmap]"), row=0, column=0, columns=5)
    expect(live.locator(".lens-tip")).to_have_text("Layer 2, norm median 10.5")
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
    assert page.locator(".modebar-btn").count() > 0
    assert page.locator('.modebar-btn[data-title^="Share"]').count() == 0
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


def test_features_and_a_second_trace_answer_clicks_and_keys(lab, page, trace):
    encoded = cases.encoded(trace)
    cells = ["trace.explore(by='domain')", "trace.select(request=1).explore(beside=prose)"]
    notebook = lab.run(page, [opening(trace=encoded) + "\nprose = trace.select(request=0)", *cells])
    alone, paired = (page.locator(".lens-live").nth(n) for n in range(2))
    alone.locator("[data-panel=heatmap]").get_by_text("␣cat").click()
    expect(coloured(alone)).to_have_count(8)
    alone.locator("[name=column]").fill("1")
    page.keyboard.press("Enter")
    expect(coloured(alone)).to_have_text(["x", "=", "1", "2"])
    paired.locator('[data-beside] [data-position="1"]').click()
    page.keyboard.press("ArrowRight")
    expect(paired.locator(".lens-chosen")).to_have_text(["1", "saw"])
    expect(paired.locator("[data-panel=token_features] [data-beside]")).to_contain_text("0 ␣cat 18")
    expect(page.locator(".jp-RenderedSVG:visible")).to_have_count(0)

    # A notebook from someone else is not trusted, and shows no SVG output.
    lab.command(page, "docmanager:save")
    (lab.folder / "sent.ipynb").write_text(notebook.read_text().replace("prose", "other"))
    page.goto(f"{lab.url}lab/workspaces/sent/tree/sent.ipynb?token={lab.token}")
    expect(page.get_by_text("A still picture").locator("visible=true")).to_have_count(2)
    assert page.errors == []


@pytest.mark.filterwarnings("ignore:The SAE .* does not fit")
def test_a_real_models_features_are_ranked_followed_and_searched(lab, page):
    """Granite's stream, under an SAE that gives each token to the nearest of the domains' means."""
    text = open_trace(SAMPLE).select(position=slice(1, None))
    rows, domain = text.dataset.resid_post.values[:, 0], text.dataset.domain.values
    centre = rows.mean(0)
    means = np.stack([rows[domain == one].mean(0) - centre for one in ("code", "math", "prose")])
    nearest = ((rows - centre) @ means.T).argmax(1)
    weights = {"W_enc": means.T, "b_enc": np.zeros(3), "W_dec": means, "b_dec": centre}
    encoded = text.encode({"res": SAE(weights, k=1, subtract_b_dec=True)})
    lab.run(page, [opening(trace=encoded), "trace.explore(view='res features', by='domain')"])
    live = page.locator(".lens-live")
    live.locator("[data-panel=heatmap] [data-set]").nth(1).click()
    expect(live).to_contain_text("Layer 12, feature 1 in the text")

    live.locator("[name=request]").fill(str(number := text.requests.domain.eq("math").idxmax()))
    page.keyboard.press("Enter")
    own = text.dataset.request.values == number
    expect(live.locator("[data-position]")).to_have_count(int(own.sum()))
    marked = coloured(live).evaluate_all("spans => spans.map(one => +one.dataset.position)")
    assert marked == text.dataset.position.values[own & (nearest == 1)].tolist()

    live.get_by_label("Find").fill("=")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    at = np.flatnonzero(own & text.dataset.token_text.str.contains("=").values)[1]
    token = live.locator("[data-panel=token_features]")
    expect(token).to_contain_text(f"request {number}, position {text.dataset.position.values[at]}")
    assert token.locator("[data-set]").inner_text().split()[0] == str(nearest[at])
    assert page.errors == []
