"""Real vLLM engines for tests, each in a host process of its own.

In a test, the body runs inside the host::

    MIXTRAL = Engine("mixtral", runner="v2", multiprocess=True, compiled=True)

    @pytest.mark.engine(MIXTRAL, Engine("llama"))
    def test_claim(llm, engine, tmp_path): ...

In a script, or a test marked ``starts_engine``, ``function(llm, *args)`` does, and its result
comes back::

    with Host(MIXTRAL) as host:
        result = host.run(function, *args)
"""

import atexit
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.reduction import send_handle
from pathlib import Path

import cloudpickle
import psutil

from tests.support.cache import CACHE, ROOT
from tests.support.checkpoints import checkpoint
from tests.support.needs import require
from tests.support.releases import installed, release_folder

START_TIMEOUT = 600
CALL_TIMEOUT = 300


class Unavailable(Exception):
    """This machine cannot provide the engine. The message says why."""


class HostError(Exception):
    """The engine did not start, died or hung, or the function raised. Holds the log's tail."""

    def __init__(self, summary, details=""):
        super().__init__(details or summary)
        self.summary = summary


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """How to build one ``vllm.LLM``. Equal engines are started once and shared.

    model: the name of a tiny checkpoint, a hub id or a folder.
    runner: "v1" or "v2" of the installed vLLM, or a release such as "0.35" (on its V2 runner).
        On a GPU, "v1" and "v2" both mean the runner that the installed vLLM chooses.
    multiprocess: a separate engine core, as users have. Implied by ``spawn``, ``tp`` and ``pp``.
    compiled: traced by Dynamo, so that plain hooks do not fire. Otherwise ``enforce_eager``.
    spawn: leave vLLM to start its own processes, as on a user's CPU. Otherwise they are forked,
        as on a GPU, which is several times quicker but lets them inherit the client's imports.
    tp, pp, ep: tensor parallel size, pipeline parallel size, expert parallelism.
    is_async: an ``AsyncLLM`` in the place of the ``LLM``, for tests that are coroutines.
    options, env: further arguments for ``LLM``, and further environment variables.
    """

    model: str
    runner: str = "v1"
    multiprocess: bool = False
    compiled: bool = False
    dtype: str = "float32"
    options: dict = dataclasses.field(default_factory=dict)
    env: dict = dataclasses.field(default_factory=dict)
    spawn: bool = False
    tp: int = 1
    pp: int = 1
    ep: bool = False
    is_async: bool = False

    def __post_init__(self):
        if self.runner not in ("v1", "v2") and not self.runner.replace(".", "", 1).isdigit():
            raise ValueError(f'runner={self.runner!r} is not "v1", "v2" or a release like "0.35".')
        if self.spawn or self.is_async or self.workers > 1:
            object.__setattr__(self, "multiprocess", True)

    def __str__(self):
        flags = {"mp": self.multiprocess, "compiled": self.compiled, "spawn": self.spawn}
        flags |= {f"tp{self.tp}": self.tp > 1, f"pp{self.pp}": self.pp > 1, "ep": self.ep}
        flags |= {self.dtype: self.dtype != "float32", "async": self.is_async}
        extras = [*sorted(self.options), *sorted(self.env)]
        return "-".join([Path(self.model).name, self.runner, *filter(flags.get, flags), *extras])

    def __eq__(self, other):
        return isinstance(other, Engine) and vars(self) == vars(other)

    def __hash__(self):
        return hash(str(self))

    def host(self):
        return Host(self)

    def but(self, **changes):
        """A copy with some fields replaced."""
        return dataclasses.replace(self, **changes)

    @property
    def path(self):
        """The checkpoint's folder (built on first use) or the hub id, as a string."""
        return self.model if "/" in self.model else str(checkpoint(self.model))

    @property
    def on_hub(self):
        return "/" in self.model and not os.path.isdir(self.model)

    @property
    def workers(self):
        tp = self.options.get("tensor_parallel_size", self.tp)
        return tp * self.options.get("pipeline_parallel_size", self.pp)

    def arguments(self):
        """The keyword arguments for ``vllm.LLM``."""
        arguments = {
            "model": self.path,
            "dtype": self.dtype,
            "enforce_eager": not self.compiled,
            "max_model_len": 512,
            "max_num_seqs": 32,
            "kv_cache_memory_bytes": 1 << 30 if "/" in self.model else 1 << 27,
            "gpu_memory_utilization": 0.3,
            "tensor_parallel_size": self.tp,
            "pipeline_parallel_size": self.pp,
            "enable_expert_parallel": self.ep,
            "seed": 0,
        }
        if self.workers > 1 and installed()[1]:
            arguments["worker_cls"] = "tests.support.shims.parallel.ParallelWorker"
        is_gated_delta = Path(self.model).name.startswith(("qwen3_5", "qwen3_next", "minicpmv4"))
        if is_gated_delta and self.dtype == "float32" and installed()[1]:
            arguments["worker_cls"] = "tests.support.shims.gated_delta.Float32Worker"
        if self.model.startswith(("deepseek_", "lfm2")) and installed()[1] and not self.compiled:
            # The CPU's rotary kernel is wrong on the (token, head, size) views of this attention.
            arguments["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
        if self.runner != "v1" and installed()[1]:
            # Triton's interpreter has nothing to compile ahead, and the attempt fails.
            arguments["kernel_config"] = {"enable_jit_warmup": False}
        if self.runner in ("v1", "v2") and not installed()[1]:
            # Tests count steps. The engines of a named release keep a GPU's default.
            arguments["async_scheduling"] = False
        arguments |= self.options
        if draft := arguments.get("speculative_config", {}).get("model"):
            path = {"model": str(checkpoint(draft))}
            arguments["speculative_config"] = arguments["speculative_config"] | path
        return arguments

    def environment(self):
        """The variables that vLLM reads only when the engine is built."""
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(self.multiprocess))}
        if installed()[1]:
            variables["VLLM_USE_V2_MODEL_RUNNER"] = str(int(self.runner != "v1"))
            variables |= {"VLLM_CPU_CI_ENV": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
        else:
            # Otherwise Triton's float32 products have only 10 bits.
            variables["TRITON_F32_DEFAULT"] = "ieee"
            # The kernels for latent attention take only 16-bit types.
            variables["VLLM_MLA_DISABLE"] = str(int(self.dtype == "float32"))
        return variables | self.env

    @property
    def imports(self):
        """What shapes ``import vllm``. Engines that agree on it share one fork server."""
        release = installed()[0] if self.runner in ("v1", "v2") else self.runner
        variables = sorted(item for item in self.env.items() if not item[0].startswith("LENSVLLM"))
        return release, self.runner != "v1", tuple(variables)


def require_platform(engine):
    version, cpu = installed()
    release, v2, _ = engine.imports
    if cpu:
        if not v2 and tuple(map(int, version.split("."))) >= (0, 35):
            raise Unavailable(f"vLLM {version} has no V1 runner")
        return
    if release != version:
        raise Unavailable(f"the installed vLLM is {version}, not {release}")
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    gpus = sum(line.startswith("GPU ") for line in listing.splitlines())
    if gpus < engine.workers:
        raise Unavailable(f"{engine} needs {engine.workers} GPUs and there are {gpus}")


class _ForkServer:
    """A process that has imported vLLM once, and forks a host for each engine."""

    current = None
    retired = []  # noqa: RUF012 (shared on purpose)

    def __init__(self, imports):
        self.hosts = 0
        release, v2, variables = self.imports = imports
        version, cpu = installed()
        env = os.environ | {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CACHE_ROOT": str(CACHE / f"vllm-cache-{release}"),
            "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
            "TOKENIZERS_PARALLELISM": "false",
            "PYTHONUNBUFFERED": "1",
        }
        env.pop("VLLM_ALLOW_INSECURE_SERIALIZATION", None)
        # Compiling vLLM, torch and Transformers from source at every start takes most of a start.
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        path = [ROOT]
        if cpu:
            # OpenMP's threads do not survive a fork, and spinning ones starve the other processes.
            env |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
            if v2:
                env["TRITON_INTERPRET"] = "1"
                path.append(Path(__file__).parent / "shims" / "interpreter")
            if release != version:
                path.append(release_folder(release))
        env |= dict(variables)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, path), env.get("PYTHONPATH")]))
        self.connection, theirs = multiprocessing.Pipe()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in stop)
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.host", str(theirs.fileno())],
            env=env,
            cwd=ROOT,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        theirs.close()

    @classmethod
    def fork(cls, engine, log_path):
        """Start a host. Return its server, its process id and a connection to it."""
        if cls.current and cls.current.imports != engine.imports:
            cls.retire()
        server = cls.current = cls.current or cls(engine.imports)
        ours, theirs = multiprocessing.Pipe()
        with theirs, contextlib.suppress(EOFError, OSError):
            server.connection.send(log_path)
            send_handle(server.connection, theirs.fileno(), server.process.pid)
            if server.connection.poll(START_TIMEOUT):
                return server, server.connection.recv(), ours
        server.log.seek(0)
        log = server.log.read().decode(errors="replace")
        cls.current = None
        server.process.kill()
        server.stop()
        raise HostError("vLLM could not be imported", f"vLLM could not be imported:\n{log}")

    @classmethod
    def retire(cls):
        """Stop using the current server. It ends once its last host has."""
        if cls.current:
            cls.retired.append(cls.current)
            cls.current = None
        for server in [s for s in cls.retired if not s.hosts]:
            cls.retired.remove(server)
            server.stop()

    def stop(self):
        self.connection.close()
        self.process.wait()
        self.log.close()


