"""Probes on traces whose answer is planted, and fitted models in ``project=``."""

import numpy as np
import pytest
import torch
import xarray as xr
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from sklearn.svm import SVC

from lensvllm import LensError, Steer, capture, compare, intervene, open_trace, replay
from lensvllm.views.figures.static_svg import to_svg
from tests.server.fleet import complete, on_one
from tests.support.by_hand import by_hand
from tests.support.fleet import LLAMA, MIXTRAL, PP, TP
from tests.support.servers import KEY
from tests.support.traces import request, write_trace
from tests.support.truth import generate, token_prompt

COUNT, LENGTH = 60, 5


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """Layer 0 has only each prompt's own signature. Layer 1 has its kind, in channels 0 to 2."""
    random, kinds = np.random.default_rng(0), np.arange(COUNT) % 3
    stream = random.normal(size=(COUNT, LENGTH, 2, 64))
    stream[:, :, 0] += 10 * random.normal(size=(COUNT, 1, 64))
    stream[np.arange(COUNT), :, 1, kinds] += 12
    stream[:, :, 1] = stream[:, :, 1] * 100 + 500
    # Each prompt is there twice.
    requests = [request(f"p{n % COUNT:04}", prompt_index=n) for n in range(2 * COUNT)]
    sites = {"resid_post": np.tile(stream.reshape(-1, 2, 64), (2, 1, 1)).astype(np.float32)}
    trace = write_trace(tmp_path_factory.mktemp("probes") / "t", requests, sites, layers=(3, 7))
    kinds = np.tile(kinds, 2)
    trace.label(kind=np.array(["a", "b", "c"])[kinds], first=kinds == 0)
    return trace.label_tokens(size=sites["resid_post"][:, 1, 9] * 2.0 + 3)


def test_a_probe_finds_what_is_there_and_cannot_learn_prompts_by_heart(trace):
    probes = trace.probe("first")
    assert probes.accuracy.sel(layer=7) == 1
    assert max(probes.accuracy.sel(layer=3), probes.control.max()) < 0.8
    assert probes.accuracy.chance == pytest.approx(2 / 3)
    assert {n % COUNT for n in probes.held_out} == {n for n in probes.held_out if n < COUNT}
    assert len(probes.held_out) == 30
    assert probes.direction.sel(layer=7).argmax("hidden") == 0
    seen = trace.select(request=lambda number: number not in probes.held_out)
    others, first = seen.pool().groupby("first").mean()
    np.testing.assert_allclose(probes.mean_difference, first - others, atol=1e-2)
    assert "shuffled labels" in to_svg(probes.plot())
    assert "1.000, first in layer 7" in repr(probes)


def test_its_scores_are_those_of_scikit_learn_on_the_other_prompts(trace):
    probes = trace.probe("kind", layers=7, penalty=10)
    rows = trace.dataset.resid_post.sel(layer=7)
    is_seen = ~rows.request.isin(probes.held_out).values
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    model.fit(rows.values[is_seen], rows.kind.values[is_seen])
    scores = probes.scores(trace).sel(layer=7)
    assert scores["class"].values.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(scores, model.decision_function(rows.values), atol=1e-3)


def test_a_label_of_floats_is_predicted_as_a_number(trace):
    probes = trace.probe("size", max_rows=500)
    assert probes.accuracy.sel(layer=7) > 0.99 > 0.1 > probes.control.max()
    assert float(probes.weights.sel(layer=7)[9]) == pytest.approx(2, abs=0.02)
    assert "R squared" in repr(probes)


def test_what_cannot_be_probed_says_why(trace):
    for some, label, said in (
        (trace.select(kind="a"), "kind", "nothing to learn"),
        (trace.select(request=[0, 1, COUNT]), "kind", "two prompts at least"),
        (trace, "prompt_index", "at most 64"),
        (trace, "knd", "Did you mean 'kind'"),
    ):
        with pytest.raises(LensError, match=said):
            some.probe(label)


PROMPTS = [token_prompt(6, seed) for seed in range(8)]


