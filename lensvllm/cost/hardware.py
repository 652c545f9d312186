"""Naming a device, so that its peaks are measured only on the hardware that a trace ran on."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from pathlib import Path


def hardware_name(device: str) -> str:
    """The make of one of this machine's devices, such as ``"cuda:0"``; empty if it is unknown."""
    if device.startswith("cuda"):
        import torch

        return str(torch.cuda.get_device_name(device)) if torch.cuda.is_available() else ""
    if device != "cpu":
        return ""
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        name = found[1].strip() if found else name
    return f"{name} ({os.cpu_count()} CPUs)"
