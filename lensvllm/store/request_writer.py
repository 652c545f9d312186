"""Storing whole requests in their order, and those that finish before their turn meanwhile.

Such a request waits in a part: a small store inside the folder ``waiting``. When its turn comes,
it is copied to the store's own arrays. A part is removed once all its requests have left it.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.store import schema
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.manifest import WAITING
from lensvllm.store.request import Request, request_columns
from lensvllm.store.saved import Saved, SavedWriter, by_request, numbered, read_saved
from lensvllm.store.shards import Grid
from lensvllm.store.waiting import (
    FINGERPRINTS,
    PLACE,
    WaitingArrays,
    open_parts,
    part_location,
    places_in,
    request_key,
)
from lensvllm.store.write_access import write_errors
from lensvllm.store.writer import Writer

PART_BYTES = 1 << 30
"""A part of this size takes no more requests, so that it can be removed some day."""
_MOVED_AT_ONCE = 4096
_READ_BYTES = 32 << 20

Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class PlacedRequest:
    """All that is stored of a request, besides its sites."""

    request: Request
    positions: range
    steps: np.ndarray
    saved: Saved


class _Target:
    """A store that requests are appended to: the trace itself, or a part."""

    def __init__(self, writer: Writer) -> None:
        self.writer, self.saved = writer, SavedWriter(writer)
        self.next_number, self.bytes = writer.next_request, 0

    def append(self, pieces: Iterable[Values], columns: Values, saved: Sequence[Saved]) -> None:
        """Some whole requests, with what hooks saved of each."""
        for values in pieces:
            size = sum(part.nbytes for part in values.values())
            self.writer.require_space(size)
            self.writer.append(values)
            self.bytes += size
        for number, tables in enumerate(saved, self.next_number):
            if tables:
                self.saved.append(numbered(tables, number))
        self.writer.append(columns)
        self.writer.seal()
        self.next_number += len(saved)


class RequestWriter:
    """Not thread-safe. After an error, only ``commit`` and ``close`` may be called."""

    def __init__(self, writer: Writer, header: Header) -> None:
        self._main, self._header = _Target(writer), header
        self._parts, places = open_parts(writer.committed())
        self._places = dict(zip(places["key"].tolist(), places, strict=True))
        self._open: tuple[int, _Target] | None = None
        self._remove_parts()

    @property
    def waiting(self) -> int:
        """How many requests wait."""
        return len(self._places)

    def is_waiting(self, request: Request) -> bool:
        return request_key(request.prompt_index, request.sample) in self._places

    def append(
        self,
        finished: Sequence[PlacedRequest],
        pieces: Iterable[Values],
        is_their_turn: bool = True,
    ) -> None:
        """``pieces`` are the sites of all these requests, some rows at a time.

        Requests that are not in their turn count as waiting from the next commit on.
        """
        requests = [one.request for one in finished]
        target = self._main if is_their_turn else self._part(requests[0])
        rows = [one.positions for one in finished], np.concatenate([one.steps for one in finished])
        columns = request_columns(requests, target.next_number, *rows, self._header.vocabulary)
        if requests[0].fingerprint is not None:
            columns[FINGERPRINTS] = np.array([one.fingerprint for one in requests], np.int64)
        target.append(pieces, columns, [one.saved for one in finished])

    def move(self, requests: Sequence[Request]) -> Iterator[None]:
        """Append these waiting requests, one for each step of the iterator."""
        return self._move([request_key(one.prompt_index, one.sample) for one in requests])

    def move_all(self) -> None:
        for _ in self._move(sorted(self._places)):
            pass

    def commit(self, complete: bool = False) -> None:
        try:
            if self._open:
                self._commit_part(*self._open)
        finally:
            self._commit_main(complete)

    def close(self) -> None:
        self._close_part()
        if self._parts:
            self._remove_parts()

    def _commit_main(self, complete: bool) -> None:
        writer, used = self._main.writer, {int(place["part"]) for place in self._places.values()}
        before = writer.location
        counts = {str(n): self._parts[n].manifest.length("requests/request") for n in sorted(used)}
        writer.commit(complete, counts)
        if self._open and (
            complete or writer.location != before or self._open[1].bytes > PART_BYTES
        ):
            self._close_part()
        # With mode="w", this commit may have moved the store.
        if writer.location != before:
            self._parts = open_parts(writer.committed())[0]
        if self._parts.keys() - used:
            self._remove_parts()

    def _part(self, request: Request) -> _Target:
        if self._open is None:
            # A reader may still look for a part that is gone, so a number is not used twice.
            number = secrets.randbelow(10**15) + 1
            header = Header(self._header.layout, {}, Vocabulary.from_pieces([]))
            writer = Writer(part_location(self._main.writer.location, number), header, "w-")
            self._open, self._parts[number] = (number, _Target(writer)), writer.committed()
            if request.fingerprint is not None:
                open_fingerprints(writer, {})
        return self._open[1]

    def _commit_part(self, number: int, part: _Target) -> None:
        known = self._parts[number].manifest.length("requests/request")
        if part.next_number > known:
            part.writer.commit()
            self._parts[number] = stored = part.writer.committed()
            new = places_in(stored, number)[known:]
            self._places.update(zip(new["key"].tolist(), new, strict=True))

    def _close_part(self) -> None:
        if self._open:
            part, self._open = self._open[1], None
            part.writer.close()

    def _remove_parts(self) -> None:
        """All but those that the last commit names, and the one being written."""
        writer = self._main.writer
        kept = {*map(int, writer.committed().manifest.waiting), *(self._open or ())[:1]}
        self._parts = {number: part for number, part in self._parts.items() if number in kept}
        with write_errors(writer.target):
            names = writer.location.names(WAITING) or ()
            for name in set(names) - set(map(str, kept)):
                writer.location.remove(f"{WAITING}/{name}")
            if names and not kept:
                writer.location.remove(WAITING)

    def _move(self, keys: list[int]) -> Iterator[None]:
        main, sites = self._main, self._header.layout.sites
        for start in range(0, len(keys), _MOVED_AT_ONCE):
            places = np.array(
                [self._places[k] for k in keys[start : start + _MOVED_AT_ONCE]], PLACE
            )
            parts = {number: self._parts[number] for number in np.unique(places["part"]).tolist()}
            source = WaitingArrays.of(main.writer.committed(), parts, places)
            numbers = source.first_number + np.arange(len(places))
            saved = by_request(read_saved(source, numbers))
            readers = {path: _Reader(source, path) for path in source.paths}
            for number, place in zip(numbers.tolist(), places, strict=True):
                pieces = ({site: part} for site in sites for part in readers[site].pieces(place))
                columns = {
                    p: reader.whole(place) for p, reader in readers.items() if p not in sites
                }
                for path in ("request", "requests/request"):
                    columns[path] = np.full(len(columns[path]), main.next_number)
                main.append(pieces, columns, [saved.get(number, {})])
                del self._places[int(place["key"])]
                yield


class _Reader:
    """One array's waiting values, a request at a time. It reads ahead, as requests may be short."""

    def __init__(self, source: WaitingArrays, path: str) -> None:
        self._source, self._path = source, path
        self._dim = source.document(path)["dimension_names"][0]
        self._next = source.main.document(path)["shape"][0]
        self._ahead = source.read(path, (slice(0),))
        row_bytes = Grid.of(source.document(path)).row_bytes
        self._step = schema.rows_within(_READ_BYTES, max(row_bytes, 256))

    def pieces(self, place: np.void) -> Iterator[np.ndarray]:
        count = int(place[self._dim][1])
        while count:
            if not len(self._ahead):
                rows = slice(self._next, self._next + self._step)
                self._ahead, self._next = self._source.read(self._path, (rows,)), rows.stop
            piece, self._ahead = self._ahead[:count], self._ahead[count:]
            count -= len(piece)
            yield piece

    def whole(self, place: np.void) -> np.ndarray:
        return np.concatenate([self._ahead[:0], *self.pieces(place)])


def open_fingerprints(writer: Writer, settings: schema.Document) -> None:
    """Have the writer take each request's ``fingerprint``, and keep ``collect``'s settings."""
    nodes = {FINGERPRINTS.partition("/")[0]: schema.group_document(settings)}
    if writer.committed().manifest.length("requests/request") == 0:
        nodes[FINGERPRINTS] = schema.column("request", "int64").document()
    writer.add_nodes(nodes)
    writer.open_array(FINGERPRINTS)


def place_waiting(location: Location, header: Header) -> None:
    """Give a stopped run's waiting requests the places that readers show them in, for good."""
    with closing(Writer(location, header, "a")) as writer:
        latest = writer.committed()
        whole = WaitingArrays.of(latest, *open_parts(latest))
        if FINGERPRINTS in whole.paths:
            writer.open_array(FINGERPRINTS)
        for codes, by_prompt in whole.labels.items():
            writer.fill_by_prompt(codes, latest.load(by_prompt).__getitem__)
        with closing(RequestWriter(writer, header)) as requests:
            requests.move_all()
            requests.commit()
