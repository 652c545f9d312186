"""Stores on an S3 server, and analyses on a dask cluster, both on loopback."""

import itertools
import logging
import multiprocessing
import threading

import fsspec
import numpy as np
import pytest
import xarray as xr

from lensvllm import open_trace
from lensvllm.errors import DamagedStoreError, StoreError, StoreExistsError, StoreNotFoundError
from lensvllm.store.location import RemoteFile
from tests.support.stores import add, assert_holds, assert_rows, numbered, values, writer

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto's own server lists all its services again at every request.
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": nowhere,
        "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": variables["AWS_ENDPOINT_URL"]})
        fs = fsspec.filesystem("s3")
        fs.mkdir("traces")
        yield fs
        type(fs).clear_instance_cache()
    server.shutdown()


@pytest.fixture
def url(s3):
    return f"s3://traces/{next(NUMBERS)}/t.zarr"


def test_a_store_on_s3_is_written_appended_labelled_and_read(url, tmp_path):
    first = numbered(url, range(4))
    with pytest.raises(StoreExistsError):
        numbered(url, [])
    trace = numbered(url, range(4, 6), "a").label(kind=["a", "b"] * 3)
    assert trace.path == url
    assert_rows(first.dataset, range(4))
    assert_rows(xr.open_zarr(url, chunks=None), range(6))
    joined = open_trace([numbered(tmp_path / "local", [9]).label(kind="b").path, url])
    assert_holds(joined.select(kind="b"), [9, 1, 3, 5])


def test_replacing_on_s3_waits_for_the_first_commit_and_leaves_nothing_else(s3, url, tmp_path):
    old = numbered(tmp_path / "local", range(5)).save(url)
    with writer(url, "w") as out:
        add(out, [9])
        assert open_trace(url).dataset.sizes == old.dataset.sizes
        out.commit(complete=True)
    assert_holds(open_trace(url), [9])
    with pytest.raises(DamagedStoreError, match="was replaced"):
        old.dataset.resid_post.compute()
    s3.invalidate_cache()
    keys = s3.find(url.removesuffix("/t.zarr"))
    assert not [key for key in keys if "/." in key or key.endswith("resid_post/c.1.0.0")]


def test_damage_on_s3_is_an_error_and_a_shard_replaced_midway_is_not(s3, url, monkeypatch):
    trace, original, key = numbered(url, [0, 1]), RemoteFile.spans, f"{url}/resid_post/c.0.0.0"

    def replaced_first(file, spans):
        monkeypatch.setattr(RemoteFile, "spans", original)
        numbered(url, [2], "a")
        return original(file, spans)

    lazy = trace[1].resid_post.sel(layer=2).data
    monkeypatch.setattr(RemoteFile, "spans", replaced_first)
    assert np.array_equal(lazy.compute(), values(1)["resid_post"][:, 2])
    for harm in (
        lambda: s3.pipe(key, s3.cat(key)[9:]),
        lambda: s3.pipe(key, b""),
        lambda: s3.rm(key),
    ):
        harm()
        with pytest.raises(DamagedStoreError, match=r"c\.0\.0\.0"):
            lazy.compute()


def test_a_second_writer_without_a_lock_stops_the_first_at_its_next_commit():
    url = "memory://second-writer"
    with writer(url) as out:
        add(out, [0])
        numbered(url, [1], "a")
        with pytest.raises(StoreError, match="by someone else"):
            out.commit()
    assert_holds(open_trace(url), [1])
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_url_that_looks_like_a_pattern_harms_no_other_store():
    numbered("memory://patterns/run1", [7])
    numbered("memory://patterns/run[1]", range(5))
    assert_holds(numbered("memory://patterns/run[1]", [2], "w"), [2])
    assert_holds(open_trace("memory://patterns/run1"), [7])
    fsspec.filesystem("memory").rm("memory://patterns", recursive=True)


def test_a_missing_bucket_or_key_is_a_clear_error(url):
    with pytest.raises(StoreNotFoundError, match="nothing is there"):
        open_trace(url)
    with pytest.raises(StoreError, match="Cannot write to s3://no-bucket"):
        numbered("s3://no-bucket/t", [0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_reads_from_s3(url):
    batches = numbered(url, [1]).batches(layer=0)
    child = multiprocessing.get_context("fork").Process(target=list, args=(batches,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_analyses_run_on_a_distributed_cluster(tmp_path):
    from distributed import Client, LocalCluster

    stores = [numbered(tmp_path / str(n), range(n, n + 10)).path for n in (0, 10)]
    trace = open_trace(stores).select(position=slice(1, None))
    analyses = [
        lambda: trace.experts.counts(by="source"),
        lambda: trace.experts.margin().compute(),
        lambda: trace.pool(),
        lambda: trace.dataset.resid_post.mean("token").compute(),
    ]

    def executed(dask_worker):
        return dask_worker.state.executed_count

    expected = [analysis() for analysis in analyses]
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        for analysis, local in zip(analyses, expected, strict=True):
            before = sum(client.run(executed).values())
            xr.testing.assert_allclose(analysis(), local)
            assert sum(client.run(executed).values()) > before
