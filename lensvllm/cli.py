"""The ``lensvllm`` command. Each subcommand imports what it needs, so that help is instant."""

from __future__ import annotations

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import lensvllm
from lensvllm.errors import LensError, UsageError
from lensvllm.plan.command_line import layers_flag
from lensvllm.plan.tokens import TOKENS
from lensvllm.plan.urls import is_url

_SMALL_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _doctor(arguments: argparse.Namespace) -> int:
    from lensvllm.engine.client.doctor import examine

    findings = examine()
    print("\n".join(map(str, findings)))
    return int(any(finding.status == "problem" for finding in findings))


def _check(arguments: argparse.Namespace) -> int:
    is_server = is_url(arguments.model)
    if arguments.engine if is_server else arguments.api_key or arguments.reference:
        raise UsageError("--engine is for a model, and --api-key and --reference for a URL.")
    if is_server:
        from lensvllm.experiments.check_server import check_server

        key = arguments.api_key or os.environ.get("VLLM_API_KEY") or None
        results = list(check_server(arguments.model, key, arguments.reference))
    else:
        from lensvllm.engine.client.offline_llm.feeder import build_engine
        from lensvllm.experiments.check_machine import check_machine

        llm = build_engine(arguments.model, {"max_model_len": 256} | dict(arguments.engine))
        results = list(check_machine(llm))
    print("\n".join(sentence for _, sentence in results))
    return int(not all(passed for passed, _ in results))


def _serve(words: list[str]) -> int:
    from lensvllm.engine.api_server.launch import run_vllm_serve
    from lensvllm.server.settings import take_own_flags

    run_vllm_serve(take_own_flags(words))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    page = arguments.output or f"{Path(arguments.store).name.removesuffix('.zarr')}.html"
    lensvllm.open_trace(arguments.store).report(page)
    print(f"Wrote {page}")
    return 0


def _info(arguments: argparse.Namespace) -> int:
    stores = arguments.stores
    trace = lensvllm.open_trace(stores if len(stores) > 1 else stores[0])
    print(_summary(trace))
    if arguments.verify:
        trace.verify()
        print("Every file passes its checksums.")
    return 0


def _collect(arguments: argparse.Namespace) -> int:
    from lensvllm.corpus.collect_command import collect_file

    def given(*names: str) -> dict[str, Any]:
        return {n: getattr(arguments, n) for n in names if getattr(arguments, n) is not None}

    params = given("max_tokens", "temperature", "seed") | dict(arguments.param)
    trace = collect_file(
        arguments.model,
        arguments.prompts,
        arguments.store,
        engine=given("dtype", "max_model_len") | dict(arguments.engine),
        params=params or None,
        reading=given("column", "encoding", "quoting", "skip_bad", "chat"),
        progress=not arguments.quiet,
        **given("sites", "layers", "moe_layers", "tokens", "pool", "mode"),
    )
    print(_summary(trace))
    return 0


def _cost(arguments: argparse.Namespace) -> int:
    options = {k: v for k, v in vars(arguments).items() if k not in ("run", "json")}
    cost = lensvllm.estimate_cost(**options)
    if not arguments.json:
        print(cost)
        return 0
    totals = {name: getattr(cost, name) for name in cost.components}
    tables = {name: getattr(cost, name).to_dict("index") for name in ("components", "per_device")}
    print(json.dumps(totals | tables | {"notes": cost.notes}, indent=2))
    return 0


def _summary(trace: lensvllm.Trace) -> str:
    """The trace's summary, with the store's state in place of its suggestions for a notebook."""
    summary = trace._summarize().without("try")
    requests, runs = trace.requests, trace.dataset.attrs.get("runs", [])
    prompts = f"{requests.prompt_index.nunique():,}, with {requests.prompt_tokens.sum():,} tokens"
    facts = {
        "prompts": f"{prompts} read and {requests.output_tokens.sum():,} generated",
        "runs": f"{len(runs):,}, the last started {runs[-1].get('started')}" if runs else "",
        "state": "complete" if trace.complete else "incomplete",
    }
    return replace(summary, facts={**summary.facts, **facts}).text()


def _setting(text: str) -> tuple[str, Any]:
    """
    >>> _setting("top_k=5"), _setting("enforce_eager=True"), _setting("dtype=float16")
    (('top_k', 5), ('enforce_eager', True), ('dtype', 'float16'))
    """
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    python = {"True": "true", "False": "false", "None": "null"}
    try:
        return name.replace("-", "_"), json.loads(python.get(value, value))
    except ValueError:
        return name.replace("-", "_"), value


_SETTINGS: dict[str, Any] = {
    "type": _setting,
    "action": "append",
    "default": [],
    "metavar": "NAME=VALUE",
}


