"""A trace's images: their thumbnails, and where in them the rows lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from lensvllm.analysis import arguments
from lensvllm.errors import UsageError
from lensvllm.plan.images import open_thumbnail
from lensvllm.plan.media import Medium, Tile, positions_of
from lensvllm.store.media import each_thumbnail, read_media
from lensvllm.store.snapshot import Snapshot

if TYPE_CHECKING:
    from PIL.Image import Image

_PLACES = {
    "x": "The row's centre, as a share of its image's width from the left",
    "y": "The row's centre, as a share of its image's height from the top",
    "width": "The share of its image's width that the row covers",
    "height": "The share of its image's height that the row covers",
}


@dataclass(frozen=True)
class StoredImage:
    request: int
    number: int
    medium: Medium
    thumbnail: str

    @classmethod
    def of(cls, snapshot: Snapshot, request: Any, image: Any) -> StoredImage:
        """``None`` is the first request that has an image."""
        held = snapshot.requests_with_rows
        numbers = list(held) if request is None else [arguments.request_number(snapshot, request)]
        for number, media in zip(numbers, read_media(snapshot, numbers), strict=True):
            if places := [n for n, one in enumerate(media or ()) if one["modality"] == "image"]:
                assert media is not None
                own = arguments.number_among(
                    "image", image, range(len(places)), f"request {number}"
                )
                thumbnails = next(each_thumbnail(snapshot, [number]))
                if not thumbnails or not thumbnails[places[own]]:
                    raise UsageError(
                        f"Image {own} of request {number} has no thumbnail: vLLM was not given its "
                        "pixels. Capture again with a PIL image or a URL."
                    )
                return cls(int(number), own, media[places[own]], thumbnails[places[own]])
        where = "This trace" if request is None else f"Request {numbers[0]}"
        raise UsageError(f"{where} has no image. trace.requests.media lists those there are.")


def image(snapshot: Snapshot, request: Any, number: Any) -> Image:
    return open_thumbnail(StoredImage.of(snapshot, request, number).thumbnail)


def tile_positions(medium: Medium) -> list[tuple[Tile, np.ndarray]]:
    """Each tile, with the (line, column) array of its rows' positions."""
    found, rest = [], positions_of(medium)
    for tile in medium.get("tiles", ()):
        own, rest = np.split(rest, [tile["lines"] * tile["columns"]])
        found.append((tile, own.reshape(tile["lines"], tile["columns"])))
    return found


def cell_centres(tile: Tile) -> tuple[np.ndarray, np.ndarray]:
    left, top, right, bottom = tile["box"]
    across, down = ((np.arange(n) + 0.5) / n for n in (tile["columns"], tile["lines"]))
    return left + across * (right - left), top + down * (bottom - top)


def image_places(snapshot: Snapshot) -> xr.Dataset:
    """See ``Trace.image_places``."""
    arguments.require_tokens(snapshot, "image_places")
    held, requests = snapshot.rows["position"].to_numpy(), snapshot.requests.index.tolist()
    numbers, places = np.full(len(held), -1, np.int32), np.full((len(held), 4), np.nan, np.float32)
    for request, media in zip(requests, read_media(snapshot, requests), strict=True):
        span = snapshot.row_span(request)
        for number, medium in enumerate(m for m in media or () if m["modality"] == "image"):
            numbers[span][np.isin(held[span], positions_of(medium))] = number
            for tile, positions in tile_positions(medium):
                (left, top, right, bottom), (xs, ys) = tile["box"], cell_centres(tile)
                size = (right - left) / len(xs), (bottom - top) / len(ys)
                cells = np.stack(np.broadcast_arrays(xs, ys[:, None], *size), -1).reshape(-1, 4)
                _, rows, own = np.intersect1d(held[span], positions, return_indices=True)
                places[span][rows] = cells[own]
    variables: dict[str, Any] = {
        "image": ("token", numbers, {"description": "Its request's image, from 0, or -1"})
    }
    for (name, meaning), values in zip(_PLACES.items(), places.T, strict=True):
        variables[name] = ("token", values, {"description": meaning})
    return xr.Dataset(variables, snapshot.rows["request"].coords)
