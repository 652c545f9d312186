"""An SAE's features in the explorer, and two traces side by side."""

import json

import numpy as np
import pytest

from lensvllm import SAE, LensError, open_trace
from lensvllm.views.explorer import colorings
from tests.support.traces import random_trace
from tests.views import cases
from tests.views.cases import Markup
from tests.views.explorer.test_explorer import highlighted, panel
from tests.views.explorer.test_moves import act


@pytest.fixture(scope="module")
def encoded(trace):
    return cases.encoded(trace)


def chips(explorer, name):
    return [one["text"] for one in panel(explorer, name).having("data-set")]


def halves(explorer, name="text"):
    """The texts of each pair's left and right side."""
    elements = panel(explorer, name).elements
    rights = [one["text"] for one in elements if "data-beside" in one]
    pairs = [one["text"] for one in elements if one.get("class") == "lens-pair"]
    return [(both.removesuffix(right), right) for both, right in zip(pairs, rights, strict=True)]


def test_a_feature_colours_its_own_tokens_and_a_token_lists_its_features(encoded):
    explorer = encoded.explore(feature=1, by="domain")
    assert explorer.focus.feature == 1
    assert highlighted(explorer) == [(" x", 0), (" =", 1), (" 1", 2), (" 2", 3)]
    assert chips(explorer, "heatmap") == ["1 ␣2 +100", "0 ␣cat +100"]
    assert "33% of the tokens" in panel(explorer, "detail").text
    assert chips(explorer, "token_features") == ["1 ␣2 24"]
    assert (
        act(explorer, json.loads(panel(explorer, "heatmap").having("data-set")[1]["data-set"]))
        is None
    )
    assert len(highlighted(explorer)) == 8
    assert "features 0 to 3" in act(explorer, {"typed": ["column", "4"]})
    copied = panel(explorer, "controls").having("data-copy")[0]["data-copy"]
    assert eval(copied, {"trace": encoded}).focus == explorer.focus
    assert chips(encoded.explore(filters={"domain": "code"}), "heatmap") == ["1 ␣2 100%"]


def test_a_features_strongest_tokens_are_found_outside_the_sample(encoded, monkeypatch):
    monkeypatch.setattr(colorings, "_SAMPLE_ROWS", 4)
    unshared = open_trace(encoded.path)
    for feature, strongest in ((0, (0, 7)), (1, (1, 3))):
        explorer = unshared.explore(feature=feature)
        assert len(explorer._state.coloring.base.rows) < 12
        assert explorer.focus.token == strongest
        snippets = [
            one for one in panel(explorer, "detail").having("data-set") if one["tag"] == "div"
        ]
        assert {"token": list(strongest)} in [json.loads(one["data-set"]) for one in snippets]


def test_a_report_shows_the_features_beside_the_experts(encoded, tmp_path):
    page = encoded.report(tmp_path / "a.html", interactive=False).read_text()
    assert "Features of res" in page
    assert "Expert utilization" in page


def test_each_of_several_saes_is_reached_and_reported(trace, tmp_path):
    weights = {"W_enc": np.eye(4), "W_dec": np.eye(4), "b_enc": np.zeros(4), "b_dec": np.zeros(4)}
    layers = dict(zip("ab", trace.dataset.layer.values.tolist(), strict=False))
    both = trace.encode({name: SAE(weights, layer=layer) for name, layer in layers.items()})
    assert both.explore(feature=1, layer=layers["b"]).focus.view == "b features"
    page = both.report(tmp_path / "a.html", interactive=False).read_text()
    assert "Features of a" in page
    assert "Features of b" in page
    other = trace.encode({"a": SAE(weights, layer=layers["a"], k=1)}, sites=[])
    with pytest.raises(LensError, match="no view in common"):
        both.explore(beside=other)


def test_two_traces_are_paired_by_prompt_and_coloured_on_one_scale(trace, tmp_path):
    other = cases.by_hand(tmp_path / "b.zarr", reverse=True, factor=3)
    explorer = trace.explore(beside=other, view="resid_post", layer=5, request=1)
    ((left, right),) = halves(explorer)
    assert (left.split()[:2], right.split()[:2]) == (["request", "1"], ["request", "0"])
    spans = panel(explorer, "text").having("data-position")
    assert [span["data-tip"].split()[-1] for span in spans] == [
        "6",
        "12",
        "18",
        "24",
        "18",
        "36",
        "54",
        "72",
    ]
    assert spans[2].get("style") == spans[4].get("style") != spans[0]["style"]
    assert act(explorer, {"beside": {"token": [0, 2]}}) is None
    assert explorer.focus.token == (1, 2)
    ((left, right),) = halves(explorer, "token_routing")
    assert "request 1, position 2" in left
    assert "request 0, position 2" in right


def test_treated_and_control_of_one_trace_and_what_one_side_lacks(trace, dense):
    explorer = trace.select(request=1).explore(beside=trace.select(request=0), layer=5, expert=3)
    assert highlighted(explorer) == [(" cat", 1), (" cat", 4), (" cat", 7)]
    explorer.show(filters={"generated": True})
    assert "not filtered by generated" in Markup(explorer._parts["controls"]).text
    explorer = trace.explore(beside=dense.select(request=0))
    assert explorer.focus.view == "resid_post"
    assert "No request has this prompt." in [right for _, right in halves(explorer)]
    with pytest.raises(LensError, match="no view in common"):
        trace.explore(beside=dense.select(layer=5))


def test_a_label_has_one_colour_on_both_sides(tmp_path):
    trace = random_trace(tmp_path / "a.zarr", ["one", "two", "six"]).label(kind=["a", "b", "c"])
    left = trace.explore(beside=trace.select(kind=["b", "c"]), by="kind")._state
    own, beside = (
        [group[:2] for group in side.shares_by_value(side.coloring)]
        for side in (left, left.follower)
    )
    assert (len(own), beside) == (3, own[1:])
