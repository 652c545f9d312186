"""The ledger numbers requests and prompts, on cases worked by hand and with no engine."""

import numpy as np

from lensvllm.engine.client.request_ledger import Ledger
from lensvllm.store.request import Request


def submit(ledger, name, sample=0, runs=()):
    ledger.submit(name, Request(np.arange(4), np.arange(0), -1, sample), list(runs))


def taken(ledger, revise=None):
    return [(e.id, e.number, e.request.prompt_index) for e in ledger.take_finished(revise)]


def test_requests_come_out_in_the_order_submitted_and_samples_share_their_prompt():
    ledger = Ledger()
    ledger.resume(next_request=10, next_prompt=7)
    for name, sample in [("a", 0), ("b", 1), ("c", 0)]:
        submit(ledger, name, sample)
    ledger.finish("c", "stop")
    ledger.finish("b", "length")
    assert taken(ledger) == []
    ledger.finish("a", "length")
    assert taken(ledger) == [("a", 10, 7), ("b", 11, 7), ("c", 12, 8)]
    assert (ledger.live, ledger.running, ledger.next_number) == ({"a", "b", "c"}, {}, 13)


def test_lost_and_dropped_requests_get_no_number_and_later_ones_move_up():
    ledger = Ledger()
    for name in "abcd":
        submit(ledger, name)
    for name, reason in zip("abcd", ["abort", "error", "stop", "length"], strict=True):
        ledger.finish(name, reason)
    assert taken(ledger, lambda r: None if r.finish_reason == "stop" else r) == [("d", 0, 3)]
    assert (ledger.live, ledger.errored, ledger.renumbered, ledger.next_number) == ({"d"}, 1, 1, 1)


def test_prompts_that_were_all_aborted_leave_no_gap_unless_the_caller_numbers_them():
    ledger = Ledger()
    submit(ledger, "a")
    ledger.finish("a", "abort")
    submit(ledger, "b")
    ledger.number_next_prompt(40)
    submit(ledger, "c")
    ledger.finish("b", "stop")
    ledger.finish("c", "stop")
    assert taken(ledger) == [("b", 0, 0), ("c", 1, 40)]


def test_an_intervention_past_the_last_row_is_missed():
    ledger = Ledger()
    submit(ledger, "a", runs=[[0, 4, 5, 1, 0, 0], [1, 5, 6, 1, 0, 0]])
    ledger.finish("a", "stop", output_ids=np.arange(2))
    (entry,) = ledger.take_finished()
    assert (entry.request.interventions, entry.request.missed) == ((0,), (1,))


def test_requests_that_are_held_up_are_handed_out_early_once_and_revised_once():
    ledger, revised = Ledger(), []

    def revise(request):
        revised.append(request.prompt_index)
        return None if request.prompt_index == 2 else request

    for name in "abcd":
        submit(ledger, name)
    for name in "dcb":
        ledger.finish(name, "stop")
    assert ledger.take_waiting(revise, seconds=60) == []
    assert [entry.id for entry in ledger.take_waiting(revise, seconds=0)] == ["b", "d"]
    assert ledger.take_waiting(revise, seconds=0) == []
    ledger.finish("a", "stop")
    assert taken(ledger, revise) == [("a", 0, 0), ("b", 1, 1), ("d", 2, 3)]
    assert revised == [1, 2, 3, 0]


def test_an_aborted_request_can_keep_its_place():
    ledger = Ledger(keeps_places=True)
    for name in "abcd":
        submit(ledger, name)
    for name, reason in zip("abcd", ["error", "stop", "abort", "stop"], strict=True):
        ledger.finish(name, reason)
    assert taken(ledger) == [("b", 0, 1)]
    assert [entry.id for entry in ledger.take_waiting(None, seconds=0)] == ["d"]


def test_requests_can_be_numbered_as_they_finish():
    ledger = Ledger("finished")
    for name in "abc":
        submit(ledger, name)
    ledger.finish("c", "stop")
    ledger.finish("b", "abort")
    assert taken(ledger) == [("c", 0, 2)]
    ledger.finish("a", "stop")
    assert (taken(ledger), ledger.next_number) == ([("a", 1, 0)], 2)
