"""Positions and vectors as users give them, against cases worked by hand."""

import numpy as np
import pytest
import xarray as xr

from lensvllm import LensError, Steer
from lensvllm.plan.positions import check_positions, position_runs
from lensvllm.plan.vectors import directions_by_layer, per_layer


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, [0, 1, 2, 3, 4, 5, 6]),
        ("sampling", [3, 4, 5, 6]),
        ([-1, 5, 0], [3, 5, 0]),
        (xr.DataArray([2, -4]), [2, 0]),
        (slice(-9, None), [0, 1, 2, 3]),
        (slice(None, -1, 2), [0, 2]),
        (slice(-1, 6), [3, 4, 5]),
        (-5, []),
    ],
)
def test_negative_positions_count_from_the_end_of_the_prompt(given, expected):
    runs = position_runs(check_positions(given, "positions"), prompt_length=4)
    assert [position for run in runs for position in range(7) if position in run] == expected


@pytest.mark.parametrize("given", ["last", "promt", 1.5, [], [True], slice(0.5, 2), slice(0, 4, 0)])
def test_what_names_no_positions_is_refused(given):
    with pytest.raises(LensError, match="positions"):
        check_positions(given, "positions")


def test_an_xarray_gives_each_layer_its_own_vector_and_a_matrix_goes_in_order():
    labelled = xr.DataArray([[1, 3, 5], [2, 4, 6]], {"layer": [0, 4, 7]}, ("hidden", "layer"))
    assert per_layer(labelled, [7, 0], (2,), "vector", "site").tolist() == [[5, 6], [1, 2]]
    assert per_layer([[1, 2], [3, 4]], [7, 0], (2,), "vector", "site").tolist() == [[1, 2], [3, 4]]


def test_a_matrix_of_directions_is_shared_by_the_layers():
    names, units = directions_by_layer([[3, 4], [0, 2]], [7, 0], (2,), "direction", "site")
    assert names == [0, 1]
    np.testing.assert_allclose(units, [[[0.6, 0.8], [0, 1]]] * 2)


def test_an_intervention_prints_short():
    given = Steer(3, np.ones(4096), 2.0, positions=range(9))
    assert repr(given) == "Steer(layer=3, vector=<array (4096,)>, scale=2.0, positions=range(0, 9))"
