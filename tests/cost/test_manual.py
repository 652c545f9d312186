"""The manual's page and the example run, and the page lists what the code has."""

import inspect
import re

import pytest

from lensvllm import CostEstimate, RunCost
from lensvllm.cost.families import FAMILIES
from lensvllm.store.schema import STEP_COLUMNS
from tests.support.cache import ROOT
from tests.support.fleet import MIXTRAL
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells, run_example_on
from tests.support.truth import generate


def quoted():
    """The names on the reference page, which shows these two classes' docstrings."""
    text = (ROOT / "docs/reference/cost.md").read_text()
    text += inspect.getsource(CostEstimate) + inspect.getsource(RunCost)
    return set(re.findall(r"`(\w+)`", text))


def test_the_page_names_every_model_type_and_step_column():
    assert {*FAMILIES, *STEP_COLUMNS} <= quoted()


@pytest.mark.engine(MIXTRAL)
def test_the_pages_blocks_run(llm, tmp_path):
    # Test engines skip vLLM's warm-up, and a first compiled step of one row would fix that size.
    generate(llm)
    made = run_cells(python_blocks("docs/guides/cost.md"), llm, tmp_path)
    assert round(made["estimate"].active_parameters / 1e6) == 429
    assert made["cost"].flops_utilization > 0
    assert {*made["cost"].steps, *made["estimate"].components.index} <= quoted()
    assert ("decode", False) in made["served"].cost().phases.index


@pytest.mark.engine(MIXTRAL)
def test_the_example_compares_batch_sizes(llm, engine, tmp_path):
    arguments = ["--model", engine.path, "--batches", "1", "2", "--output-len", "8"]
    printed = run_example_on("cost.py", llm, tmp_path, *arguments)
    alone, pair = printed.partition("\nrequests")[2].splitlines()[1:3]
    assert [float(n) for n in alone.split()[-2:]] == [2, 2]
    assert float(pair.split()[-1]) == 3.5
    assert (tmp_path / "out" / "cost.html").exists()
