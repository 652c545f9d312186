"""Reading in forked workers, after the parent has read."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.stores import numbered, values

READER = """
import multiprocessing, sys, lensvllm

trace = lensvllm.open_trace(sys.argv[1])

def read(number, trace=trace):
    rows = trace.select(request=number)
    first = trace[number].resid_post.values[0, 0, 0]
    assert first == rows.dataset.resid_post.values[0, 0, 0]
    assert rows.experts.counts().sum() > 0
    return float(first)

read(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(read, range(4)))
    print(*pool.starmap(read, [(number, trace) for number in range(4)]))

from torch.utils.data import DataLoader

loader = DataLoader(range(4), None, num_workers=2, collate_fn=read, multiprocessing_context="fork")
print(*loader)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_a_pool_and_a_data_loader_read_after_their_parent_has(tmp_path):
    command = [sys.executable, "-c", READER, numbered(tmp_path / "t", range(4)).path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as reader:
        try:
            printed = reader.communicate(timeout=120)[0]
        except subprocess.TimeoutExpired:
            os.killpg(reader.pid, signal.SIGKILL)
            raise
    expected = [values(number)["resid_post"][0, 0, 0] for number in range(4)]
    assert list(map(float, printed.split())) == expected * 3
