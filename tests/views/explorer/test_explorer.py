import base64
import json
import re

import ipywidgets
import numpy as np
import pytest
import traitlets

from lensvllm import LensError, open_trace
from lensvllm.plan.routing import RoutingRule
from lensvllm.views.explorer import colorings
from lensvllm.views.explorer.panels import PANELS
from tests.support.traces import random_sites, random_trace, request, write_trace
from tests.views import cases
from tests.views.cases import Markup


def panel(explorer, name):
    return Markup(explorer._parts[name])


def highlighted(explorer):
    spans = panel(explorer, "text").having("data-position")
    return [(span["text"], int(span["data-position"])) for span in spans if "style" in span]


def heatmap(explorer):
    grid = json.loads(panel(explorer, "heatmap").having("data-grid")[0]["data-grid"])
    codes = np.frombuffer(base64.b64decode(grid["values"]), "<u2")
    return (grid["low"] + codes * grid["step"]).reshape(len(grid["layers"]), -1)


def words(explorer):
    return [passage["text"] for passage in panel(explorer, "text").having("data-request")]


def test_a_cell_highlights_exactly_its_experts_tokens(trace):
    explorer = trace.explore(layer=5, expert=3)
    assert isinstance(explorer, ipywidgets.Widget)
    assert highlighted(explorer) == [(" cat", 1), (" cat", 4), (" cat", 7)]
    assert words(explorer) == ["the cat saw the cat saw the cat", " x = 1 2 2"]
    explorer.show(expert=2)
    assert highlighted(explorer) == [(" x", 0), (" =", 1), (" 1", 2), (" 2", 3)]
    assert words(explorer)[0] == " x = 1 2 2"


def test_the_detail_gives_shares_by_label_and_typical_tokens(trace):
    shown = panel(trace.explore(layer=5, expert=3), "detail")
    assert "25% of the tokens · 0.50 times chance" in shown.text
    lines = [" ".join(element["text"].split()) for element in shown.having("data-set")]
    assert lines[:5] == ["code 0%", "prose 38%", "prompt 27%", "generated 0%", "␣cat 3/3"]
    assert lines[5:] == ["the cat saw the cat saw the cat0.75"] * 3


def test_experts_can_be_coloured_by_the_label_that_uses_them_most(trace):
    explorer = trace.explore(by="domain")
    grid = json.loads(panel(explorer, "heatmap").having("data-grid")[0]["data-grid"])
    assert [grid["names"][int(code)] for code in grid["leaders"][5:8]] == ["prose", "code", "prose"]
    np.testing.assert_allclose(heatmap(explorer)[1], [0, 5 / 8, 1, 3 / 8], atol=1e-4)
    explorer.show(request=0)
    assert "no two values of domain" in panel(explorer, "heatmap").text


def test_a_token_shows_its_experts_weights_and_norms(trace):
    explorer = trace.explore(layer=11, expert=0, token=(1, 3))
    assert "In layer 11 3 0.75 1 0.25" in panel(explorer, "token_routing").text
    tips = [e["data-tip"] for e in panel(explorer, "token_activations").having("data-tip")]
    assert tips[:3] == ["Layer 2: 12", "Layer 5: 24", "Layer 11: 48"]


def test_it_opens_on_the_expert_that_tells_the_texts_apart(trace):
    focus = trace.explore().focus
    assert (focus.layer, focus.column) == (5, 2)


@pytest.mark.parametrize("table_cells", [1 << 21, 24])
def test_every_filter_gives_the_utilization_of_the_same_selection(
    tmp_path, monkeypatch, table_cells
):
    monkeypatch.setattr(colorings, "_TABLE_CELLS", table_cells)
    monkeypatch.setattr(colorings, "_SAMPLE_ROWS", 400)
    requests = [request("ab" * 150, "cd" * 20, prompt_index=i) for i in range(9)]
    rule = RoutingRule(8, 2)
    trace = write_trace(tmp_path / "t.zarr", requests, random_sites(9 * 339, rule=rule), rule=rule)
    trace.label(domain=["x", "y", None] * 3, rare=[False] * 8 + [True])
    explorer = trace.explore()
    for filters, number in [
        ({}, None),
        ({"domain": "y"}, None),
        ({"domain": "x", "generated": True}, None),
        ({"rare": True}, None),
        ({}, 4),
        ({"generated": False}, 5),
    ]:
        explorer.show(filters=filters, request=number)
        chosen = trace.select(**filters, **({} if number is None else {"request": number}))
        np.testing.assert_allclose(heatmap(explorer), chosen.experts.utilization(), atol=1e-5)
        layer, expert = explorer.focus.layer, explorer.focus.column
        rows = chosen.dataset.set_index(token=["request", "position"]).sel(moe_layer=layer)
        visits = (rows.expert_ids == expert).any("slot").to_series()
        for element in panel(explorer, "text").elements:
            if "data-request" in element:
                owner = int(element["data-request"])
            elif "data-position" in element:
                assert visits[owner, int(element["data-position"])] == ("style" in element)


