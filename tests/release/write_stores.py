"""Writes the stores of the lensvllm that is imported to ``<version>/``. Run it once a release.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/write_stores.py
"""

import json
import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import stores

import lensvllm
from tests.support.engines import Engine

# With few requests at a time, a short corpus can be interrupted midway.
ENGINE = Engine("mixtral", options={"max_num_seqs": 4})
_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def write(release: Path, folder: Path) -> None:
    os.environ.update(_LOCAL | ENGINE.environment())
    from vllm import LLM

    Path(stores.MODEL).symlink_to(ENGINE.path)
    folder.mkdir()
    release.mkdir(exist_ok=True)
    stores.write_all(LLM(**ENGINE.arguments() | {"model": stores.MODEL}), folder)
    digests = {}
    for store in sorted(folder.iterdir()):
        shutil.make_archive(str(release / store.name), "xztar", store)
        if store.name == "ranges":
            digests[store.name] = stores.ranges_digests(lensvllm.open_ranges(store))
        else:
            digests[store.name] = stores.trace_digests(lensvllm.open_trace(store))
    (release / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")


if __name__ == "__main__":
    release = Path(__file__).resolve().parent / lensvllm.__version__
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write(release, Path("stores"))
    print(f"Wrote the stores of {Path(lensvllm.__file__).parent} to {release}")
