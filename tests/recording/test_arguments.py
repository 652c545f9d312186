"""``capture``'s arguments, good and bad."""

import subprocess
import sys

import numpy as np
import pytest

import lensvllm
from lensvllm import LensError, LensWarning, capture, open_trace
from tests.support.fleet import LLAMA, MIXTRAL, MIXTRAL_HERE, MIXTRALS
from tests.support.inspector import on_workers
from tests.support.truth import (
    PROMPTS,
    assert_matches,
    assert_values,
    generate,
    greedy,
    sequences,
    token_prompt,
)

ROUTER = ["router_logits", "expert_ids", "expert_weights"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.engine(*MIXTRALS)
@pytest.mark.parametrize(
    ("tokens", "positions"),
    [
        ("all", [0, 1, 2, 3, 4, 5]),
        ("prompt", [0, 1, 2, 3]),
        ("generated", [4, 5]),
        ("sampling", [3, 4, 5]),
        ("last_prompt", [3]),
        ("last", [5]),
    ],
)
def test_tokens_keeps_the_positions_of_the_contract(llm, engine, tokens, positions):
    with capture(llm, tokens=tokens) as trace:
        # The long prompt is still being read while the short ones decode.
        outputs = generate(llm, [token_prompt(4), token_prompt(150), token_prompt(4, 1)], 3)
    assert trace[0].position.values.tolist() == trace[2].position.values.tolist() == positions
    prompt, output = sequences(outputs)[0]
    assert trace.token_ids(0).tolist() == prompt + output
    assert_values(trace, engine.path)


@pytest.mark.engine(MIXTRAL_HERE)
@pytest.mark.parametrize(
    ("options", "sites", "layers", "moe_layers"),
    [
        ({}, ["resid_post", *ROUTER], [0, 1, 2, 3], [0, 1, 2, 3]),
        ({"layers": -1}, ["resid_post", *ROUTER], [3], [3]),
        (
            {"layers": [2, 0, -2], "moe_layers": "all"},
            ["resid_post", *ROUTER],
            [0, 2],
            [0, 1, 2, 3],
        ),
        ({"layers": slice(1, None, 2), "sites": "resid_post"}, ["resid_post"], [1, 3], None),
        ({"sites": "router", "moe_layers": np.array([1])}, ROUTER, None, [1]),
        ({"sites": "expert_ids", "layers": range(2)}, ["expert_ids"], None, [0, 1]),
        ({"sites": "expert_weights"}, ["expert_weights"], None, [0, 1, 2, 3]),
        ({"sites": {"router_logits", "embed"}}, ["embed", "router_logits"], None, [0, 1, 2, 3]),
    ],
)
def test_sites_and_layers_narrow_the_trace(llm, engine, options, sites, layers, moe_layers):
    with capture(llm, **options) as trace:
        outputs = generate(llm)
    dataset = trace.dataset
    assert list(dataset.data_vars) == sites
    for dim, expected in (("layer", layers), ("moe_layer", moe_layers)):
        assert (dataset[dim].values.tolist() if dim in dataset.coords else None) == expected
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_a_selection_that_keeps_no_row_says_why(llm):
    with (
        pytest.warns(LensWarning, match="two tokens or more"),
        capture(llm, tokens="generated") as t,
    ):
        generate(llm, max_tokens=1)
    assert (len(t), t.dataset.sizes["token"], t[0].sizes["position"]) == (3, 0, 0)


@pytest.mark.engine(MIXTRAL)
def test_appending_continues_requests_prompts_and_steps(llm, engine, tmp_path):
    with capture(llm, tmp_path / "run", mode="a") as first:
        outputs = generate(llm, PROMPTS[:2], 2, n=2, temperature=1, seed=0)
    with capture(llm, tmp_path / "run", mode="a") as both:
        outputs += generate(llm, PROMPTS[2], 3)
    assert (len(first), list(both.requests.prompt_index)) == (4, [0, 0, 1, 1, 2])
    assert list(both.steps.index) == list(range(len(first.steps) + 3))
    assert both[4].step.min() == len(first.steps)
    assert [run["first_request"] for run in both.dataset.attrs["runs"]] == [0, 4]
    assert_matches(open_trace(tmp_path / "run"), outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_mode_w_keeps_the_old_trace_until_the_new_one_has_something(llm, tmp_path):
    with capture(llm, tmp_path / "run") as old:
        generate(llm)
    with pytest.raises(ZeroDivisionError), capture(llm, tmp_path / "run", mode="w") as failed:
        1 / 0  # noqa: B018
    assert (len(failed), len(open_trace(tmp_path / "run"))) == (0, 3)
    with capture(llm, tmp_path / "run", mode="w") as new:
        assert (len(new), len(open_trace(tmp_path / "run"))) == (0, 3)
        generate(llm, ["One"])
    assert len(new) == len(open_trace(tmp_path / "run")) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.raises(LensError, match="replaced"):
        old.dataset.resid_post.load()


@pytest.mark.engine(LLAMA)
def test_labels_given_inside_the_block_are_kept(llm, tmp_path):
    with capture(llm, tmp_path / "run") as trace:
        generate(llm, PROMPTS[:2])
        trace.label(kind=["a", "b"])
        generate(llm, PROMPTS[2])
    assert open_trace(tmp_path / "run").requests.kind.fillna("none").tolist() == ["a", "b", "none"]


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"sites": "resid_psot"}, ValueError, "Did you mean 'resid_post'"),
        ({"sites": []}, ValueError, "sites is empty"),
        ({"sites": "router"}, ValueError, "dense model"),
        ({"moe_layers": 0}, ValueError, "dense model"),
        ({"layers": [30]}, ValueError, r"layers=\[30\] is out of range: .* has layers 0 to 3"),
        ({"layers": 1.5}, TypeError, "must be an integer"),
        ({"layers": slice(9, None)}, ValueError, "selects no layer"),
        ({"tokens": "prompts"}, ValueError, "Did you mean 'prompt'"),
        ({"mode": "x"}, ValueError, "'a' to append"),
        ({"mode": "w-"}, FileExistsError, "mode='w' to replace"),
        ({"mode": "a", "layers": 0}, ValueError, "Cannot append .* layers="),
        ({"store": "notes.txt"}, FileExistsError, "not a trace"),
        ({"store": "."}, FileExistsError, "not a trace"),
        ({"store": "notes.txt/run"}, OSError, "Cannot write"),
        ({"store": "/proc/run"}, OSError, "Cannot write"),
        ({"interventions": [object()]}, ValueError, "is no intervention"),
    ],
)
def test_bad_use_is_refused_and_touches_nothing(llm, tmp_path, options, kind, message):
    with capture(llm, tmp_path / "run"):
        generate(llm, max_tokens=1)
    (tmp_path / "notes.txt").write_text("mine")
    files, workers = contents(tmp_path), on_workers(llm, "footprint")
    options = {"mode": "w", **options, "store": tmp_path / options.get("store", "run")}
    with pytest.raises(kind, match=message) as error, capture(llm, **options):
        pytest.fail("the block was entered")
    assert isinstance(error.value, LensError)
    assert contents(tmp_path) == files
    assert on_workers(llm, "footprint") == workers


