"""Run the commands of docs/install.md in scratch environments, and use what they install.

For a built wheel and for a git URL (so for the last commit), it installs an engine and captures,
then installs the base package alone and reads that trace.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.setup_venv import ROOT, choose_engine
from tests.support.checkpoints import checkpoint

CAPTURE = """
import sys
from vllm import LLM, SamplingParams
import lensvllm

if __name__ == "__main__":
    assert lensvllm.__file__.startswith(sys.prefix), lensvllm.__file__
    llm = LLM(sys.argv[1], max_model_len=256, enforce_eager=True, dtype="float32",
              kv_cache_memory_bytes=1 << 27, gpu_memory_utilization=0.3)
    with lensvllm.capture(llm, "run.zarr"):
        llm.generate({"prompt_token_ids": [5, 6, 7, 8]},
                     SamplingParams(max_tokens=3, ignore_eos=True))
"""
READ = """
import importlib.util
import numpy as np
import lensvllm

assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("vllm")
trace = lensvllm.open_trace("run.zarr")
stream = trace.dataset["resid_post"].values
assert stream.shape == (6, 4, 128) and np.isfinite(stream).all(), stream.shape
assert trace.plot.expert_utilization().data
"""


def documented(heading):
    """The first block of commands under a heading of the install page."""
    page = (ROOT / "docs" / "install.md").read_text()
    return re.search(rf"^## {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL | re.MULTILINE)[1]


def run(commands, folder, **variables):
    env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    # Nothing may come from the checkout's own environment.
    env["PATH"] = os.pathsep.join(p for p in os.get_exec_path() if not p.startswith(str(ROOT)))
    env |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **variables}
    done = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", commands],
        cwd=folder,
        env=env,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if done.returncode:
        sys.exit(f"{done.stdout[-6000:]}\nThese commands failed:\n{commands}")


def check(source, heading, script, folder, model):
    (folder / "use.py").write_text(script)
    with tempfile.TemporaryDirectory(dir=folder) as venv:
        enter = f'"$PYTHON" -m venv "{venv}"\nsource "{venv}/bin/activate"\n'
        commands = f'{enter}{documented(heading)}python use.py "$MODEL"'
        run(commands, folder, PYTHON=sys.executable, SOURCE=source, MODEL=model)
    print(f"ok: {heading} from {source}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=["wheel", "git"], help="check only this one")
    only = parser.parse_args().source
    model = str(checkpoint("mixtral"))
    for kind in [only] if only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory(prefix="lensvllm-install-") as scratch:
            folder, source = Path(scratch), f"git+{ROOT.as_uri()}"
            if kind == "wheel":
                run(f'"{sys.executable}" -m pip wheel --no-deps -w "{folder}" .', ROOT)
                source = next(folder.glob("*.whl")).as_uri()
            check(source, choose_engine().upper(), CAPTURE, folder, model)
            check(source, "Laptop", READ, folder, model)


if __name__ == "__main__":
    main()
