"""The notebooks run, and their findings are the ones that their text states."""

import re

import nbformat
import pytest

from lensvllm import ClampFeature, Patch, check, intervene, score
from tests.server.fleet import WIDE
from tests.support.engines import Engine, Unavailable
from tests.support.fleet import GRANITE, SMOLLM
from tests.support.hub import fetch
from tests.support.notebooks import NOTEBOOKS, outputs, printed, run_notebook
from tests.support.scripts import run_notebook_on
from tests.support.servers import KEY

WITHOUT_ENGINE = """
import sys
sys.modules.update(dict.fromkeys(["vllm", "torch", "transformers", "tokenizers"]))
"""


def test_offline_analysis_needs_no_engine_and_finds_five_experts_that_take_every_token(tmp_path):
    notebook = run_notebook("03_offline_analysis.ipynb", tmp_path, before=WITHOUT_ENGINE)
    assert "Layer 1: experts [8, 13, 19] take 100%" in printed(notebook)
    assert "Layer 2: experts [24, 26] take 100%" in printed(notebook)
    assert [output for output in outputs(notebook) if output.get("name") == "stderr"] == []


@pytest.mark.server(WIDE)
def test_the_server_notebook_needs_no_engine_of_its_own(server, tmp_path):
    after = """
means = scores.groupby("factor").score.mean()
assert means["-2"] < means["0"] < means["2"], means
assert trace.requests.mood.tolist() == ["glad", "sad"] * 6
"""
    given = {"VLLM_URL": server.url, "VLLM_API_KEY": KEY}
    options = {"before": WITHOUT_ENGINE, "after": after, "environment": given}
    notebook = run_notebook("08_server.ipynb", tmp_path, **options)
    assert [output for output in outputs(notebook) if output.get("name") == "stderr"] == []


@pytest.mark.starts_engine
@pytest.mark.hub
@pytest.mark.long
def test_each_domain_has_an_expert_that_holds_on_held_out_prompts(tmp_path):
    try:
        fetch("ibm-granite/granite-3.1-1b-a400m-instruct")
    except Unavailable as error:
        pytest.skip(str(error))
    quick = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    notebook = run_notebook(
        "02_domain_experts.ipynb",
        tmp_path,
        after="assert not set(search.requests.prompt) & set(test.requests.prompt)",
        environment=quick | {"HF_HUB_OFFLINE": "1"},
    )
    pattern = r"(\w+): layer \d+, expert \d+ holds\. It takes (\d+)% .* at most (\d+)%"
    findings = re.findall(pattern, printed(notebook))
    assert [domain for domain, _, _ in findings] == ["code", "math", "prose"]
    for _, own, others in findings:
        assert int(own) > 50
        assert int(others) < 15


@pytest.mark.parametrize("name", ["02_domain_experts.ipynb", "03_offline_analysis.ipynb"])
def test_a_committed_notebook_is_small_and_shows_its_pictures(name):
    assert (NOTEBOOKS / name).stat().st_size < 200_000
    kinds = {
        kind for o in outputs(nbformat.read(NOTEBOOKS / name, 4)) for kind in o.get("data", ())
    }
    assert {"image/svg+xml", "text/html"} <= kinds


_SMOLVLM = {"limit_mm_per_prompt": {"image": 1}, "skip_mm_profiling": True}
_SMOLVLM |= {"mm_processor_kwargs": {"do_image_splitting": False}}


@pytest.mark.long
@pytest.mark.engine(Engine("HuggingFaceTB/SmolVLM-256M-Instruct", options=_SMOLVLM), timeout=900)
def test_a_patch_of_the_flowers_rows_changes_the_answer_about_the_temple(llm, tmp_path):
    found = run_notebook_on("09_images.ipynb", llm, tmp_path)
    with intervene(llm, Patch(found["trace"], 0, positions="image", source_requests=1)):
        assert "Flower" in found["ask"](found["temple"])
    assert "Flower" not in found["trace"].requests.output[0]
    assert check(
        llm, [{"prompt": "<image>", "multi_modal_data": {"image": found["temple"]}}], max_tokens=1
    )


@pytest.mark.long
@pytest.mark.engine(Engine("openai-community/gpt2"), timeout=900)
def test_the_indirect_object_figures_are_the_published_ones(llm, tmp_path):
    found = run_notebook_on("10_indirect_object.ipynb", llm, tmp_path)
    assert found["table"].published.tolist() == [3.552, 2.985, 1.384, -1.899, 0.319]
    assert found["table"].lensvllm.values == pytest.approx(
        found["table"].published.values, abs=2e-3
    )
    induction = found["trace"].head_scores().induction.to_series().nlargest(5)
    assert sorted(induction.index) == [(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)]


@pytest.mark.engine(GRANITE, timeout=900)
def test_one_of_granites_experts_writes_a_third_of_a_capital(llm, tmp_path):
    found = run_notebook_on("11_experts_of_a_fact.ipynb", llm, tmp_path)
    assert found["written"].idxmax() == (22, 19)
    assert 0.3 < found["written"].max() / float(found["parts"].total.mean()) < 0.4


@pytest.mark.long
@pytest.mark.engine(SMOLLM, timeout=1500)
def test_a_trained_feature_marks_outer_space_and_steers(llm, tmp_path):
    found = run_notebook_on("13_sparse_features.ipynb", llm, tmp_path)
    best = found["best"]
    assert (best.density > 1.5 * best.others).all()
    # A topic's stories are samples of one prompt, so there are no prompts to resample.
    assert best.contrast_low.isna().all()
    lawyer, voyage = found["densities"].values
    assert voyage > lawyer
    assert found["stories"][0] != found["stories"][1]
    # The SAE learns from sampled stories, so which words a clamp brings varies from run to run.
    told = found["trace"].requests.groupby("topic").head(4)
    prompts, stories = ["Write a short story.\n"] * len(told), told.output.str[:160].tolist()
    clamp = ClampFeature(
        found["sae"], found["space"], found["strongest"] / 2, positions=slice(1, None)
    )
    plain, clamped = (score(llm, prompts, stories, interventions=given) for given in ((), clamp))
    gains = (clamped.logprob - plain.logprob).to_series().groupby(told.topic.values).mean()
    assert gains.idxmax() == "outer space", gains


@pytest.mark.long
@pytest.mark.engine(SMOLLM, timeout=900)
def test_a_probe_orders_new_sentences_and_steers_in_layer_20(llm, tmp_path):
    found = run_notebook_on("12_probe_to_steering.ipynb", llm, tmp_path)
    scores = found["scored"].dataset.resid_post_projection.values.ravel()
    assert scores[:3].min() > scores[3:].max()
    assert "struggle" in found["steered"].outputs.sel(layer=20, scale=1).item()
