"""Blosc's settings belong to the whole process, and so to the user."""

import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from numcodecs import blosc

from lensvllm.store import schema
from lensvllm.store.shards import Grid
from tests.support.cache import ROOT
from tests.support.traces import random_sites, request, write_trace

# Importing zarr changes `use_threads`, so this needs a process that has not done so.
USER = """
import sys
from numcodecs import blosc

blosc.use_threads = True
blosc.set_nthreads(3)

import lensvllm
from tests.support.traces import random_trace

[getattr(lensvllm, name) for name in lensvllm.__all__]
random_trace(sys.argv[1], ["some text"]).dataset.compute()
print(blosc.use_threads, blosc.get_nthreads())
"""


def test_importing_writing_and_reading_leave_the_settings_alone(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", USER, tmp_path / "t"], cwd=ROOT)
    assert printed.split() == [b"True", b"3"]


@pytest.mark.parametrize("use_threads", [None, True, False])
def test_stores_are_exact_under_the_user_s_settings(tmp_path, monkeypatch, use_threads):
    monkeypatch.setattr(blosc, "use_threads", use_threads)
    monkeypatch.setenv("BLOSC_CLEVEL", "9")
    # True float32 hardly shrinks, so full chunks are stored in uncompressed frames.
    sites = random_sites(3, layers=1, hidden=64)
    trace = write_trace(tmp_path / "t", [request("abc")], sites)
    for dataset in (trace.dataset, xr.open_zarr(tmp_path / "t", chunks=None)):
        assert np.array_equal(dataset.resid_post, sites["resid_post"])


@pytest.mark.parametrize("use_threads", [None, True, False])
def test_the_main_thread_takes_blosc_s_lock_only_if_the_user_asks(monkeypatch, use_threads):
    def watched(call):
        return lambda *arguments: (took.append(blosc._get_use_threads()), call(*arguments))[1]

    took, grid = [], Grid.of(schema.column("token", "int64").document())
    monkeypatch.setattr(blosc, "use_threads", use_threads)
    for name in ("compress", "decompress"):
        monkeypatch.setattr(blosc, name, watched(getattr(blosc, name)))
    values = np.arange(grid.band_rows)
    assert np.array_equal(grid.decode(b"".join(grid.encode(values))), values)
    assert took == [bool(use_threads)] * 2
    assert blosc.use_threads is use_threads
