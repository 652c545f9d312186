"""What only a GPU would run, tested against vLLM's real classes as far as a CPU allows."""

import copy
from contextlib import ExitStack

import pytest

from lensvllm import LensError, LensWarning, capture
from lensvllm.engine.client import engine_client
from lensvllm.engine.worker.model_runners import adapt
from tests.support.engines import Engine
from tests.support.fleet import LLAMA, LLAMAS
from tests.support.truth import assert_matches, generate

SIZES = [1, 2, 4, 8]


def runner_of(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner)[0]


def with_graphs(llm):
    from vllm.config import CompilationMode, CUDAGraphMode

    config = copy.copy(llm.llm_engine.vllm_config)
    compilation = config.compilation_config = copy.copy(config.compilation_config)
    compilation.mode = CompilationMode.VLLM_COMPILE
    compilation.splitting_ops = list(compilation._attention_ops)
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = SIZES, SIZES[-1]
    # From 0.35 on, decode and prefill graphs have sizes of their own.
    for name in ("prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes"):
        if hasattr(compilation, name):
            setattr(compilation, name, SIZES)
    return config


def dispatched_around_bypass(runner, dispatch):
    before = dispatch()
    with ExitStack() as undo:
        adapt(runner).bypass_graphs(undo)
        during = dispatch()
    return before, during, dispatch()


@pytest.mark.engine(LLAMA)
def test_v1_dispatcher_picks_no_graph_and_no_padding_while_bypassed(llm, monkeypatch):
    from vllm.v1.cudagraph_dispatcher import CudagraphDispatcher

    config, runner = with_graphs(llm), runner_of(llm)
    dispatcher = CudagraphDispatcher(config)
    dispatcher.initialize_cudagraph_keys(config.compilation_config.cudagraph_mode, 1)
    monkeypatch.setattr(runner, "cudagraph_dispatcher", dispatcher)

    def dispatch():
        choices = (dispatcher.dispatch(3, uniform_decode=decode) for decode in (True, False))
        return [(mode.name, batch.num_tokens) for mode, batch in choices]

    graphs, eager = [("FULL", 4), ("PIECEWISE", 4)], [("NONE", 3)] * 2
    assert dispatched_around_bypass(runner, dispatch) == (graphs, eager, graphs)


@pytest.mark.engine(*LLAMAS[1:])
def test_v2_manager_picks_no_graph_and_no_padding_while_bypassed(llm, engine, monkeypatch):
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    config, runner = with_graphs(llm), runner_of(llm)
    monkeypatch.setattr("vllm.platforms.current_platform.get_global_graph_pool", lambda: None)
    mode = config.compilation_config.cudagraph_mode
    decode_lengths = {1: SIZES[-1]} if engine.runner == "0.35" else 1
    manager = CudaGraphManager(config, runner.device, mode, decode_lengths)
    manager._graphs_captured = True
    assert runner.cudagraph_manager is not None
    monkeypatch.setattr(runner, "cudagraph_manager", manager)

    def dispatch():
        choices = (manager.dispatch(n, 3, uniform, 0) for n, uniform in ((3, 1), (1, None)))
        return [(choice.cg_mode.name, choice.num_tokens) for choice in choices]

    graphs, eager = [("FULL", 4), ("PIECEWISE", 4)], [("NONE", 3)] * 2
    assert dispatched_around_bypass(runner, dispatch) == (graphs, eager, graphs)
    # No graph exists here, so a step that went to one would crash.
    with capture(llm) as trace:
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)


@pytest.mark.engine(*LLAMAS[::2])
@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        ("parallel_config.prefill_context_parallel_size", 2, "prefill context parallelism"),
        ("parallel_config.decode_context_parallel_size", 2, "decode context parallelism"),
        ("parallel_config.enable_dbo", True, "micro-batching"),
        ("parallel_config.data_parallel_size", 2, "data parallelism"),
        ("parallel_config.enable_hc_sp", True, "sequence parallelism"),
        ("cache_config.kv_sharing_fast_prefill", True, "kv_sharing_fast_prefill"),
    ],
)
def test_settings_that_would_give_wrong_rows_are_refused(llm, monkeypatch, setting, value, name):
    owner, (*path, attribute) = llm.llm_engine.vllm_config, setting.split(".")
    for part in path:
        owner = getattr(owner, part)
    monkeypatch.setattr(owner, attribute, value)
    with pytest.raises(LensError, match=f"{name}.*Build the LLM with"), capture(llm):
        pytest.fail("the block was entered")


@pytest.mark.engine(LLAMA)
def test_another_version_is_tried_and_what_it_lacks_is_named(llm, engine, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    engine_client._reachable.clear()
    with pytest.warns(LensWarning, match="this is 0.99.0"), capture(llm) as trace:
        outputs = generate(llm)
    assert_matches(trace, outputs, engine.path)
    monkeypatch.delattr(runner_of(llm), "cudagraph_dispatcher")
    with pytest.raises(LensError, match=r"needs .*cudagraph_dispatcher.*0\.99\.0"), capture(llm):
        pytest.fail("the block was entered")


@pytest.mark.engine(Engine("qwen2_moe"))
def test_fused_activations_and_a_second_stream_are_off_only_while_mlps_are_tapped(llm, monkeypatch):
    from vllm.model_executor.layers.fusion import fused_act_quant

    layer = llm.apply_model(lambda model: model.model.layers[0])[0]
    shared, seen = layer.mlp.experts.shared_experts, []
    monkeypatch.setattr(shared, "_stream", "second")
    monkeypatch.setattr(fused_act_quant, "_FUSED_ACT_QUANT", {"some": "kernel"})

    def look(*_):
        seen.append((shared._stream, len(fused_act_quant._FUSED_ACT_QUANT)))

    for sites in ("shared_expert_out", "resid_post"):
        with capture(llm, sites=sites), layer.register_forward_hook(look):
            generate(llm, "Hi", 1)
    assert seen == [(None, 0), ("second", 1)]
