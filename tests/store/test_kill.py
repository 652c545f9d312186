"""``kill -9`` just before randomly chosen changes to files, and at random times."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

from lensvllm import open_trace
from lensvllm.disk import SCRATCH_VARIABLE, Scratch
from lensvllm.errors import StoreNotFoundError
from tests.store.victim import job
from tests.support.stores import assert_holds, assert_rows, numbered

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")

KILLS = int(os.environ.get("LENSVLLM_TEST_KILLS", 12))
"""For each kind of job. With 1000, every change to a file is tried."""


@pytest.fixture(scope="module")
def spools(tmp_path_factory):
    return tmp_path_factory.mktemp("spools")


@pytest.fixture(scope="module")
def run(spools):
    """Returns the words that the job printed, and whether it was killed."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.store.victim"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {SCRATCH_VARIABLE: str(spools)},
    ) as server:

        def ask(*order):
            print(*order, sep="\t", file=server.stdin, flush=True)
            *words, status = server.stdout.readline().split()
            assert status in ("0", "-9")
            return words, status == "-9"

        yield ask


def moments(run, store, *order):
    count = int(run(store, *order, 0)[0][-1].removeprefix("changes="))
    shutil.rmtree(store)
    return sorted(random.Random(0).sample(range(1, count + 1), min(KILLS, count)))


def assert_whole(store, first, stop, committed):
    trace = open_trace(store)
    numbers = range(first, first + len(trace))
    assert_holds(trace, numbers)
    assert all(int(number) in numbers for number in committed if number.isdigit())
    assert not trace.complete or numbers.stop == stop
    if numbers:
        assert trace.requests.square.tolist() == [number**2 for number in numbers]
    return trace


def assert_resumes(store, first, stop, mode="a"):
    job(store, mode, first, stop)
    trace = assert_whole(store, first, stop, [])
    assert trace.complete
    assert os.listdir(store.parent) == [store.name]
    assert not [*store.rglob("*.partial"), *store.glob(".*")]
    assert len(list(store.glob("labels/*/"))) == 1


def test_a_new_store_killed_at_any_change_opens_and_resumes(run, tmp_path):
    store, outcomes = tmp_path / "t", set()
    for moment in [1, 2, 3, 4, *moments(run, store, "a", 0, 8, "change")]:
        committed, killed = run(store, "a", 0, 8, "change", moment)
        assert killed
        if (store / "zarr.json").exists():
            outcomes.add(len(assert_whole(store, 0, 8, committed)))
            assert not open_trace(store).complete
            assert_resumes(store, 0, 8)
        else:
            with pytest.raises(StoreNotFoundError, match=r"nothing is there|was killed before"):
                open_trace(store)
            outcomes.add("not yet a store")
            assert_resumes(store, 0, 8, "w-")
        shutil.rmtree(store)
    assert outcomes >= {"not yet a store", 0, 3}


def test_a_resumed_store_killed_at_any_change_keeps_its_requests_and_labels(run, tmp_path):
    start, store = tmp_path / "start", tmp_path / "work" / "t"
    job(start, "a", 0, 5)
    shutil.copytree(start, store)
    for moment in moments(run, store, "a", 0, 7, "change"):
        shutil.copytree(start, store)
        committed, _ = run(store, "a", 0, 7, "change", moment)
        # Until its first commit, the new run has not touched the old one.
        untouched = open_trace(store).complete
        assert_whole(store, 0, 5 if untouched else 7, ["4", *committed])
        assert_resumes(store, 0, 7)
        shutil.rmtree(store)


@pytest.mark.parametrize("how", ["change", "two renames"])
def test_a_killed_replacement_leaves_the_old_trace_or_the_new_one(run, tmp_path, how):
    old, store, outcomes = tmp_path / "old", tmp_path / "work" / "t", set()
    job(old, "a", 0, 2)
    shutil.copytree(old, store)
    for moment in moments(run, store, "w", 30, 34, how):
        shutil.copytree(old, store)
        committed, _ = run(store, "w", 30, 34, how, moment)
        if store.exists() and open_trace(store).requests.prompt_index[0] == 30:
            assert_whole(store, 30, 34, committed)
            assert_resumes(store, 30, 34)
            outcomes.add("new")
        else:
            assert not committed
            assert (not store.exists() and how == "two renames") or open_trace(store).complete
            assert_resumes(store, 0, 2)
            outcomes.add("old")
        shutil.rmtree(store)
    assert outcomes == {"old", "new"}


def test_a_kill_between_two_renames_is_explained_and_undone(tmp_path):
    numbered(tmp_path / ".t.old-0123abcd", [0, 1])
    numbered(tmp_path / ".t.new-4567abcd", [30])
    with pytest.raises(StoreNotFoundError, match=r"old trace is at .*old-0123abcd"):
        open_trace(tmp_path / "t")
    assert_holds(numbered(tmp_path / "t", [2], "a"), [0, 1, 2])
    assert os.listdir(tmp_path) == ["t"]


def test_one_store_survives_kill_after_kill_at_random_times(run, tmp_path):
    store, times, lengths = tmp_path / "t", random.Random(0), set()
    job(store, "a", 0, 1)
    stop, slowness = 1, 1.0
    while len(lengths) < 8:
        stop += 12
        committed, _ = run(store, "a", 0, stop, "seconds", slowness * times.uniform(0.02, 0.12))
        trace = open_trace(store)
        # However busy the machine is, most kills must fall between the first commit and the last.
        slowness *= 0.7 if len(trace) == stop else 1 if committed else 2
        assert_whole(store, 0, len(trace) if trace.complete else stop, committed)
        lengths.add(len(trace))
        stop = len(trace)
    assert_resumes(store, 0, stop + 3)
    for consolidated in (True, False):
        assert_rows(xr.open_zarr(store, consolidated=consolidated, chunks=None), range(stop + 3))


def test_a_dead_process_s_spool_is_swept_and_a_live_one_s_is_not(
    run, spools, tmp_path, monkeypatch
):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(spools))
    # An earlier test may have killed a writer before it had locked its folder.
    for leftover in spools.iterdir():
        shutil.rmtree(leftover)
    live = Scratch()
    assert run(tmp_path / "t", "a", 0, 3, "change", 5)[1]
    dead = set(spools.iterdir()) - {live.path}
    later = Scratch()
    assert len(dead) == 1
    assert {live.path, later.path} == set(spools.iterdir())
