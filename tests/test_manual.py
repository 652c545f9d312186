"""The code in the README and the manual runs, and its links lead somewhere."""

import ast
import re

import nbformat
import numpy as np
import pytest

import lensvllm
from scripts.run_notebooks import clutter
from tests.server.fleet import MOE, OTHER, VECTOR
from tests.support.cache import ROOT
from tests.support.fleet import ASYNC, LLAMA, MIXTRAL_HERE
from tests.support.notebooks import NOTEBOOKS
from tests.support.pages import python_blocks
from tests.support.saes import sae_lens_sae
from tests.support.scripts import run_cells
from tests.support.servers import KEY, NAME
from tests.support.truth import PROMPTS, greedy

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The tiny model has four layers, and the tests of remote stores start the real servers.
LOOPBACK = {"processes": False, "dashboard_address": None, "protocol": "tcp", "host": "127.0.0.1"}
STAND_INS = {
    "12": "2",
    "s3://": "memory://",
    '"tcp://scheduler:8786"': "**LOOPBACK",
    "num_workers=4": "num_workers=0",
}


def cells_of(page):
    pattern = "|".join(rf"(?<![\w.]){re.escape(old)}" for old in STAND_INS)
    return [re.sub(pattern, lambda found: STAND_INS[found[0]], c) for c in python_blocks(page)]


def run_page(page, llm, folder, **variables):
    return run_cells(cells_of(page), llm, folder, {"lensvllm": lensvllm, "llm": llm, **variables})


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_readme_captures_and_the_format_page_reads_that_store(llm, tmp_path):
    run_page("README.md", llm, tmp_path)
    trace = lensvllm.open_trace(tmp_path / "run.zarr").label(domain=["prose", "code"])
    read = run_page("docs/reference/format.md", llm, tmp_path)
    assert read["labels"] == {"domain": ["prose", "code"]}
    assert read["token_ids"][1].tolist() == trace.token_ids(1).tolist()


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_recording_page_runs(llm, tmp_path):
    given = {
        "prompts": PROMPTS,
        "params": greedy(2),
        "messages": [{"role": "user", "content": "A"}],
    }
    made = run_page("docs/guides/recording.md", llm, tmp_path, **given)
    assert (len(made["trace"]), made["vectors"].shape) == (4, (3, 1, 128))
    assert made["scores"].dataset.direction.values.tolist() == ["first"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_probes_page_runs(llm, tmp_path):
    made = run_page("docs/guides/probes.md", llm, tmp_path)
    assert made["scored"].dataset.direction.values.tolist() == ["sad"]
    assert made["steered"].kl.shape == (1, 2, 5)
    assert made["direction"].dims == ("layer", "hidden")


@pytest.mark.engine(LLAMA)
def test_the_compiled_taps_page_runs(llm, tmp_path):
    given = {"prompts": PROMPTS, "params": greedy(2), "vector": [1.0] * 128}
    assert len(run_page("docs/guides/compiled-taps.md", llm, tmp_path, **given)["trace"]) == len(
        PROMPTS
    )


@pytest.mark.engine(ASYNC)
async def test_the_async_page_runs(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(type(llm), "from_engine_args", lambda _: llm)
    monkeypatch.setattr("vllm.AsyncEngineArgs", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    (cell,) = cells_of("docs/guides/async.md")
    await eval(compile(cell, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), made := {})
    assert made["trace"].requests.api_id.tolist() == ["france", "spain"]


@pytest.mark.server(MOE)
def test_the_servers_page_runs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = {"key": KEY, "model": NAME, "happy": VECTOR, "formal": OTHER}
    for cell in cells_of("docs/guides/servers.md"):
        exec(cell.replace("http://host:8000", server.url), made)
    assert made["trace"].requests.interventions.tolist() == ["0", ""]
    assert made["scores"] == made["trace"][0].resid_post_projection.values.tolist()


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_corpora_page_runs(llm, tmp_path):
    seen = []
    given = {
        "texts": PROMPTS,
        "domains": ["a", "b", "a"],
        "rank": 0,
        "jobs": 1,
        "LOOPBACK": LOOPBACK,
    }
    made = run_page("docs/guides/corpora.md", llm, tmp_path, train=seen.append, **given)
    assert sum(map(len, seen)) == 3 * made["rows"].dataset.sizes["token"]
    assert made["counts"].domain.values.tolist() == ["a", "b"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_prompts_page_runs(llm, tmp_path):
    requests = run_page("docs/reference/prompt-files.md", llm, tmp_path)["trace"].requests
    assert requests[["prompt", "id"]].values.tolist() == [["Greet.", 7], ["Translate.\n\nHund", 8]]


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_tutorial_runs(llm, tmp_path):
    made = run_page("docs/tutorial.md", llm, tmp_path)
    assert made["shares"].domain.values.tolist() == ["math", "prose"]
    assert len(lensvllm.open_trace(tmp_path / "tutorial.zarr")) == 8


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_page_for_users_of_other_tools_runs(llm, tmp_path):
    made = run_page("docs/coming-from.md", llm, tmp_path)
    assert made["pattern"].shape[1:] == (len(made["stream"]),) * 2


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.filterwarnings("ignore:The SAE .* does not fit")
def test_the_features_page_runs(llm, tmp_path):
    sae = sae_lens_sae("topk", "blocks.2.hook_resid_post")
    given = {"prompts": PROMPTS, "params": greedy(2), "topics": ["a", "b", "a"], "sae": sae}
    made = run_page("docs/guides/features.md", llm, tmp_path, **given)
    afterwards = made["encoded"].features["res"].dense()
    np.testing.assert_allclose(afterwards, made["features"].dense(), atol=1e-3)


def test_each_message_under_troubleshooting_is_one_that_the_source_has():
    texts = [
        node.value
        for file in (ROOT / "lensvllm").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    cells = re.findall(r"(?m)^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = re.findall("`(.*?)`", " ".join(cells))
    assert len(quoted) > 20
    assert [words for words in quoted if not any(words in text for text in texts)] == []


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_from_one_whole_run_with_no_log_or_path(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert clutter(notebook) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert len(re.findall("(?m)^```", page.read_text())) % 2 == 0
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
