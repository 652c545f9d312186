"""A store's place, local or behind fsspec, and the files in it."""

from __future__ import annotations

import glob
import os
import posixpath
import re
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lensvllm.disk import Scratch, sync_folder
from lensvllm.errors import (
    LensError,
    StoreError,
    StorePermissionError,
    UsageError,
    WrongTypeError,
)
from lensvllm.plan.arguments import valid_path
from lensvllm.store.shards import BadFileError

StoreLike = str | os.PathLike[str]

KEY = "zarr.json"
PARTIAL = ".partial"
"""The ending of a file that is still being written."""
Span = list[int]
"""An offset and a length."""


@dataclass(eq=False)
class Claim:
    """A place is a writer's own for as long as this file in it has this content."""

    place: Location
    key: str
    content: bytes | None
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while the writer itself changes the file, since its other threads check it."""


@dataclass(frozen=True)
class Location:
    file_system: Any = field(compare=False)
    path: str
    scratch: Scratch | None = None
    """Keeps a temporary store on disk for as long as anything can read from it."""
    process: int = field(default_factory=os.getpid, compare=False)
    claim: Claim | None = field(default=None, compare=False, repr=False)

    @classmethod
    def parse(cls, store: StoreLike) -> Location:
        if not isinstance(store, str | os.PathLike):
            raise WrongTypeError(
                f"A store is a path or an fsspec URL such as 'run.zarr', "
                f"not a {type(store).__name__}."
            )
        text = valid_path(store, "store")
        try:
            fs, path = fsspec.core.url_to_fs(text) if "://" in text else (LocalFileSystem(), text)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot reach {text}: {error}") from error
        if isinstance(fs, LocalFileSystem):
            # Replacing a store renames its folder, which must not be a link to it.
            path = Path(path).expanduser().resolve().as_posix()
        return cls(fs, path.rstrip("/") or "/")

    @classmethod
    def temporary(cls) -> Location:
        scratch = Scratch()
        return replace(cls.parse(scratch.path / "trace.zarr"), scratch=scratch)

    def __str__(self) -> str:
        return self.path if self.folder else self.file_system.unstrip_protocol(self.path)

    def __deepcopy__(self, memo: Any) -> Location:
        # A deep copy of a Dataset must keep a temporary store alive too.
        return self

    @property
    def fs(self) -> Any:
        fs = self.file_system
        if self.process == os.getpid():
            return fs
        # Connections do not survive a fork. fsspec keeps one instance for each process.
        return type(fs)(*fs.storage_args, **fs.storage_options)

    @cached_property
    def folder(self) -> Path | None:
        """The folder, if it is on this machine."""
        return Path(self.path) if isinstance(self.file_system, LocalFileSystem) else None

    @property
    def needs_sync(self) -> bool:
        """An upload needs no flush, and a temporary store does not outlive a crash."""
        return self.folder is not None and self.scratch is None

    def claimed(self, key: str, content: bytes | None) -> Location:
        """This place, refusing every change once the file ``key`` has another content.

        A root that is written through the result takes over as that file. Places that are derived
        from the result, such as a folder in it, refuse changes too.
        """
        return replace(self, claim=Claim(self, key, content))

    def unclaimed(self) -> Location:
        return replace(self, claim=None)

    def require_claim(self) -> None:
        """No lock shows that a folder was deleted and made again, and fsspec has no locks."""
        if (claim := self.claim) is None:
            return
        claim.place.require_claim()
        with claim.lock:
            if claim.place.read(claim.key) != claim.content:
                raise claim.place.taken_error()

    def for_batch(self) -> Location:
        """For files that go out together. Behind fsspec a check is a request, so they share one."""
        self.require_claim()
        return self if self.folder else self.unclaimed()

    def taken_error(self) -> StoreError:
        return StoreError(
            f"{self} was changed or removed by someone else while this job was writing to it. "
            "Give each job a store of its own; open_trace([...]) joins them."
        )

    def sibling(self, purpose: str) -> Location:
        """A hidden, unused place beside this one."""
        parent, name = posixpath.split(self.path)
        hidden = f".{name}.{purpose}-{uuid.uuid4().hex[:8]}"
        return replace(self, path=posixpath.join(parent, hidden))

    def siblings(self, purpose: str) -> list[Location]:
        """The places that ``sibling`` has given out and that still exist."""
        parent, name = posixpath.split(self.path)
        pattern, names = re.compile(rf"\.{re.escape(name)}\.{purpose}-[0-9a-f]{{8}}"), None
        # A store may be all that its owner can list.
        with suppress(OSError):
            names = replace(self, path=parent).names() if parent else None
        found = filter(pattern.fullmatch, names or ())
        return [replace(self, path=posixpath.join(parent, hidden)) for hidden in found]

    def names(self, key: str = "") -> list[str] | None:
        """What lies in this folder, or in one inside it; ``None`` if the place is a file."""
        path = f"{self.path}/{key}" if key else self.path
        with self._reaching():
            self.fs.invalidate_cache()
            if self.fs.isfile(path):
                return None
            try:
                entries = os.listdir(path) if self.folder else self.fs.ls(path, detail=False)
            except (FileNotFoundError, NotADirectoryError):
                return []
        paths = (entry.rstrip("/") for entry in entries)
        return sorted(posixpath.basename(entry) for entry in paths if entry != path)

    @contextmanager
    def open(self, key: str) -> Iterator[LocalFile | RemoteFile]:
        """A missing file raises ``FileNotFoundError``, here or on reading."""
        with self._reaching():
            if not self.folder:
                yield RemoteFile(self.fs, f"{self.path}/{key}")
                return
            try:
                file = open(f"{self.path}/{key}", "rb")  # noqa: SIM115 (closed below)
            except (NotADirectoryError, IsADirectoryError):
                raise FileNotFoundError(key) from None
            with file:
                yield LocalFile(file, os.fstat(file.fileno()).st_size)

    def read(self, key: str) -> bytes | None:
        try:
            with self.open(key) as file:
                return file.whole()
        except FileNotFoundError:
            return None

    def write(self, key: str, *pieces: bytes | memoryview) -> None:
        """Write a file so that a reader sees the old one or the new one, never a part.

        Its content is flushed. Its name is not, until ``sync_folder``.
        """
        if key == KEY and (claim := self.claim) and claim.place == self:
            with claim.lock:
                self._write(key, pieces)
                claim.key, claim.content = key, b"".join(pieces)
        else:
            self._write(key, pieces)

    def _write(self, key: str, pieces: tuple[bytes | memoryview, ...]) -> None:
        if self.folder:
            try:
                with self.edit(key + PARTIAL, new=True) as file:
                    file.writelines(pieces)
                    self.sync(file)
                self.rename(key + PARTIAL, key)
            except BaseException:
                with suppress(OSError):
                    self.remove(key + PARTIAL)
                raise
        else:
            self.require_claim()
            with self._reaching():
                self.fs.pipe_file(f"{self.path}/{key}", b"".join(pieces))

    def edit(self, key: str, new: bool = False) -> BinaryIO:
        """Open a local file to change it in place. A ``new`` one starts empty."""
        self.require_claim()
        path = f"{self.path}/{key}"
        if new and not os.path.isdir(os.path.dirname(path)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "w+b" if new else "r+b")

    def rename(self, key: str, to: str) -> None:
        """Put one local file in another's place."""
        self.require_claim()
        os.replace(f"{self.path}/{key}", f"{self.path}/{to}")

    def sync(self, file: BinaryIO) -> None:
        file.flush()
        if self.needs_sync:
            os.fsync(file.fileno())

    def sync_folder(self, key: str = "") -> None:
        """Flush the names in this folder, in one inside it, or with ".." in its parent."""
        if self.needs_sync:
            sync_folder(posixpath.normpath(f"{self.path}/{key}"))

    def remove(self, key: str = "") -> None:
        self.require_claim()
        path = f"{self.path}/{key}".rstrip("/")
        with self._reaching():
            self.fs.invalidate_cache()
            if self.folder and os.path.isfile(path):
                os.unlink(path)
            elif self.folder and os.path.isdir(path):
                shutil.rmtree(path)
            elif not self.folder and glob.has_magic(path):
                # rm() would take the name for a pattern, and remove whatever matches it.
                for file in self.fs.find(path):
                    self.fs.rm_file(file)
            elif not self.folder and self.fs.exists(path):
                self.fs.rm(path, recursive=True)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Tell a store that cannot be reached from one that is damaged or absent."""
        try:
            yield
        except (LensError, FileNotFoundError, MemoryError, BadFileError):
            raise
        except Exception as error:
            # Back ends raise their own classes for lost connections and missing credentials.
            if self.folder and not isinstance(error, OSError):
                raise
            raise (StorePermissionError if isinstance(error, PermissionError) else StoreError)(
                f"Cannot reach {self} ({type(error).__name__}: {error}). Check "
                f"{'its permissions' if self.folder else 'the address and the credentials'}."
            ) from error


@dataclass(frozen=True)
class LocalFile:
    file: BinaryIO
    size: int

    def whole(self) -> bytes:
        return self.file.read()

    def tail(self, count: int) -> bytes:
        self.file.seek(max(self.size - count, 0))
        return self.file.read(count)

    def has_changed(self) -> bool:
        """Whether a writer has cut off the end that ``tail`` read, or replaced the file."""
        # A network file system tells the present size only on opening.
        with open(self.file.name, "rb") as again:
            now = os.fstat(again.fileno())
        return now.st_size != self.size or not os.path.samestat(now, os.fstat(self.file.fileno()))

    def spans(self, spans: list[Span]) -> Iterator[memoryview]:
        """Each is valid until the next is asked for."""
        buffer = memoryview(bytearray(max(length for _, length in spans)))
        for offset, length in spans:
            self.file.seek(offset)
            yield buffer[: self.file.readinto(buffer[:length])]  # type: ignore[attr-defined]


@dataclass(frozen=True)
class RemoteFile:
    fs: Any
    path: str

    def has_changed(self) -> bool:
        """Not known without a further request. Readers try again after a pause."""
        return False

    def whole(self) -> bytes:
        return bytes(self.fs.cat_file(self.path))

    def tail(self, count: int) -> bytes:
        # A file's size may be cached from before a writer replaced it.
        self.fs.invalidate_cache(self.path)
        size = self.fs.size(self.path)
        start = max(size - count, 0)
        return bytes(self.fs.cat_file(self.path, start=start, end=size)) if size else b""

    def spans(self, spans: list[Span]) -> Iterator[memoryview]:
        """Neighbours are fetched in one request."""
        first = 0
        for last, (offset, length) in enumerate(spans):
            if last + 1 < len(spans) and spans[last + 1][0] == offset + length:
                continue
            start = spans[first][0]
            data = memoryview(self.fs.cat_file(self.path, start=start, end=offset + length))
            for at, count in spans[first : last + 1]:
                yield data[at - start : at - start + count]
            first = last + 1
