"""The example script and the first notebook, run as a newcomer runs them."""

import re
import subprocess
import sys

import nbformat
import pytest

from lensvllm import open_trace
from lensvllm.reference import load_model
from tests.support.cache import ROOT
from tests.support.checkpoints import checkpoint
from tests.support.engines import Unavailable
from tests.support.fleet import GRANITE, MIXTRAL_HERE
from tests.support.hub import fetch
from tests.support.notebooks import NOTEBOOKS, outputs, run_notebook
from tests.support.scripts import run_cells
from tests.support.traces import random_trace
from tests.support.truth import assert_likeliest, assert_values


@pytest.mark.starts_engine
@pytest.mark.long
def test_the_script_replaces_its_last_result_and_prints_little(tmp_path):
    random_trace(tmp_path / "out" / "quickstart.zarr", ["from an earlier run"])
    model = str(checkpoint("mixtral"))
    command = [sys.executable, ROOT / "examples" / "quickstart.py", "--model", model]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr + (tmp_path / "out" / "quickstart.log").read_text()
    assert "Busiest: expert" in run.stdout
    assert len((run.stdout + run.stderr).splitlines()) < 30
    trace = open_trace(tmp_path / "out" / "quickstart.zarr")
    assert len(trace) == 8
    assert trace.dataset.attrs["model"] == model
    page = (tmp_path / "out" / "quickstart.html").read_text()
    assert '"type":"heatmap"' in page
    assert "plotly.js v" in page
    assert not re.search(r"<script[^>]* src=", page)


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_notebooks_cells_run_on_a_tiny_model(llm, engine, tmp_path):
    cells = nbformat.read(NOTEBOOKS / "01_quickstart.ipynb", 4).cells
    code = [cell.source.replace("layer=12", "layer=2") for cell in cells if "outputs" in cell]
    assert run_cells(code, llm, tmp_path)["row"].expert_ids.shape == (2,)
    assert_values(open_trace(tmp_path / "quickstart.zarr"), engine.path)


@pytest.mark.starts_engine
@pytest.mark.hub
@pytest.mark.long
def test_the_notebook_captures_granite_and_draws_its_heatmap(tmp_path):
    try:
        fetch(GRANITE.model)
    except Unavailable as error:
        pytest.skip(str(error))
    notebook = run_notebook("01_quickstart.ipynb", tmp_path, timeout=600)
    figures = [
        o.data.get("application/vnd.plotly.v1+json") for o in outputs(notebook) if "data" in o
    ]
    assert "heatmap" in [figure["data"][0]["type"] for figure in figures if figure]
    trace = open_trace(tmp_path / "quickstart.zarr")
    assert (trace.experts.counts().sum("expert") == 8 * trace.dataset.sizes["token"]).all()
    ids, start = trace.token_ids(0), trace.requests.prompt_tokens[0]
    assert trace.vocabulary.decode(ids[start:]).startswith(trace.requests.output[0])
    assert trace.requests.output[0].strip()
    assert_likeliest(load_model(GRANITE.model), ids, start)
