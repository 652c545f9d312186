"""Ranges equal hooks on Transformers, and count each row once, on real engines."""

import contextlib
import gc
import json
import re
import weakref
from pathlib import Path

import numpy as np
import pytest

from lensvllm import LensError, LensWarning, MaskExperts, Steer, activation_ranges
from lensvllm.engine.client.offline_llm import client
from tests.support.checkpoints import checkpoint
from tests.support.engines import Engine
from tests.support.fleet import EP, LLAMA, MIXTRAL, MIXTRALS, PP, TP
from tests.support.inspector import on_workers
from tests.support.ranges import assert_equal_rows, assert_ranges, hooked_rows
from tests.support.releases import installed
from tests.support.truth import PROMPTS, generate, greedy, reference, sequences, token_prompt

TIGHT = Engine(
    "mixtral",
    options={"num_gpu_blocks_override": 6, "block_size": 128, "disable_log_stats": False},
)
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
SPECULATING = Engine(
    "mixtral",
    options={"speculative_config": _NGRAM | {"prompt_lookup_min": 1}, "disable_log_stats": False},
)
OVERLAPPED = Engine("mixtral", runner="v2", options={"async_scheduling": True})
ADAPTED = Engine("llama", options={"enable_lora": True, "enable_prompt_embeds": True})
POOLING = Engine("llama", options={"runner": "pooling", "convert": "embed"})
BACK_END = {"model_impl": "transformers"}
_NAMES = "granite_moe deepseek_v3 gpt_oss gemma4_moe qwen3_moe gpt2 gpt_neox llava"
FAMILIES = [
    *(Engine(name) for name in _NAMES.split()),
    Engine("mixtral", options=BACK_END),
    Engine("qwen2_moe", runner="0.35"),
]


def collect(llm, prompts=PROMPTS, max_tokens=3, **options):
    with activation_ranges(llm, **options) as ranges:
        outputs = generate(llm, prompts, max_tokens)
    return ranges, outputs


def checkpoint_matrices(path):
    """The names of the decoder layers' matrices, read from the file."""
    with Path(path, "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {
        name.removesuffix(".weight")
        for name, tensor in header.items()
        if len(tensor.get("shape", ())) > 1 and re.search(r"\.\d+\.", name)
        if "bias" not in name and "vision" not in name
    }


@pytest.mark.engine(LLAMA, *FAMILIES)
def test_every_linear_layer_equals_hooks_under_the_checkpoints_name(llm, engine):
    ranges, outputs = collect(llm)
    assert_ranges(ranges, outputs, engine.path)
    matrices = checkpoint_matrices(engine.path)
    assert [name for name in matrices if ranges[name].attrs["name"] != name] == []
    assert all("vision" in name or "projector" in name for name in ranges.missing)


@pytest.mark.engine(TP, EP, PP)
def test_ranks_shares_join_into_the_whole_in_bounded_pieces(llm, engine, monkeypatch):
    sizes, ask = [], client.Client.ask

    def counting(self, operation, **arguments):
        replies = ask(self, operation, **arguments)
        sizes.extend(len(reply["data"]) for reply in replies if operation == "read_ranges")
        return replies

    monkeypatch.setattr(client.Client, "ask", counting)
    before = on_workers(llm, "footprint")
    on_workers(llm, "patch", "lensvllm.engine.worker.rpc_handlers.PIECE_BYTES", 16_016)
    try:
        ranges, outputs = collect(llm, [token_prompt(7), token_prompt(30, 1)], tokens="all")
    finally:
        on_workers(llm, "unpatch")
    assert max(sizes) == 16_016
    assert_ranges(ranges, outputs, engine.path, "all")
    assert checkpoint_matrices(engine.path) | {"lm_head"} >= set(ranges.act_scales())
    after = on_workers(llm, "footprint")
    assert [w | {"files": 0} for w in after] == [w | {"files": 0} for w in before]


@pytest.mark.engine(TP, EP)
def test_an_expert_that_saw_nothing_is_unobserved_and_not_zero(llm, engine):
    ranges, outputs = collect(llm, [token_prompt(1)], layers=-1)
    down = ranges["mlp.experts.down_proj"]
    assert (int(down.observed.sum()), int(down["count"].sum())) == (4, 4)
    assert down.absmax.where(~down.observed).isnull().all()
    assert ranges.table.unobserved.max() == 8
    assert_ranges(ranges, outputs, engine.path, whole=False)
    with pytest.warns(LensWarning, match="leaves out 24 projections"):
        scales = ranges.act_scales()
    assert all(vector.isfinite().all() for vector in scales.values())


