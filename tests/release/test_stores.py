"""Stores that a release wrote must open, verify, save, join, take more rows and resume."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from lensvllm import open_ranges, open_trace
from lensvllm.store.request import request_columns
from tests.release import stores
from tests.support.fleet import MIXTRAL
from tests.support.later_schema import FILL, GIVEN, later_schema
from tests.support.stores import files
from tests.support.truth import assert_values

ARCHIVES = sorted(Path(__file__).parent.glob("*/*.tar.xz"))
TRACES = [*stores.CAPTURES, "interrupted"]


def name_of(archive):
    return archive.name.removesuffix(".tar.xz")


def released(*names):
    """Runs a test on the archive of each of these stores, from every release."""
    archives = [archive for archive in ARCHIVES if name_of(archive) in names]
    assert {*map(name_of, archives)} == set(names)
    ids = [f"{archive.parent.name}-{name_of(archive)}" for archive in archives]
    return pytest.mark.parametrize("archive", archives, ids=ids)


def unpack(archive, folder):
    shutil.unpack_archive(archive, folder / name_of(archive), filter="data")
    return folder / name_of(archive)


@pytest.fixture
def store(archive, tmp_path):
    return unpack(archive, tmp_path)


def assert_as_released(digests, archive, but=()):
    """Today's code may read more than the release did, and nothing differently."""
    read = json.loads((archive.parent / "digests.json").read_text())[name_of(archive)]
    read = {name: digest for name, digest in read.items() if not name.startswith(but)}
    assert {name: digests.get(name) for name in read} == read


def assert_plain_xarray_agrees(store):
    trace, plain = open_trace(store), xr.open_zarr(store, chunks=None)
    for name, variable in plain.variables.items():
        assert trace.dataset[name].dims == variable.dims
        assert (name in trace.dataset.coords) == (name in plain.coords)
        np.testing.assert_array_equal(trace.dataset[name].values.tolist(), variable.values.tolist())
    for group, table in {"requests": trace.requests, "steps": trace.steps}.items():
        for name, variable in xr.open_zarr(store, group=group, chunks=None).variables.items():
            if name == "thumbnails":
                ours = trace._snapshot.stored.load("requests/thumbnails")
            else:
                ours = all_token_ids(trace) if name == "token_ids" else table.reset_index()[name]
            np.testing.assert_array_equal(ours.tolist(), variable.values.tolist())


def all_token_ids(trace):
    return np.concatenate([trace.token_ids(number) for number in trace.requests.index])


def assert_is_concatenation(whole, parts):
    """Requests and steps are renumbered, and all else is the parts' own."""
    assert whole.requests.index.tolist() == list(range(sum(map(len, parts))))
    assert whole.steps.index.is_unique
    assert len(whole.steps) == sum(len(part.steps) for part in parts)
    assert all_token_ids(whole).tolist() == [i for part in parts for i in all_token_ids(part)]
    for name in (*whole.dataset.data_vars, "position", "token_text", "role"):
        rows = np.concatenate([part.dataset[name].values for part in parts])
        np.testing.assert_array_equal(whole.dataset[name].values, rows)
    assert whole.requests.prompt.tolist() == [p for part in parts for p in part.requests.prompt]


def test_no_store_names_a_folder_of_the_machine_that_wrote_it():
    for archive in ARCHIVES:
        with tarfile.open(archive) as members:
            root = members.extractfile("./zarr.json").read().decode()
        assert json.loads(root)["attributes"]["model"] == stores.MODEL
        assert '"/' not in root


@released(*TRACES)
def test_it_reads_as_it_did_and_is_left_unchanged(archive, store):
    before, trace = files(store), open_trace(store)
    trace.verify()
    assert_as_released(stores.trace_digests(trace), archive)
    assert_plain_xarray_agrees(store)
    assert f"{len(trace)} requests" in repr(trace)
    assert files(store) == before


@released(*TRACES)
def test_it_saves_and_joins_its_copy(archive, store, tmp_path):
    trace = open_trace(store)
    copy = trace.save(tmp_path / "copy", progress=False)
    copy.verify()
    assert_as_released(stores.trace_digests(copy), archive)
    assert_is_concatenation(open_trace([store, copy.path]), [trace, copy])


@released("labelled")
def test_stores_of_one_layout_join_with_their_labels(archive, store, tmp_path):
    others = [unpack(archive.with_name(f"{n}.tar.xz"), tmp_path) for n in ("plain", "interrupted")]
    joined = open_trace([store, *others]).save(tmp_path / "joined", progress=False)
    assert_is_concatenation(joined, [open_trace(part) for part in (store, *others)])
    assert joined.select(domain="code").requests.index.tolist() == [2]
    assert joined.select(parity="odd").requests.index.tolist() == list(range(7, len(joined), 2))
    assert "".join(joined.select(entity="country").dataset.token_text.values) == " France"
    assert not joined.complete


