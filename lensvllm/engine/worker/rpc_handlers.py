"""What the plugin's one method can be asked to do, in a worker or in the engine core.

The method exists in every vLLM process, servers included. So operations take and return plain
data, never a path. One that concerns a block names its mark, and touches no other block. They take
code only where vLLM itself would: see ``interventions/user_hooks.py``.
"""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import lensvllm
from lensvllm.cost.hardware import hardware_name
from lensvllm.engine.discovery.model import DiscoveredModel
from lensvllm.engine.discovery.weights import weight_digests
from lensvllm.engine.protocol import PIECE_BYTES, pack, unpack
from lensvllm.engine.rpc import METHOD
from lensvllm.engine.worker.cache_zeroing import prepare_worker, zero_reused_cache
from lensvllm.engine.worker.compiled_taps.block import CompiledBlock
from lensvllm.engine.worker.compiled_taps.installation import Installation
from lensvllm.engine.worker.discovery_block import DiscoveryBlock
from lensvllm.engine.worker.expert_math import ExpertMath
from lensvllm.engine.worker.interventions.user_hooks import takes_code
from lensvllm.engine.worker.linear_maps import LinearMaps
from lensvllm.engine.worker.model_runners import adapt
from lensvllm.engine.worker.open_blocks import OpenBlocks
from lensvllm.engine.worker.ranges.observer import RangeObserver
from lensvllm.engine.worker.served_blocks import ServedBlocks
from lensvllm.engine.worker.shared_change import SharedChange
from lensvllm.engine.worker.site_block import SiteBlock
from lensvllm.engine.worker.solo_step import SoloStep
from lensvllm.engine.worker.step_budget import halve_steps
from lensvllm.engine.worker.unembed import divergence, read_out
from lensvllm.errors import UnsupportedError, UsageError

_STATE = "_lensvllm_state"


class _State:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.blocks = OpenBlocks(owner)
        self.model: DiscoveredModel | None = None
        self.weights: dict[str, Any] = {}
        """The digests of the weights that ``model`` was discovered with."""
        self.compiled: Installation | None = None
        self.shield = SharedChange()
        """This process ignores interrupts."""
        self.small_steps = SharedChange()
        self.solo_step = SharedChange()
        self.served: ServedBlocks | None = None

    def observer(self, mark: str) -> RangeObserver:
        block = self.blocks[mark]
        if not isinstance(block, SiteBlock) or block.observer is None:
            raise UsageError("No ranges are being collected.")
        return block.observer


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


def _shield(state: _State, mark: str, client: int) -> None:
    """Jupyter and terminals interrupt the whole process group, and vLLM would shut down."""
    if os.getpid() != client and threading.current_thread() is threading.main_thread():
        state.shield.make(mark, _ignore_interrupts)


def _ignore_interrupts(undo: ExitStack) -> None:
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    undo.callback(signal.signal, signal.SIGINT, previous or signal.SIG_DFL)


def _limit_steps(state: _State, mark: str) -> None:
    state.small_steps.make(mark, partial(halve_steps, state.owner))


def _schedule_alone(state: _State, mark: str) -> None:
    state.solo_step.make(mark, partial(SoloStep, state.owner.scheduler, mark))


def _served(state: _State, name: str, arguments: dict[str, Any]) -> list[Any]:
    """In the core of a server that has lensvllm's routes."""
    state.served = state.served or ServedBlocks(state.owner, state.small_steps)
    return state.served.perform(name, arguments)


def _zero_reused_cache(state: _State) -> None:
    zero_reused_cache(state.owner)


def _prepare_zeroing(state: _State) -> None:
    prepare_worker(state.owner)


def _start_discovery(state: _State, mark: str) -> None:
    state.blocks.start(block := DiscoveryBlock(state.owner, mark))
    state.model, state.weights = block.model, weight_digests(state.owner)


def _weights_changed(state: _State) -> bool:
    """Ask only while the engine is awake: asleep, a GPU has no memory behind its weights."""
    return weight_digests(state.owner) != state.weights


def _findings(state: _State, is_awake: bool) -> dict[str, Any] | None:
    from vllm.distributed import get_pp_group

    model, worker = state.model, state.owner
    if model is None or not model.is_done or model.structure.model is not worker.get_model():
        return None
    if is_awake and _weights_changed(state):
        return None
    device = str(worker.model_runner.device)
    return model.findings() | {
        "rank": worker.rank,
        "stage": get_pp_group().rank_in_group,
        "pid": os.getpid(),
        "takes_code": takes_code(),
        "runner": adapt(worker.model_runner).name,
        "device": device,
        "hardware": hardware_name(device),
        "rounds_float32": device.startswith("cuda") and os.getenv("TRITON_F32_DEFAULT") != "ieee",
        "weights": state.weights,
        "compiled_taps": _compiled_taps(state),
        "checkpoint": worker.vllm_config.model_config.model,
    }


def _details(state: _State) -> dict[str, Any]:
    assert state.model is not None
    return state.model.details()


