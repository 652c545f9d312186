"""A store's place, local or behind fsspec, and the files in it."""

from __future__ import annotations

import os
import posixpath
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore

from lensvllm.disk import Scratch
from lensvllm.errors import UsageError, WrongTypeError

StoreLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str
    scratch: Scratch | None = None
    """Keeps a temporary store on disk for as long as anything can read from it."""

    @classmethod
    def parse(cls, store: StoreLike) -> Location:
        if not isinstance(store, str | os.PathLike):
            raise WrongTypeError(
                f"A store is a path or an fsspec URL such as 'run.zarr', "
                f"not a {type(store).__name__}."
            )
        text = os.fspath(store)
        if not text:
            raise UsageError("The store's path is empty. Give one such as 'run.zarr'.")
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
        return self.path if self.folder else self.fs.unstrip_protocol(self.path)

    @property
    def folder(self) -> Path | None:
        """The folder, if it is on this machine."""
        return Path(self.path) if isinstance(self.fs, LocalFileSystem) else None

    def sibling(self, purpose: str) -> Location:
        """A hidden, unused place beside this one."""
        parent, name = posixpath.split(self.path)
        hidden = f".{name}.{purpose}-{uuid.uuid4().hex[:8]}"
        return replace(self, path=posixpath.join(parent, hidden))

    def zarr_store(self) -> Store:
        if self.folder:
            return LocalStore(self.folder)
        return FsspecStore.from_mapper(self.fs.get_mapper(self.path))

    def names(self) -> list[str] | None:
        """What lies in this folder; ``None`` if the place is a file."""
        self.fs.invalidate_cache()
        if self.fs.isfile(self.path):
            return None
        try:
            entries = self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        paths = (entry.rstrip("/") for entry in entries)
        return sorted(posixpath.basename(path) for path in paths if path != self.path)

    def read(self, key: str) -> bytes | None:
        try:
            return bytes(self.fs.cat_file(f"{self.path}/{key}"))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, key: str, data: bytes) -> None:
        """Write a file so that a reader sees the old one or the new one, never a part."""
        if not self.folder:
            self.fs.pipe_file(f"{self.path}/{key}", data)
            return
        target = self.folder / key
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        try:
            partial.write_bytes(data)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, key: str = "") -> None:
        self.fs.invalidate_cache()
        path = f"{self.path}/{key}".rstrip("/")
        if self.fs.exists(path):
            self.fs.rm(path, recursive=True)

    def take_place_of(self, target: Location) -> None:
        """Move this store to ``target``, whose old store goes only once this one is in place."""
        if self.folder and target.folder:
            old = target.sibling("old")
            target.folder.rename(old.path)
            self.folder.rename(target.path)
            old.remove()
            return
        # Object stores cannot rename. The root goes first and comes last, so no half store opens.
        target.remove("zarr.json")
        target.remove()
        for path in sorted(self.fs.find(self.path), key=lambda p: p == f"{self.path}/zarr.json"):
            self.fs.cp_file(path, target.path + path[len(self.path) :])
        self.remove()
