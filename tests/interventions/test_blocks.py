"""What a block with interventions leaves in the cache, in the engine and in the store."""

import numpy as np
import pytest
import xarray as xr

from lensvllm import Ablate, MaskExperts, Patch, Steer, capture, intervene, open_trace
from tests.support.by_hand import by_hand
from tests.support.fleet import MIXTRAL, MIXTRAL_035, MIXTRAL_V2, MIXTRALS
from tests.support.inspector import on_workers
from tests.support.treated import (
    LOGPROB_TOLERANCE,
    PROMPT,
    REPORTED,
    adding,
    assert_logprobs,
    assert_recorded,
    fed,
    vector,
)
from tests.support.truth import generate, token_prompt

ADDED = vector(128)


@pytest.mark.engine(MIXTRAL, MIXTRAL_035)
def test_changed_keys_and_values_serve_no_other_request(llm, engine):
    prompt, earlier = token_prompt(300, seed=21), slice(256)

    def run(scale):
        """Only what the cache could serve is steered, so a hit would decide the result."""
        # Asking for the prompt's logprobs would itself keep a request from the cache.
        (output,) = generate(llm, prompt, 1, logprobs=5)
        changes = [adding("resid_post", 0, scale * ADDED, earlier)]
        truth = by_hand(engine.path, fed(output), changes)["logprobs"][-1].tolist()
        for token, entry in output.outputs[0].logprobs[0].items():
            assert entry.logprob == pytest.approx(truth[token], abs=LOGPROB_TOLERANCE)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    with intervene(llm, Steer(0, ADDED, positions=earlier, requests=0)):
        runs = [run(1), run(0)]
    runs += [run(0), run(0)]
    with intervene(llm, Steer(0, ADDED, 2, positions=earlier)):
        runs.append(run(2))
    hits, logprobs = zip(*runs, run(0), strict=True)
    assert hits[3] >= 256
    assert hits == (0, 0, 0, hits[3], 0, hits[3])
    assert np.diff(sorted(logprobs[i] for i in (0, 1, 4))).min() > 1e-2


@pytest.mark.engine(*MIXTRALS)
def test_a_change_that_overflows_later_leaves_no_nan_for_the_next_request(llm, engine):
    huge = [Steer(0, np.full(128, 3e38), site=site) for site in ("resid_mid", "mlp_out")]
    with intervene(llm, huge):
        generate(llm, token_prompt(200), 2)
    (output,) = generate(llm, PROMPT, 4, **REPORTED)
    assert_logprobs(engine.path, output, [])


@pytest.mark.engine(*MIXTRALS)
def test_decoding_is_steered_on_a_compiled_engine_that_records_only_the_prompt(llm, engine):
    with capture(llm, tokens="last_prompt", interventions=Steer(1, ADDED)) as trace:
        (output,) = generate(llm, PROMPT, 4, **REPORTED)
    truth = assert_logprobs(engine.path, output, [adding("resid_post", 1, ADDED)])
    assert_recorded(trace[0].compute(), truth)
    assert list(trace.steps.eager) == [True] * 4


@pytest.mark.engine(MIXTRAL, MIXTRAL_V2)
def test_steps_with_no_row_to_change_stay_compiled_and_nothing_is_left_behind(llm, engine):
    given = [Steer(1, ADDED, positions=[2, 8]), MaskExperts({1: [0]}, requests=1)]
    with intervene(llm):
        generate(llm, PROMPT, 1)
    before = on_workers(llm, "footprint")
    on_workers(llm, "add_plain_hook")
    try:
        with pytest.raises(ZeroDivisionError), intervene(llm, given):  # noqa: PT012
            (output,) = generate(llm, PROMPT, 6, **REPORTED)
            assert on_workers(llm, "plain_hook_calls") == [2]
            generate(llm, PROMPT, 2)
            raise ZeroDivisionError
        on_workers(llm, "plain_hook_calls")
        (after,) = generate(llm, PROMPT, 2, **REPORTED)
        assert on_workers(llm, "plain_hook_calls") == [0]
    finally:
        on_workers(llm, "remove_plain_hook")
    assert_logprobs(engine.path, output, [adding("resid_post", 1, ADDED, [2, 8])])
    assert_logprobs(engine.path, after, [])
    assert on_workers(llm, "footprint") == before


@pytest.mark.engine(MIXTRAL)
def test_the_store_says_what_was_applied_also_after_saving(llm, tmp_path):
    with capture(llm, layers=2) as source:
        generate(llm, [PROMPT] * 2, 1)
    given = [
        Steer([3, 1], ADDED, -2, requests=np.array([1]), positions=slice(-2, None)),
        Ablate(0, head=[1]),
        MaskExperts({np.int64(2): np.array([5, 3])}, positions="generated"),
        Patch(source, 2, requests=0, source_requests=1, source_positions=-1, positions=0),
    ]
    with capture(llm, interventions=given) as trace:
        generate(llm, [PROMPT] * 2, 2)
    trace.save(tmp_path / "kept")
    expected = [
        {"kind": "Steer", "sites": ["resid_post"], "layers": [3, 1], "requests": [1]}
        | {"positions": "slice(-2, None, None)", "scale": -2.0, "match_norm": False},
        {"kind": "Ablate", "sites": ["z"], "layers": [0], "requests": None, "positions": "all"}
        | {"head": [1], "how": "zero"},
        {"kind": "MaskExperts", "sites": ["router_logits"], "layers": [2], "requests": None}
        | {"positions": "generated", "experts": {"2": [3, 5]}},
        {"kind": "Patch", "sites": ["resid_post"], "layers": [2], "requests": [0], "positions": [0]}
        | {"source": source.dataset.attrs["trace_id"]}
        | {"source_requests": [1], "source_positions": [-1]},
    ]
    for one in (trace, open_trace(tmp_path / "kept")):
        accounts = one.dataset.attrs["interventions"]
        assert [{k: v for k, v in a.items() if k != "digest"} for a in accounts] == expected
        assert list(one.requests.interventions) == ["1,2,3", "0,1,2"]
    vectors = xr.open_zarr(tmp_path / "kept", group="interventions")["0"]
    np.testing.assert_array_equal(vectors[:, 0], [ADDED.numpy()] * 2)


@pytest.mark.engine(MIXTRAL)
def test_an_intervention_can_be_used_again_and_keeps_its_values_within_a_block(llm, engine):
    added = ADDED.numpy().copy()
    given = Steer(iter([1]), added, requests=(number for number in [0]))
    for scale in (1, 2):
        with intervene(llm, given):
            added *= 2
            (output,) = generate(llm, PROMPT, 2, **REPORTED)
        assert_logprobs(engine.path, output, [adding("resid_post", 1, scale * ADDED)])
