from functools import partial

import numpy as np
import pytest

from lensvllm.interventions.hook_digest import hook_digest

CELL = """
calls = []
DIRECTION = np.array([1.0, {direction}])

def helper(values):
    return values + {offset}

def hook(rows, scale={scale}):
    calls.append(1)
    return (lambda: helper(rows.values {sign} DIRECTION) * scale)()

class Scaler:
    def __init__(self):
        self.by = {by}

    def __call__(self, rows):
        return hook(rows) * self.by
"""
SAME = {"direction": 2, "offset": 3, "scale": 4, "sign": "@", "by": 5}


def digests(file="cell", blank_lines=0, **changes):
    names = {"np": np, "__name__": "notebook"}
    exec(compile("\n" * blank_lines + CELL.format(**SAME | changes), file, "exec"), names)
    names["calls"] += [1] * blank_lines
    return [hook_digest(f) for f in (names["hook"], partial(names["hook"]), names["Scaler"]())]


def test_the_same_code_in_another_cell_is_the_same_hook():
    assert digests("other cell", blank_lines=3) == digests()


@pytest.mark.parametrize("change", [{"direction": 0}, {"offset": 0}, {"scale": 0}, {"sign": "*"}])
def test_other_code_or_values_make_another_hook(change):
    assert not set(digests(**change)) & set(digests())


def test_an_object_s_own_values_count():
    assert digests(by=0)[2] != digests()[2]
