"""The page, the notebook and the script on ranges run, on tiny models."""

import re

import nbformat
import pytest

from lensvllm import open_ranges
from tests.support.engines import Engine
from tests.support.fleet import LLAMA, MIXTRAL
from tests.support.notebooks import NOTEBOOKS, printed
from tests.support.pages import python_blocks
from tests.support.scripts import run_cells, run_example_on, run_notebook_on
from tests.support.truth import PROMPTS

NOTEBOOK = "04_ranges_and_lens.ipynb"


@pytest.mark.engine(Engine("qwen2_moe"))
def test_the_page_runs(llm, tmp_path):
    import torch

    page = run_cells(python_blocks("docs/guides/ranges.md"), llm, tmp_path)
    scales = torch.load(tmp_path / "act_scales.pt")
    assert scales["lm_head"].tolist() == page["ranges"].absmax("lm_head").values.tolist()


@pytest.mark.engine(MIXTRAL)
def test_the_notebook_finds_the_expert_with_the_largest_input(llm, tmp_path):
    found = run_notebook_on(NOTEBOOK, llm, tmp_path, prompts=PROMPTS)
    assert found["peaks"][found["top"]] == found["summary"].absmax[found["worst"]]
    assert found["ranks"].iloc[-1] == 0


def test_the_saved_notebook_is_small_and_shows_its_findings():
    assert (NOTEBOOKS / NOTEBOOK).stat().st_size < 300_000
    shown = printed(nbformat.read(NOTEBOOKS / NOTEBOOK, 4))
    assert "observed experts" in shown
    assert re.search(r"'.+' is among", shown)


@pytest.mark.engine(LLAMA)
def test_the_script_cuts_long_samples_and_replaces_its_last_results(llm, tmp_path):
    (tmp_path / "text").write_text("Hi\n\n" + "cat " * 900)
    run_example_on("ranges_and_lens.py", llm, tmp_path)
    shown = run_example_on("ranges_and_lens.py", llm, tmp_path, "--text", "text")
    rows = 511 + len(llm.get_tokenizer().encode("Hi"))
    assert open_ranges(tmp_path / "out" / "ranges.zarr").attrs["rows"] == rows
    assert "It leads from layer" in shown
    assert all((tmp_path / "out" / name).exists() for name in ("act_scales.pt", "lens.html"))
