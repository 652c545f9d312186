"""An image's pixels: their hash, their thumbnail, and the images that users give."""

from __future__ import annotations

import base64
import hashlib
import io
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import is_several, items, short, valid_path

if TYPE_CHECKING:
    from PIL.Image import Image

Images = Any
"""PIL images, arrays of bytes or paths: one, or an iterable."""

THUMBNAIL_SIDE, _MOST_WHOLE_BYTES = 256, 32 << 10
_MOST_IMAGES = 1 << 16


def as_picture(given: Any) -> Image | None:
    """Upright, in RGB and over white, as vLLM reads it; ``None`` if it has no such pixels."""
    from PIL import Image, ImageOps

    given = getattr(given, "media", given)
    if not isinstance(given, Image.Image):
        if getattr(given, "ndim", None) != 3 or not str(given.dtype).endswith("uint8"):
            return None
        pixels = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
        pixels = pixels if pixels.shape[-1] in (1, 3, 4) else np.moveaxis(pixels, 0, -1)
        return Image.fromarray(pixels) if pixels.shape[-1] == 3 else None
    picture = ImageOps.exif_transpose(given)
    if picture.has_transparency_data:
        clear = picture.convert("RGBA")
        picture = Image.new("RGB", clear.size, "white")
        picture.paste(clear, mask=clear)
    return picture.convert("RGB")


def picture_hash(picture: Image) -> str:
    digest = hashlib.blake2b(b"%d %d " % picture.size, digest_size=16)
    digest.update(picture.tobytes())
    return digest.hexdigest()


def thumbnail_of(picture: Image) -> str:
    """A data URL. A small image is kept whole."""
    kind, file = "png", io.BytesIO()
    if max(picture.size) <= THUMBNAIL_SIDE:
        picture.save(file, kind)
    if not 0 < file.tell() <= _MOST_WHOLE_BYTES:
        kind, file, small = "jpeg", io.BytesIO(), picture.copy()
        small.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        small.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def open_thumbnail(url: str) -> Image:
    from PIL import Image

    data = base64.b64decode(url.partition(",")[2])
    return Image.open(io.BytesIO(data), formats=["PNG", "JPEG"]).convert("RGB")


def each_image(given: Images) -> Iterable[Any]:
    """What ``images=`` names, unread."""
    if given is None:
        return []
    is_one = not is_several(given) or getattr(given, "ndim", None) == 3
    if getattr(given, "ndim", None) == 4:
        return given
    return [given] if is_one else items(given, "images", "a list of images", most=_MOST_IMAGES)


def read_picture(given: Any) -> Image:
    """One of ``each_image``."""
    from PIL import Image

    if isinstance(given, str | os.PathLike):
        try:
            with Image.open(valid_path(given, "images")) as opened:
                return read_picture(opened)
        except OSError as error:
            raise UsageError(
                f"Cannot read the image {short(given)}: {error.strerror or 'it is no image'}."
            ) from error
    if (picture := as_picture(given)) is None:
        raise WrongTypeError(
            f"images holds {short(given)}. An image is a PIL image, an RGB array of bytes, or a "
            "file's path."
        )
    return picture
