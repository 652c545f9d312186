"""Finding the images of a replay's requests by their hashes."""

from __future__ import annotations

from typing import Any

from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.images import Images, each_image, open_thumbnail, picture_hash, read_picture
from lensvllm.plan.media import Medium
from lensvllm.store.request import Request


class ImageLibrary:
    def __init__(self, images: Images) -> None:
        """Files are read again when they are needed, so that they are not all in memory."""
        self._given = {picture_hash(read_picture(one)): one for one in each_image(images)}

    def pictures(self, number: int, request: Request) -> list[Any]:
        thumbnails = request.thumbnails or [""] * len(request.media)
        pairs = enumerate(zip(request.media, thumbnails, strict=True))
        return [self._find(f"Item {n} of request {number}", *pair) for n, pair in pairs]

    def _find(self, name: str, medium: Medium, thumbnail: str) -> Any:
        if not thumbnail:
            raise UnsupportedError(
                f"{name} ({medium['modality']}) cannot be replayed: only an image that vLLM was "
                "given as pixels can. Select other requests."
            )
        if medium["hash"] in self._given:
            return read_picture(self._given[medium["hash"]])
        if picture_hash(picture := open_thumbnail(thumbnail)) != medium["hash"]:
            width, height = medium["size"]
            raise UsageError(
                f"{name} is an image of {width} x {height} pixels, and the trace keeps only its "
                "thumbnail. Pass the originals, in any order, as images=[...]."
                + " None of those given has its pixels."
                * bool(self._given)
            )
        return picture
