"""Run ``lensvllm.check`` on a tiny model of each architecture in vLLM's registry.

Each result is kept as it comes. Once every architecture has one, docs/models.md is written.
"""

import argparse
import json
import re
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field

from tests.matrix.page import Notes, measured_on, write_between_marks
from tests.matrix.tiny_configs import tiny_settings
from tests.support.cache import CACHE, ROOT
from tests.support.checkpoints import checkpoint_of
from tests.support.engines import Engine, Host, HostError
from tests.support.releases import installed

PAGE, RESULTS = ROOT / "docs" / "models.md", CACHE / "sweep"
SITES = ["attn_out", "resid_mid", "mlp_out", "q", "k", "v", "z", "mlp_hidden", "shared_expert_out"]
MATCHES, REFUSED, THEIRS, OURS = "matches", "refused", "vLLM differs", "**wrong**"
NOT_BUILT, NOT_RUN, NO_REFERENCE = "not built", "vLLM fails", "no reference"
_HAS_NONE = re.compile(r"dense model|no shared expert|is a mixture|not with attention|it has no")


@dataclass(frozen=True)
class Result:
    verdict: str
    note: str = ""
    error: float | None = None
    left_out: dict = field(default_factory=dict)
    """The sites that exist and were not compared, each with the reason."""


def architectures():
    """From each generative architecture that both libraries have to its model type."""
    from transformers.models.auto import modeling_auto as auto
    from vllm.model_executor.models import registry

    names = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    names |= registry._TRANSFORMERS_SUPPORTED_MODELS
    # As in checkpoints.py, a type that has both classes is built with its vision tower.
    classes = (
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    return dict(sorted((name, kind) for kind, name in classes.items() if name in names))


def measure(llm):
    import lensvllm
    from tests.support.truth import generate

    try:
        generate(llm, ["Hi there"], 2)
    except Exception as error:
        return Result(NOT_RUN, f"{type(error).__name__}: {error}")
    try:
        why_not = lensvllm.describe(llm).sites.why_not
        if why_not["resid_post"]:
            return Result(REFUSED, why_not["resid_post"])
        result = lensvllm.check(llm, max_tokens=4, sites=[*SITES, "logprobs"])
    except lensvllm.errors.UnsupportedError as error:
        return Result(NO_REFERENCE if "Reference sites" in str(error) else REFUSED, str(error))
    first, *others = result.summary.splitlines()
    if not result:
        return Result(OURS if "do not trust" in first else THEIRS, first.split(" Compared:")[0])
    reasons = (re.fullmatch(r"Not compared: (\w+), since (.*)\.", line).groups() for line in others)
    left_out = {site: why for site, why in reasons if not _HAS_NONE.search(why_not[site])}
    return Result(MATCHES, error=result.error, left_out=left_out)


def run(model_type):
    try:
        folder = checkpoint_of(model_type, (model_type, tiny_settings(model_type)))
    except Exception as error:
        return Result(NOT_BUILT, f"{type(error).__name__}: {error}")
    config = json.loads((folder / "config.json").read_text())
    options = {"language_model_only": True} if "vision_config" in config else {}
    # The CPU's rotary kernel is wrong on the views that latent attention gives it.
    options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    host = Host(Engine(str(folder), options=options | {"kv_cache_memory_bytes": 1 << 27}))
    try:
        try:
            host.start()
        except HostError as error:
            return Result(NOT_RUN, error.summary)
        return Result(**host.run(_measure_as_a_dict))
    except HostError as error:
        print(error, file=sys.stderr)
        return Result(OURS, error.summary)
    finally:
        host.stop()


def _measure_as_a_dict(llm):
    return asdict(measure(llm))


def run_and_keep(name, model_type):
    began, result = time.monotonic(), run(model_type)
    (RESULTS / f"{name}.json").write_text(json.dumps(asdict(result)))
    told = f"{result.verdict} {result.note[:300]} {' '.join(result.left_out)}"
    print(f"{time.monotonic() - began:4.0f} s  {model_type:24} {told}", flush=True)


def kept(names):
    files = {name: RESULTS / f"{name}.json" for name in names}
    return {name: Result(**json.loads(f.read_text())) for name, f in files.items() if f.exists()}


def render(results):
    notes, counts = Notes(), Counter(result.verdict for result in results.values())
    tally = ", ".join(f"{verdict} {count}" for verdict, count in counts.most_common())
    lines = [f"{measured_on()} Of {len(results)} architectures: {tally}.", ""]
    lines += ["| Architecture | Result | Error | Not compared |", "|---|---|---|---|"]
    for name, result in results.items():
        by_reason = {}
        for site, why in result.left_out.items():
            by_reason.setdefault(why, []).append(f"`{site}`")
        left_out = "; ".join(notes.on(", ".join(sites), why) for why, sites in by_reason.items())
        error = "" if result.error is None else notes.on(f"{result.error:.0e}", "")
        lines.append(f"| {name} | {notes.on(result.verdict, result.note)} | {error} | {left_out} |")
    return "\n".join([*lines, *notes.lines()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for Transformers' model types")
    parser.add_argument("--part", default="1/1", help="such as 2/4: the second of four parts")
    parser.add_argument("--resume", action="store_true", help="skip those that have a result")
    parser.add_argument("--jobs", type=int, default=2 if installed()[1] else 1)
    arguments = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    part, parts = map(int, arguments.part.split("/"))
    every = architectures()
    done = kept(every) if arguments.resume else {}
    chosen = [name for name in every if re.search(arguments.only, every[name])][part - 1 :: parts]
    due = {name: every[name] for name in chosen if name not in done}
    with ProcessPoolExecutor(arguments.jobs) as pool:
        list(pool.map(run_and_keep, due, due.values()))
    if len(results := kept(every)) == len(every):
        write_between_marks(PAGE, render(results))
    print(Counter(result.verdict for result in kept(chosen).values()))
    return int(any(result.verdict == OURS for result in kept(chosen).values()))


if __name__ == "__main__":
    sys.exit(main())