@released("labelled")
def test_it_takes_labels_and_reads_under_a_schema_with_more_columns(archive, store, tmp_path):
    with later_schema():
        trace = open_trace(store).label(split=["train", "test", "train"])
        trace.verify()
        for one in (trace, trace.save(tmp_path / "copy", progress=False)):
            assert_as_released(stores.trace_digests(one), archive)
            assert one.select(split="test", sensor=FILL["sensor"]).requests.index == [1]
            assert one.steps.watts_0.isna().all()


@released("ranges")
def test_ranges_read_and_save_as_they_did(archive, store, tmp_path):
    before, ranges = files(store), open_ranges(store)
    assert_as_released(stores.ranges_digests(ranges), archive)
    plain = xr.open_zarr(store, chunks=None)
    for name in ranges.names:
        np.testing.assert_array_equal(ranges.max(name), plain[name].sel(statistic="max"))
    ranges.save(tmp_path / "copy")
    assert_as_released(stores.ranges_digests(open_ranges(tmp_path / "copy")), archive)
    assert files(store) == before


def point_at(store, engine):
    """A store names its model by path, and the checkpoint lies elsewhere on each machine."""
    root = json.loads((store / "zarr.json").read_text())
    root["attributes"]["model"] = engine.path
    (store / "zarr.json").write_text(json.dumps(root))


def assert_extends(trace, old):
    """The old rows, requests, labels and steps are at the start, as they were."""
    trace.verify()
    assert trace.complete
    assert_plain_xarray_agrees(trace.path)
    start = trace.select(request=old.requests.index.tolist())
    for name, variable in old.dataset.variables.items():
        np.testing.assert_array_equal(start.dataset[name].values.tolist(), variable.values.tolist())
    pd.testing.assert_frame_equal(trace.requests.loc[old.requests.index], old.requests)
    pd.testing.assert_frame_equal(trace.steps.loc[old.steps.index], old.steps)


@pytest.mark.engine(MIXTRAL)
@released(*stores.CAPTURES)
def test_a_capture_appends_to_it_and_joins_it(llm, engine, archive, store, tmp_path):
    point_at(store, engine)
    old = open_trace(shutil.copytree(store, tmp_path / "old"))
    new = stores.capture(llm, name_of(archive), tmp_path / "new")
    assert_is_concatenation(open_trace([old.path, new.path]), [old, new])
    trace = stores.capture(llm, name_of(archive), store, "a")
    assert_extends(trace, old)
    added = trace.select(request=[3, 4, 5])
    assert added.requests.prompt.tolist() == old.requests.prompt.tolist()
    for site, values in new.dataset.data_vars.items():
        np.testing.assert_allclose(added.dataset[site], values, rtol=1e-3, atol=1e-4)


def assert_resumes(llm, engine, store, tmp_path):
    point_at(store, engine)
    old = open_trace(shutil.copytree(store, tmp_path / "old"))
    assert 0 < len(old) < len(stores.CORPUS)
    trace = stores.collect(llm, store)
    assert_extends(trace, old)
    assert trace.requests.prompt.tolist() == stores.CORPUS
    assert trace.requests.parity.tolist() == ["even", "odd"] * 10
    assert_values(trace.select(request=slice(len(old), None)), engine.path)
    return old, trace


@pytest.mark.engine(MIXTRAL)
@released("interrupted")
def test_collect_resumes_it(llm, engine, store, tmp_path):
    assert_resumes(llm, engine, store, tmp_path)


@pytest.mark.engine(MIXTRAL)
@released("interrupted")
def test_collect_resumes_it_with_more_columns(llm, engine, store, tmp_path, monkeypatch):
    def with_more(requests, *others):
        columns = request_columns(requests, *others)
        more = {"sensor": np.full(len(columns["position"]), GIVEN["sensor"], object)}
        return (
            columns | more | {"requests/images": np.full(len(requests), GIVEN["requests/images"])}
        )

    monkeypatch.setattr("lensvllm.store.request_writer.request_columns", with_more)
    with later_schema():
        old, trace = assert_resumes(llm, engine, store, tmp_path)
    assert trace.select(sensor="").requests.index.tolist() == old.requests.index.tolist()
    assert trace.select(sensor="text", images=2).requests.index[0] == len(old)
    # The workers report neither of these, so they hold their fill values in every step.
    assert not trace.steps.shared.any()
    assert trace.steps.watts_0.isna().all()
