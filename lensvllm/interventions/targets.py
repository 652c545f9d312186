"""Which rows of each request an intervention changes, and which of its values they get."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lensvllm.engine.protocol import EditRun
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.interventions.classes import ForceRouting, Intervention, Patch
from lensvllm.plan.arguments import integers, is_several, short
from lensvllm.plan.media import MODALITIES, modalities
from lensvllm.plan.message_parts import UNKNOWN
from lensvllm.plan.positions import (
    KINDS,
    ROLES,
    Checked,
    CheckedByRequest,
    check_by_request,
    is_open,
    position_runs,
    runs_where,
)
from lensvllm.plan.tokens import UNBOUNDED, shared_start
from lensvllm.store.request import Request
from lensvllm.store.snapshot import Snapshot
from lensvllm.trace import Trace

MOST_PATCH_BYTES = 1 << 30
_KEPT_AT_ONCE, _KEPT_IN_ALL = 1 << 24, 1 << 28
_SHOWN_TOKENS = 6


@dataclass(frozen=True)
class Share:
    """The rows of an edit's values that one request gets."""

    first: int
    count: int | None
    """``None`` is one row, for any number of positions."""
    positions: np.ndarray | None = None
    """Where they go, unless the intervention's ``positions`` says."""


@dataclass(frozen=True)
class Target:
    name: str
    requests: list[int] | None
    positions: CheckedByRequest
    share_of: Callable[[int], Share] = lambda request: Share(0, None)
    misfit: Callable[[int, np.ndarray], str | None] = lambda request, prompt_ids: None
    """What to warn of, if the rows that a request is to get were made for other positions."""

    @classmethod
    def of(cls, intervention: Intervention, pairs_positions: bool = False) -> Target:
        """What is paired with a source's requests or rows must come in order."""
        pairs_requests = is_several(getattr(intervention, "source_requests", None))
        requests = request_numbers(intervention.requests, "requests", pairs_requests)
        positions = check_by_request(intervention.positions, "positions", pairs_positions)
        if isinstance(positions, dict):
            if requests is not None and set(requests) != set(positions):
                raise UsageError(
                    f"positions names the requests {short(list(positions))}, and requests names "
                    f"{short(requests)}. A dict of positions needs no requests=: leave it out."
                )
            requests = requests or list(positions)
        return cls(type(intervention).__name__, requests, positions)

    @property
    def goes_by_role(self) -> bool:
        named = self.positions.values() if isinstance(self.positions, dict) else [self.positions]
        return any(one in ROLES for one in named)

    def runs(self, number: int, request: int, given: Request) -> list[EditRun]:
        """``number`` is the intervention's place in its list.

        If it ``goes_by_role``, ``given`` has the roles of its prompt and of one token more.
        """
        share, named = self.share_of(request), _of_request(self.positions, request)
        if share.positions is not None:
            breaks = np.flatnonzero(np.diff(share.positions) != 1) + 1
            spans = [range(p[0], p[-1] + 1) for p in np.split(share.positions, breaks) if len(p)]
        else:
            spans = _spans(named, given)
            if share.count is not None and is_open(spans):
                spans = [spans[0][: share.count]]
            if share.count is not None and (count := sum(map(len, spans))) != share.count:
                raise UsageError(
                    f"{self.name} has {share.count} rows for request {request}, and positions="
                    f"{short(named)} names {count} of its rows. Name as many on both sides, "
                    "or one row for all."
                )
        runs, row, step = [], share.first, int(share.count is not None)
        for span in spans:
            runs.append([number, span.start, span.stop, span.step, row, step])
            row += len(span) * step
        return runs


def _spans(named: Checked, request: Request) -> list[range]:
    length = len(request.prompt_ids)
    if named in MODALITIES:
        return runs_where(modalities(request.media, length + 1) == named)
    if named not in ROLES:
        return position_runs(named, length)
    if request.roles is None or UNKNOWN in request.roles:
        cause = (
            "it did not come through llm.chat or a server's chat route, as none of an AsyncLLM does"
            if request.roles is None
            else "its messages cannot be found in its prompt, as with a video or a sound"
        )
        raise UsageError(
            f"positions={named!r} needs the roles of a chat, and this request has none: {cause}. "
            "Give numbers."
        )
    return runs_where(request.roles == named)


def _of_request(positions: CheckedByRequest, request: Any) -> Checked:
    return positions[request] if isinstance(positions, dict) else positions


def request_numbers(given: Any, argument: str, ordered: bool) -> list[int] | None:
    numbers = None if given is None else integers(given, argument, ordered=ordered)
    if numbers and not 0 <= min(numbers) <= max(numbers) < UNBOUNDED:
        raise UsageError(f"{argument}={short(given)} must be request numbers, which count from 0.")
    return numbers


