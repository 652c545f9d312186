"""Moving staged bytes from the device to a function on the host, in order."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

Consumer = Callable[[memoryview], None]
BUFFER_BYTES = 32 << 20
RING_SLOTS = 4


class DirectTransfer:
    """For a CPU, where a staged buffer is on the host already and no core is to spare."""

    # A staged buffer should still be in the processor's cache when it is written.
    capacity = 4 << 20
    is_immediate = True
    """A buffer may be filled again as soon as it has been sent."""

    def send(self, staged: torch.Tensor, consumer: Consumer) -> None:
        consumer(staged.cpu().numpy().data)

    def call(self, function: Callable[[], None]) -> None:
        function()

    def drain(self) -> None:
        pass

    def close(self) -> None:
        pass


class RingTransfer:
    """Copies on a side stream into a ring of pinned buffers, which a thread empties.

    The model's stream never waits for a copy. When the ring is full, ``send`` waits.
    After a consumer raises, no later one runs, and every method but ``close`` raises that error.
    """

    is_immediate = False

    def __init__(
        self, device: torch.device, capacity: int = BUFFER_BYTES, slots: int = RING_SLOTS
    ) -> None:
        self.capacity = capacity
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._free: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        for _ in range(slots):
            self._free.put(torch.empty(capacity, dtype=torch.uint8, pin_memory=bool(self._stream)))
        self._work: queue.Queue[Any] = queue.Queue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="lensvllm-spool", daemon=True)
        self._thread.start()

    def send(self, staged: torch.Tensor, consumer: Consumer) -> None:
        self._raise_error()
        slot = self._free.get()
        host, copied = slot[: len(staged)], None
        if self._stream is None:
            host.copy_(staged)
        else:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                host.copy_(staged, non_blocking=True)
            copied = torch.cuda.Event(blocking=True)
            copied.record(self._stream)
        # The queue holds `staged`, so the allocator cannot hand it out while it is being copied.
        self._work.put((lambda: consumer(host.numpy().data), copied, slot, staged))

    def call(self, function: Callable[[], None]) -> None:
        self._raise_error()
        self._work.put((function, None, None, None))

    def drain(self) -> None:
        """Wait until everything sent has reached its consumer."""
        self._work.join()
        self._raise_error()

    def close(self) -> None:
        self._work.put(None)
        self._thread.join()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        if self._stream is not None:
            # A new thread starts on device 0, where its first call would claim memory.
            torch.cuda.set_device(self._stream.device)
        while (item := self._work.get()) is not None:
            function, copied, slot = item[:3]
            try:
                if copied is not None:
                    copied.synchronize()
                if self._error is None:
                    function()
            except Exception as error:
                self._error = error
            del item
            if slot is not None:
                self._free.put(slot)
            self._work.task_done()


Transfer = DirectTransfer | RingTransfer


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    # A copy from pageable memory would make the host wait for the device.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def transfer_for(device: torch.device) -> Transfer:
    return RingTransfer(device) if device.type == "cuda" else DirectTransfer()
