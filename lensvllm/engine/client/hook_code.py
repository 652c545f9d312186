"""Whether a ``Hook``'s function may go to the workers, and in which form."""

from __future__ import annotations

import io
import marshal
import os
from collections.abc import Callable
from types import CodeType
from typing import Any

from lensvllm.engine.client.connect import AnyClient
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.discovery.model_facts import ModelFacts
from lensvllm.errors import UnsupportedError, UsageError

HOW_TO_ALLOW = (
    "before the LLM is built, set vLLM's own VLLM_ALLOW_INSECURE_SERIALIZATION=1, or with one "
    "worker VLLM_ENABLE_V1_MULTIPROCESSING=0"
)


def why_no_hooks(client: AnyClient, facts: ModelFacts) -> str | None:
    if not isinstance(client, EngineClient):
        return "a server takes only plain data"
    is_allowed = _is_here(client, facts) or all(worker["takes_code"] for worker in facts.workers)
    return None if is_allowed else HOW_TO_ALLOW


def hook_code(client: AnyClient, facts: ModelFacts, function: Callable[..., Any]) -> Any:
    if not isinstance(client, EngineClient):
        raise UnsupportedError(
            "A Hook is code, and a server takes only plain data. Use the other interventions, or "
            "run the hook on a vllm.LLM of your own."
        )
    if _is_here(client, facts):
        return function
    if why_no_hooks(client, facts):
        raise UnsupportedError(
            "A Hook sends code to the workers, and these run in other processes and accept none. "
            f"To allow it: {HOW_TO_ALLOW}. The other interventions need neither."
        )
    try:
        return _pickled(function)
    except Exception as error:
        raise UsageError(
            f"The hook cannot be sent to the workers ({type(error).__name__}: {error}). Let it "
            "use only tensors, arrays and plain data from outside: not the LLM or a trace."
        ) from error


def _pickled(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle drops the code's file name, by which a traceback finds its lines.
            if isinstance(value, CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    Pickler(pickled := io.BytesIO()).dump(function)
    return pickled.getvalue()


def _is_here(client: EngineClient, facts: ModelFacts) -> bool:
    return client.in_process and [worker["pid"] for worker in facts.workers] == [os.getpid()]
