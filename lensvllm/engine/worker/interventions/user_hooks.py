"""Running the user's own functions in a worker, and keeping what they save."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from lensvllm.engine.protocol import Edit, pack
from lensvllm.engine.worker.block import WorkerBlock
from lensvllm.engine.worker.interventions.target_rows import TargetRows
from lensvllm.engine.worker.site_access import Ranks
from lensvllm.errors import HookError, UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import items, short, valid_text

MOST_SAVED_BYTES = 1 << 30


@dataclass(eq=False)
class Rows:
    """What a ``Hook``'s function is given: one step's rows of one site in one layer."""

    values: torch.Tensor
    """(row, ...) in float32 on the worker's device. It is a copy: return it to use your changes."""
    site: str
    layer: int | None
    request: torch.Tensor
    position: torch.Tensor
    token_id: torch.Tensor
    _saved: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    def save(self, **results: Any) -> None:
        """Keep results with one entry for each row, by name."""
        for name, result in results.items():
            tensor = _as_tensor(result, valid_text(name, "A result's name"), len(self.position))
            if tensor.shape[:1] != self.position.shape:
                raise UsageError(
                    f"save({name}=...) got shape {tuple(tensor.shape)}. It needs one entry for "
                    f"each of the {len(self.position)} rows, along its first dimension."
                )
            is_narrow = tensor.is_floating_point() and tensor.itemsize < 4
            self._saved[name] = (tensor.float() if is_narrow else tensor).numpy().copy()


def _as_tensor(result: Any, name: str, rows: int) -> torch.Tensor:
    asked, wanted = f"save({name}=...)", f"numbers, with one entry for each of the {rows} rows"
    if not isinstance(result, torch.Tensor | np.ndarray):
        result = items(result, asked, wanted, most=rows, ordered=True)
    try:
        return torch.as_tensor(result).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise WrongTypeError(f"{asked} must be {wanted}, not {short(result)}.") from error


def takes_code() -> bool:
    from vllm import envs

    return bool(envs.VLLM_ALLOW_INSECURE_SERIALIZATION)


class HookRunner:
    """Only the first rank calls a function. The others take its result, so that all agree."""

    def __init__(self, block: WorkerBlock, ranks: Ranks, hooks: dict[int, Any]) -> None:
        self._block, self._ranks = block, ranks
        self._functions = {n: _load(hook["code"]) for n, hook in hooks.items() if ranks.own == 0}
        self._shapes = {number: hook["shape"] for number, hook in hooks.items()}
        self._saved: list[dict[str, Any]] = []
        self._saved_bytes = 0
        self._saved_shapes: dict[str, tuple[int, ...]] = {}
        self._saved_rows: dict[tuple[str, str, int | None], set[tuple[int, int]]] = {}

    def begin(self) -> None:
        self._saved_rows = {}

    def take_saved(self) -> list[dict[str, Any]]:
        saved, self._saved = self._saved, []
        return saved

    def call(self, edit: Edit, old: torch.Tensor, targets: TargetRows) -> torch.Tensor:
        new = old.clone()
        if self._ranks.own == 0:
            self._block.unless_failed(self._run, edit, new, targets)
        return self._ranks.from_first(new)

    def _run(self, edit: Edit, values: torch.Tensor, targets: TargetRows) -> None:
        shape = len(values), *self._shapes[edit.intervention]
        function, given = self._functions[edit.intervention], values.clone()
        labels = np.stack([targets.requests, *targets.index.T[1:]])
        rows = Rows(
            given.view(shape), edit.site, edit.layer, *torch.tensor(labels).to(given.device)
        )
        who = f"The hook {getattr(function, '__name__', type(function).__name__)} on {edit.place}"
        view = rows.values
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
            values.copy_(_replacement(who, result, shape).reshape(values.shape))
        elif rows.values is not view or not given.view(torch.int32).equal(values.view(torch.int32)):
            raise HookError(
                f"{who} changed rows.values and returned None. Return them to change the model, "
                "or work on rows.values.clone()."
            )
        for name, saved in rows._saved.items():
            self._keep(who, name, saved, edit, targets)

    def _keep(
        self, who: str, name: str, saved: np.ndarray, edit: Edit, targets: TargetRows
    ) -> None:
        if (shape := self._saved_shapes.setdefault(name, saved.shape[1:])) != saved.shape[1:]:
            raise HookError(
                f"{who} saves {name!r} with rows of shape {saved.shape[1:]}, and earlier ones had "
                f"{shape}. Use a name for each shape."
            )
        rows = set(map(tuple, targets.index[:, :2].tolist()))
        if rows & (taken := self._saved_rows.setdefault((name, edit.site, edit.layer), set())):
            raise HookError(
                f"{who} saves {name!r} for rows that an earlier hook has saved under that name. "
                "Use a name for each hook."
            )
        taken |= rows
        index = targets.index.astype(np.int32)
        places, index[:, 0] = np.unique(index[:, 0], return_inverse=True)
        self._saved_bytes += saved.nbytes + index.nbytes
        if self._saved_bytes > MOST_SAVED_BYTES:
            raise HookError(
                f"{who} saves more than {MOST_SAVED_BYTES >> 30} GiB, which is kept in memory. "
                "Save less, or record the site with capture()."
            )
        piece = {"name": name, "site": edit.site, "layer": edit.layer, "index": pack(index)}
        ids = [targets.request_ids[place] for place in places]
        self._saved.append({**piece, "request_ids": ids, "values": pack(saved)})


def _replacement(who: str, result: Any, shape: tuple[int, ...]) -> torch.Tensor:
    is_array = isinstance(result, torch.Tensor | np.ndarray)
    if not is_array or tuple(result.shape) != shape:
        got = f"shape {tuple(result.shape)}" if is_array else f"a {type(result).__name__}"
        raise HookError(f"{who} returned {got}. Return None, or a tensor of shape {shape}.")
    # torch takes no array that is reversed or read-only.
    return result if isinstance(result, torch.Tensor) else torch.from_numpy(result.copy())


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

    try:
        return cloudpickle.loads(code)  # type: ignore[no-any-return]
    except (ImportError, AttributeError) as error:
        raise UsageError(
            f"A worker cannot load the hook ({type(error).__name__}: {error}). A function from a "
            "module travels by name: define it in the notebook or script, or put the module on "
            "PYTHONPATH before the LLM is built."
        ) from error
