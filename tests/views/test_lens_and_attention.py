"""The figures and panels of the logit lens and of attention, on ``cases.inner``."""

import json

import numpy as np
import pytest

from lensvllm import LensError
from lensvllm.views.figures.static_svg import to_svg
from tests.support.traces import request, write_trace
from tests.views import cases
from tests.views.cases import Markup


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    """A prompt of 500 letters and 20 more, and a prompt of 130."""
    requests = [request("abcde" * 100, "vwxyz" * 4), request("ab" * 65, prompt_index=1)]
    path, sites = tmp_path_factory.mktemp("long") / "t", cases.inner(requests)
    return write_trace(path, requests, sites, layers=cases.LAYERS, attributes=cases.SCALED)


def panel(explorer, name):
    return Markup(explorer._parts[name])


def test_the_lens_is_indexed_by_position_with_its_tokens_as_text(full):
    lens = full.select(position=slice(1, None)).logit_lens(1)
    assert lens.lens_token_text.sel(position=1, layer=11).values.tolist() == [" 1", " ="]
    assert lens.next_token_text.values.tolist() == [" 1", " 2", " 2"]
    assert lens.lens_rank.sel(position=2).values.tolist() == [1, 1, 0]


def test_the_lens_figure_keeps_repeated_tokens_apart_under_real_layers(full):
    figure = full.plot.logit_lens()
    (heatmap,) = figure.data
    assert " ".join(figure.layout.xaxis.ticktext) == "the cat saw the cat saw the cat"
    assert (list(heatmap.x), list(heatmap.y)) == (list(range(8)), [2, 5, 11])
    assert " ".join(heatmap.text[2]) == "cat saw the cat saw the cat the"
    np.testing.assert_allclose(heatmap.z[:, 0], [0.5, 0.5, 0.9])
    assert "next came ␣saw, 25&#37;, in place 2" in heatmap.hovertext[0][1]
    assert "next came" not in heatmap.hovertext[0][7]


@pytest.mark.parametrize(
    ("color", "values"),
    [("next", [0.25, 0.25, 0.9]), ("rank", np.log10([2, 2, 1])), ("entropy", [2, 1.5, 0.5])],
)
def test_the_lens_can_be_coloured_by_the_real_next_token_or_by_entropy(full, color, values):
    figure = full.plot.logit_lens(color=color)
    np.testing.assert_allclose(figure.data[0].z[:, 3], values, 1e-6)
    assert np.isnan(figure.data[0].z[:, 7]).all() == (color != "entropy")
    assert "nan" not in Markup(to_svg(figure)).text


def test_the_lens_of_a_long_request_shows_where_its_prompt_ends(long):
    figure = long.plot.logit_lens()
    assert "".join(figure.layout.xaxis.ticktext) == "bcdeabcdevwx"
    assert "12 of 519 tokens" in figure.layout.title.subtitle.text


def test_the_attention_figure_has_a_map_for_each_head_and_leaves_the_future_blank(full):
    figure = full.plot.attention(0, 5)
    alike, previous = (heatmap.z for heatmap in figure.data)
    assert [note.text for note in figure.layout.annotations] == ["Head 0", "Head 1"]
    np.testing.assert_allclose(alike[3], [0.25] * 4 + [np.nan] * 4)
    assert np.nanargmax(previous, 1).tolist() == [0, 0, 1, 2, 3, 4, 5, 6]


def test_one_heads_map_names_its_queries_and_all_their_keys(full):
    figure = full.select(token_text=" cat").plot.attention(0, 11, head=1)
    assert " ".join(figure.layout.xaxis.ticktext) == "the cat saw the cat saw the cat"
    assert figure.layout.yaxis.ticktext == ("cat",) * 3
    assert figure.layout.template.layout.yaxis.labelalias["1"] == "“␣cat” at position 4"
    np.testing.assert_allclose(figure.data[0].z[:, 0], 1)


