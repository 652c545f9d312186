"""The manual's page on comparing and its notebook run, and the notebook shows what it says."""

import re

import nbformat
import pytest

from tests.support.fleet import MIXTRAL
from tests.support.notebooks import NOTEBOOKS, outputs
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells, run_notebook_on
from tests.support.truth import greedy

NOTEBOOK = "07_divergence.ipynb"


@pytest.mark.engine(MIXTRAL)
def test_the_manuals_blocks_run(llm, engine, tmp_path):
    blocks = python_blocks("docs/guides/comparing.md")
    made = run_cells(blocks, llm, tmp_path, MODEL=engine.path, greedy=greedy(3))
    assert made["comparison"].identical
    assert 0 < made["mismatch"].errors.next_logprob.max() < 1e-4
    assert list(made["result"].comparisons) == [1, 2, 10]


@pytest.mark.engine(MIXTRAL)
def test_the_notebook_runs_where_nothing_diverges(llm, tmp_path):
    made = run_notebook_on(NOTEBOOK, llm, tmp_path, greedy=greedy(3))
    assert made["comparison"].identical
    assert made["replayed"].error.sizes["token"] == made["full"].dataset.sizes["token"]


def test_the_saved_notebook_is_small_and_shows_its_changed_word():
    saved = outputs(nbformat.read(NOTEBOOKS / NOTEBOOK, 4))
    assert (NOTEBOOKS / NOTEBOOK).stat().st_size < 300_000
    texts = "".join(output.get("data", {}).get("text/plain", "") for output in saved)
    in_a, in_b = re.search(r'a has "(.+?)" and b has "(.+?)"', texts).groups()
    assert in_a != in_b
    assert any("image/svg+xml" in output.get("data", {}) for output in saved)
