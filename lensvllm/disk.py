"""Scratch folders on a real disk, locks on folders, flushing, and free space."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

from lensvllm.errors import DiskFullError, StorePermissionError
from lensvllm.units import format_bytes

if sys.platform != "win32":
    import fcntl

SCRATCH_VARIABLE = "LENSVLLM_SPOOL_DIR"
_PREFIX = "lensvllm-scratch-"
_CLAIMED = ".claimed"
_LARGEST_RESERVE = 256 << 20


def require_space(folder: Path, needed: int, reserves: int = 1) -> None:
    """Raise unless ``needed`` bytes fit and leave room for the machine's other work."""
    usage = shutil.disk_usage(folder)
    if usage.free - needed < reserves * min(_LARGEST_RESERVE, usage.total // 20):
        raise DiskFullError(
            f"The disk that holds {folder} is about to fill: {format_bytes(usage.free)} is free "
            f"and the next write takes up to {format_bytes(needed)}."
        )


def sync_folder(folder: str | Path) -> None:
    """Flush a folder's list of names to the disk."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        # Windows opens no folder, and a store's parent need not be readable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


class FolderLock:
    """An advisory lock that ends with its process. It is a no-op where the system has none."""

    def __init__(self, folder: Path, shared: bool = False) -> None:
        """Raises ``BlockingIOError`` if the lock is held."""
        self._descriptor: int | None = None
        if sys.platform == "win32":
            return
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise
        else:
            self._descriptor = descriptor

    @property
    def held(self) -> bool:
        return self._descriptor is not None

    def release(self) -> None:
        if self._descriptor is not None and sys.platform != "win32":
            # A forked child shares the descriptor, so closing alone would not unlock.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
            self._descriptor = None


class Scratch:
    """A private folder, removed with this object or by the next one after a crash."""

    def __init__(self) -> None:
        root = scratch_root()
        try:
            root.mkdir(parents=True, exist_ok=True)
            _sweep(root)
            # mkdtemp would resolve the root on some versions of Python.
            self.path = root / Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root)).name
            lock = FolderLock(self.path, shared=True)
            (self.path / _CLAIMED).write_text(machine_id())
        except OSError as error:
            raise StorePermissionError(
                f"Cannot make a scratch folder in {root} ({error.strerror}). "
                f"Set {SCRATCH_VARIABLE} to a writable folder on a disk."
            ) from error
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy sent to another process does not own the folder.
        return str, (str(self.path),)


def scratch_root() -> Path:
    """Where spools and temporary stores go: never RAM, unless the user says so."""
    if chosen := os.environ.get(SCRATCH_VARIABLE):
        return Path(chosen).expanduser().absolute()
    for folder in (Path(tempfile.gettempdir()), Path("/var/tmp")):
        if os.access(folder, os.W_OK) and not is_in_memory(folder):
            return folder
    return Path.home() / ".cache" / "lensvllm"


def machine_id() -> str:
    """Equal for two processes only if one kernel serves their files and locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import platform

        return platform.node()


def is_in_memory(folder: Path) -> bool:
    try:
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return False
    kinds = {mount[1]: mount[2] for mount in mounts}
    folder = folder.resolve()
    kind = next((kinds[str(p)] for p in (folder, *folder.parents) if str(p) in kinds), None)
    return kind in ("tmpfs", "ramfs")


def _sweep(root: Path) -> None:
    for folder in root.glob(f"{_PREFIX}*"):
        try:
            # Another machine's lock may not show through a network file system.
            if (folder / _CLAIMED).read_text() != machine_id():
                continue
            lock = FolderLock(folder)
        except OSError:
            continue
        if lock.held:
            _remove(folder, lock, os.getpid())


def _remove(folder: Path, lock: FolderLock, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
