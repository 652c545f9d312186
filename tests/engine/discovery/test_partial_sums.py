"""Streams that are one rank's partial sum plus a whole residual, as CUDA classes return them."""

import pytest

from lensvllm import Ablate, LensError, Steer, capture
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.stage_plans import tap_plans
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from tests.engine.discovery.test_families import LACKS, assert_offers, record_all
from tests.support.engines import Engine
from tests.support.inspector import INSPECTED, on_workers
from tests.support.treated import adding, assert_cases, setting, vector
from tests.support.truth import assert_adds_up, assert_matches, generate, token_prompt

_WORKER = {"worker_cls": "tests.support.shims.partial_sums.PartialSumWorker", **INSPECTED}
on_partial_sums = pytest.mark.engine(Engine("llama", tp=2, options=_WORKER))
STREAM = ["embed", "attn_out", "resid_mid", "mlp_out", "resid_post"]


@on_partial_sums
def test_every_site_and_the_lens_are_whole(llm, engine):
    assert_offers(llm, LACKS["llama"])
    trace, outputs = record_all(llm)
    assert_matches(trace, outputs, engine.path)
    assert_adds_up(trace.dataset.compute())


@on_partial_sums
def test_a_change_is_made_once_and_not_once_a_rank(llm, engine):
    added = vector(128)
    cases = {site: (Steer(1, added, site=site), adding(site, 1, added)) for site in STREAM[1:]}
    cases["last layer"] = Steer(3, added), adding("resid_post", 3, added)
    cases["ablated"] = Ablate(2, "attn_out"), setting("attn_out", 2, 0)
    assert_cases(llm, engine.path, cases, STREAM)


@on_partial_sums
def test_a_step_large_enough_to_be_divided_between_ranks_is_recorded_whole(llm, engine):
    with capture(llm, sites=STREAM) as trace:
        outputs = generate(llm, token_prompt(64), 2)
    assert_matches(trace, outputs, engine.path)
    assert generate(llm, token_prompt(64), 2)[0].outputs[0].text == outputs[0].outputs[0].text


@on_partial_sums
def test_compiled_taps_are_refused_with_the_cause(llm):
    facts = discover(Client(llm))
    with pytest.raises(LensError, match="sum of tensor-parallel ranks' parts"):
        tap_plans(facts, plan_recording(facts, CaptureOptions()))


@on_partial_sums
def test_parts_whose_sum_is_not_the_stream_are_refused(llm):
    on_workers(llm, "average_partial_sums")
    try:
        with pytest.raises(LensError, match="ranks hold different parts"), capture(llm):
            pytest.fail("the block was entered")
    finally:
        on_workers(llm, "unpatch")
        on_workers(llm, "forget_model")
