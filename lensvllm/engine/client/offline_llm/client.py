"""The client of a ``vllm.LLM``, which steps in the caller's thread or while the caller waits."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lensvllm.engine.client.engine_client import EngineClient, is_vllm_class
from lensvllm.engine.client.offline_llm.ledger_adapter import OfflineAdapter, abort_requests
from lensvllm.engine.client.request_ledger import LedgerOwner
from lensvllm.engine.monkeypatch import require, wrap
from lensvllm.engine.plugin import call
from lensvllm.engine.protocol import mark_request
from lensvllm.engine.rpc import METHOD, lost_engine
from lensvllm.errors import UsageError, WrongTypeError
from lensvllm.plan.arguments import short


class Client(EngineClient):
    def __init__(self, llm: Any) -> None:
        _require_llm(llm)
        require(llm, "collective_rpc", "llm_engine.step", "llm_engine.abort_request")
        super().__init__(llm.llm_engine)
        self.llm = llm

    @property
    def in_process(self) -> bool:
        return not hasattr(self.engine.engine_core, "call_utility")

    def is_sleeping(self) -> bool:
        with _engine_errors(), _unless_it_dies(self.engine.engine_core):
            return bool(self.engine.is_sleeping())

    def supported_tasks(self) -> Sequence[str]:
        return tuple(self.engine.get_supported_tasks())

    def run_alone(self, mark: str, prompt: Any, params: Any) -> None:
        def add(original: Any, request: Any, *args: Any, **kwargs: Any) -> None:
            mark_request(request, mark)
            original(request, *args, **kwargs)

        with ExitStack() as undo:
            undo.callback(abort_requests, self.engine)
            wrap(undo, self.engine.output_processor, "add_request", add)
            self.engine.add_request(f"lensvllm-{mark}", prompt, params)
            while self.engine.has_unfinished_requests():
                self.engine.step()

    def run(self, prompts: Sequence[Any], params: Any) -> None:
        if task := getattr(params, "task", None):
            self.llm.encode(prompts, params, pooling_task=task, use_tqdm=False)
        else:
            self.llm.generate(prompts, params, use_tqdm=False)

    def follow(self, block: LedgerOwner, undo: ExitStack) -> Callable[[], int]:
        return OfflineAdapter(self.llm, block, undo).abort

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

    def _require_ready(self) -> None:
        if count := self.engine.get_num_unfinished_requests():
            raise UsageError(
                f"The LLM has {count} unfinished requests, whose first rows cannot be recorded any "
                "more. Finish them with llm.wait_for_completion(), then capture."
            )
        super()._require_ready()

    def _call_workers(self, operation: str, arguments: dict[str, Any]) -> list[Any]:
        with _engine_errors(), _unless_it_dies(self.engine.engine_core):
            return list(self.llm.collective_rpc(METHOD, args=(operation, arguments)))

    def _call_core(self, operation: str, arguments: dict[str, Any]) -> Any:
        core = self.engine.engine_core
        with _engine_errors(), _unless_it_dies(core):
            if self.in_process:
                return call(core.engine_core, operation, arguments)
            return core.call_utility(METHOD, operation, arguments)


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


def _require_llm(llm: Any) -> None:
    if is_vllm_class(llm, "AsyncLLM"):
        raise WrongTypeError(
            "An AsyncLLM works only in `async with capture(engine)` and `async with "
            "intervene(engine)`. For any other call, build a vllm.LLM."
        )
    if not is_vllm_class(llm, "LLM"):
        given = short(llm) if isinstance(llm, str) else f"a {type(llm).__name__}"
        raise WrongTypeError(
            f"lensvllm needs a vllm.LLM, and got {given}. Build one with vllm.LLM(model). "
            "capture, intervene and describe also take the URL of a server, as in "
            "'http://host:8000'."
        )
