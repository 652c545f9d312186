"""Compiled taps under the engine's other ways to run requests."""

import pytest

from lensvllm import MaskExperts, Steer, capture, compile_taps
from tests.compiled_taps.cases import ONE
from tests.recording.test_scheduling import OVERLAPPED, POOLING, SPECULATING, metric
from tests.support.by_hand import Change, by_hand
from tests.support.treated import DONOR, LENGTH, PROMPT, adding, assert_recorded, fed
from tests.support.truth import PROMPTS, assert_matches, generate


@pytest.mark.engine(SPECULATING.but(compiled=True), matrix=[OVERLAPPED.but(compiled=True)])
def test_rows_that_run_ahead_of_the_host_are_changed_by_their_position(llm, engine):
    thirds = slice(8, None, 3)
    given = [Steer(1, ONE, positions=thirds), MaskExperts({2: [0, 1, 2]}, positions="generated")]
    changes = [
        adding("resid_post", 1, ONE, thirds),
        Change("mask", 2, [0, 1, 2], slice(LENGTH, None)),
    ]
    compile_taps(llm, progress=False)
    with capture(llm, interventions=given) as trace:
        outputs = generate(llm, [PROMPT, DONOR], 30, allowed_token_ids=[70, 71, 72])
    assert not trace.steps.eager.any()
    for rows, output in zip(trace, outputs, strict=True):
        assert_recorded(rows.compute(), by_hand(engine.path, fed(output), changes))
    if "speculative_config" in engine.options:
        accepted = metric(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < metric(llm, "spec_decode_num_draft_tokens")


@pytest.mark.engine(POOLING.but(compiled=True))
def test_a_pooling_engine(llm, engine):
    compile_taps(llm, progress=False)
    with capture(llm) as trace:
        outputs = llm.embed(PROMPTS, use_tqdm=False)
    assert not trace.steps.eager.any()
    assert_matches(trace, outputs, engine.path)
