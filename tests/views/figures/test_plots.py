import base64
import io
import pickle
from xml.etree import ElementTree

import numpy as np
import plotly.graph_objects as go
import plotly.io
import pytest
from PIL import Image

from lensvllm import LensError
from lensvllm.plan.routing import RoutingRule
from lensvllm.views.figures import canvas
from lensvllm.views.figures.accessor import Plots
from lensvllm.views.figures.static_svg import to_svg
from lensvllm.views.theme import THEMES, resolve_theme
from tests.support.traces import random_sites, random_trace, request, write_trace
from tests.views import cases
from tests.views.cases import Markup

FIGURES = [name for name in vars(Plots) if not name.startswith("_") and name != "image"]
"""That one has a file of its own."""
ROUTING = ["expert_utilization", "load", "coactivation", "transitions", "routing_map", "token_path"]
ROUTING += ["token_dependence"]
INNER = ["logit_lens", "attention", "head_scores"]


def draw(trace, name, **options):
    layout = trace._snapshot.layout
    if name in ("coactivation", "transitions"):
        options["layer"] = (layout.moe_layers or [0])[0]
    if name.endswith("projection"):
        options["direction"] = np.eye(layout.hidden)[0]
    return getattr(trace.plot, name)(**options)


def colour_at(heatmap, value):
    share = (value - heatmap.zmin) / (heatmap.zmax - heatmap.zmin)
    return next(colour for stop, colour in heatmap.colorscale if stop == pytest.approx(share))


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.parametrize("theme", THEMES)
def test_every_figure_is_plain_titled_themed_and_has_a_still(full, name, theme):
    figure = draw(full, name, theme=theme)
    assert type(figure) is go.Figure
    assert figure.layout.template.layout.paper_bgcolor == THEMES[theme].paper
    assert any(mark.hovertemplate for mark in figure.data)
    words = "".join(ElementTree.fromstring(to_svg(figure)).itertext())
    for titled in (figure.layout, figure.layout.xaxis, figure.layout.yaxis):
        assert titled.title.text
        assert titled.title.text in words
    assert pickle.loads(pickle.dumps(figure)).layout == figure.layout


def test_figures_follow_a_dark_plotly_template(trace, monkeypatch):
    monkeypatch.setattr(plotly.io.templates, "default", "plotly_dark")
    assert trace.plot.load().layout.template.layout.paper_bgcolor == THEMES["dark"].paper


def test_utilization_shows_shares_under_real_layer_numbers_and_is_blank_at_chance(trace):
    (heatmap,) = trace.plot.expert_utilization().data
    assert list(heatmap.y) == [2, 5, 11]
    np.testing.assert_allclose(
        heatmap.z * 12, [[12, 12, 0, 0], [12, 5, 4, 3], [0, 12, 11, 1]], 1e-6
    )
    assert colour_at(heatmap, 0.5) == THEMES["light"].diverging[3]


def test_weighted_utilization_is_blank_at_one_over_the_experts(trace):
    (heatmap,) = trace.plot.expert_utilization(weighted=True).data
    np.testing.assert_allclose(heatmap.z[0], [0.75, 0.25, 0, 0])
    assert colour_at(heatmap, 0.25) == THEMES["light"].diverging[3]


def test_facets_share_one_scale_and_carry_their_own_names(trace):
    figure = trace.plot.expert_utilization(by="domain")
    code, prose = figure.data
    assert [note.text for note in figure.layout.annotations] == ["code", "prose"]
    assert (code.z[1].tolist(), prose.z[1].tolist()) == ([1, 0, 1, 0], [1, 5 / 8, 0, 3 / 8])
    assert (code.zmax, code.colorscale) == (prose.zmax, prose.colorscale)


def test_a_combination_without_rows_gets_no_facet(trace):
    figure = trace.plot.expert_utilization(by=["domain", "generated"])
    assert [note.text for note in figure.layout.annotations] == [
        "code, prompt",
        "code, generated",
        "prose, prompt",
    ]


def test_a_difference_is_signed_and_blank_at_zero(trace):
    (pair,) = trace.plot.expert_utilization("domain", difference=("prose", "code")).data
    assert pair.z[1].tolist() == [0, 5 / 8, -1, 3 / 8]
    assert colour_at(pair, 0) == THEMES["light"].diverging[3]
    code, prose = trace.plot.expert_utilization("domain", difference=True).data
    np.testing.assert_array_equal([-code.z, prose.z], [pair.z, pair.z])


