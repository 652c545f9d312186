"""Searching, going back, and taking a finding out of the explorer."""

import json
import re

import numpy as np
import pytest
import xarray as xr

from lensvllm import LensError, Trace
from lensvllm.views.explorer import colorings
from tests.support.traces import random_sites, random_trace, request, write_trace
from tests.views import cases
from tests.views.explorer.test_explorer import heatmap, highlighted, panel


def act(explorer, *actions):
    """As the browser would. Gives the error, if there is one."""
    answers = []
    explorer.send = answers.append
    explorer._on_click(explorer, {"actions": actions}, [])
    return answers[0].get("error")


def outlined(explorer):
    owner = None
    for element in panel(explorer, "text").elements:
        owner = element.get("data-request", owner)
        if "lens-chosen" in element.get("class", ""):
            return int(owner), int(element["data-position"])
    return None


def colours(explorer):
    """For each token: orange is 1, and blue is -1."""
    styles = [span.get("style", "") for span in panel(explorer, "text").having("data-position")]
    return [np.sign(int(re.findall(r"\d+", style)[0]) - 128) if style else 0 for style in styles]


def test_the_focus_is_what_the_screen_shows(trace):
    explorer = trace.explore(layer=5, expert=3, page=9)
    assert (explorer.focus.expert, explorer.focus.page) == (3, 0)
    assert explorer.focus.token == outlined(explorer) == (0, 1)
    explorer.show(view="resid_post", layer=11)
    assert explorer.focus.expert is None
    explorer.show(view="experts")
    assert (explorer.focus.layer, explorer.focus.expert) == (5, 3)


@pytest.mark.parametrize("sampled", [400, 1 << 15])
def test_the_text_goes_to_any_token(tmp_path, monkeypatch, sampled):
    monkeypatch.setattr(colorings, "_SAMPLE_ROWS", sampled)
    many = random_trace(tmp_path / "t.zarr", ["abcd" * 100] * 10).label(odd=[False, True] * 5)
    explorer = many.explore()
    for number in range(10):
        explorer.show(token=(number, 333))
        assert outlined(explorer) == (number, 333)
        assert explorer.focus.request is None
    explorer.show(filters={"odd": True}, request=1)
    explorer.show(token=(2, 399))
    assert (outlined(explorer), explorer.focus.filters) == ((2, 399), {})


def test_every_panel_follows_the_filters_or_says_that_it_does_not(trace):
    explorer = trace.explore(by="domain", filters={"domain": "code"})
    wanted = trace.select(domain="code").experts.utilization()
    np.testing.assert_allclose(heatmap(explorer), wanted, atol=1e-4)
    assert "The bars of domain ignore its filter" in panel(explorer, "detail").text
    # Norms grow with the position, and the median of the code's later three is the middle one.
    explorer.show(view="resid_post", layer=5)
    assert colours(explorer) == [-1, -1, 0, 1]


def test_the_selection_is_the_rows_that_pass_the_filters(trace):
    explorer = trace.explore(filters={"generated": False}, request=1)
    assert isinstance(explorer.selection, Trace)
    xr.testing.assert_identical(
        explorer.selection.dataset, trace.select(generated=False, request=1).dataset
    )
    assert len(trace.widgets.text().selection) == 2
    explorer.show(filters={"domain": "prose"})
    with pytest.raises(LensError, match="No token passes"):
        _ = explorer.selection


def test_matches_are_gone_through_in_a_circle_and_within_the_filters(trace):
    explorer, seen = trace.explore(search=re.compile("cat|[12]"), request=1), []
    for steps in (1, 1, 1, 1, 1, -1, 2):
        seen.append(outlined(explorer))
        act(explorer, {"matches": steps})
    assert seen == [(1, 2), (1, 3), (0, 1), (0, 4), (0, 7), (1, 2), (0, 7)]
    assert "5 / 5" in panel(explorer, "controls").text
    act(explorer, {"filter": ["domain", "code"]}, {"matches": 1})
    assert (outlined(explorer)[0], explorer.focus.filters) == (1, {"domain": "code"})
    act(explorer, {"typed": ["search", "dog"]})
    assert "0 found" in panel(explorer, "controls").text
    assert trace.explore(search="cat", request=1).focus.request == 1


def test_back_returns_step_by_step_and_a_bad_action_loses_no_other(trace):
    explorer = trace.explore()
    first = explorer.focus, explorer._parts
    error = act(explorer, {"typed": ["layer", "11"]}, {"typed": ["column", "x"]}, {"requests": 2})
    assert "Type a whole number" in error
    assert (explorer.focus.layer, explorer.focus.request) == (11, 1)
    act(explorer, {"back": True})
    assert (explorer.focus.layer, explorer.focus.request) == (11, None)
    act(explorer, {"back": True}, {"back": True})
    assert (explorer.focus, explorer._parts) == first