def _expert_problems(state: _State) -> list[list[Any]]:
    """The layers whose experts cannot be computed again, each with the reason."""
    assert state.model is not None
    problems = []
    for layer, found in state.model.structure.experts.items():
        try:
            ExpertMath(found[0])
        except UnsupportedError as error:
            problems.append([layer, str(error)])
    return problems


def _unembed(state: _State, vectors: Any, targets: Any, **options: Any) -> Any:
    if state.model is None or state.model.final_norm is None:
        return None
    given = unpack(vectors), unpack(targets)
    found = read_out(state.model, state.owner, *given, **options)
    return {name: pack(values) for name, values in found.items()}


def _divergence(state: _State, first: Any, second: Any) -> Any:
    if state.model is None or state.model.final_norm is None:
        return None
    found = divergence(state.model, state.owner, unpack(first), unpack(second))
    return None if found is None else pack(found)


def _linear_map(state: _State, method: str, arrays: dict[str, Any], others: dict[str, Any]) -> Any:
    assert state.model is not None
    given = others | {name: unpack(values) for name, values in arrays.items()}
    found = LinearMaps(state.model, state.owner).perform(method, given)
    return found and {name: pack(values) for name, values in found.items()}


def _taps_memory(state: _State, **plan: Any) -> dict[str, int]:
    assert state.model is not None
    return Installation(state.owner, state.model, "", **plan).memory()


def _compile_taps(state: _State, mark: str, **plan: Any) -> None:
    assert state.model is not None
    if state.blocks or state.compiled:
        raise UsageError("Leave every block, and remove the compiled taps, before compiling taps.")
    state.compiled = Installation(state.owner, state.model, mark, **plan)
    state.compiled.compile()


def _capture_graphs(state: _State) -> None:
    assert state.compiled is not None
    state.compiled.capture_graphs()


def _compiled_taps(state: _State) -> dict[str, Any] | None:
    return state.compiled.account() if state.compiled else None


def _remove_taps(state: _State) -> None:
    if state.blocks:
        raise UsageError("Leave every block before removing the compiled taps.")
    compiled, state.compiled = state.compiled, None
    if compiled:
        compiled.remove()


def _start(state: _State, compiled: bool = False, **plan: Any) -> dict[str, str] | None:
    """Returns where the block's spool lies, if this worker has one."""
    assert state.model is not None
    if not compiled:
        block = SiteBlock(state.owner, state.model, **plan)
    elif state.compiled and state.compiled.taps:
        block = CompiledBlock(state.compiled.taps, state.owner, state.model, **plan)
    else:
        raise UsageError("The compiled taps have been removed. Enter the block again.")
    state.blocks.start(block)
    return block.recorder.address() if block.recorder else None


def _load_weights(state: _State, mark: str, **piece: Any) -> None:
    block = state.blocks[mark]
    assert isinstance(block, SiteBlock)
    block.saes.load(**piece)


def _sync(state: _State, mark: str, release: list[list[int]]) -> dict[str, Any]:
    """Spool every step so far, drop segments that the client is done with, and report."""
    return state.blocks[mark].sync(dict(release).get(state.owner.rank, 0))  # type: ignore[arg-type]


def _settle(state: _State, mark: str, scored: list[str]) -> dict[str, Any]:
    """The block's fault so far, and the scores of these requests, which have ended."""
    block = state.blocks[mark]
    assert isinstance(block, SiteBlock)
    block.settle()
    return {"fault": block.fault, "scores": block.scores.take(scored) if block.scores else None}


def _read(
    state: _State, mark: str, rank: int, segment: int, part: str, offset: int, size: int
) -> bytes | None:
    block = state.blocks[mark]
    if not isinstance(block, SiteBlock) or block.recorder is None or rank != state.owner.rank:
        return None
    return block.recorder.spool.read(segment, part, offset, max(0, min(size, PIECE_BYTES)))


def _range_inputs(state: _State, mark: str) -> list[dict[str, Any]]:
    return state.observer(mark).describe()


def _range_counts(state: _State, mark: str) -> dict[str, Any]:
    return state.observer(mark).counts()


def _read_ranges(state: _State, mark: str, start: int) -> dict[str, Any]:
    # A channel is four float32 numbers.
    return state.observer(mark).read(start, PIECE_BYTES // 16)


def _stop(state: _State, mark: str) -> None:
    state.blocks.stop(mark)


def _discard(state: _State, mark: str) -> None:
    try:
        state.blocks.discard(mark)
    finally:
        state.shield.release(mark)
        state.small_steps.release(mark)
        state.solo_step.release(mark)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__.lstrip("_"): function
    for function in (
        _version,
        _roll_call,
        _shield,
        _schedule_alone,
        _served,
        _zero_reused_cache,
        _prepare_zeroing,
        _start_discovery,
        _weights_changed,
        _findings,
        _details,
        _expert_problems,
        _unembed,
        _divergence,
        _linear_map,
        _taps_memory,
        _compile_taps,
        _capture_graphs,
        _compiled_taps,
        _remove_taps,
        _limit_steps,
        _start,
        _load_weights,
        _sync,
        _settle,
        _read,
        _range_inputs,
        _range_counts,
        _read_ranges,
        _stop,
        _discard,
    )
}
