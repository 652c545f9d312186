"""The ``vllm.endpoint_plugins`` entry point. vLLM loads it only if ``VLLM_PLUGINS`` names it."""

from __future__ import annotations

from typing import Any

from lensvllm.engine.api_server.cores import Cores
from lensvllm.engine.api_server.requests import ServedRequests
from lensvllm.errors import UnsupportedError
from lensvllm.server.blocks import Blocks
from lensvllm.server.middleware import BlockUrls
from lensvllm.server.model import ServedModel, log
from lensvllm.server.routes import routes
from lensvllm.server.settings import Settings


class Plugin:
    name = "lensvllm"
    required_tasks = None

    def __init__(self) -> None:
        self._blocks: Blocks | None = None
        self._refusal = "This server has no engine, so there is nothing to record."

    def attach_router(self, app: Any) -> None:
        app.router.routes.extend(routes(self._open_blocks))
        app.add_middleware(BlockUrls, blocks=self._open_blocks)

    async def init_state(self, engine_client: Any, state: Any, args: Any) -> None:
        """A server that cannot be recorded still serves, and tells each notebook why."""
        settings = Settings.from_environment()
        if engine_client is None:
            return
        try:
            model = ServedModel(cores := Cores(engine_client), settings)
            await model.prepare()
            ServedRequests(cores)
        except UnsupportedError as error:
            if settings.compile_taps:
                raise
            self._refusal = str(error)
            log.warning("This server will refuse every block. %s", error)
        else:
            self._blocks = Blocks(cores, model, settings)
            log.info("Notebooks can record and steer this server with lensvllm.")

    def _open_blocks(self) -> Blocks:
        if self._blocks is None:
            raise UnsupportedError(self._refusal)
        return self._blocks