def test_paging_through_a_request_shows_each_token_once(tmp_path):
    explorer = random_trace(tmp_path / "t.zarr", ["ab" * 600, "c"]).explore(request=0)
    seen = []
    for page in range(3):
        explorer.show(page=page)
        seen += [int(e["data-position"]) for e in panel(explorer, "text").having("data-position")]
    assert seen == list(range(1200))


def test_what_is_sent_does_not_grow_with_the_trace_and_a_sample_is_called_one(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(colorings, "_SAMPLE_ROWS", 2000)
    small, large = (
        random_trace(tmp_path / f"{n}.zarr", ["abcd" * 120] * n).explore() for n in (3, 120)
    )
    assert len(json.dumps(large.get_state())) < 1.1 * len(json.dumps(small.get_state()))
    assert "a sample of" in panel(large, "text").text
    assert "a sample of" not in panel(small, "text").text


def test_rows_that_were_not_kept_are_context_and_cannot_be_clicked(trace):
    explorer = trace.select(request=0, position=7).explore(layer=5, expert=3)
    assert words(explorer) == ["the cat saw the cat saw the cat"]
    assert len(panel(explorer, "text").having("data-position")) == 1
    assert highlighted(explorer) == [(" cat", 7)]


def test_a_selection_of_layers_keeps_their_numbers(trace):
    explorer = trace.select(moe_layer=[5, 11], layer=[2]).explore(layer=5, expert=3)
    assert [text for text, _ in highlighted(explorer)] == [" cat"] * 3


def test_filters_that_match_nothing_say_so_and_can_be_undone(trace):
    explorer = trace.explore(filters={"domain": "prose", "generated": True})
    assert "No token passes these filters" in panel(explorer, "heatmap").text
    explorer.show(filters={})
    assert len(words(explorer)) == 2


@pytest.mark.filterwarnings("error")
def test_a_token_with_a_nan_weight_still_counts_as_a_visit(tmp_path):
    sites = {
        "expert_ids": np.int16([[[0, 1]], [[2, 1]]]),
        "expert_weights": np.full((2, 1, 2), np.nan, "f4"),
    }
    broken = write_trace(tmp_path / "t.zarr", [request("ab")], sites, rule=cases.RULE)
    explorer = broken.explore(layer=0, expert=2)
    assert highlighted(explorer) == [("b", 1)]
    assert "50% of 2 tokens" in panel(explorer, "text").text
    assert "not finite" in panel(explorer, "text").having("data-position", "1")[0]["data-tip"]


def test_a_dense_model_gets_its_norms_and_channels(dense):
    explorer = dense.explore(layer=5, request=1)
    assert "token_routing" not in explorer._parts
    tips = [span["data-tip"] for span in panel(explorer, "text").having("data-position")]
    assert [tip.rpartition(" ")[2] for tip in tips] == ["6", "12", "18", "24"]
    explorer.show(channel=1, request=None)
    assert [text for text, _ in highlighted(explorer)] == [" x", " =", " 1", " 2"]
    np.testing.assert_allclose(heatmap(explorer)[:, 1:3], [[4 / 3, 2 / 3]] * 3, atol=1e-4)


@pytest.mark.parametrize("site", ["embed", "router_logits", "expert_ids", "expert_weights"])
def test_any_one_site_gives_an_explorer_and_a_report(tmp_path, site):
    lone = cases.by_hand(tmp_path / "t.zarr", [site])
    explorer = lone.explore()
    assert all(explorer._parts.values())
    assert len(panel(explorer, "text").having("data-position")) == 12
    assert " cat" in lone.report(tmp_path / "r.html", interactive=False).read_text()


@pytest.mark.parametrize("name", PANELS)
def test_each_panel_works_on_its_own_and_leaves_a_picture(full, name):
    shown = cases.encoded(full) if name == "token_features" else full
    alone = getattr(shown.widgets, name)(layer=5, expert=3)
    assert set(alone._parts) == {"controls", name}
    still = Markup(alone._repr_mimebundle_()[0]["text/html"])
    assert "cat" in still.text or still.having("src")
    assert not {"script", "button", "select"} & {element["tag"] for element in still.elements}


def test_views_of_one_trace_share_their_sample(trace):
    assert trace.explore()._state.coloring.base is trace.widgets.text()._state.coloring.base


def test_panels_can_be_linked_through_their_focus(trace):
    overview, text = trace.widgets.heatmap(), trace.widgets.text()
    traitlets.link((overview, "focus"), (text, "focus"))
    overview.show(layer=11, expert=3)
    assert highlighted(text) == [(" 2", 3)]


def test_awkward_text_reads_as_written(awkward):
    explorer = awkward.explore(by="domain")
    assert cases.AWKWARD_LABEL[:10] in panel(explorer, "heatmap").text
    explorer.show(request=0, token=(0, 11))
    assert words(explorer) == ["".join(cases.AWKWARD).replace("\n", "↵") + "猫"]
    assert "Experts of part of 猫" in panel(explorer, "token_routing").text
    assert cases.AWKWARD_LABEL in panel(explorer, "controls").text
    for markup in explorer._parts.values():
        assert not {"script", "img", "u"} & {element["tag"] for element in Markup(markup).elements}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 3}, "layers 2, 5, 11"),
        ({"expert": 4}, "experts 0 to 3"),
        ({"expert": 1.5}, "must be an integer"),
        ({"request": 9}, "requests 0, 1"),
        ({"token": (1, 4)}, "request 1 has positions 0 to 3"),
        ({"token": 3}, "a request and a position"),
        ({"by": "position"}, "has domain, generated"),
        ({"view": "x"}, "experts, resid_post"),
        ({"domain": "code"}, "filters={'domain': 'code'}"),
        ({"filters": {"domain": "law"}}, "not one of"),
        ({"filters": {"position": 1}}, r"trace\.select"),
        ({"filters": "code"}, "must be a dict"),
    ],
)
def test_a_wrong_option_says_what_is_true_and_changes_nothing(trace, options, message):
    explorer = trace.explore()
    before = explorer.focus, explorer._parts
    for call in (trace.explore, explorer.show):
        with pytest.raises(LensError, match=message):
            call(**options)
    assert (explorer.focus, explorer._parts) == before


