"""From a device to the spool, with torch alone. On a machine with CUDA these run there too."""

import threading

import numpy as np
import pytest
import torch

from lensvllm.plan.half_floats import widened
from lensvllm.spool.fields import Field, step_layout
from lensvllm.spool.files import SpoolReader, SpoolWriter, part_path
from lensvllm.spool.step_buffer import StepBuffer
from lensvllm.spool.transfer import DirectTransfer, RingTransfer, transfer_for

DEVICES = [torch.device(name) for name in ("cpu", *["cuda"] * torch.cuda.is_available())]
FIELDS = (Field("ids", 1, 3, "int32"), Field("stream", 5, 7, "bfloat16"))
TRANSFERS = {
    "default": transfer_for,
    "ring": lambda device: RingTransfer(device, capacity=1 << 16),
    "ring smaller than a tensor": lambda device: RingTransfer(device, capacity=64, slots=2),
}


def spooled(folder, entry):
    offsets, _ = step_layout(FIELDS, entry["rows"])
    data = part_path(folder, entry["segment"], "rows").read_bytes()
    return [
        widened(
            np.ndarray(
                (f.slots, entry["rows"], f.width),
                f.carrier,
                data,
                entry["offset"] + offsets[f.name],
            )
        )
        for f in FIELDS
    ]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("kind", TRANSFERS)
@pytest.mark.parametrize("at_once", [False, True])
def test_every_value_arrives_exactly_though_the_model_overwrites_it(
    device, kind, at_once, tmp_path
):
    transfer, spool = TRANSFERS[kind](device), SpoolWriter(tmp_path)
    buffer, expected = StepBuffer(FIELDS, device, transfer, spool), []
    torch.manual_seed(0)
    for rows, keep in [(9, None), (9, None), (1, None), (33, np.array([0, 7, 32])), (40, None)]:
        ids = torch.randint(1000, (rows, 3), device=device)
        hidden, residual = (torch.randn(2, 5, rows, 7, device=device) * 1e5).bfloat16()
        kept = slice(None) if keep is None else keep
        expected.append(
            [t.cpu().numpy()[:, kept] for t in (ids[None], (hidden + residual).float())]
        )
        buffer.begin(rows, keep)
        if at_once:
            buffer.put_all("stream", list(hidden + residual))
        for slot in () if at_once else (3, 0, 4, 1, 2):
            buffer.put("stream", slot, hidden[slot], residual[slot])
            hidden[slot].zero_()
        buffer.put("ids", 0, ids)
        buffer.end({})
    transfer.drain()
    transfer.close()
    spool.close()
    for entry, arrays in zip(SpoolReader(tmp_path).new_entries(), expected, strict=True):
        for values, truth in zip(spooled(tmp_path, entry), arrays, strict=True):
            np.testing.assert_array_equal(values, truth)


def test_a_step_that_fits_leaves_the_device_in_one_copy(tmp_path):
    class Counting(DirectTransfer):
        copies = 0

        def send(self, staged, sink):
            self.copies += 1
            super().send(staged, sink)

    transfer = Counting()
    buffer = StepBuffer(FIELDS, torch.device("cpu"), transfer, SpoolWriter(tmp_path))
    buffer.begin(8)
    for slot in range(5):
        buffer.put("stream", slot, torch.ones(8, 7))
    buffer.put("ids", 0, torch.ones(8, 3))
    buffer.end({})
    assert transfer.copies == 1


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_full_ring_waits_and_drops_nothing(device):
    ring, gate, arrived, sent = RingTransfer(device, 8, slots=2), threading.Event(), [], []

    def slow_sink(data):
        gate.wait()
        arrived.append(data[0])

    def send_five():
        for i in range(5):
            ring.send(torch.full((8,), i, dtype=torch.uint8, device=device), slow_sink)
            sent.append(i)

    sender = threading.Thread(target=send_five)
    sender.start()
    sender.join(0.3)
    assert sender.is_alive()
    assert len(sent) <= 2
    gate.set()
    sender.join()
    ring.drain()
    ring.close()
    assert arrived == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_after_a_failed_write_no_step_is_logged_as_whole(device):
    ring, gate, logged = RingTransfer(device, 8), threading.Event(), []
    ring.send(torch.zeros(8, dtype=torch.uint8, device=device), lambda _: gate.wait() / 0)
    ring.call(lambda: logged.append(1))
    gate.set()
    with pytest.raises(ZeroDivisionError):
        ring.drain()
    ring.close()
    assert logged == []


def test_a_reader_takes_only_whole_lines_and_follows_segments(tmp_path, monkeypatch):
    monkeypatch.setattr("lensvllm.spool.files.SEGMENT_BYTES", 100)
    spool, reader = SpoolWriter(tmp_path), SpoolReader(tmp_path)
    for step in range(3):
        spool.begin(128)
        spool.end({"step": step})
    with part_path(tmp_path, 2, "log").open("ab") as log:
        log.write(b'{"step": 3')
    assert [(e["step"], e["segment"]) for e in reader.new_entries()] == [(0, 0), (1, 1), (2, 2)]
    assert list(reader.new_entries()) == []
    reader.trim(99)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2.log", "2.rows"]
