"""What a block does to an existing trace before it appends."""

from __future__ import annotations

from lensvllm.errors import UsageError, warn
from lensvllm.store.arrays import StoredArrays
from lensvllm.store.header import Header
from lensvllm.store.location import Location
from lensvllm.store.replacing import restore
from lensvllm.store.request_writer import place_waiting
from lensvllm.store.schema import Document
from lensvllm.store.weights import weights_differ
from lensvllm.store.write_access import existing_trace, write_errors


def prepare_append(location: Location, header: Header, run: Document, resumes: bool) -> None:
    """Refuse other weights, and warn of other hooks. ``run`` describes the block."""
    with write_errors(location):
        restore(location)
        manifest = existing_trace(location, "a")
    if manifest is None:
        return
    stored, runs = StoredArrays(location, manifest), manifest.attributes["runs"]
    header.check_appendable(stored)
    if any(weights_differ([old, run]) for old in runs):
        raise UsageError(
            f"Cannot append to {location}: it was recorded with other weights than the engine "
            "holds, though the model's name is the same. Capture into another store."
        )
    before: Document = next((old["hooks"] for old in reversed(runs) if old.get("hooks")), {})
    for number, digest in run["hooks"].items():
        if before.get(number, digest) != digest:
            name = manifest.attributes["interventions"][int(number)]["fn"]
            warn(
                f"The hook {name} is not the function of that name that {location} was last "
                "recorded with: its code, a value that it uses, or Python's version differs. The "
                "store will hold the results of both. To keep them apart, use another store."
            )
    if manifest.waiting and not resumes:
        place_waiting(location, header)
