"""Taking a place for writing without harming what lies there."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Iterator
from pathlib import Path

from lensvllm.disk import FolderLock, sync_folder
from lensvllm.errors import (
    DiskFullError,
    LensError,
    StoreError,
    StoreExistsError,
    StorePermissionError,
    UsageError,
)
from lensvllm.plan.arguments import short
from lensvllm.store.location import KEY, PARTIAL, Location
from lensvllm.store.manifest import CREATING, WAITING, Manifest
from lensvllm.store.schema import ROOT_NAMES

MODES = ("w-", "a", "w")
_OURS = {KEY, KEY + PARTIAL, WAITING, "labels", "corpus", "saved"}
_OURS |= {".DS_Store", ".ipynb_checkpoints"}
_MARKS = {CREATING, CREATING + PARTIAL}


def check_mode(mode: object) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise UsageError(
            f"mode={short(mode)} is not known. Use 'w-' for a new store, 'a' to append to a trace, "
            "or 'w' to replace one."
        )


def existing_trace(location: Location, mode: str) -> Manifest | None:
    """The trace that ``mode`` will extend or replace. Raises if anything else is in the way."""
    check_mode(mode)
    names = location.names()
    if names == []:
        return None
    if names and KEY not in names and _MARKS & set(names) and not _foreign(names, ROOT_NAMES):
        return None
    try:
        manifest = Manifest.read(location)
    except StoreError as error:
        if isinstance(error, StorePermissionError):
            raise
        reason = f" ({error})" if names and KEY in names else ""
        raise StoreExistsError(
            f"{location} exists and is not a trace that lensvllm can write to, so it is left "
            f"as it is. Choose another path, or remove it yourself.{reason}"
        ) from error
    if mode == "w-":
        raise StoreExistsError(
            f"{location} already holds a trace. Pass mode='w' to replace it or mode='a' to "
            "append to it, or choose another path."
        )
    foreign = _foreign(names or [], manifest.nodes)
    if mode == "w" and foreign:
        raise StoreExistsError(
            f"{location} holds {', '.join(sorted(foreign)[:5])} besides a trace, and mode='w' "
            "replaces nothing but a trace. Move them out, or choose another path."
        )
    return manifest


@contextlib.contextmanager
def writer_lock(location: Location) -> Iterator[None]:
    """Make the folder and be its only writer, where the file system can tell."""
    location.require_claim()
    if location.folder is None:
        yield
        return
    missing = [p for p in (location.folder, *location.folder.parents) if not p.exists()]
    try:
        location.folder.mkdir(parents=True, exist_ok=True)
        lock = FolderLock(location.folder)
    except BlockingIOError:
        raise StoreError(
            f"Another capture is writing to {location}. Wait for it to end, or choose another path."
        ) from None
    try:
        for folder in missing if location.needs_sync else ():
            sync_folder(folder.parent)
        yield
    finally:
        lock.release()
        _remove_if_empty(missing)


@contextlib.contextmanager
def write_errors(location: Location) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except LensError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise DiskFullError(f"There is no room left for {location} ({error}).") from error
        denied = isinstance(error, PermissionError) or error.errno == errno.EROFS
        raise (StorePermissionError if denied else StoreError)(
            f"Cannot write to {location} ({error}). Choose a place where you may write."
        ) from error


def _foreign(names: list[str], known: Iterable[str]) -> set[str]:
    return set(names) - set(known) - _OURS - _MARKS


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
