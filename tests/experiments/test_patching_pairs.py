"""Patching sweeps over many pairs and over heads, against the same patches by hand."""

import numpy as np
import pytest

from lensvllm import LensError, patching_sweep
from lensvllm.views.figures.static_svg import to_svg
from tests.support.by_hand import by_hand
from tests.support.fleet import LLAMA, MIXTRAL, TP
from tests.support.treated import setting
from tests.support.truth import reference

CLEAN, CORRUPTED = (
    [[40, 90, 43, 45], [50, 51, 52, 53, 54]],
    [[40, 200, 43, 45], [50, 51, 52, 99, 54]],
)
ANSWERS = [(77, 301), (5, 77)]


def metrics(
    path, site=None, layer=None, positions=slice(None), columns=slice(None), prompts=CORRUPTED
):
    found = []
    for clean, ids, (right, wrong) in zip(CLEAN, prompts, ANSWERS, strict=True):
        new = site and by_hand(path, clean)[site, layer][positions]
        changes = [setting(site, layer, new, positions, columns)] if site else []
        logprobs = by_hand(path, ids, changes)["logprobs"][-1]
        found.append(float(logprobs[right] - logprobs[wrong]))
    return np.array(found)


def sweep(llm, **options):
    return patching_sweep(llm, CLEAN, CORRUPTED, answers=ANSWERS, progress=False, **options)


@pytest.mark.engine(LLAMA, MIXTRAL, TP)
@pytest.mark.parametrize("site", ["z", "v"])
def test_each_head_recovers_its_share_of_the_mean_gap(llm, engine, monkeypatch, site):
    heads = 4 if site == "z" else reference(engine.path).config.num_key_value_heads
    monkeypatch.setattr("lensvllm.experiments.patching.sweep.CELLS_PER_CALL", 7)
    result = sweep(llm, site=site, over="head", layers=[2, 0])
    truth = np.array(
        [
            [
                metrics(engine.path, site, n, columns=slice(32 * h, 32 * h + 32))
                for h in range(heads)
            ]
            for n in (0, 2)
        ]
    )
    assert np.ptp(truth[..., 0]) > 0.01
    np.testing.assert_allclose(result.by_pair.patched.transpose(..., "pair"), truth, atol=1e-4)
    high, low = metrics(engine.path, prompts=CLEAN).mean(), metrics(engine.path).mean()
    assert result.recovered.dims == ("layer", "head")
    np.testing.assert_allclose(result.recovered, (truth.mean(-1) - low) / (high - low), atol=1e-3)
    assert "Head" in to_svg(result.plot())
    assert ", head " in result.summary


@pytest.mark.engine(LLAMA)
def test_pairs_of_two_lengths_line_up_from_the_end(llm, engine):
    result = sweep(llm, site="z", over=["head", "position"], layers=1, positions=slice(-3, None))
    assert result.patched.dims == ("layer", "position", "head")
    assert result.patched.position.values.tolist() == [-3, -2, -1]
    truth = [metrics(engine.path, "z", 1, [at], slice(64, 96)).mean() for at in (-3, -2, -1)]
    np.testing.assert_allclose(result.patched.sel(layer=1, head=2), truth, atol=1e-4)
    assert result.plot().data[0].z.shape == (1, 4)
    assert "…" in to_svg(sweep(llm, layers=1, positions=-1).plot())
    for options, said in (({}, "do not line up"), ({"over": "head"}, "Give site='z'")):
        with pytest.raises(LensError, match=said):
            sweep(llm, **options)
