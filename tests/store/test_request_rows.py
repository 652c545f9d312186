"""``trace[i]`` and loops over a trace: what they give, and how much they read."""

import pickle

import dask.array
import numpy as np
import pytest
import xarray as xr

from lensvllm import open_trace
from lensvllm.store import request_rows
from lensvllm.store.shards import Grid
from tests.support.stores import RULE
from tests.support.traces import random_sites, request, row_count, write_trace

REQUESTS = [request("abc\0é"[: 1 + n % 5] * (1 + n % 7 // 6 * 9), "xy", n) for n in range(12)]
STARTS = np.cumsum([0, *map(row_count, REQUESTS)])
SITES = random_sites(STARTS[-1], rule=RULE)
NARROWINGS = {
    "whole": {},
    "rows": {"position": slice(1, None, 2), "kind": ["a", None]},
    "layers": {"layer": [2, 9], "moe_layer": 4},
}


def write(path):
    trace = write_trace(path, REQUESTS, SITES, rule=RULE, layers=[2, 5, 9], moe_layers=[1, 4, 6])
    trace.label(kind=["a", "b", None, "a"] * 3, size=range(12))
    return trace.label_tokens(part=[("x", None, "y")[row % 3] for row in range(STARTS[-1])])


@pytest.fixture
def trace(tmp_path):
    return write(tmp_path / "t")


@pytest.mark.parametrize("narrowing", [*NARROWINGS, "join"])
def test_a_request_is_its_rows_of_the_dataset_by_position(trace, tmp_path, monkeypatch, narrowing):
    monkeypatch.setattr(request_rows, "CHUNK_BYTES", 512)
    if narrowing == "join":
        trace = open_trace([trace.path, write(tmp_path / "u").path]).select(request=range(9, 15))
    else:
        trace = trace.select(**NARROWINGS[narrowing])
    whole = trace.dataset.compute()
    for number, rows in zip(trace.requests.index, trace, strict=True):
        expected = whole.isel(token=whole.request == number).swap_dims(token="position")
        assert {type(site.data) for site in rows.values()} == {dask.array.Array}
        assert list(rows.variables) == list(expected.variables)
        for name, variable in expected.variables.items():
            own = rows.variables[name]
            assert (own.dims, own.dtype, own.attrs) == (
                variable.dims,
                variable.dtype,
                variable.attrs,
            )
            assert repr(own.values.tolist()) == repr(variable.values.tolist())
    xr.testing.assert_identical(trace[-1], expected)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(trace[-1])), expected)


def test_a_request_has_the_written_values_however_they_are_asked_for(trace):
    rows, stream = trace[6], SITES["resid_post"][STARTS[6] : STARTS[7]]
    site = rows.resid_post
    assert np.array_equal(site.sel(layer=5).values, stream[:, 1])
    assert site.sel(layer=9, position=3)[4].values == stream[3, 2, 4]
    assert np.array_equal(site.sel(layer=[9, 2]).values, stream[:, [2, 0]])
    assert np.array_equal((site * 2).T.values, 2 * stream.T)
    assert np.array_equal(site.persist().values, stream)
    assert xr.concat([site, trace[7].resid_post], "position").shape[0] == STARTS[8] - STARTS[6]
    assert rows.token_id.values.tolist() == REQUESTS[6].token_ids[:-1].tolist()


def test_changing_a_request_changes_no_other_copy_of_it(trace):
    rows, before = trace[1], trace[1].compute()
    rows.resid_post.values[:] = rows.token_id.values[:] = rows["size"].values[:] = 0
    rows.resid_post[0] = 7
    assert (rows.resid_post.values[0] == 7).all()
    rows.attrs["model"] = rows.position.attrs["a"] = rows.layer.attrs["a"] = rows.step.attrs[
        "a"
    ] = 1
    trace.token_ids(1)[:] = 0
    xr.testing.assert_identical(trace[1], before)
    assert "a" not in trace.dataset.position.attrs | trace.dataset.layer.attrs
    assert trace.token_ids(1).tolist() == REQUESTS[1].token_ids.tolist()


def test_a_request_without_rows_is_empty(tmp_path):
    requests = [request("ab", "x"), request("ab", "xyz")]
    trace = write_trace(tmp_path / "t", requests, random_sites(2), tokens="generated").label(n=1)
    assert [rows.resid_post.values.shape for rows in trace] == [(0, 3, 8), (2, 3, 8)]
    assert trace[0].compute().token_text.size == 0


def test_a_loop_decodes_each_chunk_once_and_needs_no_scheduler(tmp_path, monkeypatch):
    trace = write_trace(tmp_path / "t", [request("abcd")] * 32, random_sites(128))
    assert len(trace) == 32
    decoded, decode = [], Grid.decode
    monkeypatch.setattr(Grid, "decode", lambda grid, data: decoded.append(1) or decode(grid, data))
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("scheduled")):
        for number, rows in enumerate(trace):
            _ = rows.token_text.values, rows.resid_post.sel(layer=1).values, trace.token_ids(number)
    # 16 chunks in each of 3 layers, and 2 each of positions, texts and token ids.
    assert len(decoded) == 16 * 3 + 2 * 3


def test_selections_share_the_tables_of_their_store(trace, monkeypatch):
    _ = trace.requests, trace.vocabulary
    monkeypatch.setattr(Grid, "decode", lambda *_: pytest.fail("read again"))
    chosen = trace.select(request=[3, 4]).select(layer=5)
    assert chosen.requests["size"].tolist() == [3, 4]
    assert chosen.vocabulary is trace.vocabulary


def test_a_table_that_is_read_in_parts_is_the_same(tmp_path, monkeypatch):
    whole = write_trace(tmp_path / "t", REQUESTS, SITES, rule=RULE).requests
    monkeypatch.setattr("lensvllm.store.snapshot._TABLE_PART", 5)
    assert len(whole) == len(REQUESTS)
    assert open_trace(tmp_path / "t").requests.equals(whole)
