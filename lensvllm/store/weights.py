"""Whether runs had the same weights, by the fingerprints that their workers gave."""

from __future__ import annotations

from collections.abc import Iterable

from lensvllm.store.schema import Document


def weights_differ(runs: Iterable[Document]) -> bool:
    """A run's ``weights`` maps each way of sampling to what it found. Some runs have none."""
    found = {pair for run in runs for pair in run.get("weights", {}).items()}
    return len(found) > len(dict(found))
