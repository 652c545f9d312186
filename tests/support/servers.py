"""Real servers for tests, on loopback. The test itself runs where a notebook would.

@pytest.mark.server(Served("mixtral"))
def test_claim(server):
    with capture(server.url, api_key=KEY) as trace:
        server.openai(trace.base_url).completions.create(...)
"""

import dataclasses
import json
import socket
import time
from pathlib import Path

import cloudpickle
import httpx
import psutil

from tests.support.engines import START_TIMEOUT, Engine, Host, HostError, require_platform
from tests.support.needs import require
from tests.support.releases import installed

KEY, NAME = "a key for tests", "tiny"


@dataclasses.dataclass(frozen=True, eq=False)
class Served(Engine):
    """An engine behind ``lensvllm serve``.

    flags: further words of the command line.
    dp: the data parallel size. vLLM starts as many API servers.
    opts_in: with ``False``, the server is started by vLLM's own command.
    """

    flags: tuple = ()
    dp: int = 1
    opts_in: bool = True

    def __post_init__(self):
        super().__post_init__()
        object.__setattr__(self, "multiprocess", True)

    def __str__(self):
        marks = {f"{name}{vars(self)[name]}": vars(self)[name] > 1 for name in ("dp", "tp", "pp")}
        marks |= {"ep": self.ep, "taps": "--compile-taps" in self.flags, "plain": not self.opts_in}
        marks |= {"pooling": self.options.get("runner") == "pooling", "spawn": self.spawn}
        marks |= {"eager": not self.compiled, "named": "VLLM_PLUGINS" in self.env}
        marks |= {"classify": self.options.get("convert") == "classify"}
        return "-".join(["served", Path(self.model).name, self.runner, *filter(marks.get, marks)])

    def __hash__(self):
        return hash(str(self))

    @property
    def workers(self):
        return super().workers * self.dp

    def words(self, port):
        arguments = self.arguments() | {"data_parallel_size": self.dp, "served_model_name": NAME}
        arguments |= {"host": "127.0.0.1", "port": port, "api_key": KEY}
        words = [arguments.pop("model")]
        for name, value in arguments.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{'' if value else 'no-'}{flag}")
            else:
                words += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
        return [*words, *self.flags]

    def environment(self):
        # The first gives vLLM's routes for sleeping and for calling workers. With the second set
        # at all, 0.35 lets data-parallel engines share a NUMA node.
        return super().environment() | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CPU_SIM_MULTI_NUMA": "0"}

    def host(self):
        return Server(self)


class Server(Host):
    def start(self):
        if self.pid is not None:
            return
        require("starts_engine")
        require_platform(self.engine)
        began, port = time.monotonic(), free_port()
        self.url, self.path = f"http://127.0.0.1:{port}", self.engine.path
        self.fork()
        self.scratch = Path(self._folder.name)
        """Where its spools lie."""
        try:
            self._connection.send_bytes(cloudpickle.dumps((self.engine, self.engine.words(port))))
            self._wait_until_healthy(began + START_TIMEOUT)
            if self.engine.compiled and installed()[1]:
                # The quick CPU set-up skips vLLM's warm-up, as ``host._build`` says.
                self.openai().completions.create(model=NAME, prompt=[5, 6, 7], max_tokens=1)
        except BaseException:
            self.stop()
            raise
        self.start_seconds = time.monotonic() - began

    def stop(self):
        if self.pid is not None:
            leftovers = self._shared_memory("/dev/shm/")
            self._kill()
            for path in leftovers:
                Path(path).unlink(missing_ok=True)

    def openai(self, base_url=None):
        import openai

        # Loading certificates would take longer than most requests.
        options = {"max_retries": 0, "http_client": openai.DefaultHttpxClient(verify=False)}
        return openai.OpenAI(base_url=base_url or f"{self.url}/v1", api_key=KEY, **options)

    def spools(self):
        return list(self.scratch.glob("lensvllm-scratch-*"))

    def processes(self):
        return [root := psutil.Process(self.pid), *root.children(recursive=True)]

    def is_healthy(self):
        try:
            return httpx.get(f"{self.url}/health", timeout=5).status_code == 200
        except httpx.TransportError:
            return False

    def _wait_until_healthy(self, deadline):
        while not self.is_healthy():
            if psutil.Process(self.pid).status() == "zombie" or time.monotonic() > deadline:
                raise HostError("The server did not start", self.log_tail(600))
            time.sleep(0.2)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
