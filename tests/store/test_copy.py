import copy
import gc
import os
import pickle
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lensvllm import Trace, open_trace
from lensvllm.disk import SCRATCH_VARIABLE
from lensvllm.errors import DamagedStoreError, StoreExistsError, UsageError
from lensvllm.store.location import Location
from lensvllm.store.source import Source
from lensvllm.store.writer import Writer
from tests.support.stores import HEADER, add, assert_holds, assert_rows, numbered, values


@pytest.fixture
def trace(tmp_path):
    whole = numbered(tmp_path / "t", range(20)).label(third=[0, 1, 2, None] * 5)
    return whole.label_tokens(
        digit=np.array([t.isdigit() for t in whole.dataset.token_text.values])
    )


def assert_same(saved, trace):
    xr.testing.assert_equal(saved.dataset, trace.dataset)
    pd.testing.assert_frame_equal(saved.requests, trace.requests, check_dtype=False)
    assert saved.rules == trace.rules
    for number in trace.requests.index:
        assert np.array_equal(saved.token_ids(number), trace.token_ids(number))


def test_a_saved_trace_is_the_same_under_another_id(trace, tmp_path):
    saved = trace.save(tmp_path / "copy")
    assert_same(saved, trace)
    assert saved.complete
    assert saved.dataset.attrs["trace_id"] != trace.dataset.attrs["trace_id"]
    assert_rows(xr.open_zarr(tmp_path / "copy"), range(20))


def test_a_saved_selection_keeps_its_numbers_and_labels(trace, tmp_path):
    part = trace.select(request=[2, 3, 17], digit=False, layer=[0, 2], moe_layer=1)
    saved = part.save(tmp_path / "part")
    assert_same(saved, part)
    assert saved.requests.index.tolist() == [2, 3, 17]
    assert np.array_equal(saved[2].resid_post, values(17)["resid_post"][2:, [0, 2]])


def test_saving_over_a_trace_takes_mode_w_and_never_its_own_source(trace, tmp_path):
    numbered(tmp_path / "other", [5])
    with pytest.raises(StoreExistsError):
        trace.save(tmp_path / "other")
    assert_holds(trace.save(tmp_path / "other", mode="w"), range(20))
    for place in (tmp_path / "t", tmp_path / "t" / "inside"):
        with pytest.raises(UsageError, match="is read from"):
            trace.select(request=1).save(place, mode="w")


def test_a_failed_save_leaves_what_was_there(trace, tmp_path):
    numbered(tmp_path / "other", [5])
    (tmp_path / "t/resid_post/c.3.0.0").unlink()
    for name in ("new", "other"):
        with pytest.raises(DamagedStoreError):
            trace.save(tmp_path / name, mode="w")
    assert sorted(os.listdir(tmp_path)) == ["other", "t"]
    assert_holds(open_trace(tmp_path / "other"), [5])


def temporary_trace():
    with closing(Writer(Location.temporary(), HEADER, "w-")) as out:
        add(out, [3])
        out.commit(complete=True)
        return Trace(Source(out.committed()))


HOLDERS = {
    "trace": (lambda t: t, lambda t: t.dataset.resid_post),
    "selection": (lambda t: t.select(request=0), lambda t: t.dataset.resid_post),
    "dataset": (lambda t: t.dataset, lambda d: d.resid_post),
    "deep copy": (lambda t: copy.deepcopy(t.dataset), lambda d: d.resid_post),
    "request": (lambda t: t[0].resid_post, lambda array: array),
    "dask array": (lambda t: t.dataset.resid_post.data * 1, lambda array: array),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_temporary_store_lives_as_long_as_its_last_reader(tmp_path, monkeypatch, holder):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    make, read = HOLDERS[holder]
    held = make(temporary_trace())
    gc.collect()
    assert np.array_equal(np.asarray(read(held)), values(3)["resid_post"])
    del held
    gc.collect()
    assert not os.listdir(tmp_path)


def test_a_pickled_copy_reads_a_temporary_store_and_does_not_remove_it():
    trace = temporary_trace()
    assert_rows(pickle.loads(pickle.dumps(trace.dataset)), [3])
    gc.collect()
    assert_holds(trace.label(kind="a"), [3])
