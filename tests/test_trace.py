import subprocess
import sys

import numpy as np
import pytest

from lensvllm.errors import NoSuchRequestError, WrongTypeError
from lensvllm.plan.routing import RoutingRule
from tests.support.traces import random_sites, random_trace


@pytest.fixture
def trace(tmp_path):
    return random_trace(tmp_path / "t", ["ab", "cde", "f"])


def test_a_request_is_a_dataset_indexed_by_position(trace):
    assert len(trace) == 3
    assert np.array_equal(trace[1].resid_post.sel(position=2), random_sites(6)["resid_post"][4])
    assert ["".join(rows.token_text.values) for rows in trace] == ["ab", "cde", "f"]


def test_a_selection_is_indexed_by_place_and_keeps_the_numbers(trace):
    part = trace.select(request=[0, 2])
    assert part[1].request.values.tolist() == part[-1].request.values.tolist() == [2]
    assert part.vocabulary.decode(part.token_ids(2)) == "f"
    with pytest.raises(NoSuchRequestError, match="has 2 requests"):
        part[2]
    with pytest.raises(NoSuchRequestError, match="no request 1"):
        part.token_ids(1)


def test_indexing_by_a_site_points_to_the_dataset(trace):
    with pytest.raises(WrongTypeError, match=r"trace\.dataset"):
        trace["resid_post"]


def test_rules_are_given_by_layer(trace):
    assert trace.rules == dict.fromkeys(range(3), RoutingRule(8, 2))


def test_analysis_imports_no_engine_and_no_drawing_library(trace):
    code = (
        "import sys, lensvllm\n"
        "lensvllm.open_trace(sys.argv[1]).select(request=1).experts.utilization()\n"
        "print(sorted({'vllm', 'torch', 'transformers', 'plotly'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, trace.path], text=True) == "[]\n"
