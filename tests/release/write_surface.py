"""Writes ``<version>/surface.json`` for the lensvllm that is imported. Run it once a release.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/write_surface.py
"""

import json
from pathlib import Path

from surface import describe

import lensvllm

if __name__ == "__main__":
    file = Path(__file__).parent / lensvllm.__version__ / "surface.json"
    file.parent.mkdir(exist_ok=True)
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items()]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {len(lines)} names of {Path(lensvllm.__file__).parent} to {file}")
