import re

import pytest

from lensvllm import LensError
from tests.support.traces import random_trace
from tests.views import cases


def places(trace):
    return list(
        zip(*(trace.dataset[n].values.tolist() for n in ("request", "position")), strict=True)
    )


def test_a_match_takes_every_token_that_it_touches_and_writes_nothing(tmp_path):
    trace = cases.by_hand(tmp_path / "t.zarr")
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert places(trace.search("T SA")) == [(0, 1), (0, 2), (0, 4), (0, 5)]
    assert places(trace.search(re.compile(r"1 \d|^the"))) == [(0, 0), (1, 2), (1, 3)]
    assert places(trace.select(position=slice(2, 5)).search("cat saw")) == [(0, 2), (0, 4)]
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_characters_of_several_tokens_and_either_form_of_an_accent_are_found(tmp_path):
    trace = random_trace(tmp_path / "t.zarr", ["a猫b.", "caf\u00e9", "cafe\u0301"])
    assert places(trace.search("猫")) == [(0, 1), (0, 2), (0, 3)]
    assert places(trace.search(".")) == [(0, 5)]
    assert places(trace.search("\u00c9")) == [(1, 3), (1, 4), (2, 3), (2, 4), (2, 5)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("cat x", "No row"),
        (re.compile("CAT|z*"), "No row"),
        ("", "1 to 10,000"),
        (re.compile(b"a"), "must be a text"),
    ],
)
def test_what_matches_nothing_is_refused(tmp_path, text, said):
    with pytest.raises(LensError, match=said):
        cases.by_hand(tmp_path / "t.zarr").search(text)