def test_the_copied_code_opens_the_same_view(trace, awkward):
    for one, options in [
        (trace, {"view": "resid_post", "layer": 2, "request": 1}),
        (trace, {"by": "domain", "search": re.compile(r"\s1", re.I)}),
        (awkward, {"filters": {"domain": cases.AWKWARD_LABEL}, "search": '\n&amp;"'}),
    ]:
        explorer = one.explore(**options)
        code = panel(explorer, "controls").having("data-copy")[0]["data-copy"]
        assert eval(code, {"trace": one, "re": re})._parts == explorer._parts


def test_the_experts_that_mark_each_label_are_ranked(trace):
    chips = panel(trace.explore(by="domain"), "heatmap").having("data-set")
    assert [chip["text"] for chip in chips] == [
        *("5.2 +100", "11.3 +25"),
        *("5.1 +62", "5.3 +38", "11.2 +25"),
    ]
    assert json.loads(chips[1]["data-set"]) == {"view": "experts", "layer": 11, "column": 3}


def test_any_channel_can_be_chosen_by_its_number(tmp_path):
    stream = np.ones((4, 1, 64), np.float32)
    stream[:, 0, 50] = [0, 0.25, -0.5, 0]
    one = write_trace(tmp_path / "t.zarr", [request("abcd")], {"resid_post": stream})
    explorer = one.explore(channel=50)
    tips = [span["data-tip"] for span in panel(explorer, "text").having("data-position")]
    wanted = stream[:, 0, 50] / np.sqrt((stream**2).mean((1, 2)))
    np.testing.assert_allclose([float(tip.split()[-2]) for tip in tips], wanted, atol=1e-3)
    assert "channels 0 to 63" in act(explorer, {"typed": ["column", "64"]})


def test_snippets_are_the_strongest_and_the_histogram_counts_every_token(dense):
    shown = panel(dense.explore(layer=2), "detail")
    (snippets,) = shown.having("class", "lens-snippets")
    assert snippets["text"].startswith("the cat saw the cat saw the cat24the cat saw the cat saw")
    bars = [e["data-tip"] for e in shown.having("data-tip") if e["tag"] == "rect"]
    assert bars[0].endswith(": 2 tokens")
    assert sum(int(tip.split()[-2]) for tip in bars) == 12


def test_a_token_shows_the_scores_of_the_experts_that_it_did_not_choose(tmp_path):
    sites = random_sites(1, rule=cases.RULE)
    sites["router_logits"][:], sites["expert_ids"][:] = np.log([0.05, 0.5, 0.15, 0.3]), [1, 3]
    one = write_trace(tmp_path / "t.zarr", [request("a")], sites, rule=cases.RULE)
    assert "chosen scores 0.3) 2 0.15 0 0.05" in panel(one.explore(), "token_routing").text


def test_a_label_with_more_values_than_bars_says_so(tmp_path):
    sites, requests = random_sites(12, rule=cases.RULE), [request("a")] * 12
    one = write_trace(tmp_path / "t.zarr", requests, sites, rule=cases.RULE)
    shown = panel(one.label(kind=list(range(12))).explore(), "detail")
    assert "The 8 highest of the 12 values of kind" in shown.text


def test_the_text_is_coloured_by_any_numbers(trace):
    signs = xr.DataArray([1, -1], {"layer": [11, 2]})
    scores = ((trace.dataset.position - 1) * signs).rename("score")
    explorer = trace.explore(color=scores.chunk(), request=1, layer=11)
    assert colours(explorer) == [-1, 0, 1, 1]
    assert "Layer 11, score in the text" in panel(explorer, "text").text
    assert "below zero" in panel(explorer, "text").text
    explorer.show(layer=2)
    assert colours(explorer) == [1, 0, -1, -1]
    explorer.show(layer=5, expert=2)
    assert len(highlighted(explorer)) == 4
    assert "color" not in trace.explore()._state.colorings
    assert colours(trace.explore(color=np.arange(12), request=1)) == [-1, -1, 0, 1]
    for given, said in [
        (scores[::-1], "other rows"),
        (scores[:4], "each of the 12 rows"),
        (trace.dataset.resid_post.expand_dims("more"), "Narrow it"),
        ("domain", "array of numbers"),
    ]:
        with pytest.raises(LensError, match=said):
            trace.explore(color=given)