class SourceReader:
    """Reads sources, and keeps small requests whole: a sweep has many patches from one."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], tuple[Snapshot, np.ndarray]] = {}
        self._room = _KEPT_IN_ALL

    def read(
        self, snapshot: Snapshot, name: str, layer: dict[str, int], rows: np.ndarray, within: slice
    ) -> np.ndarray:
        """``layer`` is a place along the dimension of layers, and ``rows`` lie ``within``."""
        key = id(snapshot), name, *layer.values(), within.start, within.stop
        if key not in self._kept:
            values = snapshot.rows.variables[name].isel(layer)
            size = (within.stop - within.start) * math.prod(values.shape[1:]) * 4
            if size > min(_KEPT_AT_ONCE, self._room):
                unique, places = np.unique(rows, return_inverse=True)
                return np.asarray(values[unique].values[places])
            # Holding the snapshot keeps its id from passing to another.
            self._kept[key], self._room = (snapshot, values[within].values), self._room - size
        return np.asarray(self._kept[key][1][rows - within.start])


class SourceRows:
    """The rows of a source trace that a ``Patch`` or ``ForceRouting`` takes, and whose they are."""

    def __init__(self, given: Patch | ForceRouting, reader: SourceReader) -> None:
        if not isinstance(given.source, Trace):
            raise WrongTypeError(
                f"{type(given).__name__} takes its values from a Trace, not from a "
                f"{type(given.source).__name__}. Capture the source run first."
            )
        self._given, self._reader, self.snapshot = given, reader, given.source._snapshot
        self._own = Target.of(given, pairs_positions=given.source_positions is not None)
        self._positions = self._own.positions
        if given.source_positions is not None:
            ordered = given.positions is not None
            self._positions = check_by_request(given.source_positions, "source_positions", ordered)
        self._sources = self._pair()
        numbers, span_of = self._sources.values(), self.snapshot.row_span
        self._span = slice(span_of(min(numbers)).start, span_of(max(numbers)).stop)
        self._shares: dict[int | None, Share] = {}
        taken: dict[tuple[int, str], Share] = {}
        rows: list[np.ndarray] = []
        first = 0
        for request, source in self._sources.items():
            named = self._named(request)
            stays = named == _of_request(self._own.positions, request) == "all"
            if (key := (source, f"{named} {stays}")) not in taken:
                places, positions = self._rows_of(source, named)
                # A range that happens to hold one row is not meant for every position.
                is_one = named == "last_prompt" or (isinstance(named, list) and len(named) == 1)
                count = None if is_one else len(places)
                taken[key] = Share(first, count, positions if stays else None)
                rows.append(places)
                first += len(places)
            self._shares[request] = taken[key]
        self._rows = np.concatenate(rows)
        # Read now, since the block may replace the source's store.
        is_unnamed = given.positions is None and given.source_positions is None
        self._token_ids = {n: self.snapshot.token_ids(n) for n in set(numbers) if is_unnamed}

    @property
    def target(self) -> Target:
        positions = self._own.positions
        if self._given.positions is None:
            is_shared = None in self._sources or not isinstance(self._positions, dict)
            named = {request: self._named(request) for request in self._sources}
            positions = next(iter(named.values())) if is_shared else named  # type: ignore[assignment]
        return replace(self._own, positions=positions, share_of=self._share_of, misfit=self._misfit)

    @property
    def account(self) -> dict[str, Any]:
        """What the store says of the source. ``None`` is each request's own number."""
        by_number = all(request == source for request, source in self._sources.items())
        return {
            "source": self.snapshot.attributes["trace_id"],
            "source_requests": None if by_number else list(self._sources.values()),
            "source_positions": as_plain(self._positions),
        }

    def values(self, site: str, layer: int | None) -> np.ndarray:
        """(row, width)."""
        layout, name = self.snapshot.layout, self._own.name
        if site not in layout.sites:
            raise UsageError(
                f"{name} needs {site}, and its source holds {', '.join(layout.sites)}. "
                f"Capture the source with sites={site!r}."
            )
        rows, place = self.snapshot.rows, {}
        if dim := layout.site(site).layer_dim:
            if layer not in (held := rows.variables[dim].values.tolist()):
                raise UsageError(f"{name} needs layer {layer}, and its source has {held}.")
            place[dim] = held.index(layer)
        width = math.prod(rows.sizes[dim] for dim in layout.site(site).vector_dims)
        if (size := len(self._rows) * width * 4) > MOST_PATCH_BYTES:
            raise too_large(size)
        values = self._reader.read(self.snapshot, site, place, self._rows, self._span)
        return values.reshape(len(self._rows), width).astype(np.float32, copy=False)

    def _pair(self) -> dict[int | None, int]:
        """The source of each request; ``None`` stands for any."""
        held, targets = self.snapshot.requests.index.tolist(), self._own.requests
        sources = request_numbers(self._given.source_requests, "source_requests", ordered=True)
        if sources is None and targets is None and len(held) != 1 and self._by_source:
            targets = list(self._by_source)
            self._own = replace(self._own, requests=targets)
        if sources is None and len(held) != 1:
            pairs = {number: number for number in targets or held}
        elif len(sources := sources or held) == 1:
            is_shared = not isinstance(self._own.positions, dict)
            each: list[Any] = [None] if is_shared else targets or []
            return self._checked(dict.fromkeys(each, sources[0]), held)
        elif len(sources) == len(targets := targets or list(range(len(sources)))):
            if len(pairs := dict(zip(targets, sources, strict=True))) != len(targets):
                raise UsageError(
                    f"{self._own.name} names a request twice, so it has two sources. Name it once."
                )
        else:
            raise UsageError(
                f"{self._own.name} has {len(targets)} requests and {len(sources)} source_requests. "
                "Give one source for all, or one for each."
            )
        return self._checked(dict(pairs.items()), held)

    def _checked(self, pairs: dict[int | None, int], held: list[int]) -> dict[int | None, int]:
        if not held or (missing := sorted(set(pairs.values()) - set(held))):
            lacks = f"no request {missing[0]}" if held else "no requests"
            raise UsageError(
                f"The source of {self._own.name} has {lacks}. Choose source_requests from "
                "source.requests.index."
            )
        if self._by_source and set(self._by_source) != set(pairs.values()):
            raise UsageError(
                f"source_positions has the keys {short(list(self._by_source))}, and they must be "
                f"the source's requests that are used: {short(sorted(set(pairs.values())))}."
            )
        return pairs

    @property
    def _by_source(self) -> dict[int, Checked] | None:
        """``source_positions``, if it is a dict."""
        is_given = self._given.source_positions is not None
        return self._positions if is_given and isinstance(self._positions, dict) else None

    def _named(self, request: int | None) -> Checked:
        """The positions to take from a request's source."""
        return _of_request(self._positions, self._sources[request] if self._by_source else request)

    def _share_of(self, request: int) -> Share:
        if (share := self._shares.get(request, self._shares.get(None))) is None:
            raise UsageError(
                f"{self._own.name} has no source for request {request}. Limit it with requests=, "
                "or name one source for all with source_requests=."
            )
        return share

    def _misfit(self, request: int, prompt_ids: np.ndarray) -> str | None:
        """Prompts of one length line up, and so does a prompt that goes on as its source did."""
        source = self._sources.get(request, self._sources.get(None))
        if source is None or source not in self._token_ids:
            return None
        length, ids = int(self.snapshot.requests.prompt_tokens[source]), self._token_ids[source]
        parted, positions = shared_start(ids, prompt_ids), self._share_of(request).positions
        assert positions is not None
        if (
            length == len(prompt_ids)
            or positions[-1] < parted
            or length < len(prompt_ids) == parted
        ):
            return None
        theirs, ours = (
            self.snapshot.vocabulary.texts(one[parted : parted + _SHOWN_TOKENS].tolist())
            for one in (ids, prompt_ids)
        )
        return (
            f"{self._own.name}, puts each row of its source at the same position, but the source's "
            f"prompt has {length} tokens and request {request} has {len(prompt_ids)}, so they do "
            f"not line up. From position {parted}, they read {theirs} and {ours}. Use prompts of "
            "one length, or name the rows, as in positions=-1 or positions='all'."
        )

    def _rows_of(self, request: int, named: Checked) -> tuple[np.ndarray, np.ndarray]:
        """Places along the source's ``token``, and their positions."""
        span = self.snapshot.row_span(request)
        places = np.arange(span.start, span.stop)
        held = self._reader.read(self.snapshot, "position", {}, places, self._span).astype(np.int64)
        wanted = held
        if named in KINDS:
            # From the store, since a label may have the column's name.
            numbers, column = self.snapshot.row_numbers, "role" if named in ROLES else "modality"
            rows = places if numbers is None else numbers[places]
            wanted = held[self.snapshot.stored.read(column, (rows,)) == named]
        elif named != "all":
            runs = position_runs(named, int(self.snapshot.requests.prompt_tokens[request]))
            if is_open(runs):
                runs = [range(runs[0].start, held.max(initial=-1) + 1, runs[0].step)]
            each = (position for run in runs for position in run[: len(held) + 1])
            wanted = np.fromiter(each, np.int64)
        if not len(wanted) or len(missing := np.setdiff1d(wanted, held)):
            lacks = f"position {missing[0]}" if len(wanted) else "such rows"
            raise UsageError(
                f"Request {request} of the source of {self._own.name} lacks {lacks}. Name other "
                "positions, or capture the source with tokens='all'."
            )
        return span.start + np.searchsorted(held, wanted), wanted


def as_plain(positions: CheckedByRequest) -> Any:
    if isinstance(positions, dict):
        return {str(request): as_plain(own) for request, own in positions.items()}
    return repr(positions) if isinstance(positions, slice) else positions


def too_large(size: int) -> UsageError:
    return UsageError(
        f"The interventions hold {size / 2**30:.1f} GiB of values, and the limit is "
        f"{MOST_PATCH_BYTES >> 30} GiB. Take fewer requests, positions or layers at a time."
    )
