"""The flags that lensvllm adds to ``vllm serve``. API servers get them from the environment."""

from __future__ import annotations

import argparse
import os
import shlex
from dataclasses import dataclass
from typing import Any, NoReturn

from lensvllm.errors import UsageError
from lensvllm.plan.arguments import integer, number
from lensvllm.plan.command_line import layers_flag
from lensvllm.plan.layers import Layers
from lensvllm.plan.sites import resolve_sites

VARIABLE = "LENSVLLM_FLAGS"

_FLAGS: dict[str, tuple[Any, str]] = {
    "--compile-taps": (None, "compile taps at start-up, so that the blocks they cover are fast"),
    "--tap-sites": (lambda text: text.split(","), "such as resid_post,router (the default)"),
    "--tap-layers": (layers_flag, "such as 12, 0,6,-1 or 4:12:2 (default: all)"),
    "--tap-tolerance": (float, "of the taps' proof, as for compile_taps"),
    "--no-eager-blocks": (None, "refuse a block that the compiled taps do not cover"),
    "--max-blocks": (int, "how many blocks may be open at once (default: 16)"),
    "--max-spool-mb": (float, "of rows that a block's notebook has not fetched (default: 4000)"),
    "--max-sae-mb": (float, "of SAE weights that a block may put on a device (default: 4000)"),
    "--lease-seconds": (float, "how long a block outlives its notebook's last word (default: 30)"),
}


@dataclass(frozen=True)
class Settings:
    compile_taps: bool = False
    tap_sites: list[str] | None = None
    tap_layers: Layers = None
    tap_tolerance: float | None = None
    no_eager_blocks: bool = False
    max_blocks: int = 16
    max_spool_mb: float = 4000
    max_sae_mb: float = 4000
    lease_seconds: float = 30

    def __post_init__(self) -> None:
        of_taps = self.tap_sites, self.tap_layers, self.tap_tolerance, self.no_eager_blocks or None
        if not self.compile_taps and any(value is not None for value in of_taps):
            raise UsageError("--no-eager-blocks and the --tap- flags need --compile-taps. Add it.")
        if self.tap_sites is not None:
            resolve_sites(self.tap_sites)
        number(self.tap_tolerance or 0, "--tap-tolerance", 0)
        integer(self.max_blocks, "--max-blocks", 1)
        number(self.max_spool_mb, "--max-spool-mb", 0.001)
        number(self.max_sae_mb, "--max-sae-mb", 0)
        number(self.lease_seconds, "--lease-seconds", 1, 86400)

    @property
    def spool_bytes(self) -> int:
        return int(self.max_spool_mb * 1e6)

    @classmethod
    def from_environment(cls) -> Settings:
        return cls(**vars(flag_parser().parse_args(shlex.split(os.environ.get(VARIABLE, "")))))


def take_own_flags(words: list[str]) -> list[str]:
    """Check lensvllm's flags, and move them to the environment. Returns vLLM's."""
    parser = flag_parser(converts=False)
    own, others = parser.parse_known_args(words)
    if any(word == "-h" or word.startswith("--help") for word in others):
        print(parser.format_help())
    flags = (
        f"--{name.replace('_', '-')}{'' if value is True else f'={value}'}"
        for name, value in vars(own).items()
    )
    os.environ[VARIABLE] = f"{os.environ.get(VARIABLE, '')} {shlex.join(flags)}".strip()
    Settings.from_environment()
    return others


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. lensvllm serve --help lists the flags, as for {VARIABLE}.")


def flag_parser(converts: bool = True) -> argparse.ArgumentParser:
    parser = _Parser(
        usage="lensvllm serve MODEL [these flags] [any flag of vllm serve]",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for flag, (kind, meaning) in _FLAGS.items():
        if kind is None:
            parser.add_argument(flag, action="store_true", help=meaning)
        else:
            parser.add_argument(flag, type=kind if converts else str, help=meaning)
    return parser
