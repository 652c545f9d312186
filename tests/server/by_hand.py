"""A notebook's side of the protocol, a call at a time, and a network that can break."""

import contextlib
import socket
import threading

import httpx
from msgspec import msgpack, to_builtins

from lensvllm.engine import server_messages as messages
from lensvllm.engine.client.server.client import ServerClient
from lensvllm.interventions.plan import InterventionPlan, as_list
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.recording.served import recording_spec
from tests.server.fleet import AUTHORIZED
from tests.support.servers import KEY


def block_spec(server, interventions=(), **options):
    """What ``capture`` would send, as plain data."""
    client = ServerClient(server.url, KEY)
    recording = recording_spec(plan_recording(client.facts, CaptureOptions(**options)))
    specs = InterventionPlan(client, client.facts, as_list(interventions)).specs()
    spec = messages.BlockSpec(client.reply.id, recording, specs, compiled=True)
    return to_builtins(spec, builtin_types=(bytes,))


class Routes:
    def __init__(self, server):
        self.server, self.root = server, server.url + messages.ROOT
        self.http = httpx.Client(headers=AUTHORIZED, timeout=60)

    def post(self, route, body=None, secret=""):
        content = body if isinstance(body, bytes) else msgpack.encode(body)
        headers = {messages.SECRET_HEADER: secret}
        return self.http.post(f"{self.root}/{route}", content=content, headers=headers)

    @contextlib.contextmanager
    def block(self, spec):
        """One that fetches nothing by itself."""
        opened = Opened(self, self.post("blocks", spec))
        try:
            yield opened
        finally:
            opened.call("discard")


class Opened:
    def __init__(self, routes, reply):
        assert reply.status_code == 200, reply.text
        opened = msgpack.decode(reply.content)
        self._routes, self.key, self.secret = routes, opened["key"], opened["secret"]
        self.base_url = f"{routes.root}/b/{self.key}/v1"
        engines = [{"steps": 0, "spools": []}] * routes.server.engine.dp
        self.start = {"submitted": 0, "finished": 0, "engines": engines}

    def call(self, name, body=None):
        return self._routes.post(f"blocks/{self.key}/{name}", body, self.secret)


class Network:
    """Carries connections to a server. ``passes(data)`` says whether a piece of a reply arrives."""

    def __init__(self, server):
        self.passes = lambda data: True
        self.cuts = 0
        self._target = "127.0.0.1", httpx.URL(server.url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                for ends in ((near, far, False), (far, near, True)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, is_reply):
        with source, contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if is_reply and not self.passes(data):
                    self.cuts += 1
                    break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
