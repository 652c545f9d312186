"""The client's handle on one block in the workers, and on its spools, in place or as copies."""

from __future__ import annotations

import shutil
from contextlib import ExitStack
from functools import partial
from typing import Any

from lensvllm.disk import FolderLock
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.rpc import first_fault
from lensvllm.errors import DiskFullError, LensError
from lensvllm.spool.copy import RemoteSpool, SpoolCopy
from lensvllm.spool.files import SpoolReader, visible_folder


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
        self._copies: dict[int, tuple[SpoolCopy, RemoteSpool]] = {}
        self.readers: list[SpoolReader] = []
        files.callback(self._remove_leftovers)
        stages = [plan.to_dict() for plan in plans]
        addresses = client.start(changes, files, "start", mark, stages=stages, **options)
        for rank, fields in zip(self._ranks, self.fields, strict=True):
            if folder := visible_folder(addresses[rank]):
                # Should the worker die, this keeps its spool from being swept while we read it.
                files.callback(FolderLock(folder, shared=True).release)
                self.readers.append(SpoolReader(folder))
            else:
                copy = SpoolCopy(fields, files)
                self._copies[rank] = copy, RemoteSpool(partial(self._read, rank))
                self.readers.append(copy.reader)
        # The copies point back at this handle, and a cycle would keep a deleted LLM in memory.
        files.callback(self._copies.clear)

    def load_weights(self, sae: str, name: str, offset: int, data: bytes) -> None:
        self.ask("load_weights", sae=sae, name=name, offset=offset, data=data)

    def sync(self) -> LensError | None:
        """Make every step so far readable. Returns what went wrong, if anything has."""
        release = [
            [rank, self._copies[rank][1].segment if rank in self._copies else reader.first]
            for rank, reader in zip(self._ranks, self.readers, strict=True)
        ]
        try:
            statuses = self.ask("sync", release=release)
            for rank, status in enumerate(statuses):
                for name, reports in self._reports.items():
                    reports += [report | {"rank": rank} for report in status[name]]
            for rank, (copy, source) in self._copies.items():
                copy.catch_up(source, statuses[rank]["extent"], int)
        except LensError as error:
            return error
        except OSError as error:
            return DiskFullError(f"Cannot copy a worker's rows to this machine ({error}).")
        return first_fault(status["fault"] for status in statuses)

    def take(self, name: str) -> list[dict[str, Any]]:
        """What workers reported since the last call: ``"steps"``, or what hooks ``"saved"``."""
        reports, self._reports[name] = self._reports[name], []
        return reports

    def _remove_leftovers(self) -> None:
        """A worker that died cannot remove its own spool."""
        for reader in self.readers:
            shutil.rmtree(reader.folder, ignore_errors=True)

    def _read(self, rank: int, segment: int, part: str, offset: int, size: int) -> bytes:
        where = {"rank": rank, "segment": segment, "part": part, "offset": offset}
        return self.ask("read", size=size, **where)[rank]  # type: ignore[no-any-return]
