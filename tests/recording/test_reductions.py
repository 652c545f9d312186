"""Means and projections made in the worker equal those of Transformers' rows."""

import numpy as np
import pytest
import torch
import xarray as xr

from lensvllm import LensError, Steer, capture, collect, open_trace
from lensvllm.reference import reference_sites
from tests.recording.test_parallel import PP, TP
from tests.recording.test_scheduling import SPECULATING, TIGHT, metric
from tests.support.fleet import MIXTRAL, MIXTRAL_HERE, MIXTRALS
from tests.support.inspector import on_workers
from tests.support.truth import (
    TOLERANCE,
    generate,
    reference,
    relative_error,
    sequences,
    token_prompt,
)

DIRECTIONS = np.random.default_rng(0).standard_normal((3, 128))
UNITS = DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=-1, keepdims=True)


def true_rows(outputs, path, site="resid_post"):
    """Each request's prompt length, and all its rows."""
    for prompt, output in sequences(outputs):
        yield len(prompt), reference_sites(reference(path), prompt + output[:-1])[site]


def assert_means(trace, outputs, path, kept=lambda rows, prompt: rows, site="resid_post"):
    rows = [kept(rows, prompt) for prompt, rows in true_rows(outputs, path, site)]
    means = trace.pool(site)
    assert means.tokens.values.tolist() == list(map(len, rows))
    assert relative_error(means.values, np.stack([one.mean(0) for one in rows])).max() < TOLERANCE


@pytest.mark.engine(MIXTRAL)
def test_an_answer_of_one_token_has_no_mean_and_the_run_goes_on(llm, engine):
    with capture(llm, tokens="generated", pool="mean") as trace:
        outputs = [generate(llm, [token_prompt(5, n)], n)[0] for n in (3, 1, 4)]
    assert (trace.requests.rows.tolist(), trace.complete) == ([1, 0, 1], True)
    assert trace.pool().request.values.tolist() == [0, 2]
    some = trace.select(request=[0, 2])
    assert_means(some, outputs[::2], engine.path, lambda rows, prompt: rows[prompt:])


