"""What the plugin's one method can be asked to do, in a worker or in the engine core.

The method exists in every vLLM process, servers included. So operations take and return plain
data, never a path, and see only requests that carry the caller's own mark. They take code only
where vLLM itself would: see ``hooks.py``.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import lensvllm
from lensvllm.cost.hardware import hardware_name
from lensvllm.engine.discovery.model import Probe
from lensvllm.engine.plugin import METHOD
from lensvllm.engine.protocol import StagePlan
from lensvllm.engine.worker.block import StepWatcher
from lensvllm.engine.worker.edits.user_hooks import takes_code
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.ranges.observer import RangeObserver
from lensvllm.engine.worker.recorder import Recorder
from lensvllm.engine.worker.site_block import Tapper
from lensvllm.engine.worker.step_meter import StepMeter
from lensvllm.engine.worker.unembed import read_out
from lensvllm.errors import UnsupportedError, UsageError
from lensvllm.plan.edits import pack, unpack

PIECE_BYTES = 16 << 20
_STATE = "_lensvllm_state"


@dataclass
class _State:
    owner: Any
    changes: ExitStack = field(default_factory=ExitStack)
    """Everything that was changed on vLLM's objects."""
    until_stored: ExitStack = field(default_factory=ExitStack)
    """What must last until the client has written the store: the spool, and the shield."""
    probe: Probe | None = None
    watcher: StepWatcher | None = None
    meter: StepMeter | None = None

    @property
    def tapper(self) -> Tapper | None:
        return self.watcher if isinstance(self.watcher, Tapper) else None

    @property
    def recorder(self) -> Recorder | None:
        return self.tapper.recorder if self.tapper else None

    @property
    def ranges(self) -> RangeObserver:
        observer = self.tapper and self.tapper.observer
        if not isinstance(observer, RangeObserver):
            raise UsageError("No ranges are being collected.")
        return observer


def perform(owner: Any, operation: str, arguments: dict[str, Any]) -> Any:
    if _STATE not in vars(owner):
        setattr(owner, _STATE, _State(owner))
    return _OPERATIONS[operation](getattr(owner, _STATE), **arguments)


def _version(state: _State) -> str:
    return lensvllm.__version__


def _roll_call(state: _State) -> list[str | None]:
    """In the core: each worker's version of lensvllm, or ``None`` where it has none."""
    executor = state.owner.model_executor
    # Asked together, a rank that lacks the method would leave later ranks' replies unread.
    ranks = range(len(getattr(executor, "response_mqs", ())))
    versions: list[str | None] = []
    for options in [{"unique_reply_rank": rank} for rank in ranks] or [{}]:
        try:
            reply = executor.collective_rpc(METHOD, args=("version", {}), **options)
            versions += [r.get("value") for r in (reply if isinstance(reply, list) else [reply])]
        except Exception:
            versions.append(None)
    return versions


def _shield(state: _State, client: int) -> None:
    """Jupyter and terminals interrupt the whole process group, and vLLM would shut down."""
    if os.getpid() != client and threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
        state.until_stored.callback(signal.signal, signal.SIGINT, previous or signal.SIG_DFL)


def _start_probe(state: _State, mark: str) -> None:
    _discard(state)
    state.watcher = state.probe = Probe(state.owner, mark)
    state.watcher.install(state.changes)


def _findings(state: _State) -> dict[str, Any] | None:
    from vllm.distributed import get_pp_group

    probe = state.probe
    if probe is None or not probe.done or probe.structure.model is not state.owner.get_model():
        return None
    place = {"rank": state.owner.rank, "stage": get_pp_group().rank_in_group}
    process = {"pid": os.getpid(), "takes_code": takes_code(), "device": str(probe.device)}
    process["hardware"] = hardware_name(str(probe.device))
    return {**probe.findings(), **place, **process}


def _details(state: _State) -> dict[str, Any]:
    assert state.probe is not None
    return state.probe.details()


def _expert_problems(state: _State) -> list[list[Any]]:
    """The layers whose experts cannot be computed again, each with the reason."""
    assert state.probe is not None
    problems = []
    for layer, found in state.probe.structure.experts.items():
        try:
            ExpertMath(found[0])
        except UnsupportedError as error:
            problems.append([layer, str(error)])
    return problems


def _unembed(state: _State, vectors: Any, targets: Any, **options: Any) -> Any:
    if state.probe is None or state.probe.final_norm is None:
        return None
    given = unpack(vectors), unpack(targets)
    found = read_out(state.probe, state.owner.vllm_config.model_config, *given, **options)
    return {name: pack(values) for name, values in found.items()}


def _start(
    state: _State,
    mark: str,
    tokens: str | None,
    stages: list[Any],
    hooks: list[list[Any]],
    ranges: dict[str, Any] | None = None,
) -> Any:
    _discard(state)
    assert state.probe is not None
    worker = state.owner
    plan = next(StagePlan.from_dict(stage) for stage in stages if worker.rank in stage["ranks"])
    functions = {number: hook for number, hook in hooks}  # noqa: C416 (the pairs are lists)
    state.watcher = Tapper(worker, mark, tokens, plan, functions, state.probe, state.until_stored)
    if ranges is not None:
        state.watcher.observer = RangeObserver(state.watcher, worker.vllm_config, **ranges)
    if any(stage["fields"] for stage in stages):
        state.meter = StepMeter(state.watcher, worker.vllm_config)
        state.meter.install(state.changes)
    state.watcher.install(state.changes)
    return state.recorder and state.recorder.address()


def _sync(state: _State, release: list[list[int]]) -> dict[str, Any]:
    """Spool every step so far, drop segments that the client is done with, and report."""
    extent, tapper = None, state.tapper
    if tapper and (recorder := tapper.recorder):
        tapper.attempt(recorder.transfer.drain)
        recorder.spool.release(dict(release).get(state.owner.rank, 0))  # type: ignore[arg-type]
        extent = recorder.spool.extent()
    return {
        "fault": state.watcher and state.watcher.fault,
        "extent": extent,
        "steps": state.meter.take() if state.meter else [],
        "saved": tapper.editor.hooks.take_saved() if tapper else [],
    }


def _read(state: _State, rank: int, segment: int, part: str, offset: int, size: int) -> Any:
    if state.recorder is None or rank != state.owner.rank:
        return None
    return state.recorder.spool.read(segment, part, offset, max(0, min(size, PIECE_BYTES)))


def _range_inputs(state: _State) -> list[dict[str, Any]]:
    return state.ranges.describe()


def _range_counts(state: _State) -> dict[str, Any]:
    return state.ranges.counts()


def _read_ranges(state: _State, start: int) -> dict[str, Any]:
    # A channel is four float32 numbers.
    return state.ranges.read(start, PIECE_BYTES // 16)


def _stop(state: _State) -> None:
    state.changes.close()


def _discard(state: _State) -> None:
    state.watcher = state.meter = None
    with state.until_stored:
        _stop(state)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__.lstrip("_"): function
    for function in (
        _version,
        _roll_call,
        _shield,
        _start_probe,
        _findings,
        _details,
        _expert_problems,
        _unembed,
        _start,
        _sync,
        _read,
        _range_inputs,
        _range_counts,
        _read_ranges,
        _stop,
        _discard,
    )
}
