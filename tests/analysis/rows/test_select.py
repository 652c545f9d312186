from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from lensvllm.errors import UsageError
from tests.support.traces import END, random_sites, request, write_trace


def places(trace):
    rows = trace.dataset
    return [f"{r}.{p}" for r, p in zip(rows.request.values, rows.position.values, strict=True)]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"domain": "y"}, "1.0 1.1"),
        ({"request": [1]}, "1.0 1.1"),
        ({"prompt_tokens": slice(None, 3)}, "1.0 1.1"),
        ({"prompt": lambda text: "ba" in text}, "0.0 0.1 0.2 0.3"),
        ({"generated": True}, "0.3"),
        ({"token_text": {"b", "c"}}, "0.1 0.3 1.1"),
        ({"position": range(1, 3)}, "0.1 0.2 1.1"),
        ({"position": slice(1, 3)}, "0.1 0.2 1.1"),
        ({"position": slice(1, None, 2)}, "0.1 0.3 1.1"),
        ({"position": range(3, 0, -2)}, "0.1 0.3 1.1"),
        ({"position": -1}, "0.3 1.1"),
        ({"position": [0, -1]}, "0.0 0.3 1.0 1.1"),
        ({"position": -3}, "0.1"),
        ({"position": slice(-3, -1)}, "0.1 0.2 1.0"),
        ({"position": slice(-3, None, 2)}, "0.1 0.3 1.0"),
        ({"request": -1}, "1.0 1.1"),
        ({"position": np.int32(2)}, "0.2"),
        ({"position": xr.DataArray([2, 3])}, "0.2 0.3"),
        ({"domain": "x", "token_id": ord("a")}, "0.0 0.2"),
        ({"where": [False] * 5 + [True]}, "1.1"),
        ({"where": lambda d: (d.expert_ids.sel(moe_layer=1) == 2).any("slot")}, "0.1 0.3 1.1"),
        ({"where": lambda d: d.position > 0, "domain": "y"}, "1.1"),
    ],
)
def test_conditions_pick_rows_and_keep_request_numbers(small, conditions, expected):
    part = small.select(**conditions)
    assert places(part) == expected.split()
    assert part.requests.index.tolist() == sorted({int(p[0]) for p in expected.split()})
    assert part.requests.rows.sum() == len(expected.split())


def test_selections_chain_and_leave_the_whole_as_it_was(small):
    part = small.select(position=slice(1, None)).select(moe_layer=3).select(token_text="b")
    assert places(part) == ["0.1", "1.1"]
    assert part.dataset.expert_ids.values.tolist() == [[[2, 0]], [[2, 3]]]
    assert part[1].expert_ids.sel(position=1, moe_layer=3).values.tolist() == [2, 3]
    assert len(places(small)) == 6


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (-1, [2]),
        ([2, 0], [0, 2]),
        (slice(1, None), [1, 2]),
        (slice(-1), [0, 1]),
        (range(9), [0, 1, 2]),
    ],
)
def test_layers_narrow_by_their_numbers(uniform, layers, expected):
    part = uniform.select(layer=layers)
    assert part.dataset.layer.values.tolist() == expected
    assert np.array_equal(part[3].resid_post, uniform[3].resid_post.sel(layer=expected))


@pytest.mark.parametrize("site", ["resid_post", "router_logits"])
@pytest.mark.parametrize("rows", [slice(3, 9000, 7), slice(5, 5), [9000, 2, 2], 4])
@pytest.mark.parametrize("rest", [([0, 2],), ([2, 0, 2], [9, 1]), (1, [3, 4, 11]), ([],)])
def test_lists_along_any_dimension_read_what_numpy_would(uniform, site, rows, rest):
    lazy = uniform._snapshot.rows[site].variable
    assert np.array_equal(lazy[rows, *rest], lazy.compute()[rows, *rest])


def test_a_selection_of_layers_saves_with_its_layout_and_rules(uniform, tmp_path):
    part = uniform.select(request=[5, 7], layer=1, moe_layer=[0, 2])
    saved = part.save(tmp_path / "t", progress=False)
    xr.testing.assert_equal(saved.dataset, part.dataset)
    assert list(saved.rules) == list(part.rules) == [0, 2]
    assert xr.open_zarr(saved.path).layout["layers"] == [1]


def test_every_special_row_goes_and_roles_select(tmp_path):
    roles = np.array(["template", "user", "template", "assistant", "assistant"], object)
    chat = replace(request([END, 97, END, 98, END]), roles=roles, turns=np.array([-1, 0, -1, 1, 1]))
    trace = write_trace(tmp_path / "t", [chat], random_sites(5))
    assert places(trace.select(special=False)) == ["0.1", "0.3"]
    assert places(trace.select(role="assistant", special=False)) == ["0.3"]


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"domian": "a"}, "Did you mean 'domain'"),
        ({"domain": "aa"}, "the values of domain are 'a', 'b'. Did you mean 'a'"),
        ({"domain": ["a", "c"]}, "domain='c' selects nothing"),
        ({"domain": []}, "selects nothing"),
        ({"request": [0, 40]}, "request runs from 0 to 39"),
        ({"request": [True, False] * 20}, "A mask goes in where="),
        ({"position": -501}, "count back from each request's last row"),
        ({"role": "assistant"}, r"llm\.chat"),
        ({"special": "False"}, "holds truth values"),
        ({"domain": slice(1, 2)}, "a slice needs numbers"),
        ({"domain": "a", "request": 1}, "The selection is empty"),
        ({"position": lambda p: ~(p > 3)}, "'not' in place of '~'"),
        ({"position": lambda p: p == p.max()}, "one value at a time"),
        ({"expert": 3}, "where="),
        ({"layer": 3}, "has layers 0 to 2"),
        ({"layer": []}, "selects no layer"),
        ({"where": np.ones(40, bool)}, "each of the 20,000 rows"),
        ({"where": np.arange(20_000)}, "takes truth values"),
        ({"where": np.zeros(20_000, bool)}, "false for every row"),
        ({"where": lambda d: d.expert_ids == 0}, r"Reduce \['moe_layer', 'slot'\]"),
    ],
)
def test_a_bad_or_empty_selection_says_what_to_do(uniform, conditions, message):
    with pytest.raises(UsageError, match=message):
        uniform.select(**conditions)


def test_a_mask_from_other_rows_of_the_same_length_is_refused(uniform):
    mask = uniform.select(domain="a").dataset.token_id == 97
    with pytest.raises(UsageError, match="computed from other rows"):
        uniform.select(domain="b").select(where=mask)


def test_layer_on_a_trace_of_routing_alone_suggests_moe_layer(small):
    with pytest.raises(UsageError, match="Did you mean moe_layer="):
        small.select(layer=1)