def test_repeated_tokens_keep_their_own_columns(trace):
    figure = trace.plot.routing_map()
    assert list(figure.data[0].x) == list(figure.layout.xaxis.tickvals) == list(range(8))
    assert " ".join(figure.layout.xaxis.ticktext) == "the cat saw the cat saw the cat"
    assert figure.data[0].z[1].tolist() == [1, 3, 1, 1, 3, 1, 1, 3]


def test_the_routing_map_follows_positions_through_a_selection(trace):
    figure = trace.select(position=[1, 2, 4, 7]).plot.routing_map(0, positions=slice(-6, None))
    assert figure.data[0].z[1].tolist() == [1, 3, 3]
    assert "at position 4<br>experts 3, 0<br>weights .75 .25" in figure.data[0].hovertext[1][1]


@pytest.mark.parametrize("color", ["entropy", "margin"])
def test_the_routing_map_can_show_the_routers_doubt(awkward, color):
    expected = getattr(awkward.select(request=1).experts, color)().T
    np.testing.assert_allclose(awkward.plot.routing_map(1, color=color).data[0].z, expected, 1e-6)


def test_a_long_request_is_cut_openly_and_a_huge_stretch_is_refused(tmp_path):
    long = random_trace(tmp_path / "t.zarr", ["a" * 1500])
    assert "48 of 1,500 tokens" in long.plot.routing_map().layout.title.subtitle.text
    with pytest.raises(LensError, match=r"keeps 1,500 tokens.*1 to 1,024"):
        long.plot.routing_map(positions=slice(None))


def test_a_token_path_holds_every_expert_of_that_token(trace):
    first, others = trace.plot.token_path(request=1, position=-1).data
    assert (list(first.x), list(first.y), list(others.x)) == ([0, 2, 3], [2, 5, 11], [1, 0, 1])
    np.testing.assert_allclose((first.marker.size / others.marker.size) ** 2, 3, 1e-6)


def test_pair_figures_have_the_conditioning_expert_on_the_rows(trace):
    together = trace.plot.coactivation(5).data[0].z
    assert (together[3, 0], together[0, 3]) == (1, 0.25)
    onward = trace.plot.transitions(5)
    assert onward.data[0].z[2].tolist() == [0, 1, 0.75, 0.25]
    assert "layer 11" in onward.layout.xaxis.title.text


def test_load_names_the_busiest_expert_or_rank(trace):
    (busiest,) = trace.plot.load().select_traces({"name": "busiest"})
    assert (list(busiest.y), list(busiest.customdata)) == ([2, 2, 2], [0, 0, 1])
    (busiest,) = trace.plot.load(ranks=2).select_traces({"name": "busiest"})
    np.testing.assert_allclose(busiest.y, [2, 17 / 12, 1])


def test_activation_figures_show_the_known_norms_and_angles(trace):
    (largest,) = trace.plot.norms().select_traces({"name": "largest"})
    assert (list(largest.x), list(largest.y)) == ([2, 5, 11], [24, 48, 96])
    np.testing.assert_allclose(10 ** trace.plot.token_norms(1).data[0].z[0], [3, 6, 9, 12], 1e-6)
    code, prose = trace.plot.projection([0, 1, 0, 0], by="domain", cosine=True).data
    assert (list(code.y), list(prose.y)) == ([1, 1, 1], [0, 0, 0])
    assert (trace.plot.token_projection([0, -2, 0, 0], 1, cosine=True).data[0].z == -1).all()
    np.testing.assert_allclose(trace.plot.layer_similarity().data[0].z, 1)
    assert list(trace.plot.outlier_channels(2).data[0].x) == [0, 1]


def test_pca_gives_each_group_its_own_tokens(trace):
    code, prose = trace.plot.pca(5, by="domain", normalize=True).data
    assert list(code.text) == ["␣x", "␣=", "␣1", "␣2"]
    assert prose.customdata[-1].tolist() == [0, 7]
    assert abs(code.x[0] - prose.x[0]) == pytest.approx(2**0.5)


def test_a_character_split_across_tokens_names_each_of_its_columns(awkward):
    assert awkward.plot.routing_map().layout.xaxis.ticktext[-5:] == ("你好", "😀", "猫", "猫", "猫")


