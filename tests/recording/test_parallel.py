"""Several workers give the trace that one gives, wherever their spools lie."""

import numpy as np
import pytest

from lensvllm import LensError, capture, describe, open_trace
from lensvllm.engine.client import engine_client
from lensvllm.engine.client.offline_llm import client
from tests.support.engines import Engine, Host
from tests.support.fleet import EP, PP, TP
from tests.support.inspector import on_workers
from tests.support.truth import assert_matches, generate, relative_error, token_prompt

ONE = Engine("qwen2_moe")
SITES = ["embed", "resid_post", "router"]


def record(llm, store=None):
    with capture(llm, store, sites=SITES) as trace:
        outputs = generate(llm, [token_prompt(7), token_prompt(30, 1), token_prompt(2, 2)], 5)
    return trace, outputs


@pytest.fixture(scope="module")
def single_worker_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("one") / "trace"
    with Host(ONE) as host:
        host.run(lambda llm: record(llm, store) and None)
    return store


@pytest.mark.engine(TP, PP, EP)
def test_two_workers_give_the_trace_of_one(llm, engine, single_worker_store):
    trace, outputs = record(llm)
    ours, single = trace.dataset.compute(), open_trace(single_worker_store).dataset.compute()
    for name in ("request", "position", "token_id", "layer", "moe_layer", "expert_ids"):
        np.testing.assert_array_equal(ours[name], single[name])
    for site in ("embed", "resid_post", "router_logits", "expert_weights"):
        assert relative_error(ours[site].values, single[site].values).max() < 1e-4
    assert ours.sizes["token"] % 2 == 1
    assert (trace.experts.counts().sum("expert") == ours.sizes["slot"] * ours.sizes["token"]).all()
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(TP, EP)
def test_replicated_rows_are_copied_by_one_rank(llm):
    with capture(llm):
        generate(llm)
        first, second = on_workers(llm, "spooled_bytes")
    assert first > 0
    assert second is None


@pytest.mark.engine(PP)
@pytest.mark.parametrize("layers", [0, -1, [1, 2]])
def test_layers_of_any_pipeline_stage_keep_their_numbers(llm, engine, layers):
    assert list(describe(llm).workers.layers) == ["0, 1", "2, 3"]
    with capture(llm, layers=layers) as trace:
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(TP, PP)
def test_a_spool_that_the_client_cannot_see_arrives_in_pieces(llm, engine, tmp_path, monkeypatch):
    monkeypatch.setattr("lensvllm.recording.block.SYNC_SECONDS", 0)
    on_workers(llm, "hide_spool", str(tmp_path))
    on_workers(llm, "patch", "lensvllm.engine.worker.rpc_handlers.PIECE_BYTES", 10_000)
    on_workers(llm, "patch", "lensvllm.spool.files.SEGMENT_BYTES", 30_000)
    pieces, ask = [], client.Client.ask

    def counting(self, operation, **arguments):
        replies = ask(self, operation, **arguments)
        pieces.extend(len(reply) for reply in replies if operation == "read" and reply)
        return replies

    monkeypatch.setattr(client.Client, "ask", counting)
    try:
        trace, outputs = record(llm)
    finally:
        on_workers(llm, "unpatch")
    assert max(pieces) == 10_000
    assert sum(pieces) > trace.dataset.resid_post.nbytes
    assert list((tmp_path / "spool").iterdir()) == []
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(TP, PP)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("fault", "message"),
    [("fail_to_start", "Worker {} failed with Zero"), ("drop_plugin", "not loaded in worker {}")],
)
def test_one_failing_rank_leaves_the_replies_in_step(llm, engine, rank, fault, message):
    ids, before = on_workers(llm, "process_id"), on_workers(llm, "footprint")
    describe(llm)
    engine_client._reachable.clear()
    on_workers(llm, fault, rank)
    try:
        with pytest.raises(LensError, match=message.format(rank)), capture(llm):
            pytest.fail("the block was entered")
    finally:
        on_workers(llm, "unpatch")
    assert on_workers(llm, "process_id") == ids
    assert [w | {"files": 0} for w in on_workers(llm, "footprint")] == [
        w | {"files": 0} for w in before
    ]
    assert_matches(*record(llm), engine.path)


@pytest.mark.engine(TP, PP)
def test_a_tap_that_fails_on_one_rank_hangs_no_other(llm, engine):
    rank = engine.pp - 1
    on_workers(llm, "fail_from_step", 1, "raise", rank)
    try:
        with pytest.raises(LensError, match=f"worker {rank} failed .* planted"):
            record(llm)
    finally:
        on_workers(llm, "unpatch")
    assert_matches(*record(llm), engine.path)
