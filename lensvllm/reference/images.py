"""Giving a Transformers model the images of a sequence whose tokens vLLM has laid out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from lensvllm.reference.hooks import unsupported


class ImageInputs:
    def __init__(self, model: Any) -> None:
        self._model = model

    @contextmanager
    def given(self, pictures: list[Any], options: Mapping[str, Any]) -> Iterator[None]:
        """Meanwhile, each forward pass gets these images. ``options`` are the processor's."""
        if not pictures:
            yield
            return
        inputs, marks = self._processed(pictures, options)

        def add(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            is_image = (kwargs["input_ids"] == model.config.image_token_id).long()
            return args, kwargs | inputs | dict.fromkeys(marks, is_image)

        with self._model.register_forward_pre_hook(add, with_kwargs=True):
            yield

    def _processed(
        self, pictures: list[Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], list[str]]:
        """What describes the images, and the names of the inputs that mark their tokens."""
        model = self._model
        try:
            text = self._processor.image_token * len(pictures)
            made = self._processor(text=[text], images=[pictures], return_tensors="pt", **options)
            is_image = made.pop("input_ids") == model.config.image_token_id
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise unsupported(model, f"its processor does not take images ({error})") from error
        made.pop("attention_mask", None)
        marks = [name for name in made if name.endswith("token_type_ids")]
        if not all((made.pop(name) == is_image).all() for name in marks):
            raise unsupported(model, "its token types do not just mark the images")
        return dict(made.to(model.device, model.dtype)), marks

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self._model.name_or_path, trust_remote_code=False)
