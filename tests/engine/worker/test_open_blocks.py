"""Two blocks on one real worker: each sees its own rows, and outlives the other's fault or exit."""

from contextlib import ExitStack, nullcontext
from functools import partial

import numpy as np
import pytest

from lensvllm import Hook, LensError, LensWarning, MaskExperts, Steer, Trace, capture
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.monkeypatch import wrap
from lensvllm.engine.protocol import mark_request
from lensvllm.recording.capture import record
from lensvllm.recording.options import CaptureOptions
from lensvllm.spool.files import SpoolReader
from lensvllm.store.request import Request
from tests.recording.test_parallel import PP, TP
from tests.support.fleet import MIXTRAL, MIXTRAL_HERE, MIXTRAL_V2
from tests.support.inspector import on_workers
from tests.support.truth import (
    TOLERANCE,
    assert_matches,
    generate,
    greedy,
    relative_error,
    token_prompt,
)

VECTOR = np.random.default_rng(0).normal(size=128).astype(np.float32)
CHANGES = [Steer(1, VECTOR, scale=3.0), MaskExperts({2: [0, 1]})]


class SharedClient(Client):
    """The smallest adapter that lets blocks overlap: the caller says whose each request is."""

    def __init__(self, llm):
        super().__init__(llm)
        discover(self)
        self.blocks, self.owners, self.outputs, self.failures = [], {}, {}, {}

    def exclusive(self):
        return nullcontext()

    def follow(self, block, undo):
        self.blocks.append(block)
        undo.callback(self.blocks.remove, block)
        return partial(self.abort, block)

    def open(self, stack, sites, interventions=()):
        options = CaptureOptions(sites)
        sink = stack.enter_context(record(self, None, options, interventions, "w-", False))
        return sink.block, Trace(sink.source)

    def submit(self, name, block, prompt, max_tokens):
        def add(original, request, *arguments):
            noted = Request(np.array(request.prompt_token_ids), np.empty(0, int), -1)
            runs = block.admit(noted)
            mark_request(request, block.mark, (block.ledger.next_number, runs))
            original(request, *arguments)
            block.ledger.submit(request.request_id, noted, runs)
            self.owners[name] = block, request.request_id

        with ExitStack() as undo:
            if block:
                wrap(undo, self.engine.output_processor, "add_request", add)
            self.engine.add_request(name, {"type": "token", **prompt}, greedy(max_tokens))

    def abort(self, block):
        if ids := list(block.ledger.running):
            self.engine.abort_request(ids, internal=True)
        for request_id in ids:
            block.ledger.finish(request_id, "abort")
        return len(ids)

    def run_until(self, *names):
        while not all(name in self.outputs for name in names):
            for output in filter(lambda output: output.finished, self.engine.step()):
                self.outputs[output.request_id] = output
                if output.request_id in self.owners:
                    block, request_id = self.owners[output.request_id]
                    ids = np.array(output.outputs[0].token_ids)
                    block.ledger.finish(request_id, "length", output_ids=ids)
            for block in self.blocks:
                try:
                    block.after_step(None)
                except LensError as error:
                    self.failures[block] = error


def footprint(llm):
    # In one process, the traces' own files are open too.
    return [one | {"files": None} for one in on_workers(llm, "footprint")]


def spooled(block):
    """How many rows the block's spool holds, and whose it says they are."""
    steps = list(SpoolReader(block.workers.readers[0].folder).new_entries())
    names = {name for step in steps for name in step["request_ids"]}
    return sum(step["rows"] for step in steps), names - {""}


@pytest.mark.engine(MIXTRAL, MIXTRAL_V2, TP, PP)
def test_two_blocks_in_the_same_steps_record_and_change_only_their_own_rows(llm, engine):
    prompts = {name: token_prompt(9 + i, i) for i, name in enumerate(["changed", "seen", "plain"])}
    sites = ["resid_post", "router"]
    with capture(llm, sites=sites, interventions=CHANGES) as alone:
        generate(llm, prompts["changed"], 6)
    (untouched,) = generate(llm, prompts["plain"], 6)
    client = SharedClient(llm)
    with ExitStack() as stack:
        first, changed = client.open(stack, sites, CHANGES)
        second, seen = client.open(stack, [*sites, "z"])
        with client.paused():
            for (name, prompt), block in zip(prompts.items(), (first, second, None), strict=True):
                client.submit(name, block, prompt, 6)
        client.run_until(*prompts)
        assert spooled(first) == (9 + 5, {client.owners["changed"][1]})
        assert spooled(second) == (10 + 5, {client.owners["seen"][1]})
    assert seen.steps.requests.max() == 3
    assert (seen.steps.prompt_tokens.sum(), seen.steps.sampled.sum()) == (9 + 10 + 11, 3 * 6)
    assert_matches(seen, [client.outputs["seen"]], engine.path)
    assert len(changed) == 1
    together, apart = changed[0].compute(), alone[0].compute()
    assert relative_error(together.resid_post.values, apart.resid_post.values).max() < TOLERANCE
    assert (together.expert_ids == apart.expert_ids).all()
    assert client.outputs["plain"].outputs[0].token_ids == untouched.outputs[0].token_ids


