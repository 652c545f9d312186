"""A dict gives each layer its own heads, and each request its own positions."""

import itertools

import numpy as np
import pandas as pd
import pytest

from lensvllm import Ablate, ForceRouting, LensWarning, Patch, Steer, capture, intervene
from lensvllm.errors import UsageError
from lensvllm.plan.positions import check_by_request
from tests.engine.discovery.test_families import LLAMA, MIXTRAL
from tests.interventions.test_activations import donate
from tests.interventions.test_refusals import ONES, assert_refused
from tests.support.by_hand import by_hand
from tests.support.treated import (
    DONOR,
    PROMPT,
    REPORTED,
    adding,
    assert_cases,
    assert_logprobs,
    fed,
    setting,
    vector,
)
from tests.support.truth import generate, token_prompt


def heads(*numbers):
    return [32 * head + channel for head in numbers for channel in range(32)]


@pytest.mark.engine(LLAMA)
def test_a_dict_names_each_layers_own_heads_or_neurons(llm, engine):
    source, donor = donate(llm, engine.path, ["z"])
    cases = {
        "heads": (
            Ablate({2: [1, 3], -1: 0, 0: []}),
            [setting("z", 2, 0, columns=heads(1, 3)), setting("z", 3, 0, columns=heads(0))],
        ),
        "means, and a key of two layers": (
            Ablate({(2, 0): [2]}, mean=source),
            [setting("z", n, donor["z", n].mean(0), columns=heads(2)) for n in (0, 2)],
        ),
        "neurons": (
            Ablate({1: range(40), 2: [7]}, "mlp_hidden"),
            [
                setting("mlp_hidden", 1, 0, columns=slice(40)),
                setting("mlp_hidden", 2, 0, columns=[7]),
            ],
        ),
        "a patch": (
            Patch(source, {1: [0], 2: [3]}),
            [setting("z", n, donor["z", n], slice(6), heads(h)) for n, h in ((1, 0), (2, 3))],
        ),
    }
    trace = assert_cases(llm, engine.path, cases, ["resid_post"])
    account = trace.dataset.attrs["interventions"][0]
    assert account["heads_by_layer"] == {"2": [1, 3], "3": [0], "0": []}
    assert "zeroed 3 heads of z in layers 2, 3" in repr(trace)


@pytest.mark.engine(MIXTRAL)
@pytest.mark.filterwarnings("error")
def test_a_dict_of_positions_goes_by_request(llm, engine):
    added = vector(128)
    given = Steer(1, added, positions={0: [3], 1: [2], 3: "generated"})
    with capture(llm, layers=1, interventions=given) as trace:
        outputs = generate(llm, [PROMPT] * 4, 2, **REPORTED)
    for output, at in zip(outputs, ([3], [2], None, [6]), strict=True):
        assert_logprobs(engine.path, output, [adding("resid_post", 1, added, at)] if at else [])
    assert trace.requests.interventions.tolist() == ["0", "0", "", "0"]
    assert trace.dataset.attrs["interventions"][0]["positions"]["1"] == [2]
    assert "at each request's own positions; 3 of 4" in repr(trace)


@pytest.mark.engine(MIXTRAL)
@pytest.mark.filterwarnings("error")
def test_a_patch_takes_a_dict_on_either_side(llm, engine):
    with capture(llm, layers=1) as both:
        sources = generate(llm, [DONOR, token_prompt(5, 4)], 1)
    rows = [by_hand(engine.path, fed(one))["resid_post", 1] for one in sources]
    one = both.select(request=0)
    # For each request: its source, the source's positions, and its own.
    for patch, expected in [
        (Patch(both, 1, positions={0: 3, 1: -1}), [(0, [3], [3]), (1, [4], [5])]),
        (Patch(one, 1, positions={0: [1, 2], 1: 4}), [(0, [1, 2], [1, 2]), (0, [4], [4])]),
        (Patch(one, 1, positions={1: [1, 2]}, source_positions=5), [None, (0, [5], [1, 2])]),
        (Patch(both, 1, source_positions={1: 2}), [None, (1, [2], [2])]),
        (
            Patch(both, 1, source_requests=[1, 0], source_positions={0: 1, 1: 3}, positions=-1),
            [(1, [3], [5]), (0, [1], [5])],
        ),
    ]:
        with intervene(llm, patch):
            outputs = generate(llm, [PROMPT] * 2, 1, **REPORTED)
        for output, own in zip(outputs, expected, strict=True):
            changes = [setting("resid_post", 1, rows[own[0]][own[1]], own[2])] if own else []
            assert_logprobs(engine.path, output, changes, repr(patch))