def test_a_still_has_the_figures_cells_and_the_users_changes(trace):
    figure = trace.plot.expert_utilization().update_layout(title_text="Mine")
    still = Markup(to_svg(figure))
    png = base64.b64decode(still.having("href")[0]["href"].partition(",")[2])
    pixels = np.asarray(Image.open(io.BytesIO(png)))
    assert pixels.shape == (3, 4, 4)
    scale = THEMES["light"].diverging
    assert ["#" + bytes(pixels[row, 0, :3]).hex() for row in (0, 2)] == [scale[-1], scale[0]]
    assert "Mine" in still.text


@pytest.mark.parametrize("name", FIGURES)
def test_an_empty_trace_is_refused_with_advice(tmp_path, name):
    empty = write_trace(tmp_path / "t.zarr", [], random_sites(0, rule=cases.RULE), rule=cases.RULE)
    with pytest.raises(LensError, match=r"no rows\. Call llm\.generate"):
        draw(empty, name)


@pytest.mark.parametrize("name", ROUTING)
def test_a_dense_model_is_refused_routing_figures_with_advice(dense, name):
    with pytest.raises(LensError, match="dense model has no experts"):
        draw(dense, name)


def test_a_site_that_was_not_recorded_is_named_with_the_fix(tmp_path):
    ids_only = cases.by_hand(tmp_path / "t.zarr", ["expert_ids"])
    for name in set(FIGURES) - {*ROUTING, *INNER}:
        with pytest.raises(LensError, match=r"needs resid_post.*Capture again with sites="):
            draw(ids_only, name)
    for name in ROUTING:
        assert to_svg(draw(ids_only, name))


@pytest.mark.parametrize(
    "rule", [RoutingRule(4, 1), RoutingRule(2, 2), RoutingRule(256, 8)], ids=str
)
def test_one_token_and_one_layer_can_be_drawn_under_any_rule(tmp_path, rule):
    tiny = random_trace(tmp_path / "t.zarr", ["a"], rule, layers=1)
    for name in set(FIGURES) - {"pca", "transitions", "token_dependence", *INNER}:
        assert "nan" not in Markup(to_svg(draw(tiny, name))).text


@pytest.mark.filterwarnings("error")
def test_infinite_and_missing_activations_leave_the_rest_visible(tmp_path):
    sites = random_sites(6)
    sites["resid_post"][1, 1, 0], sites["resid_post"][2, 2] = np.inf, np.nan
    broken = write_trace(tmp_path / "t.zarr", [request("abcdef")], sites)
    (median,) = broken.plot.norms().select_traces({"name": "median"})
    assert np.isfinite(median.y).all()
    assert "2 values are not finite" in broken.plot.norms().layout.title.subtitle.text
    assert np.isnan(broken.plot.token_norms().data[0].z).sum() == 2
    assert "not finite" in Markup(broken.explore(layer=2, token=(0, 2))._static_html()).text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plot: plot.expert_utilization("domian"), "Did you mean 'domain'"),
        (lambda plot: plot.expert_utilization(["position", "token_id"]), "64 groups.*at most 12"),
        (lambda plot: plot.expert_utilization(difference=True), "by='domain'"),
        (lambda plot: plot.expert_utilization("domain", difference=("code", "x")), "code, prose"),
        (lambda plot: plot.load(theme="blue"), "'light' or 'dark'"),
        (lambda plot: plot.coactivation(3), "layers 2, 5, 11"),
        (lambda plot: plot.coactivation("5"), "must be an integer"),
        (lambda plot: plot.routing_map(7), "requests 0, 1"),
        (lambda plot: plot.routing_map(positions="3"), "must be a slice"),
        (lambda plot: plot.routing_map(positions=slice(20, 30)), "positions 0 to 7"),
        (lambda plot: plot.routing_map(color="entropy"), "needs router_logits"),
        (lambda plot: plot.token_path(1, 4), "request 1 has positions 0 to 3"),
        (lambda plot: plot.norms(site="expert_ids"), "site='resid_post'"),
        (lambda plot: plot.outlier_channels(1000), "more than the 64"),
    ],
)
def test_a_wrong_argument_says_what_is_true(trace, call, message):
    with pytest.raises(LensError, match=message):
        call(trace.plot)


def test_a_colour_bar_says_when_values_lie_past_its_ends():
    values = np.append(np.linspace(-1, 1, 999), 50)
    scale = canvas.around_zero(values, resolve_theme("light"), "", 100)
    assert scale["colorbar"]["ticktext"][-1] == f"≥ {scale['zmax']:.3g}"
    assert scale["zmax"] < 1.01
    assert (
        "ticktext"
        not in canvas.around_zero(np.ones(9), resolve_theme("light"), "", 100)["colorbar"]
    )
