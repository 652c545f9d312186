"""Running the user's own functions in a worker, and keeping what they save."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lensvllm.engine.access import Ranks
from lensvllm.engine.steps import StepWatcher
from lensvllm.errors import HookError, UnsupportedError
from lensvllm.plan.edits import Edit, pack

MOST_SAVED_BYTES = 1 << 30


@dataclass(frozen=True)
class Rows:
    """What a ``Hook``'s function is given: one step's rows of one site in one layer."""

    values: torch.Tensor
    """(row, ...) in float32 on the worker's device. It is a copy: return it to use your changes."""
    layer: int | None
    request: torch.Tensor
    position: torch.Tensor
    token_id: torch.Tensor
    _saved: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def save(self, **results: Any) -> None:
        """Keep results with one entry for each row, by name."""
        for name, result in results.items():
            tensor = torch.as_tensor(result).detach().cpu()
            if tensor.shape[:1] != self.values.shape[:1]:
                raise ValueError(
                    f"save({name}=...) got shape {tuple(tensor.shape)}. It needs one entry for "
                    f"each of the {len(self.values)} rows, along its first dimension."
                )
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            self._saved[name] = (tensor.float() if is_narrow else tensor).numpy().copy()


def takes_code() -> bool:
    from vllm import envs

    return bool(envs.VLLM_ALLOW_INSECURE_SERIALIZATION)


class HookRunner:
    """Only the first rank calls a function. The others take its result, so that all agree."""

    def __init__(self, watcher: StepWatcher, ranks: Ranks, hooks: dict[int, Any]) -> None:
        self._watcher, self._ranks = watcher, ranks
        self._functions = {number: _load(hook["code"]) for number, hook in hooks.items()}
        self._shapes = {number: hook["shape"] for number, hook in hooks.items()}
        self._saved: list[dict[str, Any]] = []
        self._saved_bytes = 0

    def take_saved(self) -> list[dict[str, Any]]:
        saved, self._saved = self._saved, []
        return saved

    def call(
        self, edit: Edit, old: torch.Tensor, request_ids: list[str], labels: np.ndarray
    ) -> torch.Tensor:
        new = old.clone()
        if self._ranks.own == 0:
            self._watcher.guard(self._run, edit, new, request_ids, labels)
        return self._ranks.from_first(new)

    def _run(
        self, edit: Edit, values: torch.Tensor, request_ids: list[str], labels: np.ndarray
    ) -> None:
        shape = len(values), *self._shapes[edit.intervention]
        function = self._functions[edit.intervention]
        columns = torch.tensor(labels, device=values.device).unbind(1)
        rows = Rows(values.clone().view(shape), edit.layer, *columns)
        where = edit.site if edit.layer is None else f"{edit.site} of layer {edit.layer}"
        who = f"The hook {getattr(function, '__name__', type(function).__name__)} on {where}"
        try:
            result = function(rows)
        except BaseException as error:
            # sys.exit() in a hook must not end the worker.
            frames = traceback.extract_tb(error.__traceback__)[1:]
            raise HookError(
                f"{who} raised {type(error).__name__}: {error}",
                [[frame.filename, frame.lineno, frame.name] for frame in frames],
            ) from None
        if result is not None:
            is_array = isinstance(result, torch.Tensor | np.ndarray)
            if not is_array or tuple(result.shape) != shape:
                got = f"shape {tuple(result.shape)}" if is_array else f"a {type(result).__name__}"
                raise HookError(f"{who} returned {got}. Return None, or a tensor of shape {shape}.")
            values.copy_(torch.as_tensor(result).reshape(values.shape))
        for name, saved in rows._saved.items():
            self._saved_bytes += saved.nbytes
            if self._saved_bytes > MOST_SAVED_BYTES:
                raise HookError(
                    f"{who} saves more than {MOST_SAVED_BYTES >> 30} GiB, which is kept in memory. "
                    "Save less, or record the site with capture()."
                )
            place = {"name": name, "layer": edit.layer, "request_ids": request_ids}
            self._saved.append({**place, "labels": pack(labels), "values": pack(saved)})


def _load(code: Any) -> Callable[[Rows], Any]:
    # A function arrives as itself only within one process, or once vLLM's switch is on.
    if callable(code):
        return code  # type: ignore[no-any-return]
    if not takes_code():
        raise UnsupportedError(
            "This worker unpickles no code: VLLM_ALLOW_INSECURE_SERIALIZATION=1 was not set when "
            "the LLM was built."
        )
    import cloudpickle

    return cloudpickle.loads(code)  # type: ignore[no-any-return]
