"""The steering example, on the model that it was written for."""

import re

import pytest

from tests.support.fleet import SMOLLM
from tests.support.scripts import run_example_on


@pytest.mark.engine(SMOLLM)
def test_the_example_turns_the_mood_both_ways(llm, tmp_path):
    printed = run_example_on("steering.py", llm, tmp_path)
    openings = re.findall(r"(?m)^  ([+-]\d): ['\"] ((?:a )?\w+)", printed)
    assert openings == [
        *[("-2", "terrible"), ("+0", "amazing"), ("+2", "amazing")],
        *[("-2", "a nightmare"), ("+0", "a whirlwind"), ("+2", "fantastic")],
    ]
