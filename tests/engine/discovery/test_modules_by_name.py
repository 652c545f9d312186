"""A module named as a site gives what the module of that name gives in Transformers."""

import numpy as np
import pytest

from lensvllm import LensError, capture, describe, open_trace
from tests.engine.discovery.test_families import BACK_END, LLAMA
from tests.engine.discovery.test_sublayer_sites import DENSE_TP
from tests.recording.test_parallel import PP, TP
from tests.support.engines import Engine
from tests.support.fleet import LLAMAS
from tests.support.truth import assert_matches, generate

ATTENTION = [f"self_attn.{part}_proj" for part in "qkvo"]
MLP = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


@pytest.mark.engine(*LLAMAS, Engine("llama", options=BACK_END), DENSE_TP, TP, PP)
def test_modules_by_name_and_glob_match_transformers(llm, engine):
    shared = [part.replace("mlp", "mlp.shared_expert") for part in MLP]
    parts = [*ATTENTION, *(shared if engine.model == "qwen2_moe" else MLP), "self_attn"]
    names = [f"model.layers.{layer}.{part}" for layer in (0, 3) for part in parts]
    names += ["model.layers.2.input_layernorm", "model.layers.1", "model.norm"]
    with capture(llm, sites=[*names, "*.mlp"]) as trace:
        outputs = generate(llm)
    assert set(trace.dataset.data_vars) == {*names, *(f"model.layers.{i}.mlp" for i in range(4))}
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(LLAMA, DENSE_TP)
def test_a_fused_projection_is_its_parts_side_by_side_and_reopens(llm, tmp_path):
    fused, *parts = (f"model.layers.1.self_attn.{n}_proj" for n in ("qkv", "q", "k", "v"))
    with capture(llm, tmp_path / "trace", sites=[fused, *parts]):
        generate(llm)
    rows = open_trace(tmp_path / "trace").dataset.compute()
    np.testing.assert_array_equal(rows[fused], np.hstack([rows[part] for part in parts]))
    assert rows[parts[0]].dims == ("token", "hidden")
    assert rows[fused].dims == ("token", f"channel_{rows[fused].shape[1]}")


@pytest.mark.engine(LLAMA, DENSE_TP)
def test_every_module_that_describe_offers_can_be_recorded(llm):
    modules = describe(llm).modules
    assert all("calls it" in why for why in modules.why_not[~modules.available])
    offered = modules[modules.available]
    with capture(llm, sites=offered.index) as trace:
        generate(llm, "Hi", 2)
    rows = trace.dataset
    sizes = {name: rows[name].nbytes // rows.sizes["token"] for name in rows.data_vars}
    assert sizes == offered.bytes_per_token.to_dict()


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ("model.layers.0.mlpp", r"Did you mean 'model.layers.0.mlp'"),
        ("model.layers.9.*", r"describe\(llm\).modules"),
        ("model.layers", "No module"),
        ("q_proj", "or name a module"),
        ("*.rotary_emb", "calls it 4 times"),
        (["q", 3], "There is no site 3"),
    ],
)
def test_a_bad_name_is_refused_before_any_generation(llm, sites, message):
    with pytest.raises(LensError, match=message), capture(llm, sites=sites):
        pytest.fail("the block was entered")


@pytest.mark.engine(LLAMA)
def test_too_many_modules_are_refused(llm, monkeypatch):
    monkeypatch.setattr("lensvllm.recording.planning.MOST_MODULES", 3)
    with pytest.raises(LensError, match="4 modules, and the limit is 3"):
        capture(llm, sites="*.mlp").__enter__()
