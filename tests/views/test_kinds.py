"""Every view and measure on every kind of site that a real capture makes."""

import numpy as np
import pytest

import lensvllm
from lensvllm import LensError, capture
from lensvllm.plan.routing import MASKED
from lensvllm.views.figures.static_svg import to_svg
from tests.support.fleet import LLAMA, MIXTRAL_HERE
from tests.support.truth import generate
from tests.views.cases import Markup
from tests.views.figures.test_plots import FIGURES, draw

DIRECTIONS = dict(zip(["<b>", "sad"], np.random.default_rng(0).normal(size=(2, 128)), strict=True))
MODULE = "model.layers.1.self_attn.qkv_proj"


def record(llm, **options):
    with capture(llm, progress=False, **options) as trace:
        generate(llm, max_tokens=3)
    return trace.label(domain=["prose", "prose", "code"])


def drawn(trace):
    """The figures that this trace gives. The others must be refused, and not fail."""
    names = set()
    for name in FIGURES:
        try:
            assert to_svg(draw(trace, name))
            names.add(name)
        except LensError:
            pass
    return names


def heatmap_means(explorer):
    return Markup(explorer._parts["heatmap"]).having("data-grid")[0]["data-grid"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_trace_of_any_one_kind_of_site_can_be_read_explored_and_reported(llm, tmp_path):
    for options, figures, cell in [
        ({"sites": "lens"}, {"logit_lens"}, "Layer 3, next token's logprob"),
        ({"sites": "logprobs"}, set(), "logprobs, next token's logprob"),
        ({"sites": "logits", "logit_tokens": [40, 41]}, set(), "logits, "),
        ({"sites": ["q", "k"]}, {"attention", "head_scores"}, "Layer 2, head 0"),
        ({"sites": "router_logits"}, set(), "Layer 2, expert 0"),
        ({"sites": MODULE}, set(), f"{MODULE}, norm"),
        ({"project": DIRECTIONS}, set(), "Layer 2, <b>"),
    ]:
        trace = record(llm, **options)
        assert drawn(trace) == figures
        assert cell in Markup(trace.explore()._parts["text"]).text
        report = trace.report(tmp_path / "r.html", interactive=False).read_text()
        for site, values in trace.dataset.items():
            assert site in repr(trace)
            assert site in report
            layer = {"layer": [0, 1, 2, 3]} if {"layer", "moe_layer"} & set(values.dims) else {}
            (batch,) = trace.batches(site, **layer)
            order = np.lexsort((batch["position"], batch["request"]))
            np.testing.assert_array_equal(batch[site][order], values)
            np.testing.assert_array_equal(trace.pool(site, "last")[1], trace[1][site][-1])


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_explorer_shows_projections_and_heads_in_their_own_units(llm):
    trace = record(llm, project=DIRECTIONS)
    sad = trace.dataset.resid_post_projection.sel(layer=1, direction="sad")
    explorer = trace.explore(layer=1, column=1, request=1)
    assert f'"{float(sad[sad.position > 0].mean()):.3g}"' in heatmap_means(trace.explore())
    tip = Markup(explorer._parts["text"]).having("data-position", "1")[0]["data-tip"]
    assert tip.endswith(f" {float(sad[sad.request == 1][1]):.3g}")
    with pytest.raises(LensError, match=r"holds only resid_post_projection\. Read that in trace"):
        trace.plot.norms()
    with pytest.raises(LensError, match="holds no vectors"):
        trace.activations.pca(1, site="resid_post_projection")
    with pytest.raises(LensError, match="cannot narrow a trace by direction"):
        trace.select(direction="sad")

    trace = record(llm, sites="v")
    norms = np.linalg.norm(trace.dataset.v, axis=-1)
    assert f'"{norms[trace.dataset.position > 0, 2, 1].mean():.3g}"' in heatmap_means(
        trace.explore()
    )
    np.testing.assert_allclose(trace.activations.norms("v"), norms, 1e-6)
    by_request = trace.activations.norms("v", by="request")
    assert by_request.dims == ("request", "layer", "kv_head")
    peaks = trace.activations.outlier_channels("v").peak
    np.testing.assert_array_equal(peaks, abs(trace.dataset.v).max("token"))
    with pytest.raises(LensError, match="v has one for each head"):
        trace.plot.norms(site="v")


@pytest.mark.engine(LLAMA)
def test_neurons_and_modules_are_measured_like_the_stream(llm):
    trace = record(llm, sites=["mlp_hidden", MODULE])
    for site, layer in (("mlp_hidden", 1), (MODULE, None)):
        rows = trace.dataset[site] if layer is None else trace.dataset[site].sel(layer=layer)
        found = trace.activations.project(np.eye(rows.shape[1])[5], layer, site=site)
        np.testing.assert_array_equal(found, rows[:, 5])
        assert trace.activations.pca(layer, site=site).direction.dims[1] == rows.dims[1]
        assert site in to_svg(trace.plot.pca(layer, site=site))
    for name in ("norms", "token_norms", "layer_similarity", "outlier_channels"):
        assert "mlp_hidden" in to_svg(draw(trace, name, site="mlp_hidden"))


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_requests_mean_never_passes_for_its_last_token(llm, tmp_path):
    trace, site = record(llm, pool="mean"), "resid_post_mean"
    assert 'one a request, the mean over tokens="all"' in repr(trace)
    assert "trace.plot.pca(by='domain', site='resid_post_mean')" in repr(trace)
    assert drawn(trace) == set()
    code, _ = (figure := trace.plot.pca(by="domain", site=site)).data
    assert "3 request means" in figure.layout.title.subtitle.text
    assert code.text[0].startswith("def add")
    assert "position" not in code.hovertemplate
    assert (
        "From 3 request means" in trace.report(tmp_path / "r.html", interactive=False).read_text()
    )
    assert trace.select(domain="prose").pool().request.values.tolist() == [0, 1]
    for call in (
        trace.explore,
        lambda: trace.select(special=False),
        lambda: trace.activations.norms(site, by="position"),
        lambda: trace.pool(how="last"),
        lambda: trace.plot.token_norms(site=site),
        lambda: trace.label_tokens(late=True),
        lambda: trace.label_spans("word", [(0, 0, 3)]),
    ):
        with pytest.raises(LensError, match="a row is the mean of a whole request"):
            call()


@pytest.mark.engine(MIXTRAL_HERE)
def test_interventions_are_told_in_words_and_masked_experts_are_not_runners_up(llm):
    plain = record(llm, sites="router")
    rule = plain.rules[1]
    masked = list(range(rule.top_k, rule.experts))
    trace = record(
        llm,
        interventions=[
            lensvllm.MaskExperts({1: masked}, requests=0),
            lensvllm.Steer([2, 3], DIRECTIONS["sad"], 0.5, positions="generated", requests=[0, 2]),
            lensvllm.Ablate(2, head=[0, 1], positions=-1, requests=2),
            lensvllm.BiasRouter({3: [1]}, 2.0, requests=2),
        ],
    )
    for said in (
        f"masked experts {masked[0]} to {masked[-1]} in layer 1; 1 of 3 requests",
        "added 0.5 times a vector to resid_post in layers 2, 3, at positions=generated; 2 of 3",
        "zeroed heads 0, 1 of z in layer 2, at position -1",
        "moved the logit of expert 1 by 2 in layer 3",
        f"router logit is {MASKED:g}",
    ):
        assert said in repr(trace)
        assert said in Markup(trace._repr_html_()).text
    titles = (trace.plot.routing_map(n, color="margin").layout.title.subtitle.text for n in (0, 1))
    assert ["with interventions" in title for title in titles] == [True, False]
    facets = trace.plot.expert_utilization("interventions").layout.annotations
    assert [facet.text for facet in facets] == ["unchanged", "under 0,1", "under 1,2,3"]
    assert trace.explore(filters={"interventions": ""})._state.size == trace.requests.rows[1]

    experts = trace.select(request=0, moe_layer=1).experts
    assert np.isposinf(experts.margin()).all()
    assert np.isneginf(experts.scores().sel(expert=masked)).all()
    assert (experts.entropy() <= np.log(rule.top_k) + 1e-9).all()
    assert (trace.experts.agreement() == 1).all()
