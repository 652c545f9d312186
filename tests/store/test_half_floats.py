"""16-bit rows reach the store without being widened, and plain zarr reads their exact float32."""

import threading
from contextlib import closing

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import CRC32C, Blosc

from lensvllm.plan.half_floats import BFLOAT16
from lensvllm.store import array_writer, schema
from lensvllm.store.array_writer import ArrayWriter
from lensvllm.store.bfloat16_chunks import FEWEST_VALUES, bfloat16_chunk
from lensvllm.store.location import Location
from lensvllm.store.ordered_writes import OrderedWrites
from tests.store.test_growth import stored

SPEC = schema.ArraySpec(("token", "layer", "x"), "float32", (8, 1, 32), (32, 3, 32), (3, 32))
EVERY_NUMBER = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16)


def exact(bits):
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16).float().numpy()


@pytest.mark.parametrize(
    "bits",
    [
        EVERY_NUMBER,
        np.sort(EVERY_NUMBER),
        np.resize(EVERY_NUMBER, 3 * (1 << 17) + 7),
        np.zeros(5000, np.uint16),
        EVERY_NUMBER[:FEWEST_VALUES],
        EVERY_NUMBER[: FEWEST_VALUES + 1] & 0xFF,
    ],
    ids=["every number", "compressible", "large and odd", "zeros", "fewest", "one plane"],
)
def test_blosc_reads_a_chunk_bit_for_bit(bits):
    chunk = b"".join(bfloat16_chunk(bits.view(BFLOAT16)))
    assert Blosc().decode(CRC32C().decode(chunk)) == exact(bits).tobytes()
    assert len(chunk) < 2.02 * len(bits) + 80


def test_rows_that_repeat_are_compressed():
    bits = np.resize(EVERY_NUMBER[:64], 1 << 16)
    assert len(b"".join(bfloat16_chunk(bits.view(BFLOAT16)))) < bits.nbytes / 20


APPEND = st.tuples(
    st.sampled_from(["bfloat16", "float16", "float32"]), st.integers(1, 20), st.booleans()
)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(appends=st.lists(APPEND, min_size=1, max_size=8), in_threads=st.booleans())
def test_any_run_of_types_and_flushes_is_read_by_plain_zarr(tmp_path_factory, appends, in_threads):
    folder, expected = tmp_path_factory.mktemp("array"), []
    location, random = Location.parse(folder), np.random.default_rng(0)
    writer = ArrayWriter("a", stored(folder, 0, SPEC))
    with pytest.MonkeyPatch.context() as patch:
        if in_threads:
            patch.setattr(array_writer, "_BACKGROUND_BYTES", 0)
            patch.setattr(array_writer, "_WRITE_BYTES", 1)
        for dtype, rows, flushes in [*appends, ("bfloat16", 1, True)]:
            values = torch.from_numpy(random.normal(size=(rows, 3, 32))).to(getattr(torch, dtype))
            expected.append(values.float().numpy().copy())
            is_bits = dtype == "bfloat16"
            given = values.view(torch.int16).numpy().view(BFLOAT16) if is_bits else values.numpy()
            writer.append(location, given)
            # The caller's rows are a view of the spool, which may go at once.
            values.zero_()
            if flushes:
                writer.flush(location, writer.rows)
                path = zarr.storage.StorePath(zarr.storage.LocalStore(folder), "a")
                found = zarr.Array.from_dict(path, SPEC.document(writer.rows))[:]
                np.testing.assert_array_equal(found, np.concatenate(expected))
    writer.close(location)


def test_parts_are_written_in_order_whichever_is_encoded_first(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    written, second_is_encoded = [], threading.Event()

    def encode(part):
        assert part or second_is_encoded.wait(30)
        second_is_encoded.set()
        return part

    with closing(OrderedWrites()) as writes:
        writes.start(range(5), encode, written.append)
        writes.start(range(5, 8), encode, written.append)
        writes.wait()
    assert written == list(range(8))


def test_a_write_that_fails_holds_up_the_rest_until_it_succeeds():
    written, is_full = [], True

    def write(part):
        if part == 2 and is_full:
            raise OSError("full")
        written.append(part)

    with closing(OrderedWrites()) as writes:
        writes.start(range(5), int, write)
        with pytest.raises(OSError, match="full"):
            writes.wait()
        assert written == [0, 1]
        is_full = False
        writes.wait()
    assert written == list(range(5))