atexit.register(_ForkServer.retire)


class Host:
    """A process that holds one engine. It starts on first use, and again if the engine died."""

    def __init__(self, engine):
        self.engine = engine
        self.pid = None
        self.start_seconds = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        """Start the engine unless it runs. Raise Unavailable or HostError if it cannot."""
        if self.pid is not None:
            return
        require("starts_engine")
        require_platform(self.engine)
        began = time.monotonic()
        self.fork()
        try:
            self._ask(self.engine, START_TIMEOUT, "start")
        except BaseException:
            self.stop()
            raise
        self.start_seconds = time.monotonic() - began

    def fork(self):
        self._folder = tempfile.TemporaryDirectory(prefix="host-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name) / "engine.log"
        self._log.touch()
        self._server, self.pid, self._connection = _ForkServer.fork(self.engine, str(self._log))
        self._server.hosts += 1

    def run(self, function, *args, timeout=CALL_TIMEOUT, **kwargs):
        """Return ``function(llm, *args, **kwargs)``, called in the host."""
        self.start()
        return self._ask((function, args, kwargs), timeout, "call")

    def stop(self):
        """End the host and every process that its engine started."""
        if self.pid is None:
            return
        if self.engine.multiprocess:
            # A clean exit lets vLLM remove its queues, but not what its ranks reduce through.
            leftovers = self._shared_memory()
            with contextlib.suppress(OSError):
                self._connection.send_bytes(cloudpickle.dumps(None))
                self._connection.poll(10)
            for path in leftovers:
                Path(path).unlink(missing_ok=True)
        self._kill()

    def _shared_memory(self, prefix="/dev/shm/vllm_dist_"):
        paths = set()
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                paths.update(region.path for region in process.memory_maps())
        return [path for path in paths if path.startswith(prefix)]

    def log_tail(self, lines=60):
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-lines:])

    def _kill(self):
        # The fork server never reaps a host, so this id cannot have passed to another process.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.pid = None
        self._server.hosts -= 1
        self._connection.close()
        self._folder.cleanup()

    def _ask(self, message, timeout, what):
        payload = cloudpickle.dumps(message)
        try:
            self._connection.send_bytes(payload)
            if self._connection.poll(timeout):
                status, value, usable = cloudpickle.loads(self._connection.recv_bytes())
            else:
                # The host answers this signal by writing every thread's stack to its log.
                os.kill(self.pid, signal.SIGUSR1)
                time.sleep(0.5)
                status, value = "lost", (f"the {what} took more than {timeout} s", "")
        except (EOFError, OSError):
            status, value = "lost", (f"the host process died during the {what}", "")
        except BaseException:
            self._kill()
            raise
        tail = "" if status == "ok" else self.log_tail(150 if what == "start" else 60)
        if status == "lost":
            self._kill()
        elif not usable:
            self.stop()
        if status == "ok":
            return value
        if status == "unavailable":
            raise Unavailable(value)
        summary, trace = value
        raise HostError(summary, f"{summary}\n\n{trace}\n\n--- log of {self.engine} ---\n{tail}")
