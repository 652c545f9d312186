"""``trace.features``, against the same sums over a dense table."""

import numpy as np
import pytest

from lensvllm import SAE, LensError, LensWarning
from lensvllm.analysis.features import with_experts
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import random_sites, request, write_trace

TEXTS = ["a1 b2 c3 d4", "7 and 8 or 90", "x = 12 + 345", "plain words", "no digit here", "so it is"]
DIGIT, DEAD, RULE = 3, 5, RoutingRule(8, 2)
IS_DIGIT = np.array([character.isdigit() for character in "".join(TEXTS)])
DOMAINS = np.repeat(["sums", "words"], 3)


def write(folder, first_tokens=1):
    """The features are the stream's positive channels. Digits have feature 3, and expert 6."""
    sites = random_sites(len(IS_DIGIT), rule=RULE)
    stream = sites["resid_post"][:, 1]
    stream[:, DEAD], stream[:, DIGIT] = -1, np.where(IS_DIGIT, 1 + abs(stream[:, 0]), -1)
    stream[np.cumsum([0, *map(len, TEXTS[:-1])])] *= first_tokens
    sites["expert_ids"][:, 2] = np.where(IS_DIGIT[:, None], [6, 1], [0, 1])
    requests = [request(text, prompt_index=n) for n, text in enumerate(TEXTS)]
    trace = write_trace(folder / "a.zarr", requests, sites, rule=RULE).label(domain=DOMAINS)
    weights = {"W_enc": np.eye(8), "W_dec": np.eye(8), "b_enc": np.zeros(8), "b_dec": np.zeros(8)}
    with pytest.warns(LensWarning, match="does not fit"):
        encoded = trace.encode({"f": SAE(weights | {"W_dec": 9 * np.eye(8)}, layer=1)})
    return encoded, stream.clip(0), sites["expert_ids"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("features"))


def test_density_mean_and_dead(written):
    trace, dense, _ = written
    features, in_sums = trace.features["f"], trace.dataset.domain.values == "sums"
    np.testing.assert_allclose(features.density(), (dense > 0).mean(0))
    by_domain = features.mean(by="domain").sel(domain="sums")
    np.testing.assert_allclose(by_domain, dense[in_sums].mean(0), rtol=1e-6)
    assert features.dead().tolist() == [DEAD]
    assert trace.select(domain="words").features["f"].dead().tolist() == [DIGIT, DEAD]
    assert features.dead(below=0.3).tolist() == [DIGIT, DEAD]
    np.testing.assert_array_equal(features.dense([7, 0]), dense[:, [7, 0]])
    np.testing.assert_array_equal(features.dense(DIGIT) > 0, IS_DIGIT)
    assert features.dense().token_text.values[1] == "1"
    assert "resid_post" not in trace.dataset


def test_examples_and_top_tokens(written):
    trace, dense, _ = written
    examples = trace.features["f"].examples(DIGIT, 4, context=2)
    assert examples.index.tolist() == np.argsort(-dense[:, DIGIT])[:4].tolist()
    np.testing.assert_array_equal(examples["value"], dense[examples.index, DIGIT])
    for line in examples.itertuples():
        around = TEXTS[line.request][max(line.position - 2, 0) : line.position + 3]
        assert line.before + line.text + line.after == around
    assert trace.features["f"].examples(DEAD).empty
    tokens = trace.features["f"].top_tokens(DIGIT, 20)
    assert set(tokens["text"]) == set("123457890")
    assert (tokens["share"] == 1).all()


def test_first_tokens_that_crowd_out_the_others_are_named(tmp_path):
    trace = write(tmp_path, first_tokens=100)[0]
    for measure in (lambda: trace.features["f"].examples(DIGIT), trace.features["f"].mean):
        with pytest.warns(LensWarning, match="First tokens"):
            measure()


def test_contrast_ranks_each_groups_features_as_specialization_would(written):
    trace, dense, _ = written
    table, in_sums = (
        trace.features["f"].contrast("domain", 2),
        trace.dataset.domain.values == "sums",
    )
    gaps = (dense[in_sums] > 0).mean(0) - (dense[~in_sums] > 0).mean(0)
    assert table.loc["sums"]["feature"].tolist() == np.argsort(-gaps)[:2].tolist()
    np.testing.assert_allclose(table.loc["words"]["contrast"], np.sort(-gaps)[::-1][:2])
    # Expert 6 has the same tokens as the feature, so the two have the same interval.
    expert = trace.experts.specialization("domain").sel(domain="sums", moe_layer=2, expert=6)
    best = table.loc["sums"].iloc[0]
    assert (best["feature"], best["others"]) == (DIGIT, 0)
    for end in ("contrast_low", "contrast_high"):
        assert best[end] == pytest.approx(float(expert[end]))
    assert len(trace.features["f"].contrast(["domain", "request"], 1)) == len(TEXTS)


def test_which_features_go_with_which_experts(written, monkeypatch):
    trace, dense, ids = written
    features, visits = trace.features["f"], (ids[..., None] == np.arange(8)).any(2)
    shares = features.experts()
    np.testing.assert_allclose(shares.sel(feature=0), visits[dense[:, 0] > 0].mean(0))
    np.testing.assert_allclose(shares.utilization, visits.mean(0))
    assert shares.sel(feature=DEAD).isnull().all()
    assert features.experts(DIGIT, layer=2).values.tolist() == [0, 1, 0, 0, 0, 0, 1, 0]
    monkeypatch.setattr(with_experts, "_CELLS_AT_A_TIME", 50)
    pairs = features.expert_pairs(n=6)
    assert pairs.iloc[0, :4].tolist() == [DIGIT, 2, 6, pytest.approx(1)]
    with np.errstate(invalid="ignore"):
        every = np.corrcoef(dense.T > 0, visits.reshape(len(dense), -1).T)[:8, 8:]
    np.testing.assert_allclose(pairs["correlation"], -np.sort(-every[every == every])[:6])
    at = pairs["feature"], pairs["moe_layer"] * 8 + pairs["expert"]
    np.testing.assert_allclose(pairs["correlation"], every[at])


def test_a_missing_name_says_which_there_are(written):
    features = written[0].features
    assert ("f" in features, "g" in features, features.get("g")) == (True, False, None)
    with pytest.raises(LensError, match=r"^This trace has no features 'g'.* It has 'f'"):
        features["g"]
    assert "ReLU SAE of 8 features" in repr(features) + repr(written[0])


def test_a_label_called_feature_is_refused_where_it_would_clash(tmp_path):
    features = write(tmp_path)[0].label(feature=DOMAINS).features["f"]
    with pytest.raises(LensError, match=r"density\(\) has a dimension 'feature' of its own"):
        features.density(by="feature")
