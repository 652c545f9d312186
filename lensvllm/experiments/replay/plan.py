"""What a replay is to run and keep: a trace's requests, and the sites to record of them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lensvllm.analysis.comparing.matching import tokenizer_mismatch
from lensvllm.errors import UnsupportedError, UsageError, warn
from lensvllm.experiments.replay.images import ImageLibrary
from lensvllm.plan.images import Images
from lensvllm.plan.sites import site_named
from lensvllm.plan.tokens import check_tokens, kept_positions
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.recording.options import CaptureOptions
from lensvllm.store.media import each_thumbnail, read_media
from lensvllm.store.request import Request
from lensvllm.store.schema import REQUEST_COLUMNS
from lensvllm.store.snapshot import Snapshot


@dataclass(frozen=True)
class Original:
    """One request of the original."""

    number: int
    request: Request
    positions: np.ndarray
    """The rows to compute, ascending."""
    stored: np.ndarray
    """Where the original's store has each of them, or -1."""

    @property
    def fed(self) -> int:
        """How many tokens must pass through the model."""
        # An image cannot be given in part.
        stops = (stop for one in self.request.media for _, stop, _ in one.get("replaced", ()))
        return max([int(self.positions.max(initial=0)) + 1, *stops])


class ReplayPlan:
    def __init__(
        self, snapshot: Snapshot, asked: CaptureOptions, tokens: str | None, images: Images
    ) -> None:
        """What ``asked`` leaves open is as in the original, as are the rows without ``tokens``."""
        if tokens is not None:
            check_tokens(tokens)
        if not len(snapshot.requests):
            raise UsageError("This trace has no request to replay. Generate inside its block.")
        self.snapshot, self._tokens, layout = snapshot, tokens, snapshot.layout.without_features()
        self.is_as_recorded = asked.sites is None
        if self.is_as_recorded and (features := snapshot.layout.features):
            note = (
                f"A replay computes no features. For {features[0].name!r}, replay with "
                f"sites={features[0].site!r}, and call encode on the result."
            )
            if not layout.sites:
                raise UsageError(note)
            warn(note)
        self.sources = {site.name: site.source for site in layout.each_site()}
        self.is_reduced = self.is_as_recorded and list(self.sources.values()) != list(layout.sites)
        if self.is_reduced and (asked.layers is not None or asked.moe_layers is not None):
            raise UsageError(
                f"This trace holds {', '.join(layout.sites)}, which are replayed in the layers "
                "that it has. Narrow those with trace.select(layer=...), or name plain sites=."
            )
        self.options, self.images = self._completed(asked), ImageLibrary(images)
        numbers = snapshot.requests.index.tolist()
        self._media = dict(zip(numbers, read_media(snapshot, numbers), strict=True))

    def originals(self) -> Iterator[Original]:
        snapshot = self.snapshot
        # From the store, since a label may have a column's name.
        rows = slice(None) if snapshot.row_numbers is None else snapshot.row_numbers
        columns = "position", "role", "turn", "message_part"
        held = {name: snapshot.stored.read(name, (rows,)) for name in columns}
        thumbnails = each_thumbnail(snapshot, [n for n, media in self._media.items() if media])
        for original in snapshot.requests[list(REQUEST_COLUMNS)[1:]].itertuples():
            number = original.Index
            ids, span = snapshot.token_ids(number), snapshot.row_span(number)
            positions = held["position"][span]
            roles, turns = np.full(len(ids), "unknown", object), np.full(len(ids), -1, np.int32)
            parts, media = roles.copy(), self._media[number] or []
            roles[positions], turns[positions] = held["role"][span], held["turn"][span]
            parts[positions] = held["message_part"][span]
            stored, selected = np.full(len(ids), -1), snapshot.row_numbers
            stored[positions] = range(span.start, span.stop) if selected is None else selected[span]
            copied = ("prompt_index", "sample", "prompt", "output", "finish_reason")
            request = Request(
                ids[: original.prompt_tokens],
                ids[original.prompt_tokens :],
                **{name: getattr(original, name) for name in copied},
                settings=json.loads(original.settings),
                roles=roles,
                turns=turns,
                parts=parts,
                media=media,
                thumbnails=next(thumbnails) if media else [],
            )
            if self._tokens is not None or snapshot.layout.pooled:
                kept = kept_positions(self.tokens, original.prompt_tokens, original.output_tokens)
                positions = np.arange(kept.start, kept.stop)
            yield Original(int(number), request, positions, stored[positions])

    @property
    def tokens(self) -> str:
        return self._tokens or self.snapshot.layout.tokens

    def require_fit(
        self, model: str, size: int, vocabulary: Vocabulary | None, longest: int | None = None
    ) -> None:
        """Raise unless the model can take every request, and reads its ids as the same text."""
        used: set[int] = set()
        for original in self.originals():
            used.update(original.request.token_ids.tolist())
            if self._media[original.number] is None:
                raise UnsupportedError(
                    f"Request {original.number} has an image, video or sound in its prompt, of "
                    "which release 0.1.0 kept nothing. Select the requests of plain text."
                )
            self.images.pictures(original.number, original.request)
            if longest is not None and original.fed > longest:
                raise UsageError(
                    f"Request {original.number} needs {original.fed:,} tokens, and {model} takes "
                    f"at most {longest:,}. Build the LLM with max_model_len={original.fed + 1}, or "
                    "select shorter requests."
                )
        problem = None
        if max(used) >= size:
            problem = f"it has {size:,} tokens, and the trace uses token {max(used)}"
        elif vocabulary is not None:
            problem = tokenizer_mismatch(self.snapshot.vocabulary, vocabulary, sorted(used))
        if problem:
            raise UsageError(
                f"{model} does not share this trace's tokenizer: {problem}. Replay through a "
                "model of the same family, or capture trace.requests.prompt afresh."
            )

    def warn_of_changes(self) -> None:
        """A replay runs the plain model."""
        requests = self.snapshot.requests
        for column, cause in (("lora", "a LoRA adapter"), ("interventions", "interventions")):
            if count := int((requests[column] != "").sum()):
                warn(f"{count:,} of the requests first ran with {cause}, and are replayed without.")

    def _completed(self, asked: CaptureOptions) -> CaptureOptions:
        layout = self.snapshot.layout
        sites = tuple(self.sources.values()) if asked.sites is None else tuple(asked.sites)
        dims = {dim for site in sites for dim in site_named(site).dims}
        layers, moe_layers, logit_tokens = asked.layers, asked.moe_layers, asked.logit_tokens
        if layers is None and "layer" in dims:
            layers = layout.layers or None
        if asked.layers is None and moe_layers is None and "moe_layer" in dims:
            moe_layers = layout.moe_layers or None
        if logit_tokens is None and "logit_token" in dims:
            logit_tokens = layout.coordinates.get("logit_token")
        # An engine is given them once a round, which would use an iterator up.
        layers = list(layers) if isinstance(layers, Iterator) else layers
        moe_layers = list(moe_layers) if isinstance(moe_layers, Iterator) else moe_layers
        return replace(
            asked, sites=sites, layers=layers, moe_layers=moe_layers, logit_tokens=logit_tokens
        )
