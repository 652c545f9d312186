"""``Clamp``, and ``Patch`` from an array, against the same changes by hand."""

import numpy as np
import pytest
import xarray as xr

from lensvllm import Clamp, LensError, Patch, capture, intervene
from tests.server.fleet import complete, on_one
from tests.support.by_hand import Change
from tests.support.fleet import LLAMA, MIXTRAL, TP
from tests.support.servers import KEY
from tests.support.treated import assert_cases, setting, vector

DIRECTION, ROWS = vector(128), vector(3, 128, seed=1)
UNIT = DIRECTION / DIRECTION.norm()


def clamped(layer, low, high, positions=None):
    def change(rows):
        along = rows @ UNIT
        return rows + (along.clamp(low, high) - along)[:, None] * UNIT

    return Change("resid_post", layer, change, positions)


@pytest.mark.engine(LLAMA, MIXTRAL, TP)
def test_each_is_the_change_by_hand(llm, engine):
    by_layer = xr.DataArray(ROWS[:2], {"layer": [2, 0]}, ("layer", "hidden"))
    placed = xr.DataArray(ROWS[:2], {"position": ("token", [4, 1])}, ("token", "hidden"))
    caps = xr.DataArray([-3.0, -1.0], {"layer": [2, 1]})
    heads = ROWS[0, :64].view(2, 32)
    cases = {
        "value": (Clamp(1, DIRECTION, 6, positions=-1), clamped(1, 6, 6, [5])),
        "bounds": (Clamp(1, 7 * DIRECTION, min=-0.2, max=0.3), clamped(1, -0.2, 0.3)),
        "caps": (Clamp([1, 2], DIRECTION, max=caps), [clamped(1, None, -1), clamped(2, None, -3)]),
        "one row": (Patch(ROWS[0], 1, positions=[2, 6]), setting("resid_post", 1, ROWS[0], [2, 6])),
        "rows": (Patch(ROWS, 1, positions=[4, 0, -1]), setting("resid_post", 1, ROWS, [4, 0, 5])),
        "from 0": (Patch(ROWS.tolist(), 1), setting("resid_post", 1, ROWS, [0, 1, 2])),
        "placed": (Patch(placed, 1), setting("resid_post", 1, ROWS[:2], [4, 1])),
        "layers": (
            Patch(by_layer, [0, 2], "mlp_out", positions=3),
            [setting("mlp_out", 0, ROWS[1], [3]), setting("mlp_out", 2, ROWS[0], [3])],
        ),
        "heads": (
            Patch(heads, 1, head=[1, 0]),
            setting("z", 1, heads.flip(0).flatten().repeat(2), None, slice(64)),
        ),
    }
    trace = assert_cases(llm, engine.path, cases, ["resid_post"])
    assert "clamped" in repr(trace)


@pytest.mark.engine(LLAMA)
def test_what_could_mean_two_things_is_refused(llm):
    for given, said in (
        (Clamp(1, DIRECTION), "either value="),
        (Clamp(1, DIRECTION, 1, max=2), "either value="),
        (Clamp(1, DIRECTION, min=2, max=1), "above its max"),
        (Clamp(1, 0 * DIRECTION, 1), "length 0"),
        (Clamp([1, 2], DIRECTION, [1, 2, 3]), "one for each of the 2 layers"),
        (Patch(ROWS, [0, 1, 2]), "xarray with a layer coordinate"),
        (Patch(ROWS[:, :5], 1), r"shape \(3, 5\)"),
        (Patch(ROWS, 1, source_positions=0), "Index it instead"),
    ):
        with pytest.raises(LensError, match=said):
            intervene(llm, given).__enter__()


@on_one
def test_a_server_takes_both(server):
    changes = [Clamp(1, DIRECTION, max=-2, positions="all"), Patch(ROWS, 2, positions=[3, 0, 1])]
    with capture(server.url, sites="resid_post", interventions=changes, api_key=KEY) as trace:
        complete(server.openai(trace.base_url), [40, 41, 42, 43])
    rows = trace.dataset.resid_post.values
    assert (rows[:, 1] @ UNIT.numpy()).max() == pytest.approx(-2, abs=1e-4)
    np.testing.assert_allclose(rows[[3, 0, 1], 2], ROWS, atol=1e-6)
