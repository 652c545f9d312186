import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lensvllm import LensWarning, open_trace
from lensvllm.errors import DamagedStoreError, StoreNotFoundError, UsageError
from lensvllm.store.schema import STEP_COLUMNS
from tests.support.stores import RULE, add, assert_holds, numbered, text, values, writer
from tests.support.traces import random_sites, random_trace, request, write_trace

PARTS = {"a": range(7), "empty": range(0), "b": range(7, 20)}


@pytest.fixture
def stores(tmp_path):
    return [numbered(tmp_path / name, numbers).path for name, numbers in PARTS.items()]


def test_stores_open_as_one_in_the_order_given(stores):
    joined = open_trace(stores)
    assert_holds(joined, range(20))
    assert joined.requests.index.tolist() == list(range(20))
    assert joined.requests.source.tolist() == [stores[0]] * 7 + [stores[2]] * 13
    assert np.array_equal(joined[8].resid_post, values(8)["resid_post"])
    assert_holds(open_trace(stores[::-1]), [*range(7, 20), *range(7)])
    assert_holds(joined.select(source=stores[2]), range(7, 20))
    assert_holds(joined.select(request=[6, 7, 19]), [6, 7, 19])


def test_prompts_and_steps_of_different_stores_stay_distinct(tmp_path):
    for name in "ab":
        with writer(tmp_path / name) as out:
            add(out, [0, 1])
            out.append({f"steps/{column}": np.arange(3) for column in STEP_COLUMNS})
            out.seal()
            out.commit(complete=name == "a")
    joined = open_trace([tmp_path / "a", tmp_path / "b"])
    assert joined.requests.prompt_index.tolist() == [0, 1, 2, 3]
    assert joined.steps.index.tolist() == list(range(6))
    assert [set(rows.step.values) for rows in joined] == [{0}, {0}, {3}, {3}]
    assert not joined.complete


def test_saved_selections_are_renumbered_without_gaps(stores, tmp_path):
    part = open_trace(stores[2]).select(request=[2, 9]).save(tmp_path / "part")
    joined = open_trace([part.path, stores[0]])
    assert joined.requests.index.tolist() == list(range(9))
    assert_holds(joined, [9, 16, *range(7)])


def test_analyses_and_views_equal_those_of_one_store(stores, tmp_path):
    joined, whole = open_trace(stores), numbered(tmp_path / "whole", range(20))
    whole.label(source=joined.requests.source.tolist())
    xr.testing.assert_equal(joined.experts.counts(by="source"), whole.experts.counts(by="source"))
    xr.testing.assert_equal(
        joined.pool().reset_coords(drop=True), whole.pool().reset_coords(drop=True)
    )
    figures = [trace.plot.expert_utilization().data[0].z for trace in (joined, whole)]
    assert np.array_equal(*figures)
    assert "and 2 more" in repr(joined)
    assert joined.explore() is not None
    rows = [r for batch in joined.batches(layer=1, size=50) for r in batch["resid_post"].tolist()]
    assert sorted(rows) == sorted(whole.dataset.resid_post.sel(layer=1).values.tolist())


def test_labels_are_merged_and_new_ones_go_to_each_store(stores):
    open_trace(stores[0]).label(kind="x", only_here=1)
    open_trace(stores[2]).label(kind="y")
    joined = open_trace(stores)
    assert joined.requests.kind.tolist() == ["x"] * 7 + ["y"] * 13
    assert joined.requests.only_here.isna().tolist() == [False] * 7 + [True] * 13
    joined.label(number=range(20)).select(request=[6, 7]).label(kind="z").label_tokens(seam=True)
    assert_holds(joined.select(kind="z"), [6, 7])
    assert_holds(open_trace(stores).select(seam=True), [6, 7])
    last = open_trace(stores[2])
    assert last.requests.number.tolist() == list(range(7, 20))
    assert last.requests.kind.tolist() == ["z"] + ["y"] * 12
    with pytest.raises(UsageError, match="names each request's store"):
        joined.label(source="mine")
    with pytest.raises(UsageError, match="all text"):
        joined.select(request=range(7)).label(kind=3)
    assert open_trace(stores[0]).requests.kind[0] == "x"


def test_a_saved_join_keeps_its_sources_even_when_joined_again(stores, tmp_path):
    joined = open_trace(stores)
    saved = joined.save(tmp_path / "all")
    pd.testing.assert_frame_equal(saved.requests, joined.requests)
    assert_holds(saved, range(20))
    with pytest.warns(LensWarning, match="own_source"):
        again = open_trace([saved.path, numbered(tmp_path / "more", [20]).path])
    assert again.requests.own_source[:20].tolist() == joined.requests.source.tolist()
    with pytest.raises(UsageError, match="is read from"):
        joined.save(stores[2], mode="w")


def test_damage_in_any_store_is_named(stores, tmp_path):
    (tmp_path / "b/resid_post/c.1.0.0").unlink()
    joined = open_trace(stores)
    for read in (joined.verify, joined.dataset.resid_post.compute):
        with pytest.raises(DamagedStoreError, match=stores[2]):
            read()


def test_stores_that_do_not_fit_together_are_refused(stores, tmp_path):
    sites = random_sites(len(text(1)), rule=RULE)
    model = write_trace(tmp_path / "m", [request(text(1))], sites, rule=RULE, model="other").path
    layers = random_trace(tmp_path / "l", ["x"], layers=2).path
    twin = shutil.copytree(stores[0], tmp_path / "twin")
    open_trace(stores[0]).label(kind="x")
    open_trace(stores[2]).label(kind=1)
    refused = {model: "model=", layers: "layers=", twin: "count twice", stores[2]: "another kind"}
    for other, said in refused.items():
        with pytest.raises(UsageError, match=said):
            open_trace([stores[0], other])
    with pytest.raises(StoreNotFoundError):
        open_trace([stores[0], tmp_path / "none"])
    with pytest.raises(UsageError, match="no store to open"):
        open_trace([])
