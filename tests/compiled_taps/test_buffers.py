"""The taps' work on fixed buffers, replayed as a graph. These need only torch, and use a GPU."""

import numpy as np
import pytest
import torch

from lensvllm.engine.protocol import Edit
from lensvllm.engine.worker.compiled_taps import edit_table
from lensvllm.engine.worker.compiled_taps.buffers import ChoiceTap, RowsTap, TapBuffers
from lensvllm.plan.routing import MASKED
from tests.compiled_taps.graphs import Tape, TapGraph
from tests.spool.test_spool import DEVICES

ROWS, WIDTH = 8, 16
CPU = torch.device("cpu")
on_each_device = pytest.mark.parametrize("device", DEVICES, ids=str)


def edit(kind, values=None, columns=None, site="resid_post"):
    values = None if values is None else np.atleast_2d(values).astype(np.float32)
    return Edit(0, kind, site, 0, values, columns)


def random_edit(rng):
    kind = rng.choice(["add", "add", "set", "add_normed", "project_out"])
    if kind == "project_out":
        return edit(kind, np.linalg.qr(rng.normal(size=(WIDTH, rng.integers(1, 6)))).Q.T)
    columns = [1, 5, 6] if kind == "set" and rng.random() < 0.5 else None
    return edit(kind, rng.normal(size=WIDTH), columns)


def in_turn(row, edits):
    for one in edits:
        new = {
            "add": lambda x, v: x + v[0],
            "set": lambda x, v: v[0],
            "add_normed": lambda x, v: x + v[0] * np.linalg.norm(x),
            "project_out": lambda x, v: x - x @ v.T @ v,
        }[one.kind](row, one.values)
        row = np.where(np.isin(np.arange(WIDTH), one.columns or range(WIDTH)), new, row)
    return row


def give(buffers, programs):
    """Start a step whose rows have these programs. Returns whether they fit."""
    keys = [object() for _ in programs]
    numbers = buffers.edits.load(dict(zip(keys, programs, strict=True)))
    buffers.begin()
    buffers.edits.programs.zero_()
    if numbers is not None:
        buffers.edits.programs[: len(keys)] = torch.tensor([numbers[key] for key in keys])
    return numbers is not None


def replay_random_steps(device, fuse=False):
    rng, fitted = np.random.default_rng(0), 0
    buffers = TapBuffers([RowsTap(WIDTH, torch.float32, scale=0.25)], ROWS, device)
    if fuse:
        buffers.fuse()
    like = [torch.zeros(1, device=device)] * 2
    graph = TapGraph(buffers, 0, like) if device.type == "cuda" or not fuse else None
    for _ in range(120):
        rows = rng.integers(1, ROWS + 1)
        edits = [[random_edit(rng) for _ in range(rng.integers(3))] for _ in range(rows)]
        if not give(buffers, [{0: own} for own in edits]):
            continue
        fitted += 1
        given = rng.normal(size=(2, rows, WIDTH)).astype(np.float32)
        halves = [torch.tensor(half, device=device) for half in given]
        graph(halves) if graph else buffers.capture(0, halves)
        expected = np.array(list(map(in_turn, given.sum(0) / 4, edits)))
        for stream in (sum(halves), buffers.values[0][0][:rows]):
            np.testing.assert_allclose(stream.cpu() / 4, expected, atol=2e-5)
        plain = [not own for own in edits]
        assert (torch.stack(halves).cpu().numpy()[:, plain] == given[:, plain]).all()
        assert not buffers.failures.any()
        assert not buffers.misfired(rows).any()
    assert 30 < fitted < 120


@on_each_device
def test_one_graph_applies_any_edits_that_fit_and_other_rows_keep_their_bits(device):
    replay_random_steps(device)


@pytest.mark.starts_engine
@on_each_device
def test_so_does_the_change_that_inductor_has_fused(device):
    replay_random_steps(device, fuse=True)


@on_each_device
def test_a_tap_that_fired_never_or_twice_or_on_too_few_rows_is_known(device):
    buffers = TapBuffers([RowsTap(WIDTH, torch.float32)] * 4, ROWS, device)
    rows = [torch.ones(3, WIDTH, device=device)]
    graphs = [TapGraph(buffers, number, rows) for number in range(3)]
    buffers.begin()
    for number in (0, 2, 2):
        graphs[number](rows)
    buffers.fire(3, [rows[0][:2]], ())
    assert buffers.misfired(3).tolist() == [False, True, True, True]


@on_each_device
def test_a_change_that_overflows_is_left_out_and_noted(device):
    buffers = TapBuffers([RowsTap(WIDTH, torch.float16)] * 2, ROWS, device)
    rows = torch.ones(3, WIDTH, dtype=torch.float16, device=device)
    graph = TapGraph(buffers, 1, [rows])
    give(buffers, [{1: [edit("add", np.full(WIDTH, size))]} for size in (2, 1e5, 0)])
    graph([rows])
    assert rows[:, 0].tolist() == [3, 1, 1]
    assert buffers.failures.tolist() == [0, 2, *[0] * 6]


@on_each_device
def test_a_masked_expert_that_is_chosen_is_noted_and_padded_ids_are_harmless(device):
    taps = [RowsTap(4, torch.float32, is_logits=True), ChoiceTap(2, logits=0)]
    buffers = TapBuffers(taps, ROWS, device)
    logits, weights = torch.ones(3, 4, device=device), torch.rand(3, 2, device=device)
    ids = torch.tensor([[0, 1], [0, 3], [3, 0]], dtype=torch.int32, device=device)
    graphs = TapGraph(buffers, 0, [logits]), TapGraph(buffers, 1, [weights, ids])
    mask = {0: [edit("mask", columns=[3], site="router_logits")]}
    give(buffers, [mask, mask, {}])
    graphs[0]([logits])
    graphs[1]([weights, ids])
    assert logits[:, 3].tolist() == pytest.approx([MASKED, MASKED, 1])
    assert buffers.failures[:3].tolist() == [0, 2, 0]
    assert all(map(torch.equal, (v[:3] for v in buffers.values[1]), (weights, ids)))


def test_a_full_table_makes_room_and_a_step_that_needs_more_does_not_fit(monkeypatch):
    monkeypatch.setattr(edit_table, "VECTORS", 4)
    buffers = TapBuffers([RowsTap(WIDTH, torch.float32)], ROWS, CPU)
    for sizes in ([1, 2], [3, 1, 4], [5], [1, 1, 1, 1, 6]):
        assert give(buffers, [{0: [edit("add", np.full(WIDTH, size))]} for size in sizes])
        buffers.capture(0, [rows := torch.zeros(len(sizes), WIDTH)])
        assert rows[:, 0].tolist() == sizes
    assert not give(buffers, [{0: [edit("add", np.full(WIDTH, size))]} for size in (1, 2, 3, 4)])


def test_the_stated_memory_is_what_is_taken():
    taps = [RowsTap(512, torch.bfloat16), RowsTap(8, torch.float32, is_logits=True), ChoiceTap(2)]
    with Tape() as tape:
        TapBuffers(taps, 64, CPU)
    made = [result for operation, *_, result in tape.calls if not operation.is_view]
    stated = TapBuffers(taps, 64, torch.device("meta")).nbytes
    assert stated == pytest.approx(sum(tensor.nbytes for tensor in made), abs=16)


@pytest.mark.parametrize("work", [lambda x: bool(x.any()), lambda x: x[x > 0], torch.nonzero])
def test_the_tape_refuses_what_a_graph_cannot_hold(work):
    values = torch.ones(3)
    with pytest.raises(AssertionError), Tape():
        work(values)
