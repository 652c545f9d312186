"""Releases add columns. Each must read and extend the stores of those before it and after it."""

import numpy as np
import pytest
import xarray as xr
import zarr

from lensvllm import open_trace
from lensvllm.errors import DamagedStoreError
from lensvllm.store import schema
from lensvllm.store.manifest import Manifest
from tests.support.later_schema import FILL, GIVEN, later_schema
from tests.support.stores import add, assert_holds, files, text, writer


def write(store, numbers, mode="w-"):
    """Each request takes one step of one worker, and fills every column of the schema."""
    tables = [path for path in schema.table_columns() if path.startswith(("steps/", "workers/"))]
    with writer(store, mode) as out:
        for number in numbers:
            values = {path: np.array([number * path.endswith("/step")]) for path in tables}
            if "sensor" in schema.ROW_COORDINATES:
                values |= {path: np.array([value]) for path, value in GIVEN.items()}
                values["sensor"] = values["sensor"].repeat(len(text(number)))
            out.append(values)
            add(out, [number])
        out.commit(complete=True)
    return open_trace(store)


def write_later(*arguments):
    with later_schema():
        return write(*arguments)


def expected(numbers, given):
    """The added columns of these requests, if only those in ``given`` were written with them."""
    columns = {path: [(GIVEN if n in given else FILL)[path] for n in numbers] for path in GIVEN}
    return columns | {"sensor": np.repeat(columns["sensor"], [len(text(n)) for n in numbers])}


def assert_reads(trace, numbers, given):
    assert_holds(trace, numbers)
    trace.verify()
    read = [trace.dataset.sensor, trace.requests.images, trace.steps.shared, trace.steps.watts_0]
    for values, truth in zip(read, expected(numbers, given).values(), strict=True):
        np.testing.assert_array_equal(np.asarray(values), truth)
    assert [values.dtype for values in read[1:]] == ["int32", "bool", "float32"]


def assert_stores(store, numbers, given):
    """The columns are in the files, where plain xarray finds them."""
    for path, truth in expected(numbers, given).items():
        group, _, name = path.rpartition("/")
        assert xr.open_zarr(store, group=group)[name].values.tolist() == pytest.approx(
            list(truth), nan_ok=True
        )
    assert "sensor" in xr.open_zarr(store).coords
    assert_reads(open_trace(store), numbers, given)


def test_a_column_that_the_store_lacks_reads_as_its_fill_value(tmp_path):
    write(tmp_path / "t", range(20))
    before = files(tmp_path / "t")
    with later_schema():
        trace = open_trace(tmp_path / "t")
        assert_reads(trace, range(20), given=())
        assert len(trace.select(sensor="", images=-1)) == 20
        trace.save(tmp_path / "copy", progress=False)
    assert files(tmp_path / "t") == before
    assert_stores(tmp_path / "copy", range(20), given=())


def test_appending_adds_the_columns_that_the_store_lacks(tmp_path):
    write(tmp_path / "t", range(20))
    write_later(tmp_path / "t", range(20, 23), "a")
    assert_stores(tmp_path / "t", range(23), given=range(20, 23))


def test_an_append_that_fails_while_adding_columns_leaves_the_store_whole(tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError("the disk is gone")

    write(tmp_path / "t", range(20))
    with monkeypatch.context() as patch:
        patch.setattr(Manifest, "write", fail)
        with pytest.raises(OSError, match="the disk is gone"):
            write_later(tmp_path / "t", [20], "a")
    assert_holds(open_trace(tmp_path / "t"), range(20))
    write_later(tmp_path / "t", [20], "a")
    assert_stores(tmp_path / "t", range(21), given=[20])


def test_columns_of_a_later_release_are_read_saved_and_extended(tmp_path):
    write_later(tmp_path / "t", range(5))
    trace = write(tmp_path / "t", range(5, 23), "a")
    assert_stores(tmp_path / "t", range(23), given=range(5))
    trace.save(tmp_path / "copy", progress=False)
    assert_stores(tmp_path / "copy", range(23), given=range(5))
    some = trace.select(request=[4, 5], position=[0, 1]).save(tmp_path / "some", progress=False)
    assert some.dataset.sensor.values.tolist() == ["text", "text", "", ""]
    assert some.requests.images.tolist() == [2, -1]


@pytest.mark.parametrize("reader", [later_schema, pytest.MonkeyPatch.context], ids=["later", "now"])
@pytest.mark.parametrize("given", [range(3), range(3, 6)], ids=["first", "last"])
def test_a_join_has_the_columns_of_all_its_stores(tmp_path, reader, given):
    for name, numbers in {"a": range(3), "b": range(3, 6)}.items():
        (write_later if numbers == given else write)(tmp_path / name, numbers)
    with reader():
        joined = open_trace([tmp_path / "a", tmp_path / "b"])
        assert_reads(joined, range(6), given)
        joined.save(tmp_path / "copy", progress=False)
    assert_stores(tmp_path / "copy", range(6), given)


def test_a_column_that_ends_early_reads_as_fill_from_there(tmp_path):
    """Release 0.1.0 leaves it so when it appends to a later release's store."""
    write_later(tmp_path / "t", range(5))
    with pytest.MonkeyPatch.context() as patch:
        every, known = Manifest.columns, schema.table_columns()
        patch.setattr(
            Manifest, "columns", lambda m: {p: n for p, n in every(m).items() if p in known}
        )
        write(tmp_path / "t", range(5, 20), "a")
    assert zarr.open_group(tmp_path / "t", mode="r")["requests/images"].shape == (5,)
    assert_reads(open_trace(tmp_path / "t"), range(20), given=range(5))
    write_later(tmp_path / "t", [20], "a")
    assert_stores(tmp_path / "t", range(21), given=[*range(5), 20])


def test_a_label_keeps_its_name_when_a_column_takes_it(tmp_path):
    write(tmp_path / "t", range(2)).label(sensor=["a", "b"], images=["c", "d"])
    trace = write_later(tmp_path / "t", [], "a").save(tmp_path / "copy", progress=False)
    assert trace.requests.images.tolist() == ["c", "d"]
    assert set(trace.dataset.sensor.values) == {"a", "b"}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("path", ["position", "requests/rows", "workers/rank"])
@pytest.mark.parametrize("harm", ["removed", "shortened"])
def test_a_column_that_rows_cannot_do_without_is_never_filled(tmp_path, path, harm):
    write(tmp_path / "t", range(3))
    root = zarr.open_group(tmp_path / "t", mode="r+", use_consolidated=False)
    if harm == "removed":
        del root[path]
    else:
        root[path].resize((1,))
    zarr.consolidate_metadata(tmp_path / "t")
    with pytest.raises(DamagedStoreError, match=path):
        open_trace(tmp_path / "t")
