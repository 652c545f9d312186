"""The ``lensvllm`` command. Each subcommand imports what it needs, so that help is instant."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import lensvllm
from lensvllm.errors import LensError


def _doctor(arguments: argparse.Namespace) -> int:
    from lensvllm.engine.doctor import examine

    findings = examine()
    print("\n".join(map(str, findings)))
    return int(any(finding.status == "problem" for finding in findings))


def _report(arguments: argparse.Namespace) -> int:
    page = arguments.output or f"{Path(arguments.store).name.removesuffix('.zarr')}.html"
    lensvllm.open_trace(arguments.store).report(page)
    print(f"Wrote {page}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lensvllm", description="Record and explore what a vLLM model computes."
    )
    parser.add_argument("--version", action="version", version=lensvllm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check this installation, and say how to mend it")
    doctor.set_defaults(run=_doctor)

    report = commands.add_parser("report", help="write one self-contained page about a trace")
    report.add_argument("store", help="the trace's path or URL")
    report.add_argument("-o", "--output", help="the page (default: the store's name with .html)")
    report.set_defaults(run=_report)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except LensError as error:
        print(f"lensvllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