def test_what_a_trace_lacks_is_refused_with_advice(tmp_path, dense):
    for call in (dense.widgets.token_routing, lambda: dense.explore(expert=0)):
        with pytest.raises(LensError, match="dense model has no experts"):
            call()
    with pytest.raises(LensError, match="Did you mean 'heatmap'"):
        dense.explore(panels=["heatmpa"])
    with pytest.raises(LensError, match="no rows"):
        write_trace(tmp_path / "t.zarr", [], random_sites(0)).explore()


def test_joined_stores_are_shown_as_one_trace(tmp_path, trace):
    joined = open_trace([trace.path, cases.by_hand(tmp_path / "more.zarr").path])
    assert "4 requests, 24 rows" in repr(joined)
    assert [text for text, _ in highlighted(joined.explore(layer=5, expert=3))] == [" cat"] * 6
    assert "request 3" in joined.report(tmp_path / "r.html", interactive=False).read_text()


def test_the_lowest_tokens_are_found_beside_an_infinity(tmp_path):
    stream = np.float32([np.inf, 4, 3, 2, 1, -np.inf])[:, None, None] * np.ones((1, 1, 2), "f")
    trace = write_trace(tmp_path / "a.zarr", [request("abcdef")], {"resid_post": stream})
    text = panel(trace.explore(color=stream[:, 0, 0]), "detail").text
    assert re.search(r"Highest among 6 tokens\W*b.*Lowest\W*e", text, re.DOTALL)
