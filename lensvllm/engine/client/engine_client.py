"""The client's handle on an engine of any kind: checking it, and calling its workers."""

from __future__ import annotations

import os
import re
import secrets
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import lensvllm
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.client.support_checks import check_settings, is_tested_version
from lensvllm.engine.client.vocabulary import engine_vocabulary
from lensvllm.engine.monkeypatch import SUPPORTED, require
from lensvllm.engine.rpc import METHOD, EngineLostError, unwrap, unwrap_each
from lensvllm.errors import EngineError, UsageError, warn
from lensvllm.plan.vocabulary import Vocabulary

_reachable: WeakSet[Any] = WeakSet()
_locks: WeakKeyDictionary[Any, threading.Lock] = WeakKeyDictionary()
_marks: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class EngineClient(ABC):
    """Every call waits for its answer."""

    is_async = False
    """Whether requests come and go in an event loop, while the block works in a thread."""
    proves_requests = False
    """Whether the ledger hears of a request's end only once its steps are known to be sound."""
    _check_settings = staticmethod(check_settings)

    def __init__(self, engine: Any) -> None:
        require(engine, "engine_core", "vllm_config", "output_processor.request_states")
        require(engine, "output_processor.add_request", "output_processor.abort_requests")
        self.engine = engine
        self.config = engine.vllm_config
        model = self.config.model_config
        self.model = _as_named(model.model)
        self.revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
        self._check_settings(self.config)

    @property
    def in_process(self) -> bool:
        """Whether the engine steps only when this process tells it to."""
        return False

    @property
    def can_wait_here(self) -> bool:
        """Whether the engine's answers arrive while this thread waits for them."""
        return True

    @abstractmethod
    def is_sleeping(self) -> bool: ...

    @abstractmethod
    def supported_tasks(self) -> Sequence[str]: ...

    @abstractmethod
    def run_alone(self, mark: str, prompt: Any, params: Any) -> None:
        """Run one short request of a started block, in a step that has no other."""

    @abstractmethod
    def run(self, prompts: Sequence[Any], params: Any) -> None:
        """Run these requests to their end, as the user's own would."""

    @abstractmethod
    def follow(self, block: LedgerOwner, undo: ExitStack) -> Callable[[], int]:
        """Feed the block's ledger until ``undo`` closes.

        Returns what aborts its unfinished requests, and counts them.
        """

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Hold back the block's work, so that its writer can catch up."""

    @abstractmethod
    def _call_workers(self, operation: str, arguments: dict[str, Any]) -> list[Any]: ...

    @abstractmethod
    def _call_core(self, operation: str, arguments: dict[str, Any]) -> Any: ...

    @cached_property
    def bos_token_id(self) -> int | None:
        owner = self.engine.tokenizer
        owner = self.config.model_config.hf_text_config if owner is None else owner
        return getattr(owner, "bos_token_id", None)

    @property
    def tokenizer(self) -> Any:
        return self.engine.tokenizer

    @property
    def vocabulary(self) -> Vocabulary:
        return engine_vocabulary(self.engine)

    @property
    def vocabulary_size(self) -> int:
        return int(self.config.model_config.get_vocab_size())

    def catch_up(self, block: LedgerOwner) -> None:
        """Before the block's results are read: have it take the requests that have returned."""
        # An async block syncs by itself, before it lets a request return.
        if not self.is_async and block.ledger.has_finished:
            block.sync()

    def note_checkpoint(self, model: str) -> None:
        """Take the workers' word. After ``reload_weights``, this process has the old name."""
        if _as_named(model) != self.model:
            self.model, self.revision = _as_named(model), None

    def weights_changed(self) -> bool:
        """Since the model was discovered."""
        return not self.is_sleeping() and any(self.ask("weights_changed"))

    def require_plugin(self) -> None:
        if self.engine in _reachable:
            return
        try:
            versions = self.ask_core("roll_call")
        except EngineError as error:
            if METHOD not in str(error):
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
        """Be the engine's only block."""
        lock = _locks.setdefault(self.engine, threading.Lock())
        if not lock.acquire(blocking=False):
            raise UsageError(
                "This LLM is being captured or changed already, and blocks cannot be nested. Leave "
                "the first block, or give it all the sites, layers and interventions= you need."
            )
        try:
            self._require_ready()
            # A second interrupt can cut a block's end short, and leave it in the workers.
            for mark in list(_marks.get(self.engine, ())):
                self._discard(mark)
            yield
        finally:
            lock.release()

    def ask(self, operation: str, **arguments: Any) -> list[Any]:
        """Every worker's answer."""
        return unwrap_each(self._call_workers(operation, arguments))

    def ask_core(self, operation: str, **arguments: Any) -> Any:
        return unwrap(self._call_core(operation, arguments), "The engine core")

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

    def _require_ready(self) -> None:
        self.require_plugin()
        if self.is_sleeping():
            raise UsageError("The LLM is asleep. Call llm.wake_up() first.")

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


def _as_named(model: str) -> str:
    """Offline, vLLM swaps a hub name for the path of its snapshot."""
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+/?$", model)
    return cached[1].replace("--", "/") if cached else model


def is_vllm_class(value: Any, name: str) -> bool:
    """Without importing vLLM."""
    kinds = {(kind.__module__.split(".")[0], kind.__name__) for kind in type(value).__mro__}
    return ("vllm", name) in kinds
