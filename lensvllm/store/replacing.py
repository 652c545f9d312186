"""Putting a new store in an old one's place, and clearing what a killed writer left."""

from __future__ import annotations

import ctypes
import os
import sys

from lensvllm.store.location import KEY, PARTIAL, Location
from lensvllm.store.manifest import CREATING, Manifest, mark_creating
from lensvllm.store.shards import Grid
from lensvllm.store.threads import in_threads
from lensvllm.store.write_access import writer_lock

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_COPIED_TOGETHER = 64


def take_place(new: Location, target: Location) -> None:
    """Move a store to ``target``, whose old store goes only once the new one is whole."""
    new.require_claim()
    target.require_claim()
    new, target = new.unclaimed(), target.unclaimed()
    old = new
    if not target.folder:
        _copy_over(new, target)
    elif not _exchange(new.path, target.path):
        old = target.sibling("old")
        os.rename(target.path, old.path)
        try:
            os.rename(new.path, target.path)
        except OSError:
            os.rename(old.path, target.path)
            raise
    target.sync_folder("..")
    old.remove()


def restore(target: Location) -> None:
    """Undo a replacement that was killed between its two renames."""
    if not target.folder or target.folder.exists():
        return
    for old, new in zip(target.siblings("old"), target.siblings("new"), strict=False):
        # A writer that is alive holds this lock, and finishes the move by itself.
        with writer_lock(new):
            os.rename(old.path, target.path)
        target.sync_folder("..")
        return


def clear_siblings(target: Location) -> None:
    for sibling in target.siblings("old") + target.siblings("new"):
        sibling.remove()


def clear(location: Location) -> None:
    """Empty a place whose store was never committed, so that a kill midway changes nothing."""
    location.require_claim()
    location = location.unclaimed()
    for name in sorted(location.names() or (), key=lambda name: (name != KEY, name == CREATING)):
        location.remove(name)


def clear_uncommitted(location: Location, manifest: Manifest) -> None:
    """Remove the files that a killed writer added after its last commit."""
    for name in location.names("labels") or ():
        if f"labels/{name}" not in manifest.nodes and name != KEY:
            location.remove(f"labels/{name}")

    def clear_array(path: str) -> None:
        document = manifest.nodes[path]
        files = -(-document["shape"][0] // Grid.of(document).file_rows)
        for name in location.names(path) or ():
            number = name.split(".")[1] if name.startswith("c.") else ""
            if name.endswith(PARTIAL) or (number.isdigit() and int(number) >= files):
                location.remove(f"{path}/{name}")

    if not manifest.attributes["complete"]:
        in_threads(clear_array, list(manifest.arrays()), waiting=not location.folder)


def _exchange(first: str, second: str) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    if sys.platform != "linux":
        return False
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = os.fsencode(first), os.fsencode(second)
    return bool(rename and rename(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _RENAME_EXCHANGE) == 0)


def _copy_over(new: Location, target: Location) -> None:
    # Object stores cannot rename. The root goes first and comes last, so no half store opens.
    target = mark_creating(target)
    for name in sorted(set(target.names() or ()) - {CREATING}, key=KEY.__ne__):
        target.remove(name)

    def copy(path: str) -> None:
        new.fs.cp_file(path, target.path + path[len(new.path) :])

    root = f"{new.path}/{KEY}"
    paths = [path for path in new.fs.find(new.path) if path != root]
    for start in range(0, len(paths), _COPIED_TOGETHER):
        target.require_claim()
        in_threads(copy, paths[start : start + _COPIED_TOGETHER], waiting=True)
    target.require_claim()
    copy(root)
    target.remove(CREATING)
