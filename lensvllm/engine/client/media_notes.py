"""Seeing vLLM process a prompt's images, which its requests then hold only as tensors."""

from __future__ import annotations

import asyncio
import json
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from lensvllm.engine.client.image_tiles import TILED, WHOLE, image_tiles
from lensvllm.engine.monkeypatch import wrap
from lensvllm.plan.images import as_picture, picture_hash, thumbnail_of
from lensvllm.plan.media import Change, Tile, expansion

_REMEMBERED_PROMPTS = 4096


@dataclass(frozen=True)
class _Note:
    changes: list[Change]
    images: dict[int, tuple[dict[str, Any], str]]
    """By its first position: more of its ``Medium``, and its thumbnail."""


class MediaNotes:
    """Of one block or one call to a server, since another user's ids may be the same."""

    def __init__(self, describes: bool, keeps_pictures: bool = False) -> None:
        """Unless it ``describes`` the images, it notes only how they changed the prompt."""
        self._describes, self._lock = describes, threading.Lock()
        self._notes: dict[int, _Note] = {}
        self.pictures: list[Any] | None = [] if keeps_pictures else None

    def note(self, reader: MediaReader, prompt: Any, result: Any) -> None:
        ids, ranges = result["prompt_token_ids"], result["mm_placeholders"]
        items = sorted(
            (place.offset, place.length, result["mm_hashes"][modality][number])
            for modality, places in ranges.items()
            for number, place in enumerate(places)
        )
        filled = [range(start, start + length) for start, length, _ in items]
        note = _Note(expansion(list(prompt["prompt_token_ids"]), ids, filled), {})
        given: Any = prompt["multi_modal_data"].get("image") if self._describes else None
        is_several = isinstance(given, list | tuple) or getattr(given, "ndim", None) == 4
        for item, place in zip(
            given if is_several else [given], ranges.get("image", ()), strict=False
        ):
            if (picture := as_picture(item)) is not None:
                rows = sum(last + 1 - first for first, last in place.extract_embeds_range())
                facts = reader.facts(picture, rows, prompt.get("mm_processor_kwargs") or {})
                note.images[place.offset] = facts, thumbnail_of(picture)
                if self.pictures is not None:
                    self.pictures.append(picture)
        with self._lock:
            self._notes.pop(key := _key(ids, [name for *_, name in items]), None)
            self._notes[key] = note
            if len(self._notes) > _REMEMBERED_PROMPTS:
                del self._notes[next(iter(self._notes))]

    def of(self, request: Any) -> dict[str, Any]:
        """The ``media`` and ``thumbnails`` of a ``Request``, from an ``EngineCoreRequest``."""
        if not (features := request.mm_features):
            return {}
        names = [str(feature.mm_hash or feature.identifier) for feature in features]
        note = self._notes.get(_key(request.prompt_token_ids, names), _Note([], {}))
        media, thumbnails, changes = [], [], note.changes
        for feature, name in zip(features[::-1], names[::-1], strict=True):
            place = feature.mm_position
            # The tokens that vLLM puts between an image's parts are text.
            spans = [[int(first), int(last) + 1] for first, last in place.extract_embeds_range()]
            facts, thumbnail = note.images.get(place.offset, ({}, ""))
            own = [c for c in changes if c[1] > place.offset or feature is features[0]]
            changes = changes[: len(changes) - len(own)]
            medium = {"modality": str(feature.modality), "hash": name, "spans": spans}
            media.append(medium | {"replaced": own} | facts)
            thumbnails.append(thumbnail)
        return {"media": media[::-1], "thumbnails": thumbnails[::-1]}


class MediaReader:
    """Passes what the renderer processes to the ``notes`` of the moment, until ``undo`` closes."""

    def __init__(
        self, renderer: Any, undo: ExitStack, notes: Callable[[], MediaNotes | None]
    ) -> None:
        self._notes = notes
        if (processor := getattr(renderer, "mm_processor", None)) is not None:
            self._info = processor.info
            self._tiles = lru_cache(1024)(partial(_tiles, processor.info))
            wrap(undo, renderer, "process_for_engine", self._process)
            wrap(undo, renderer, "process_for_engine_async", self._process_async)

    def facts(self, picture: Any, rows: int, given: Mapping[str, Any]) -> dict[str, Any]:
        merged = self._info.ctx.get_merged_mm_kwargs(given)
        if self._info.ctx.get_mm_config().mm_device_do_normalize:
            # vLLM turns these off because it does them itself, on the device.
            merged = {k: v for k, v in merged.items() if k not in ("do_normalize", "do_rescale")}
        options = json.dumps(merged, default=repr, sort_keys=True)
        tiles = self._tiles(options, picture.size, rows)
        known = {"size": list(picture.size), "tiles": tiles, "options": json.loads(options)}
        return {"hash": picture_hash(picture)} | {name: v for name, v in known.items() if v}

    def _process(self, original: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(prompt, *args, **kwargs)
        if _has_media(prompt, result) and (notes := self._notes()):
            notes.note(self, prompt, result)
        return result

    async def _process_async(self, original: Any, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        result = await original(prompt, *args, **kwargs)
        if _has_media(prompt, result) and (notes := self._notes()):
            await asyncio.to_thread(notes.note, self, prompt, result)
        return result


def _has_media(prompt: Any, result: Any) -> bool:
    return (
        "mm_placeholders" in result
        and "multi_modal_data" in prompt
        and "prompt_token_ids" in prompt
    )


def _key(ids: list[int], hashes: list[str]) -> int:
    return hash((*ids, *hashes))


def _tiles(info: Any, options: str, size: tuple[int, int], rows: int) -> list[Tile] | None:
    if (model_type := info.get_hf_config().model_type) not in (*WHOLE, *TILED):
        return None
    processor = info.get_hf_processor().image_processor
    return image_tiles(model_type, processor, json.loads(options), size, rows)