@pytest.mark.engine(MIXTRAL_HERE)
def test_two_blocks_that_change_the_same_sites_each_get_their_own_changes(llm):
    def halve(rows):
        return rows.values / 2

    plans = [CHANGES, [Hook(halve, layers=1), MaskExperts({2: [2, 3]})]]
    alone, client = [], SharedClient(llm)
    for changes in plans:
        with capture(llm, interventions=changes) as trace:
            generate(llm, token_prompt(9), 6)
        alone.append(trace)
    with ExitStack() as stack:
        opened = [client.open(stack, None, changes) for changes in plans]
        for name, (block, _) in zip("ab", opened, strict=True):
            client.submit(name, block, token_prompt(9), 6)
        client.run_until("a", "b")
    for (_, together), apart in zip(opened, alone, strict=True):
        assert (together.steps.requests == 2).all()
        assert (
            relative_error(*(t[0].resid_post.values for t in (together, apart))).max() < TOLERANCE
        )


@pytest.mark.engine(MIXTRAL)
def test_leaving_a_capture_aborts_no_request_but_its_own(llm, monkeypatch):
    discover(Client(llm))
    monkeypatch.setattr(Client, "exclusive", lambda _: nullcontext())
    llm.enqueue([token_prompt(5)], greedy(300), use_tqdm=False)
    with pytest.warns(LensWarning, match="1 unfinished requests"), capture(llm):
        llm.enqueue([token_prompt(6)], greedy(480), use_tqdm=False)
    (output,) = llm.wait_for_completion(use_tqdm=False)
    assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (5, 300)


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE, TP)
@pytest.mark.parametrize("leaving", [0, 1], ids=["the first leaves", "the second leaves"])
def test_an_exit_aborts_its_own_requests_and_leaves_the_other_block_whole(llm, engine, leaving):
    client = SharedClient(llm)
    before = footprint(llm)
    with ExitStack() as first, ExitStack() as second:
        stacks = [first, second]
        changes = [CHANGES * (stack is stacks[leaving]) for stack in stacks]
        blocks = [client.open(stacks[i], None, changes[i]) for i in (0, 1)]
        (gone, cut), (kept, whole) = blocks[leaving], blocks[1 - leaving]
        with client.paused():
            client.submit("short", gone, token_prompt(5, 1), 2)
            client.submit("endless", gone, token_prompt(6, 2), 480)
            client.submit("long", kept, token_prompt(7, 3), 200)
        client.run_until("short")
        with pytest.warns(LensWarning, match="1 unfinished requests"):
            stacks[leaving].close()
        assert on_workers(llm, "open_marks") == [[kept.mark]] * engine.workers
        assert all(("SIG_IGN" in one["interrupt"]) == engine.multiprocess for one in footprint(llm))
        client.run_until("long")
    assert not llm.llm_engine.has_unfinished_requests()
    assert list(cut.requests.prompt_tokens) == [5]
    assert whole.complete
    assert whole.steps.requests.iloc[[0, -1]].tolist() == [3, 1]
    assert_matches(whole, [client.outputs["long"]], engine.path)
    assert footprint(llm) == before


@pytest.mark.engine(MIXTRAL, MIXTRAL_HERE, TP)
def test_a_fault_ends_its_own_block_and_leaves_the_other_whole(llm, engine, monkeypatch):
    monkeypatch.setattr("lensvllm.recording.block.SYNC_SECONDS", 0)
    overflow = [Steer(1, np.full(128, 3e38), positions=8)] * 2
    client = SharedClient(llm)
    with ExitStack() as first, ExitStack() as second:
        failing, lost = client.open(first, None, overflow)
        kept, whole = client.open(second, None)
        with client.paused():
            client.submit("endless", failing, token_prompt(6, 1), 480)
            client.submit("long", kept, token_prompt(7, 2), 60)
        client.run_until("long")
        assert list(client.failures) == [failing]
        assert not llm.llm_engine.has_unfinished_requests()
        with pytest.raises(LensError, match="gave NaN, an infinity or more"):
            first.close()
    assert (len(lost), lost.complete, whole.complete) == (0, False, True)
    assert_matches(whole, [client.outputs["long"]], engine.path)


@pytest.mark.engine(MIXTRAL)
def test_a_block_whose_end_was_cut_short_is_cleared_by_the_next(llm, engine, monkeypatch):
    discover(Client(llm))
    before = footprint(llm)
    with monkeypatch.context() as patches:
        patches.setattr(Client, "_discard", lambda *_: None)
        with capture(llm):
            generate(llm)
    assert len(on_workers(llm, "open_marks")[0]) == 1
    with capture(llm) as trace:
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)
    assert footprint(llm) == before
