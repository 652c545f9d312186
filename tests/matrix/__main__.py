"""Run ``lensvllm.check`` on every engine of the matrix, and write docs/support.md's tables."""

import argparse
import re
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from lensvllm.plan.sites import ROUTER, SITES
from tests.matrix.cases import REFERENCES, TABLES
from tests.matrix.page import Notes, measured_on, write_between_marks
from tests.support.cache import ROOT
from tests.support.checkpoints import checkpoint
from tests.support.engines import Host, HostError, Unavailable
from tests.support.releases import installed

PAGE = ROOT / "docs" / "support.md"


@dataclass(frozen=True)
class Cell:
    text: str
    note: str = ""
    is_our_fault: bool = False


def check_with_taps(llm, reference):
    import lensvllm

    available = lensvllm.describe(llm).sites.available
    sites = [name for name, site in SITES.items() if site.can_be_compiled and available[name]]
    # The limits of half precision are for the stream and routing. The taps' proof has the rest.
    compared = sites if llm.model_config.dtype.itemsize == 4 else None
    with lensvllm.compile_taps(llm, sites, progress=False), warnings.catch_warnings():
        warnings.filterwarnings("error", "This block runs eagerly")
        return lensvllm.check(llm, max_tokens=4, reference=reference, sites=compared)


def measure(llm, reference, taps):
    import lensvllm
    from tests.support.truth import generate

    try:
        generate(llm, ["Hi"], 2)
    except Exception as error:
        return "vLLM fails", f"{type(error).__name__}: {error}", False
    try:
        check = check_with_taps if taps else partial(lensvllm.check, max_tokens=4)
        result = check(llm, reference=reference)
    except lensvllm.errors.UnsupportedError as error:
        return "refused", str(error), False
    if not result:
        is_ours = "do not trust" in result.summary
        return f"**{result.error:.0e}**", result.summary.split(" Compared:")[0], is_ours
    sites = lensvllm.describe(llm).sites.loc[["embed", "resid_post", *ROUTER]]
    absent = sites.why_not[~sites.available & ~sites.why_not.str.contains("dense model")]
    notes = (f"No {', '.join(some.index)}: {why}." for why, some in absent.groupby(absent))
    return f"{result.error:.0e}", " ".join(notes), False


def run(case):
    host = Host(engine := case.engine)
    reference = str(checkpoint(REFERENCES[engine.model])) if engine.model in REFERENCES else None
    try:
        try:
            host.start()
        except Unavailable as error:
            return Cell("not run", str(error))
        except HostError as error:
            return Cell("vLLM fails", error.summary)
        return Cell(*host.run(measure, reference, case.taps))
    except HostError as error:
        print(error, file=sys.stderr)
        return Cell("**error**", error.summary, is_our_fault=True)
    finally:
        host.stop()


def run_and_tell(case):
    began, cell = time.monotonic(), run(case)
    seconds = time.monotonic() - began
    print(f"{seconds:4.0f} s  {case!s:48} {cell.text} {cell.note[:200]}", flush=True)
    return cell


def render(cells):
    lines, notes = [measured_on()], Notes()
    for table in TABLES:
        lines += ["", f"### {table.title}", "", f"| Model | {' | '.join(table.columns)} |"]
        lines.append("|---" * (len(table.columns) + 1) + "|")
        for row in table.rows:
            found = (cells[table.case(row, column)] for column in table.columns)
            shown = (notes.on(cell.text, cell.note) for cell in found)
            lines.append(f"| {row} | {' | '.join(shown)} |")
    return "\n".join([*lines, *notes.lines()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="a pattern for engines' names; prints, but writes no page")
    parser.add_argument("--jobs", type=int, default=2 if installed()[1] else 1)
    arguments = parser.parse_args()
    only, every = arguments.only, dict.fromkeys(case for table in TABLES for case in table.cases)
    cases = [case for case in every if only is None or re.search(only, str(case))]
    cases.sort(key=lambda case: case.engine.imports)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        cells = dict(zip(cases, pool.map(run_and_tell, cases), strict=True))
    if only is None:
        write_between_marks(PAGE, render(cells))
    faults = sum(cell.is_our_fault for cell in cells.values())
    print(f"{len(cells) - faults} passed, {faults} failed")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
