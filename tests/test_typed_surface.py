"""What a user's type checker sees, and the arguments and results on which siblings agree."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr

import lensvllm
from lensvllm import Ablate, ForceRouting, Hook, LensError, Patch, Steer
from tests.support.cache import CACHE, ROOT
from tests.support.fleet import MIXTRAL_HERE
from tests.support.truth import generate
from tests.views import cases

SCRIPT = """
import lensvllm

trace = lensvllm.open_trace("run.zarr")
explorer: lensvllm.Explorer = trace.explore(panels="text", layer=3, expert=1)
cost: lensvllm.RunCost = trace.cost()
steer: lensvllm.Intervention = lensvllm.Steer(layers=[1, 2], vector=[0.5])
lensvllm.Hook(print, layer=3)
trace.experts.coactivation(layers=[1, 2]).mean()
trace.plot.routing_map(3, color="weight")
trace.explore(layr=3)  # call-arg
explorer.show(request="first")  # arg-type
trace.widgets.text(panels="text")  # call-arg
trace.widgets.txt()  # attr-defined
trace.report("run.html", interactive="no")  # arg-type
trace.plot.routing_map(colour="weight")  # call-arg
trace.experts.dead(below="x")  # arg-type
lensvllm.compare(trace, trace).identical.upper()  # attr-defined
lensvllm.open_ranges("r.zarr").save("copy.zarr").plot.outlier_channel()  # attr-defined
"""


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return cases.by_hand(tmp_path_factory.mktemp("typed") / "hand.zarr")


def test_mypy_finds_exactly_the_mistakes_in_a_users_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    config = re.sub(r"(?m)^packages = .*", "", (ROOT / "pyproject.toml").read_text())
    (tmp_path / "pyproject.toml").write_text(config)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "script.py"]
    command += ["--config-file", tmp_path / "pyproject.toml", "--cache-dir", CACHE / "mypy"]
    env = os.environ | {"MYPYPATH": str(ROOT)}
    said = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout
    lines = enumerate(SCRIPT.splitlines(), 1)
    expected = [(str(n), line.partition("# ")[2]) for n, line in lines if "#" in line]
    assert re.findall(r"(?m)script.py:(\d+): error: .*\[([\w-]+)\]$", said) == expected, said


def test_every_exported_name_loads_without_torch_or_vllm():
    code = (
        "import sys; sys.modules.update(torch=None, vllm=None, transformers=None)\n"
        "from lensvllm import *\n"
        "CheckResult, Comparison, Description, CostEstimate, RunCost, KnockOutResult\n"
        "PatchingResult, BatchSensitivity, Ranges, Intervened, Intervention, Explorer"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_help_shows_the_explorers_options(trace):
    for call in (trace.explore, trace.widgets.text, trace.explore().show):
        names = inspect.signature(call).parameters.keys()
        assert {"layer", "expert", "channel", "filters", "token"} <= names
        assert ("panels" in names) == (call == trace.explore)


@pytest.mark.parametrize(
    ("kind", "field", "others"),
    [
        (Steer, "layer", {"vector": [1.0]}),
        (Ablate, "layer", {}),
        (Patch, "layer", {"source": "trace"}),
        (Hook, "layers", {"fn": print}),
        (ForceRouting, "layers", {"source": "trace"}),
    ],
)
def test_an_intervention_takes_layer_or_layers(kind, field, others):
    for name in ("layer", "layers"):
        made = kind(**others, **{name: iter([1, 2])})
        assert getattr(dataclasses.replace(made, requests=0), field) == [1, 2]
        assert getattr(kind(**others, **{name: None}), field) is None
    with pytest.raises(LensError, match="layer= and layers= are two names"):
        kind(**others, layer=1, layers=1)


def test_an_intervention_names_the_argument_that_it_lacks():
    with pytest.raises(TypeError, match="Steer needs vector="):
        Steer(layers=3)
    with pytest.raises(TypeError, match="Ablate needs layer="):
        Ablate(site="attn_out")


@pytest.mark.parametrize(
    "call",
    [
        lambda trace, **given: trace.activations.norms(**given),
        lambda trace, **given: trace.activations.project(np.ones(trace.pool().shape[-1]), **given),
        lambda trace, **given: trace.experts.coactivation(**given),
        lambda trace, **given: trace.experts.transitions(**given),
        lambda trace, **given: trace.experts.vocabulary_specialization(min_count=1, **given),
        lambda trace, **given: trace.select(**given).dataset.resid_post,
        lambda trace, **given: xr.DataArray(next(iter(trace.batches(**given)))["resid_post"]),
    ],
)
def test_an_analysis_takes_layer_or_layers(trace, call):
    found = call(trace, layers=[5])
    xr.testing.assert_identical(found, call(trace, layer=[5]))
    assert not found.equals(call(trace, layers=[2]))
    with pytest.raises(LensError, match="layer= and layers= are two names"):
        call(trace, layer=5, layers=5)


def test_select_takes_moe_layers_and_a_label_keeps_its_name(tmp_path):
    trace = cases.by_hand(tmp_path / "t.zarr").label(layers=[7, 8])
    assert trace.select(moe_layers=[5]).dataset.moe_layer.values.tolist() == [5]
    assert trace.select(layers=8).requests.index.tolist() == [1]
    with pytest.raises(LensError, match="moe_layer= and moe_layers="):
        trace.select(moe_layer=5, moe_layers=5)


def test_experiments_refuse_both_spellings_before_they_touch_the_engine():
    with pytest.raises(LensError, match="two names"):
        lensvllm.patching_sweep(None, "a", "b", layer=1, layers=1)
    with pytest.raises(LensError, match="two names"):
        lensvllm.batch_sensitivity(None, "a", layer=1, layers=1)
    for block in (lensvllm.capture, lensvllm.activation_ranges):
        with pytest.raises(LensError, match="two names"), block(None, layer=1, layers=1):
            pytest.fail("the block was entered")


@pytest.mark.engine(MIXTRAL_HERE)
def test_blocks_and_jobs_take_the_singular_too(llm):
    chosen = {"layer": 1, "moe_layer": 2, "progress": False}
    with lensvllm.capture(llm, **chosen) as captured:
        generate(llm)
    with lensvllm.capture(llm) as whole:
        generate(llm)
    collected = lensvllm.collect(llm, ["Hi"], None, **chosen)
    for trace in (captured, collected, lensvllm.replay(llm, whole, **chosen)):
        assert (trace.dataset.layer.item(), trace.dataset.moe_layer.item()) == (1, 2)
    with lensvllm.activation_ranges(llm, layer=3) as ranges:
        generate(llm)
    assert set(ranges.table.layer) == {3}