def recorded(llm, **options):
    with capture(llm, **options) as trace:
        generate(llm, PROMPTS, 2)
    return trace


@pytest.mark.engine(LLAMA, MIXTRAL, TP, PP)
def test_stored_scores_are_the_probes_own(llm, engine):
    plain = recorded(llm, sites="resid_post").label(side=["a", "b"] * 4)
    probes = plain.probe("side", layers=[1, 3])
    stored = recorded(llm, project=probes).dataset.resid_post_projection
    assert (stored.layer.values.tolist(), stored.direction.values.tolist()) == ([1, 3], ["b"])
    for layer in (1, 3):
        stream = by_hand(engine.path, plain.token_ids(0)[:-1])["resid_post", layer].numpy()
        truth = (
            stream @ probes.weights.sel(layer=layer).values + probes.bias.sel(layer=layer).item()
        )
        np.testing.assert_allclose(stored.sel(layer=layer)[:7, 0], truth, atol=1e-3)
    with intervene(llm, Steer(3, probes.direction)):
        generate(llm)
    for options, said in (
        ({"layers": 2}, "no probe for layer 2"),
        ({"sites": "mlp_out"}, "fitted on"),
    ):
        with pytest.raises(LensError, match=said):
            recorded(llm, project=probes, **options)


@pytest.mark.engine(LLAMA)
def test_any_fitted_linear_model_is_stored_with_its_scale_and_bias(llm, engine, tmp_path):
    rows = recorded(llm, layers=2).dataset.resid_post.values[:, 0]
    kinds, layer = np.arange(len(rows)) % 3, torch.nn.Linear(128, 2)
    piped = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, kinds)
    models = {"kind": piped, "ridge": Ridge().fit(rows, kinds + 100), "torch": layer}
    truth = piped.decision_function(rows), models["ridge"].predict(rows), layer(torch.tensor(rows))
    truth = np.column_stack([*truth[:2], truth[2].detach()])
    trace = recorded(llm, layers=2, project=models, store=tmp_path / "t")
    stored = xr.open_zarr(trace.path).resid_post_projection
    assert stored.direction.values.tolist()[2:5] == ["kind: 2", "ridge", "torch: 0"]
    np.testing.assert_allclose(stored[:, 0], truth, atol=1e-3)
    means = recorded(llm, layers=2, project=models, pool="mean").dataset.resid_post_projection_mean
    np.testing.assert_allclose(means[:, 0], truth.reshape(8, 7, -1).mean(1), atol=1e-3)
    saved = open_trace(trace.save(tmp_path / "copy", progress=False).path)
    again = replay(engine.path, saved, progress=False)
    np.testing.assert_allclose(again.dataset.resid_post_projection, stored, atol=1e-3)
    assert compare(again, saved).errors.resid_post_projection.max() < 1e-3
    models["ridge"].intercept_ += 1
    with pytest.raises(LensError, match="the directions differ"):
        recorded(llm, layers=2, project=models, store=tmp_path / "t", mode="a")
    for model, said in (
        (SVC().fit(rows, kinds), "not linear"),
        (make_pipeline(Normalizer(), Ridge()).fit(rows, kinds), "not linear"),
        (RandomForestClassifier(2).fit(rows, kinds), "no scores"),
        (Ridge(), "has been fitted"),
        (Ridge().fit(rows[:, :5], kinds), "reads 5 channels"),
        ({"model": piped, "vector": rows[0]}, "each kind on its own"),
    ):
        with pytest.raises(LensError, match=said):
            recorded(llm, project=model)


@on_one
def test_a_server_stores_a_models_scores(server):
    model = Ridge().fit(np.eye(128) * 3, np.arange(128) + 50)
    traces = []
    for project in (None, model):
        with capture(
            server.url, sites="resid_post", layers=1, project=project, api_key=KEY
        ) as trace:
            complete(server.openai(trace.base_url), "The cat sat")
        traces.append(trace.dataset)
    truth = model.predict(traces[0].resid_post.values[:, 0])
    np.testing.assert_allclose(traces[1].resid_post_projection[:, 0, 0], truth, atol=1e-2)