# On a GPU the last has async scheduling, under which generated rows are refused.
@pytest.mark.engine(*MIXTRALS[: 3 if installed()[1] else 2])
@pytest.mark.parametrize("tokens", ["prompt", "generated", "prompt_but_first"])
def test_chunks_cached_prefixes_and_samples_count_each_row_once(llm, engine, tokens):
    long = token_prompt(150, seed=21)
    generate(llm, long, 1)
    assert generate(llm, long, 1)[0].num_cached_tokens
    params = [greedy(9, n=2, temperature=1, seed=1), greedy(2), greedy(1)]
    with activation_ranges(llm, tokens=tokens) as ranges:
        outputs = llm.generate([token_prompt(5), long, long], params, use_tqdm=False)
    assert ranges.attrs["rows"] == {"prompt": 310, "generated": 17, "prompt_but_first": 306}[tokens]
    assert_ranges(ranges, outputs, engine.path, tokens)


@pytest.mark.engine(TIGHT, TIGHT.but(runner="v2"))
@pytest.mark.parametrize("tokens", ["prompt", "all"])
def test_a_preempted_request_is_not_counted_again(llm, engine, tokens):
    def preemptions():
        return sum(m.value for m in llm.get_metrics() if m.name == "vllm:num_preemptions")

    before = preemptions()
    ranges, outputs = collect(llm, [token_prompt(124, seed) for seed in range(4)], 9, tokens=tokens)
    assert preemptions() > before
    assert_ranges(ranges, outputs, engine.path, tokens)


@pytest.mark.engine(SPECULATING, OVERLAPPED)
def test_engines_that_compute_rows_in_vain_give_prompt_rows_and_refuse_the_rest(llm, engine):
    with activation_ranges(llm) as ranges:
        outputs = generate(llm, ["the cat saw " * 5, "Hi"], 20, allowed_token_ids=[70, 71, 72])
    assert_ranges(ranges, outputs, engine.path)
    setting = "speculative_config" if engine == SPECULATING else "async_scheduling"
    with pytest.raises(LensError, match=setting), activation_ranges(llm, tokens="all"):
        pytest.fail("the block was entered")


@pytest.mark.engine(MIXTRAL)
def test_stop_strings_are_refused_for_generated_rows_and_stop_tokens_are_not(llm, engine):
    stop = generate(llm, PROMPTS[0], 4)[0].outputs[0].token_ids[-1]
    with activation_ranges(llm, tokens="all") as ranges:
        with pytest.raises(LensError, match="stop string"):
            generate(llm, stop=["."])
        outputs = generate(llm, PROMPTS[0], 30, stop_token_ids=[stop])
    assert outputs[0].outputs[0].finish_reason == "stop"
    assert_ranges(ranges, outputs, engine.path, "all")


@pytest.mark.engine(MIXTRAL)
def test_ranges_can_be_read_between_calls_and_go_on_growing(llm, engine):
    with activation_ranges(llm) as ranges:
        assert ranges.absmax("lm_head").isnull().all()
        outputs = generate(llm, PROMPTS[:1])
        assert_ranges(ranges, outputs, engine.path)
        outputs += generate(llm, PROMPTS[1:])
    assert_ranges(ranges, outputs, engine.path)


@pytest.mark.engine(LLAMA)
def test_rows_of_an_aborted_request_stay_counted_and_are_reported(llm, engine):
    stepper, dropped = llm.llm_engine, token_prompt(5)
    warning = "5 of the 12 rows counted are of requests that were aborted"
    with pytest.warns(LensWarning, match=warning), activation_ranges(llm) as ranges:  # noqa: PT031
        outputs = generate(llm, token_prompt(7, 1), 1)
        stepper.add_request("dropped", dropped, greedy(400))
        stepper.step()
        with pytest.raises(LensError, match="1 requests are unfinished"):
            _ = ranges.table
    assert not stepper.has_unfinished_requests()
    requests = [*sequences(outputs), (dropped["prompt_token_ids"], [])]
    assert_equal_rows(ranges, hooked_rows(engine.path, requests))


@pytest.mark.engine(LLAMA)
def test_an_interrupted_block_keeps_its_ranges_and_lets_go_of_the_engine(llm, engine, monkeypatch):
    clients, start = [], client.Client.start

    def noting(self, *args, **kwargs):
        clients.append(weakref.ref(self))
        return start(self, *args, **kwargs)

    monkeypatch.setattr(client.Client, "start", noting)
    with contextlib.suppress(KeyboardInterrupt), activation_ranges(llm) as ranges:
        outputs = generate(llm)
        raise KeyboardInterrupt
    assert_ranges(ranges, outputs, engine.path)
    gc.collect()
    assert clients[-1]() is None


