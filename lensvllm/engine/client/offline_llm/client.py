"""The client's handle on an ``LLM``: checking it, and calling its workers."""

from __future__ import annotations

import os
import re
import secrets
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import lensvllm
from lensvllm.engine.client.offline_llm.ledger_adapter import LedgerAdapter
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.client.support_checks import check_settings, is_tested_version
from lensvllm.engine.monkeypatch import SUPPORTED, require
from lensvllm.engine.plugin import call
from lensvllm.engine.rpc import METHOD, EngineLostError, lost_engine, worker_error
from lensvllm.errors import EngineError, UsageError, WrongTypeError, warn
from lensvllm.plan.arguments import short

_reachable: WeakSet[Any] = WeakSet()
_busy: WeakSet[Any] = WeakSet()
_marks: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class Client:
    def __init__(self, llm: Any) -> None:
        _require_llm(llm)
        require(llm, "collective_rpc", "llm_engine.step", "llm_engine.abort_request")
        require(llm.llm_engine, "engine_core", "vllm_config", "output_processor.request_states")
        require(llm.llm_engine, "output_processor.add_request", "output_processor.abort_requests")
        self.llm = llm
        self.engine = llm.llm_engine
        self.config = self.engine.vllm_config
        model = self.config.model_config
        self.model = _as_named(model.model)
        self.revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
        check_settings(self.config)

    @property
    def in_process(self) -> bool:
        """Whether the engine steps only when this process tells it to."""
        return not hasattr(self.engine.engine_core, "call_utility")

    @cached_property
    def bos_token_id(self) -> int | None:
        owner = self.engine.tokenizer
        owner = self.config.model_config.hf_text_config if owner is None else owner
        return getattr(owner, "bos_token_id", None)

    def note_checkpoint(self, model: str) -> None:
        """Take the workers' word. After ``reload_weights``, this process has the old name."""
        if _as_named(model) != self.model:
            self.model, self.revision = _as_named(model), None

    def is_sleeping(self) -> bool:
        with _engine_errors(), _unless_it_dies(self.engine.engine_core):
            return bool(self.engine.is_sleeping())

    def weights_changed(self) -> bool:
        """Since the model was discovered."""
        return not self.is_sleeping() and any(self.ask("weights_changed"))

    def require_plugin(self) -> None:
        if self.engine in _reachable:
            return
        try:
            versions = self.ask_core("roll_call")
        except EngineError as error:
            if "lensvllm_call" not in str(error):
                raise
            versions = [None]
        if None in versions:
            raise EngineError(
                f"The lensvllm plugin is not loaded in worker {versions.index(None)}. "
                f"{plugin_problem() or 'Install lensvllm on every node before the LLM is built.'} "
                "Then build the LLM again, in a new Python process."
            )
        if stale := set(versions) - {lensvllm.__version__}:
            raise EngineError(
                f"This is lensvllm {lensvllm.__version__}, but a worker has {stale.pop()}. "
                "Install one version on every node, and build the LLM again."
            )
        version = sys.modules["vllm"].__version__
        if not is_tested_version(version):
            warn(
                f"lensvllm is tested on vLLM {SUPPORTED}, and this is {version}. It will say if "
                "something it needs is missing; lensvllm.check(llm) proves the numbers."
            )
        _reachable.add(self.engine)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Have the idle engine to ourselves."""
        if self.engine in _busy:
            raise UsageError(
                "This LLM is being captured or changed already, and blocks cannot be nested. Leave "
                "the first block, or give it all the sites, layers and interventions= you need."
            )
        if count := self.engine.get_num_unfinished_requests():
            raise UsageError(
                f"The LLM has {count} unfinished requests, whose first rows cannot be recorded any "
                "more. Finish them with llm.wait_for_completion(), then capture."
            )
        self.require_plugin()
        if self.is_sleeping():
            raise UsageError("The LLM is asleep. Call llm.wake_up() first.")
        # A second interrupt can cut a block's end short, and leave it in the workers.
        for mark in list(_marks.get(self.engine, ())):
            self._discard(mark)
        _busy.add(self.engine)
        try:
            yield
        finally:
            _busy.discard(self.engine)

    def ask(self, operation: str, **arguments: Any) -> list[Any]:
        """Every worker's answer."""
        with _engine_errors(), _unless_it_dies(self.engine.engine_core):
            replies = self.llm.collective_rpc(METHOD, args=(operation, arguments))
        return [_unwrap(reply, f"Worker {rank}") for rank, reply in enumerate(replies)]

    def ask_core(self, operation: str, **arguments: Any) -> Any:
        core = self.engine.engine_core
        with _engine_errors(), _unless_it_dies(core):
            if self.in_process:
                reply = call(core.engine_core, operation, arguments)
            else:
                reply = core.call_utility(METHOD, operation, arguments)
        return _unwrap(reply, "The engine core")

    def start(
        self, changes: ExitStack, files: ExitStack, operation: str, mark: str, **arguments: Any
    ) -> list[Any]:
        """Have the workers run a block until ``changes`` closes.

        They keep its results, and ignore interrupts, until ``files`` closes.
        """
        _marks.setdefault(self.engine, set()).add(mark)
        files.callback(self._discard, mark)
        changes.callback(_unless_lost, self.ask, "stop", mark)
        self.ask_core("shield", mark=mark, client=os.getpid())
        replies = self.ask(operation, mark=mark, **arguments)
        self.ask("shield", mark=mark, client=os.getpid())
        return replies

    def limit_steps(self, mark: str) -> None:
        """Leave a started block's eager steps the memory that they need."""
        if self.config.compilation_config.mode:
            self.ask_core("limit_steps", mark=mark)

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Have the engine's processes ignore interrupts, as they do during a block."""
        _marks.setdefault(self.engine, set()).add(mark := secrets.token_hex(8))
        try:
            self.ask_core("shield", mark=mark, client=os.getpid())
            self.ask("shield", mark=mark, client=os.getpid())
            yield
        finally:
            self._discard(mark)

    def follow(self, block: LedgerOwner, undo: ExitStack) -> Callable[[], None]:
        """Feed the block's ledger until ``undo`` closes. Returns what aborts its requests."""
        return LedgerAdapter(self.llm, block, undo).abort

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep an engine in another process from stepping. Its requests and cache stay."""
        if self.in_process:
            yield
            return
        core = self.engine.engine_core
        with _engine_errors(), _unless_it_dies(core):
            core.call_utility("pause_scheduler", "keep", False)
        try:
            yield
        finally:
            with _engine_errors(), _unless_it_dies(core):
                core.call_utility("resume_scheduler")

    def _discard(self, mark: str) -> None:
        try:
            _unless_lost(self.ask, "discard", mark)
        finally:
            _unless_lost(self.ask_core, "discard", mark)
        _marks[self.engine].discard(mark)


def plugin_problem() -> str | None:
    """Why an engine built now would not load the plugin, if it would not."""
    if "lensvllm" not in entry_points(group="vllm.general_plugins").names:
        return "lensvllm is on the path but not installed: run pip install on its folder."
    allowed = os.environ.get("VLLM_PLUGINS")
    if allowed is not None and "lensvllm" not in allowed.split(","):
        return f"VLLM_PLUGINS={allowed!r} leaves it out: add 'lensvllm' to that list."
    return None


def _unless_lost(ask: Callable[..., Any], operation: str, mark: str) -> None:
    # A dead engine has nothing left to restore, and its own error is on the way.
    with suppress(EngineLostError):
        ask(operation, mark=mark)


def _unwrap(reply: dict[str, Any], who: str) -> Any:
    if "error" in reply:
        raise worker_error(reply, who)
    return reply["value"]


@contextmanager
def _engine_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise lost_engine(error) from error


@contextmanager
def _unless_it_dies(core: Any) -> Iterator[None]:
    """vLLM would wait for ever for the reply of a core that dies during the call."""
    if not hasattr(core, "utility_results"):
        yield
        return
    answered = threading.Event()

    def watch() -> None:
        while not answered.wait(0.2):
            if core.resources.engine_dead:
                for reply in list(core.utility_results.values()):
                    with suppress(InvalidStateError):
                        reply.set_exception(ConnectionError("the engine core has died"))

    watcher = threading.Thread(target=watch, name="lensvllm-watchdog", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        answered.set()
        watcher.join()


def _as_named(model: str) -> str:
    """Offline, vLLM swaps a hub name for the path of its snapshot."""
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", model)
    return cached[1].replace("--", "/") if cached else model


def _require_llm(llm: Any) -> None:
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(llm).__mro__}
    if ("vllm", "LLM") not in kinds:
        given = short(llm) if isinstance(llm, str) else f"a {type(llm).__name__}"
        raise WrongTypeError(
            f"lensvllm needs a vllm.LLM, and got {given}. Build one with vllm.LLM(model). The "
            "async engine (AsyncLLM), servers and their clients are not supported."
        )
