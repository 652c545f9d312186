"""The client's handle on one block in the workers, and on its spools, in place or as copies."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from lensvllm.disk import FolderLock, Scratch, machine_id, require_space
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.rpc import worker_error
from lensvllm.errors import DiskFullError, EngineError, LensError
from lensvllm.spool.files import PARTS, SpoolReader, part_path


class BlockHandle:
    """Starts the workers. ``changes`` stops them; ``files`` removes the spools."""

    def __init__(
        self,
        client: EngineClient,
        mark: str,
        plans: list[StagePlan],
        changes: ExitStack,
        files: ExitStack,
        **options: Any,
    ) -> None:
        self.ask = partial(client.ask, mark=mark)
        """Every worker's answer about this block."""
        self.fields = [plan.fields for plan in plans if plan.fields]
        """Those of each of ``readers``."""
        self._ranks = [plan.ranks[0] for plan in plans if plan.fields]
        self._reports: dict[str, list[dict[str, Any]]] = {"steps": [], "saved": []}
        self._copies: dict[int, _Copy] = {}
        self.readers: list[SpoolReader] = []
        files.callback(self._remove_leftovers)
        stages = [plan.to_dict() for plan in plans]
        addresses = client.start(changes, files, "start", mark, stages=stages, **options)
        for rank in self._ranks:
            folder = Path(addresses[rank]["folder"])
            # A network file system may show a worker's writes late, so it does not count.
            if addresses[rank]["machine"] == machine_id() and _is_readable(folder):
                # Should the worker die, this keeps its spool from being swept while we read it.
                files.callback(FolderLock(folder, shared=True).release)
            else:
                self._copies[rank] = _Copy(self.ask, rank)
                files.callback(self._copies[rank].scratch.remove)
                folder = self._copies[rank].scratch.path
            self.readers.append(SpoolReader(folder))

    def sync(self) -> LensError | None:
        """Make every step so far readable. Returns what went wrong, if anything has."""
        release = [
            [rank, self._copies[rank].segment if rank in self._copies else reader.first]
            for rank, reader in zip(self._ranks, self.readers, strict=True)
        ]
        try:
            statuses = self.ask("sync", release=release)
            for rank, status in enumerate(statuses):
                for name, reports in self._reports.items():
                    reports += [report | {"rank": rank} for report in status[name]]
            for rank, copy in self._copies.items():
                copy.catch_up(statuses[rank]["extent"])
        except LensError as error:
            return error
        except OSError as error:
            return DiskFullError(f"Cannot copy a worker's rows to this machine ({error}).")
        faults = ((rank, s["fault"]) for rank, s in enumerate(statuses) if s["fault"])
        return next((worker_error(f, f"Recording in worker {rank}") for rank, f in faults), None)

    def take(self, name: str) -> list[dict[str, Any]]:
        """What workers reported since the last call: ``"steps"``, or what hooks ``"saved"``."""
        reports, self._reports[name] = self._reports[name], []
        return reports

    def _remove_leftovers(self) -> None:
        """A worker that died cannot remove its own spool."""
        for reader in self.readers:
            shutil.rmtree(reader.folder, ignore_errors=True)


class _Copy:
    """A local copy of a spool that this process cannot see, fetched in bounded pieces."""

    def __init__(self, ask: Callable[..., list[Any]], rank: int) -> None:
        self.scratch = Scratch()
        self.segment = 0
        self._ask, self._rank = ask, rank
        self._sizes = dict.fromkeys(PARTS, 0)
        part_path(self.scratch.path, 0, "log").touch()

    def catch_up(self, extent: list[tuple[int, dict[str, int]]]) -> None:
        for segment, sizes in extent:
            if segment > self.segment:
                self.segment, self._sizes = segment, dict.fromkeys(PARTS, 0)
            if segment == self.segment:
                for part in PARTS:
                    self._fetch(part, sizes[part])

    def _fetch(self, part: str, size: int) -> None:
        require_space(self.scratch.path, size - self._sizes[part], reserves=2)
        where: dict[str, Any] = {"rank": self._rank, "segment": self.segment, "part": part}
        with part_path(self.scratch.path, self.segment, part).open("ab") as file:
            while (offset := self._sizes[part]) < size:
                piece = self._ask("read", offset=offset, size=size - offset, **where)
                if not piece[self._rank]:
                    raise EngineError(f"Worker {self._rank} has lost part of its spool.")
                self._sizes[part] += file.write(piece[self._rank])


def _is_readable(folder: Path) -> bool:
    try:
        part_path(folder, 0, "log").open("rb").close()
    except OSError:
        return False
    return True