@pytest.mark.engine(LLAMA)
def test_ranges_under_an_intervention_are_those_of_the_changed_model(llm, engine):
    import torch

    vector = np.random.default_rng(0).normal(size=128).astype(np.float32)
    ranges, outputs = collect(llm, interventions=Steer(1, vector, scale=3.0))
    layer = reference(engine.path).model.layers[1]
    with layer.register_forward_hook(lambda _, __, out: out + 3 * torch.from_numpy(vector)):
        assert_ranges(ranges, outputs, engine.path)
    assert ranges.attrs["interventions"][0]["kind"] == "Steer"


@pytest.mark.engine(MIXTRAL)
def test_masked_experts_see_no_row(llm):
    ranges, _ = collect(llm, [token_prompt(60)], interventions=MaskExperts({2: [0, 5]}))
    counts = ranges.count("layers.2.block_sparse_moe.experts.w2")
    assert counts.sel(expert=[0, 5]).values.tolist() == [0, 0]
    assert counts.sum() == 120


@pytest.mark.engine(MIXTRAL)
def test_layers_and_experts_narrow_what_is_collected(llm, engine):
    ranges, outputs = collect(llm, layers=[1, -1], experts=False)
    assert ranges.table.layer.tolist() == [1] * 5 + [3] * 5
    assert_ranges(ranges, outputs, engine.path, whole=False)


@pytest.mark.engine(ADAPTED)
def test_an_adapters_ranges_are_those_of_the_merged_model(llm):
    from vllm.lora.request import LoRARequest

    adapter = LoRARequest("tuned", 1, str(checkpoint("llama_lora")))
    with activation_ranges(llm) as ranges:
        outputs = llm.generate(PROMPTS[0], greedy(1), lora_request=adapter, use_tqdm=False)
    assert_ranges(ranges, outputs, str(checkpoint("llama_lora_merged")))


@pytest.mark.engine(POOLING)
def test_an_embedding_model_has_every_range_but_the_heads(llm, engine):
    with activation_ranges(llm) as ranges:
        outputs = llm.embed(PROMPTS, use_tqdm=False)
    assert len(ranges) == 4 * 7
    assert_ranges(ranges, outputs, engine.path, whole=False)


@pytest.mark.engine(Engine("llama_w8a8"))
def test_a_quantized_layers_input_is_seen_before_it_is_rounded(llm):
    ranges, outputs = collect(llm)
    truth = hooked_rows(str(checkpoint("llama")), sequences(outputs))
    assert set(ranges.names) == set(truth)
    first = "model.layers.0.self_attn.q_proj"
    np.testing.assert_allclose(ranges.mean(first), truth[first][None].mean(0), atol=1e-5)


@pytest.mark.engine(Engine("gpt_oss", options=BACK_END))
def test_experts_that_cannot_be_tapped_are_named_as_missing(llm):
    with pytest.warns(LensWarning, match="no ranges for experts: .* fused MoE layer"):
        ranges, _ = collect(llm)
    assert "experts" in ranges.missing


@pytest.mark.engine(LLAMA)
def test_a_bypassed_layer_is_an_error_and_leaves_no_ranges(llm, engine, monkeypatch):
    collect(llm)
    mlp = llm.apply_model(lambda model: model)[0].model.layers[2].mlp

    def bypassing(rows):
        return mlp.down_proj.forward(mlp.act_fn(mlp.gate_up_proj(rows)[0]))[0]

    message = r"2.mlp.down_proj was called 0 times"
    with monkeypatch.context() as patches:
        patches.setitem(vars(mlp), "forward", bypassing)
        with pytest.raises(LensError, match=message), activation_ranges(llm) as ranges:
            generate(llm)
    with pytest.raises(LensError, match="lost"):
        ranges.absmax("lm_head")
    assert_ranges(*collect(llm), engine.path)


@pytest.mark.engine(LLAMA)
def test_rows_that_the_workers_did_not_count_are_an_error(llm, monkeypatch):
    monkeypatch.setattr(
        "lensvllm.engine.worker.scheduled_rows.candidate_positions", lambda _, n: range(1, n)
    )
    with pytest.raises(LensError, match="counted 6 rows, and the requests have 7"):
        collect(llm, token_prompt(7), 1)


@pytest.mark.engine(LLAMA)
def test_bad_arguments_are_refused_before_the_block_and_an_empty_one_warns(llm):
    for options, message in [
        ({"tokens": "last"}, "Choose one of"),
        ({"layers": 9}, "out of range"),
        ({"experts": [1]}, "True or False"),
        ({"interventions": "steer"}, "no intervention"),
    ]:
        with pytest.raises(LensError, match=message), activation_ranges(llm, **options):
            pytest.fail("the block was entered")
    with pytest.warns(LensWarning, match="No row was counted.* max_tokens"):
        collect(llm, max_tokens=1, tokens="generated")
