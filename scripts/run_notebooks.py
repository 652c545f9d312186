"""Run the notebooks on their real models, and save each with its outputs as they came.

python -m scripts.run_notebooks [05 13 ...]
"""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

from tests.support.notebooks import NOTEBOOKS, outputs, run_notebook

SERVED = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# vLLM and torch log while they are imported, before they read their own settings.
STARTUP = """
import logging, warnings
logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", module="vllm|torch|tqdm|sae_lens")
"""
LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
}


def clutter(notebook):
    """The logs and this machine's paths among a notebook's outputs."""
    found = [output.text for output in outputs(notebook) if output.get("name") == "stderr"]
    return found + re.findall(
        r"/(?:tmp|var|home|work|root)/[\w./-]*", json.dumps(outputs(notebook))
    )


@contextlib.contextmanager
def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    given = {"VLLM_URL": f"http://127.0.0.1:{port}", "VLLM_API_KEY": os.urandom(8).hex()}
    # That notebook draws with plotly alone, whose figures carry no still picture of their own.
    given["PLOTLY_RENDERER"] = "plotly_mimetype+svg"
    command = [Path(sys.executable).with_name("lensvllm"), "serve", SERVED, "--compile-taps"]
    command += f"--host 127.0.0.1 --port {port} --dtype float32 --max-model-len 256".split()
    command += ["--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.3"]
    with subprocess.Popen(command, env=os.environ | QUIET | LOCAL | given) as process:
        try:
            while process.poll() is None and not is_listening(port):
                time.sleep(1)
            yield given
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run(path):
    needs = server() if "server" in path.name else contextlib.nullcontext({})
    with tempfile.TemporaryDirectory() as folder, needs as given:
        startup = Path(folder, ".ipython", "profile_default", "startup")
        startup.mkdir(parents=True)
        (startup / "quiet.py").write_text(STARTUP)
        variables = QUIET | LOCAL | given | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        notebook = run_notebook(path.name, folder, timeout=1800, environment=variables)
    nbformat.write(notebook, path)
    return clutter(notebook)


if __name__ == "__main__":
    is_clean = True
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        if path.name.startswith(tuple(sys.argv[1:]) or ""):
            found = run(path)
            print(path.name, *found, sep="\n  ", flush=True)
            is_clean &= not found
    sys.exit(None if is_clean else "Keep these out where they arise, and run again.")