@pytest.mark.engine(MIXTRAL)
def test_a_nested_capture_is_refused_and_the_outer_one_goes_on(llm, engine):
    with capture(llm) as trace:
        with pytest.raises(LensError, match="cannot be nested"), capture(llm):
            pass
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(MIXTRAL)
def test_unfinished_requests_refuse_entry_and_are_aborted_on_exit(llm):
    llm.enqueue(PROMPTS, greedy(2), use_tqdm=False)
    with pytest.raises(LensError, match="3 unfinished requests"), capture(llm):
        pass
    assert len(llm.wait_for_completion(use_tqdm=False)) == 3
    with pytest.warns(LensWarning, match="6 unfinished requests"), capture(llm) as trace:
        llm.enqueue(PROMPTS, greedy(400, n=2, temperature=1), use_tqdm=False)
    assert len(trace) == 0
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.engine(LLAMA)
def test_a_capture_whose_context_manager_is_dropped_says_so(llm):
    with pytest.warns(LensWarning, match="ExitStack"):
        capture(llm).__enter__()


@pytest.mark.engine(LLAMA)
def test_what_is_not_an_llm_is_refused_by_name(llm):
    for wrong in (llm.llm_engine, "some/model", None):
        with pytest.raises(TypeError, match=r"needs a vllm\.LLM") as error, capture(wrong):
            pass
        assert isinstance(error.value, LensError)


@pytest.mark.engine(MIXTRAL)
def test_plain_xarray_opens_a_capture_without_lensvllm_or_a_warning(llm, tmp_path):
    with capture(llm, tmp_path / "run") as trace:
        generate(llm)
    np.save(tmp_path / "expected.npy", trace.dataset.resid_post.values)
    code = """
import sys, warnings, numpy, xarray, zarr, dask.array
warnings.simplefilter("error")
rows = xarray.open_zarr("run").load()
assert (rows.resid_post.values == numpy.load("expected.npy")).all()
assert {"request", "position", "token_text", "layer", "moe_layer"} <= set(rows.coords)
assert rows.expert_ids.dtype.kind == "i" and rows.attrs["lensvllm_format"] == 1
assert rows.attrs["config"]["model_type"] == "mixtral" and "vllm" in rows.attrs["versions"]
for group in ("requests", "steps", "vocabulary", "routing"):
    assert xarray.open_zarr("run", group=group).load().sizes
assert not {"lensvllm", "torch", "vllm"} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def test_importing_the_package_and_its_plugin_loads_nothing_heavy():
    code = "import sys, lensvllm, lensvllm.engine.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "vllm", "xarray", "zarr", "plotly"} & set(loaded)
    assert all(getattr(lensvllm, name) for name in lensvllm.__all__)
