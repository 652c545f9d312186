"""The ``vllm.general_plugins`` entry point: it adds a dormant method and does nothing else."""

from __future__ import annotations

import logging
import sys
from typing import Any

from lensvllm.engine.rpc import METHOD, as_value


def register() -> None:
    """Make workers and the engine core reachable by name. vLLM calls this in every process."""
    try:
        from vllm.v1.worker.worker_base import WorkerBase

        setattr(WorkerBase, METHOD, call)
        # The core loads plugins from its own constructor, so where there is one it is imported.
        core = getattr(sys.modules.get("vllm.v1.engine.core"), "EngineCore", None)
        if core is not None:
            setattr(core, METHOD, call)
    except Exception:
        # vLLM does not guard its plugins, and an engine must start whatever happens here.
        logging.getLogger(__name__).debug("lensvllm cannot attach to this vLLM", exc_info=True)


def call(owner: Any, operation: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        from msgspec import msgpack

        from lensvllm.engine.worker.rpc_handlers import perform

        value = perform(owner, operation, arguments)
        # A reply that vLLM cannot encode ends its output thread, and the client waits for ever.
        msgpack.encode(value)
        return {"value": value}
    except Exception as error:
        return as_value(error)