@pytest.mark.engine(*MIXTRALS, TP, PP)
def test_a_request_cut_into_chunks_is_stored_as_one_mean(llm, engine):
    with capture(llm, sites=["embed", "resid_post", "router_logits"], pool="mean") as trace:
        outputs = generate(llm, [token_prompt(150), token_prompt(1, 1), token_prompt(9, 2)], 4)
    assert trace.dataset.position.values.tolist() == [152, 3, 11]
    assert list(trace.dataset) == ["embed_mean", "resid_post_mean", "router_logits_mean"]
    for site in ("embed", "resid_post", "router_logits"):
        assert_means(trace, outputs, engine.path, site=site)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize(
    ("tokens", "kept"),
    [
        ("prompt", lambda rows, prompt: rows[:prompt]),
        ("generated", lambda rows, prompt: rows[prompt:]),
        ("sampling", lambda rows, prompt: rows[prompt - 1 :]),
        ("last", lambda rows, prompt: rows[-1:]),
        ("all_but_first", lambda rows, prompt: rows[1:]),
        ("prompt_but_first", lambda rows, prompt: rows[1:prompt]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_mean_is_over_the_rows_that_tokens_names(llm, engine, tokens, kept):
    with capture(llm, pool="mean", tokens=tokens) as trace:
        outputs = generate(llm, [token_prompt(70), token_prompt(5, 1)], 4)
    assert_means(trace, outputs, engine.path, kept)


@pytest.mark.engine(TIGHT)
def test_rows_computed_again_after_a_preemption_count_once_in_a_mean(llm, engine):
    before = metric(llm, "num_preemptions")
    with capture(llm, pool="mean") as trace:
        outputs = generate(llm, [token_prompt(120, seed) for seed in range(4)], 16)
    assert metric(llm, "num_preemptions") > before
    assert_means(trace, outputs, engine.path)


@pytest.mark.engine(SPECULATING)
def test_rejected_drafts_are_no_part_of_a_mean(llm, engine):
    names = [f"spec_decode_num_{kind}_tokens" for kind in ("draft", "accepted")]
    before = np.array([metric(llm, name) for name in names])
    with capture(llm, pool="mean") as trace:
        outputs = generate(llm, {"prompt_token_ids": list(range(4, 500))}, 12)
    drafted, accepted = [metric(llm, name) for name in names] - before
    assert drafted > accepted
    assert_means(trace, outputs, engine.path)


@pytest.mark.engine(*MIXTRALS, TP, PP)
def test_projections_are_each_rows_length_along_each_layers_own_directions(llm, engine, tmp_path):
    scales = np.random.default_rng(1).standard_normal((4, 128))
    moving = xr.DataArray(scales, {"layer": range(4)}, ("layer", "hidden"))
    directions = {"fixed": torch.tensor(DIRECTIONS[0]), "moving": moving}
    with capture(llm, layers=[1, 3], tokens="sampling", project=directions) as trace:
        outputs = generate(llm, [token_prompt(70), token_prompt(5, 1)], 4)
    rows = np.concatenate([rows[n - 1 :] for n, rows in true_rows(outputs, engine.path)])[:, 1::2]
    units = scales[1::2] / np.linalg.norm(scales[1::2], axis=-1, keepdims=True)
    found = trace.dataset.resid_post_projection
    np.testing.assert_allclose(found.sel(direction="fixed"), rows @ UNITS[0], atol=1e-4)
    np.testing.assert_allclose(found.sel(direction="moving"), (rows * units).sum(-1), atol=1e-4)
    trace.select(layer=3).save(tmp_path / "copy")
    kept = xr.open_zarr(tmp_path / "copy", group="projection").directions
    np.testing.assert_allclose(kept[0], [UNITS[0], units[1]], atol=1e-6)


@pytest.mark.engine(MIXTRAL)
def test_reduced_rows_never_reach_the_spool(llm):
    sizes = []
    for options in ({"sites": "resid_post"}, {"pool": "mean"}, {"project": DIRECTIONS}):
        with capture(llm, tokens="prompt", **options):
            generate(llm, token_prompt(128), 1)
            sizes += on_workers(llm, "spooled_bytes")
    assert max(sizes[1:]) < sizes[0] / 25


@pytest.mark.engine(MIXTRAL_HERE)
def test_means_of_projections_are_collected_resumed_and_taken_after_a_change(llm, engine, tmp_path):
    prompts = [token_prompt(6 + seed, seed)["prompt_token_ids"] for seed in range(3)]
    options = {"layers": 3, "pool": "mean", "project": DIRECTIONS, "progress": False}
    options["interventions"] = Steer(3, UNITS[0], 2.0)
    collect(llm, prompts[:2], tmp_path / "t", **options)
    collect(llm, prompts, tmp_path / "t", **options)
    rows = (reference_sites(reference(engine.path), ids)["resid_post"][:, 3] for ids in prompts)
    expected = [(one.mean(0) + 2 * UNITS[0]) @ UNITS.T for one in rows]
    found = open_trace(tmp_path / "t").dataset.resid_post_projection_mean[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    with pytest.raises(LensError, match="the directions differ"):
        collect(llm, prompts, tmp_path / "t", **options | {"project": DIRECTIONS[::-1]})


@pytest.mark.engine(MIXTRAL_HERE)
def test_reductions_that_make_no_sense_are_refused_before_any_generation(llm):
    for options, message in [
        ({"pool": "max"}, "must be 'mean'"),
        ({"pool": "mean", "sites": "router"}, "expert_ids cannot be averaged"),
        ({"pool": "mean", "sites": "lens"}, "cannot be averaged"),
        ({"project": np.ones(127)}, r"shape \(127,\), and one row of resid_post has \(128,\)"),
        ({"project": np.zeros(128)}, "length 0"),
        ({"project": np.full(128, np.nan)}, "NaN"),
        ({"project": {}}, "is empty"),
        ({"project": "up"}, "must be numbers"),
        ({"project": DIRECTIONS, "sites": "router"}, "activation sites of one shape"),
    ]:
        with pytest.raises(LensError, match=message), capture(llm, **options):
            pytest.fail("the block was entered")