def _add_collect(commands: Any) -> None:
    collect = commands.add_parser("collect", help="record a file of prompts; run again to resume")
    collect.set_defaults(run=_collect)
    collect.add_argument("model", help="a Hugging Face id or a folder")
    collect.add_argument(
        "prompts", help="a .txt, .jsonl, .json, .csv, .tsv or .parquet file; text may be in .gz"
    )
    collect.add_argument("store", help="the trace's path or URL")
    collect.add_argument(
        "--mode", choices=("a", "w", "w-"), help="a resumes (default), w starts again, w- refuses"
    )
    collect.add_argument("--quiet", action="store_true", help="show no progress")

    add = collect.add_argument_group("the file, whose other columns become labels").add_argument
    add(
        "--column",
        help="the column with the prompts (default: prompt, text, messages or conversations), or "
        "several to put together, such as instruction,input",
    )
    add("--encoding", help="needed only if the file is not Unicode, such as cp1252")
    add(
        "--quoting",
        choices=("csv", "none"),
        help="whether double quotes enclose a value (csv), or are part of it (none)",
    )
    add("--skip-bad", action="store_true", help="leave out and list rows that cannot be read")
    add("--chat", action="store_true", help="send each text as a user's message")

    add = collect.add_argument_group("what to record").add_argument
    add("--sites", type=lambda text: text.split(","), help="such as resid_post,router")
    add("--layers", type=layers_flag, help="such as 12, 0,6,-1 or 4:12:2 (default: all)")
    add(
        "--moe-layers",
        type=layers_flag,
        help="the same for routing (default: those among --layers)",
    )
    add("--tokens", help=f"one of {', '.join(TOKENS)} (default: all)")
    add("--pool", choices=("mean",), help="store one mean a request in the place of its rows")

    add = collect.add_argument_group("generating (default: only read the prompts)").add_argument
    add("--max-tokens", type=int)
    add("--temperature", type=float)
    add("--seed", type=int)
    add("--param", help="any other argument of vllm.SamplingParams", **_SETTINGS)

    add = collect.add_argument_group("the engine").add_argument
    add("--dtype")
    add("--max-model-len", type=int)
    add("--engine", help="any other argument of vllm.LLM", **_SETTINGS)


def _add_cost(commands: Any) -> None:
    cost = commands.add_parser("cost", help="count a model's parameters, FLOPs and bytes moved")
    cost.set_defaults(run=_cost)
    add = cost.add_argument
    add("model", help="a Hugging Face id, a folder or a config.json; no weights are read")
    add("--batch", type=int, default=1, help="requests served together (default: 1)")
    add("--input-len", type=int, default=1024, help="tokens in each prompt (default: 1024)")
    add("--output-len", type=int, default=128, help="tokens that each generates (default: 128)")
    add("--tensor-parallel", type=int, default=1, help="devices that share the model (default: 1)")
    add("--dtype", help="float32, bfloat16 or float16 (default: the config's)")
    add("--kv-cache-dtype", help="such as fp8 (default: the same as --dtype)")
    add("--quantization", help="such as fp8, awq or none (default: the config's)")
    add("--json", action="store_true", help="print the exact numbers as JSON")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lensvllm", description="Record and explore what a vLLM model computes."
    )
    parser.add_argument("--version", action="version", version=lensvllm.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor = commands.add_parser("doctor", help="check this installation, and say how to mend it")
    doctor.set_defaults(run=_doctor)

    check = commands.add_parser("check", help="prove recording and steering, here or on a server")
    check.add_argument(
        "model", nargs="?", default=_SMALL_MOE, help=f"or a server's URL (default: {_SMALL_MOE})"
    )
    check.add_argument("--engine", help="any argument of vllm.LLM", **_SETTINGS)
    check.add_argument("--api-key", help="the server's (default: $VLLM_API_KEY)")
    check.add_argument("--reference", help="a checkpoint for Transformers to hold a server against")
    check.set_defaults(run=_check)

    commands.add_parser("serve", help="run vllm serve, for notebooks to record and steer")
    _add_collect(commands)
    _add_cost(commands)

    info = commands.add_parser("info", help="summarize a trace, or several as one")
    info.add_argument("stores", nargs="+", metavar="store", help="the trace's path or URL")
    info.add_argument("--verify", action="store_true", help="also read and check every file")
    info.set_defaults(run=_info)

    report = commands.add_parser("report", help="write one self-contained page about a trace")
    report.add_argument("store", help="the trace's path or URL")
    report.add_argument("-o", "--output", help="the page (default: the store's name with .html)")
    report.set_defaults(run=_report)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Labels and paths can hold any character, and a terminal may not.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Most of its flags are vLLM's, and only vLLM can tell them from their values.
        if words[:1] == ["serve"]:
            return _serve(words[1:])
        arguments = _parser().parse_args(words)
        return int(arguments.run(arguments))
    except LensError as error:
        print(f"lensvllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