def test_the_lens_panel_marks_what_came_next_and_a_cell_leads_to_its_token(full):
    explorer = full.widgets.logit_lens(token=(1, 0))
    cells = [e for e in panel(explorer, "logit_lens").elements if e["tag"] == "td"]
    assert "".join(cell["text"] for cell in cells) == "x=12" * 2 + "=122"
    bold = [e["text"] for e in panel(explorer, "logit_lens").elements if e["tag"] == "b"]
    assert bold == ["Logit lens", "2", "2", *"=122"]
    explorer.show(**json.loads(cells[9]["data-set"]))
    assert (explorer.focus.layer, explorer.focus.token) == (11, (1, 1))


def test_a_layer_that_the_heatmap_lacks_moves_it_to_a_site_that_has_it(tmp_path):
    requests = [request("abc")]
    sites = cases.inner(requests) | {"expert_ids": np.tile([0, 1], (3, 1, 1))}
    options = {"layers": cases.LAYERS, "moe_layers": [5], "attributes": cases.SCALED}
    explorer = write_trace(tmp_path / "t", requests, sites, rule=cases.RULE, **options).explore()
    explorer.show(layer=11, token=(0, 2), head=1)
    assert "Layer 11, after" in panel(explorer, "logit_lens").text
    assert "looks at a 100% at 0" in panel(explorer, "attention").text


def test_the_attention_panel_accounts_for_keys_outside_its_window_and_stays_small(long):
    early, late = (long.widgets.attention(layer=2, head=0, token=(0, at)) for at in (99, 499))
    tips = [e["data-tip"] for e in panel(late, "attention").having("data-tip")]
    assert "Head 0: 93% to (463 more)" in tips
    assert "e · position 499 · 0.2%" in tips
    assert len(late._static_html()) < 1.1 * len(early._static_html()) < 40_000


def test_a_refusal_shows_in_the_panel_and_the_report_and_spares_the_rest(tmp_path):
    rules = {str(layer): {"scale": 1, "problem": "it adds ALiBi"} for layer in cases.LAYERS}
    trace = cases.by_hand(tmp_path / "t", cases.INNER, {"attention": rules})
    assert "it adds ALiBi" in panel(trace.explore(), "attention").text
    page = trace.report(tmp_path / "r.html", interactive=False).read_text()
    assert "it adds ALiBi" in page
    assert "Logit lens: the next token" in page
    assert "plot.attention" not in repr(trace)


def test_markup_stays_text_in_both_panels(awkward_inside):
    for position in (1, 8, 12):
        explorer = awkward_inside.explore(token=(0, position))
        for name in ("logit_lens", "attention"):
            shown = panel(explorer, name)
            assert not {"script", "img"} & {e["tag"] for e in shown.elements}
            assert {1: "</script>", 8: '"', 12: "猫"}[position] in shown.text


def test_the_repr_suggests_both_only_where_they_are_recorded(full, trace):
    for call in ("trace.plot.logit_lens()", "trace.plot.attention(layer=5)"):
        assert call in repr(full)
        assert call not in repr(trace)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.plot.logit_lens(positions=slice(None)), "519 tokens.*1 to 128"),
        (lambda t: t.plot.logit_lens(color="probs"), "Did you mean 'prob'"),
        (lambda t: t.plot.attention(positions=slice(None)), "2 x 519 x 519.*262,144"),
        (lambda t: t.plot.attention(0, 3), "layers 2, 5, 11"),
        (lambda t: t.explore(head=2), "has heads 0, 1"),
    ],
)
def test_a_wrong_argument_says_what_is_true(long, call, message):
    with pytest.raises(LensError, match=message):
        call(long)


@pytest.mark.parametrize(("name", "sites"), [("logit_lens", "'lens'"), ("attention", "'q', 'k'")])
def test_a_trace_without_the_sites_is_told_what_to_capture(dense, name, sites):
    for views in (dense.plot, dense.widgets):
        with pytest.raises(LensError, match=rf"sites=\['resid_post', {sites}\]"):
            getattr(views, name)()
