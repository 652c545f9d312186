"""How summaries, figures and panels name a trace's model and count its rows, in plain text."""

from __future__ import annotations

from lensvllm.store.snapshot import Snapshot
from lensvllm.views.markup import count, shorten, visible


def model_name(snapshot: Snapshot) -> str:
    return str(snapshot.attributes.get("model", "an unnamed model"))


def base_name(model: str) -> str:
    """A model's name without its owner or folder."""
    return shorten(model.rstrip("/").rpartition("/")[2], 40)


def short_name(snapshot: Snapshot) -> str:
    """For a caption, which must not pass a changed model off as the plain one."""
    name = base_name(model_name(snapshot))
    applied = snapshot.requests.get("interventions")
    return name + ", with interventions" * (applied is not None and bool((applied != "").any()))


def row_noun(snapshot: Snapshot) -> str:
    return "request mean" if snapshot.layout.pooled else "token"


def row_count(snapshot: Snapshot) -> int:
    return int(snapshot.requests["rows"].sum())


def quoted(text: str) -> str:
    return f'"{shorten(visible(text), 40)}"'


def side_names(a: Snapshot, b: Snapshot) -> tuple[str, str]:
    """For each trace, what tells it from the other; empty if nothing recorded does."""
    own, other = map(_traits, (a, b))
    telling = [name for name in own if own[name] != other[name]]
    if "model" in telling and "revision" in telling:
        telling.remove("revision")
    first, second = (", ".join(side[n] for n in telling if side[n]) for side in (own, other))
    return first, second


def _traits(snapshot: Snapshot) -> dict[str, str]:
    attributes, parallel = snapshot.attributes, snapshot.attributes.get("parallel") or {}
    ranks = [
        f"{n} parallel {parallel[n]}" for n in ("tensor", "pipeline") if parallel.get(n, 1) > 1
    ]
    changes = len(attributes.get("interventions") or ())
    return {
        "model": base_name(model_name(snapshot)),
        "revision": str(attributes.get("revision") or "")[:8],
        "library": attributes.get("library", "vLLM"),
        "dtype": attributes.get("dtype") or "",
        "quantization": attributes.get("quantization") or "",
        "parallel": ", ".join(ranks),
        "interventions": count(changes, "intervention") * bool(changes),
        "replay": "replayed" * ("replay_of" in attributes),
    }
