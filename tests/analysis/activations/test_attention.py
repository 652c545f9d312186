"""Attention patterns from stored queries and keys."""

import numpy as np
import pytest
import torch

from lensvllm import LensError, capture, open_trace
from lensvllm.analysis import arguments
from lensvllm.analysis.activations import attention
from lensvllm.errors import UnsupportedError
from tests.support.fleet import LLAMA
from tests.support.traces import request, write_trace
from tests.support.truth import generate, reference

# With one channel and a scale of 1/2, a query of 2 weighs each key by exp(key).
KEYS = np.log([[1, 4], [2, 3], [3, 2], [4, 1]])
QUERIES = np.tile([2.0, 0, 2, -2], (4, 1))


IMAGE = {"modality": "image", "hash": "0", "spans": [[1, 2]]}


def write(path, tokens="all", media=(), **rule):
    """Request 1 is "abc" then "de". Heads 0 and 1 share a key head, as do 2 and 3; layers 3, 7."""
    rows = {"all": slice(None), "prompt": slice(3), "sampling": slice(2, None)}[tokens]
    sites = {}
    for name, values in (("q", QUERIES), ("k", KEYS)):
        own = np.concatenate([values[:1] + 9, values[rows]])
        sites[name] = np.stack([0 * own, own], 1)[..., None]
    rules = {"3": {"scale": 0.5}, "7": {"scale": 0.5, **rule}}
    attributes = {"attention": rules}
    requests = [request("x", "y"), request("abc", "de", 1, media=list(media))]
    return write_trace(path, requests, sites, layers=(3, 7), tokens=tokens, attributes=attributes)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return write(tmp_path_factory.mktemp("attention") / "t")


def shares(*weights):
    return np.divide(weights, sum(weights))


def test_each_head_weighs_its_own_groups_keys_and_never_a_later_one(trace, monkeypatch):
    monkeypatch.setattr(attention, "_BLOCK_CELLS", 12)
    found = trace.attention(1, 7)
    assert found.dims == ("head", "query", "key")
    assert "".join(found.query_text.values) == "".join(found.key_text.values) == "abcd"
    last = [shares(1, 2, 3, 4), shares(1, 1, 1, 1), shares(4, 3, 2, 1), shares(3, 4, 6, 12)]
    np.testing.assert_allclose(found.sel(query=3), last, 1e-6)
    np.testing.assert_allclose(found.sel(head=0, query=1), shares(1, 2, 0, 0), 1e-6)
    np.testing.assert_allclose(trace.attention(1, 3).sel(query=3), 0.25)


def test_heads_and_positions_pick_from_the_whole(trace):
    whole = trace.attention(1, -1)
    assert trace.attention(1, 7, head=2).identical(whole.sel(head=2))
    part = trace.attention(1, 7, head=[3, 1], positions=slice(1, -1))
    assert trace.attention(1, 7, positions=-1)["query"].values.tolist() == [3]
    assert part.identical(whole.sel(head=[1, 3], query=[1, 2], key=[0, 1, 2]))


def test_a_selection_narrows_the_queries_and_keeps_every_key(trace):
    part = trace.select(position=[1, 3], layer=7).attention(1, 7)
    assert part.identical(trace.attention(1, 7).sel(query=[1, 3]))


def test_joined_and_copied_stores_give_the_same_pattern(trace, tmp_path):
    copy = trace.select(request=1, layer=7).save(tmp_path / "copy", progress=False)
    assert copy.attention(1, 7).identical(trace.attention(1, 7))
    joined = open_trace([trace.path, write(tmp_path / "other").path])
    np.testing.assert_array_equal(joined.attention(3, 7), trace.attention(1, 7))


def test_a_window_and_each_heads_own_sink_apply(tmp_path):
    sinks = np.log([3, 2, 1, 1]).tolist()
    found = write(tmp_path / "t", window=2, sinks=sinks).attention(1, 7, head=[0, 2]).sel(query=3)
    np.testing.assert_allclose(found, [[0, 0, 0.3, 0.4], [0, 0, 0.5, 0.25]], 1e-6)
    assert "sink" in found.description


def test_keys_that_were_not_stored_are_refused_with_the_cause(trace, tmp_path):
    with pytest.raises(LensError, match=r"lacks 2 of request 1, from position 0.*'sampling'"):
        write(tmp_path / "late", "sampling").attention(1, 7)
    holed = trace.select(position=[0, 1, 3]).save(tmp_path / "holed", progress=False)
    with pytest.raises(LensError, match=r"from position 2: it was saved from a selection"):
        holed.attention(1, 7)
    assert holed.attention(1, 7, positions=slice(2)).shape == (4, 2, 2)
    assert write(tmp_path / "early", "prompt").attention(1, 7).shape == (4, 3, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": "it adds ALiBi biases"}, "layer 7 of test/model.*ALiBi"),
        ({"dilation": 2}, "'dilation', which takes a later release"),
        ({"media": [IMAGE]}, "request 1: it holds image tokens"),
    ],
)
def test_what_q_and_k_do_not_settle_is_refused_by_name(tmp_path, options, message):
    trace = write(tmp_path / "t", **options)
    with pytest.raises(UnsupportedError, match=message):
        trace.attention(1, 7)
    assert (trace.attention(0, 3) == 1).all()


def test_a_store_without_the_media_column_is_judged_by_its_image_token(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lensvllm.store.request._JSON.encode", lambda value: "{}" * (value == {}))
        trace = write(tmp_path / "t")
    trace._snapshot.attributes["config"] = {"image_token_index": ord("b")}
    with pytest.raises(UnsupportedError, match="request 1: it holds image tokens"):
        trace.attention(1, 7)
    assert (trace.attention(0, 3) == 1).all()


def test_too_large_a_pattern_is_refused_and_a_part_of_it_is_not(trace, monkeypatch):
    monkeypatch.setattr(arguments, "MOST_CELLS", 63)
    with pytest.raises(LensError, match=r"4 x 4 x 4 numbers.*head= or positions="):
        trace.attention(1, 7)
    assert trace.attention(1, 7, head=0).shape == (4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.attention(2, 7), "has requests 0, 1"),
        (lambda t: t.attention("0", 7), "must be an integer"),
        (lambda t: t.attention(1, 4), "has layers 3, 7"),
        (lambda t: t.attention(1, 7, head=4), "0 to 3"),
        (lambda t: t.attention(1, 7, positions="3"), "must be a slice"),
        (lambda t: t.attention(1, 7, positions=slice(9, None)), "positions 0 to 3"),
        (lambda t: t.logit_lens(1), r"sites=\['q', 'k', 'lens'\]"),
    ],
)
def test_a_wrong_argument_says_what_is_true(trace, call, message):
    with pytest.raises(LensError, match=message):
        call(trace)


@pytest.mark.engine(LLAMA)
def test_a_captured_pattern_and_lens_are_those_of_transformers(llm, engine):
    with capture(llm, sites=["q", "k", "lens"]) as trace:
        generate(llm)
    ids = torch.tensor(trace.token_ids(2)[None, :-1]).long()
    with torch.no_grad():
        truth = reference(engine.path)(ids, output_attentions=True)
    for layer, pattern in enumerate(truth.attentions):
        np.testing.assert_allclose(trace.attention(2, layer), pattern[0], atol=1e-4)
    top = trace.logit_lens(2).lens_token_text.isel(layer=-1, candidate=0)
    assert top.values.tolist() == trace.vocabulary.texts(truth.logits[0].argmax(-1).tolist())
