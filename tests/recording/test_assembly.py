"""Row assembly over random schedules, through the real buffer and spool."""

import random

import numpy as np
import pytest
import torch

from lensvllm.plan.layout import Layout
from lensvllm.plan.tokens import TOKENS
from lensvllm.recording.assembly import Assembler, BadRowsError
from lensvllm.spool.fields import INDEX, Field
from lensvllm.spool.files import SpoolReader, SpoolWriter
from lensvllm.spool.index import SpoolIndex
from lensvllm.spool.step_buffer import StepBuffer
from lensvllm.spool.transfer import DirectTransfer
from tests.support.traces import request

FIELDS = (INDEX, Field("resid_post", 2, 3, "float32"))


class Pipeline:
    """Two stages of two layers. A row's values say whose it is and which write made it."""

    def __init__(self, folder, tokens="all"):
        self.step, self.buffers, self.folders = 0, [], [folder / "0", folder / "1"]
        for stage in self.folders:
            stage.mkdir()
            spool = SpoolWriter(stage)
            self.buffers.append(StepBuffer(FIELDS, torch.device("cpu"), DirectTransfer(), spool))
        layout = Layout(("resid_post",), hidden=3, layers=(0, 1, 2, 3), tokens=tokens)
        indexes = [SpoolIndex(SpoolReader(stage), FIELDS) for stage in self.folders]
        self.assembler = Assembler(layout, indexes)

    def run(self, rows):
        """``rows`` are (request, position, token)."""
        names = list(dict.fromkeys(name for name, _, _ in rows))
        index = torch.tensor([(names.index(name), p, token) for name, p, token in rows])
        for stage, buffer in enumerate(self.buffers):
            buffer.begin(len(rows))
            buffer.put("index", 0, index)
            for slot in range(2):
                values = [(int(n), p, self.step * 4 + stage * 2 + slot) for n, p, _ in rows]
                buffer.put("resid_post", slot, torch.tensor(values))
            buffer.end({"step": self.step, "request_ids": names})
        self.step += 1


def work_of(rng, prompt, output):
    """The pieces in which a scheduler might compute a request, as lists of (position, token)."""
    ids, pieces = prompt + output, []
    needed = len(prompt) + max(len(output) - 1, 0)
    done, preemptions = 0, rng.randrange(3)
    while done < needed:
        count = rng.randint(1, min(needed - done, 5))
        piece = [(p, ids[p]) for p in range(done, done + count)]
        done += count
        if done > len(prompt) and rng.random() < 0.5:
            # Rejected drafts, which from so few tokens often equal the real ones by chance.
            piece += [(done + i, rng.randrange(2)) for i in range(rng.randint(1, 3))]
        pieces.append(piece)
        if preemptions and done < needed and rng.random() < 0.3:
            done, preemptions = 0, preemptions - 1
    return pieces + [[(needed + i, 0)] for i in range(rng.randrange(3))]


def expected_positions(tokens, prompt, output):
    rows = list(range(prompt + max(output - 1, 0)))
    return {
        "all": rows,
        "prompt": rows[:prompt],
        "generated": rows[prompt:],
        "sampling": rows[prompt - 1 :][:output],
        "last_prompt": [prompt - 1],
        "last": rows[-1:],
        "all_but_first": rows[1:],
        "prompt_but_first": rows[1:prompt],
    }[tokens]


@pytest.mark.parametrize("seed", range(120))
def test_each_position_gets_its_last_write_whatever_the_schedule(seed, tmp_path, monkeypatch):
    rng, tokens = random.Random(seed), TOKENS[seed % len(TOKENS)]
    monkeypatch.setattr("lensvllm.spool.files.SEGMENT_BYTES", rng.choice([1, 2000, 1 << 20]))
    monkeypatch.setattr("lensvllm.recording.assembly._PIECE_BYTES", rng.choice([1, 150, 1 << 20]))
    monkeypatch.setattr("lensvllm.recording.assembly._WIDENED_BYTES", rng.choice([1, 150, 1 << 20]))
    monkeypatch.setattr("lensvllm.spool.index._THREADED_BYTES", rng.choice([1, 1 << 20]))
    monkeypatch.setattr("lensvllm.spool.index._PIECE_BYTES", rng.choice([1, 150, 1 << 20]))
    monkeypatch.setattr("lensvllm.spool.index._SPARSE", rng.choice([0.25, 2]))
    pipeline, last_write = Pipeline(tmp_path, tokens), {}
    requests = {
        str(n): [[rng.randrange(2) for _ in range(rng.randint(low, 12))] for low in (1, 0)]
        for n in range(rng.randint(1, 6))
    }
    work = {name: work_of(rng, *ids) for name, ids in requests.items()}
    live, checked = set(requests), 0
    while live:
        if busy := [name for name in work if work[name]]:
            names = rng.sample(busy, rng.randint(1, len(busy)))
            rows = [(name, *row) for name in names for row in work[name].pop(0)]
            last_write |= {(name, position): pipeline.step for name, position, _ in rows}
            pipeline.run(rows)
        if rng.random() < 0.5:
            continue
        pipeline.assembler.update(live)
        done, batch, expected = [name for name in sorted(live) if not work[name]], [], []
        for name in rng.sample(done, len(done)):
            batch.append(located := pipeline.assembler.locate(name, request(*requests[name])))
            positions = expected_positions(tokens, *map(len, requests[name]))
            steps = [last_write[name, position] for position in positions]
            assert (list(located.positions), located.steps.tolist()) == (positions, steps)
            expected += [
                [[int(name), position, step * 4 + layer] for layer in range(4)]
                for position, step in zip(positions, steps, strict=True)
            ]
        pieces = pipeline.assembler.values(batch) if batch else ()
        assert [row for piece in pieces for row in piece["resid_post"].tolist()] == expected
        live.difference_update(done)
        checked += len(done)
        pipeline.assembler.trim(live, compact=rng.random() < 0.7)
    assert checked == len(requests)
    assert all(len(list(folder.iterdir())) == 2 for folder in pipeline.folders)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([[(0, 5)], [(2, 7)]], "1 of its rows were never recorded, from position 1"),
        ([[(0, 5), (1, 6), (2, 9)]], "position 2 was computed for token 9, not 7"),
    ],
)
def test_a_gap_or_a_wrong_token_is_an_error(tmp_path, steps, message):
    pipeline = Pipeline(tmp_path)
    for rows in steps:
        pipeline.run([("0", *row) for row in rows])
    pipeline.assembler.update({"0"})
    with pytest.raises(BadRowsError, match=message):
        pipeline.assembler.locate("0", request([5, 6], [7, 8]))


def test_a_draft_that_is_right_by_chance_is_not_salvaged_from_a_cut_spool(tmp_path):
    pipeline, item = Pipeline(tmp_path), request([5], [6, 7, 8])
    pipeline.run([("0", 0, 5), ("0", 1, 9), ("0", 2, 7)])
    pipeline.run([("0", 1, 6)])
    pipeline.assembler.update({"0"})
    with pytest.raises(BadRowsError, match="last steps"):
        pipeline.assembler.locate("0", item, spool_is_whole=False)
    pipeline.run([("0", 2, 7)])
    pipeline.assembler.update({"0"})
    np.testing.assert_array_equal(pipeline.assembler.locate("0", item, False).steps, [0, 1, 2])