def test_a_series_goes_by_request_only_if_its_index_says_so():
    series = pd.Series([3, 2, 5], [0, 1, 1])
    named = series.rename_axis("request")
    assert check_by_request(named, "positions") == {0: [3], 1: [2, 5]}
    assert check_by_request(named[:2].to_xarray(), "positions") == {0: [3], 1: [2]}
    with pytest.warns(LensWarning, match=r"tolist\(\).*to_dict\(\)"):
        assert check_by_request(series, "positions") == [3, 2, 5]


def test_an_endless_iterator_is_refused_as_the_intervention_is_made():
    with pytest.raises(UsageError, match="positions has more than"):
        Ablate(1, positions={0: itertools.count()})


@pytest.mark.engine(MIXTRAL)
def test_what_could_mean_two_things_is_refused(llm, tmp_path):
    with capture(llm) as source:
        generate(llm, [PROMPT] * 2, 1)
    each = np.stack([ONES, -ONES])
    refused = [
        (Ablate({1: [0]}, "attn_out"), "Leave the site out for heads"),
        (Ablate({1: [0]}, head=1), "Leave out head="),
        (Ablate({1: [4]}), "names 4, and z has heads 0 to 3"),
        (Ablate({3: [0], -1: [1]}), "names layer 3 twice"),
        (Ablate({}), "dict is empty"),
        (Ablate({1: None}), "must be an integer"),
        (Ablate({1: [0]}, direction=ONES), "direction= alone"),
        (Ablate([1, 2], head={1: [0], 2: [1]}), "in the place of the layers"),
        (Ablate([1, 2], direction={1: ONES, 2: -ONES}), "numbers as keys"),
        (Ablate(False, "embed"), "embed has no layers"),
        (Steer({1: 2.0}, ONES), "must be an integer"),
        (Steer({2, 1}, each), "as a list, not a set"),
        (Steer(1, ONES, match_norm="no"), "True or False"),
        (Steer(1, ONES, requests={0: [3]}), "must be an integer"),
        (Steer(1, ONES, requests=2**70), "request numbers"),
        (Steer(1, ONES, positions={}), "positions is empty"),
        (Steer(1, ONES, positions={0: []}), r"positions\[0\] is empty"),
        (Steer(1, ONES, positions={0: None}), r"positions\[0\] is None"),
        (Steer(1, ONES, positions={"0": 1}), "A request in positions"),
        (Steer(1, ONES, positions={0: 1}, requests=1), "needs no requests="),
        (Patch(source, 1, source_positions={2: 1}), "has no request 2"),
        (Patch(source, 1, source_positions={0: 1}, requests=[0, 1]), "requests that are used"),
        (Patch(source, 1, source_requests={1, 0}), "not a set"),
        (Patch(source, 1, positions={4, 1}, source_positions=[0, 1]), "not a set"),
        (ForceRouting(source, weights="no"), "True or False"),
        (ForceRouting({1: range(10**12)}), "has more than"),
        ({Steer(1, ONES): 2.0}, "An intervention's name is text"),
        (itertools.repeat(Steer(1, ONES)), "interventions has more than"),
    ]
    assert_refused(llm, refused, tmp_path / "store")
