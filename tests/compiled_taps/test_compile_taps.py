"""Compiled taps on real engines, against Transformers."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from lensvllm import (
    Ablate,
    Hook,
    LensError,
    LensWarning,
    Steer,
    activation_ranges,
    batch_sensitivity,
    capture,
    check,
    compile_taps,
    intervene,
    knock_out,
    open_trace,
    patching_sweep,
)
from lensvllm.engine.worker.compiled_taps.buffers import TapBuffers
from lensvllm.engine.worker.compiled_taps.operator import taps_calling
from lensvllm.engine.worker.tap_backends import compiled
from lensvllm.recording import block
from lensvllm.recording.coverage import is_covered
from tests.compiled_taps.cases import (
    ONE,
    STREAM,
    addition_cases,
    router_cases,
    stream_cases,
    unfit_case,
)
from tests.compiled_taps.graphs import TapGraph
from tests.recording.test_parallel import TP
from tests.sae.test_engines import feature_cases, truth
from tests.support.engines import Engine
from tests.support.fleet import (
    INDUCTOR,
    LLAMA,
    MIXTRAL,
    MIXTRAL_035,
    MIXTRAL_HERE,
    MIXTRAL_V2,
)
from tests.support.inspector import INSPECTED, on_workers
from tests.support.saes import assert_features, sae_lens_sae
from tests.support.treated import REPORTED, assert_cases
from tests.support.truth import PROMPTS, assert_matches, generate, sequences, token_prompt

PP = Engine("qwen2_moe", pp=2, compiled=True, options=INSPECTED)
DEEPSEEK = Engine("deepseek_v3", compiled=True, options=INSPECTED)
DEFAULT = ["resid_post", "router"]


@contextmanager
def staying_compiled(llm):
    """A plain hook fires only outside compiled code, and nothing may be traced again."""
    # vLLM compiles its count of ranks on first use.
    generate(llm, PROMPTS, 2, **REPORTED)
    on_workers(llm, "add_plain_hook")
    before = on_workers(llm, "compilations")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", LensWarning)
            yield
        assert not any(on_workers(llm, "plain_hook_calls"))
        assert on_workers(llm, "compilations") == before
    finally:
        on_workers(llm, "remove_plain_hook")


def assert_recorded(llm, engine, is_eager=False, **options):
    with capture(llm, **options) as trace:
        outputs = generate(llm, [*PROMPTS, token_prompt(70)])
    assert set(trace.steps.eager) == {is_eager}
    assert_matches(trace, outputs, engine.path)
    return trace


def assert_features_stay_compiled(llm, engine):
    sae = sae_lens_sae("topk")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The SAE 'f' does not fit")
        with capture(llm, features={"f": sae}) as trace:
            generate(llm, [*PROMPTS, token_prompt(70)])
    assert not trace.steps.eager.any()
    assert_features(trace.features["f"], sae, truth(trace, engine.path, "resid_post", 1))
    assert_cases(llm, engine.path, {"steer": feature_cases()["steer"]})


@pytest.mark.engine(MIXTRAL, MIXTRAL_035, matrix=[MIXTRAL_V2, TP, PP])
def test_covered_blocks_stay_compiled_and_removal_leaves_no_trace(llm, engine):
    before, plain = on_workers(llm, "footprint"), sequences(generate(llm))
    routers = router_cases(12 if engine.workers > 1 else 8)
    with compile_taps(llm, progress=False):
        with staying_compiled(llm):
            assert sequences(generate(llm)) == plain
            assert_recorded(llm, engine)
            assert_cases(llm, engine.path, stream_cases() | routers, DEFAULT)
            if engine == MIXTRAL:
                assert_cases(llm, engine.path, routers | unfit_case())
                assert_features_stay_compiled(llm, engine)
        with pytest.warns(LensWarning, match="runs eagerly"):
            assert_recorded(llm, engine, is_eager=True, sites=["resid_post", "attn_out"])
    assert on_workers(llm, "footprint") == before
    assert sequences(generate(llm)) == plain
    assert_recorded(llm, engine, is_eager=True)


@pytest.mark.long
@pytest.mark.engine(INDUCTOR, timeout=600)
def test_inductor_keeps_every_tap_and_its_cache_of_the_plain_model(llm, engine):
    plain = {
        (file, False) for file, taps in on_workers(llm, "compile_cache")[0].items() if not taps
    }
    assert plain
    with compile_taps(llm, STREAM, progress=False), staying_compiled(llm):
        cached = on_workers(llm, "compile_cache")[0]
        assert any(cached.values())
        assert cached.items() > plain
        assert_recorded(llm, engine, sites=STREAM)
        assert_cases(llm, engine.path, stream_cases() | addition_cases(), STREAM)
    assert on_workers(llm, "compile_cache")[0].items() > plain


@contextmanager
def replaying_graphs(llm, monkeypatch):
    """Every step that fits goes through graphs of the taps alone, with or without a block."""
    buffers = llm.collective_rpc(lambda w: w._lensvllm_state.compiled.taps.buffers)[0]
    graphs, replays = {}, []

    def capture_graph(number, tensors):
        graphs[number] = TapGraph(buffers, number, tensors)

    def replay(number, tensors):
        if len(tensors[0]) <= buffers.rows:
            graphs[number](tensors)
            replays.append(number)

    with taps_calling(capture_graph):
        generate(llm, "Hi", 1)
    monkeypatch.setattr(compiled, "_BufferedTaps", lambda *_: replay)
    with taps_calling(replay):
        yield
    assert len(replays) > 5 * len(graphs) > 0


@pytest.mark.engine(MIXTRAL_HERE, matrix=[DEEPSEEK])
def test_replayed_and_padded_steps_record_and_change_as_by_hand(llm, engine, monkeypatch):
    sites, plain = [*STREAM, "router"], sequences(generate(llm))
    routers = router_cases(16 if engine == DEEPSEEK else 8)
    with compile_taps(llm, sites, progress=False), replaying_graphs(llm, monkeypatch):
        assert_recorded(llm, engine, sites=sites)
        assert_cases(llm, engine.path, stream_cases() | addition_cases() | routers, sites)
        # So few that their prompts fit too.
        assert_cases(llm, engine.path, dict([*stream_cases().items()][1:2]) | routers, sites)
        assert sequences(generate(llm)) == plain


@pytest.mark.engine(LLAMA)
def test_less_is_stored_in_compiled_code_too(llm, engine):
    directions = np.random.default_rng(0).normal(size=(3, 128))
    options = [
        {"pool": "mean"},
        {"project": directions, "tokens": "generated"},
        {"tokens": "last_prompt", "layers": [2]},
        {"sites": ["logprobs", "lens"]},
    ]

    def each():
        for one in options:
            with capture(llm, **one) as trace:
                generate(llm, [*PROMPTS, token_prompt(40)])
            yield trace.dataset.compute()

    eager = list(each())
    with compile_taps(llm, progress=False), staying_compiled(llm):
        for theirs, ours in zip(eager, each(), strict=True):
            for name in theirs.data_vars:
                np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-4)
        assert check(llm)


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_block_that_is_not_covered_says_why_once_and_is_right(llm, engine):
    hook = Hook(lambda rows: None, "resid_post", 1)
    reasons = {
        "lack resid_post in layers 0, 3. Call compile_taps again": {"sites": "resid_post"},
        "lack router_logits in layers 1": {"sites": "router", "moe_layers": 1},
        "z cannot have a compiled tap": {"sites": "z"},
        "cannot apply a Hook": {"sites": "resid_post", "layers": 1, "interventions": hook},
    }
    with compile_taps(llm, "resid_post", layers=[1, 2], progress=False) as taps:
        assert taps.sites == {"resid_post": [1, 2]}
        for reason, options in reasons.items():
            with pytest.warns(LensWarning, match=reason) as caught:
                assert_recorded(llm, engine, is_eager=True, **options)
            assert len(caught) == 1
        with pytest.warns(LensWarning, match="linear layers"), activation_ranges(llm):
            generate(llm)
        with pytest.warns(LensWarning, match="layers 0"):
            assert_cases(llm, engine.path, stream_cases())
        assert_recorded(llm, engine, sites="resid_post", layers=[2])
        with capture(llm, sites="resid_post", layers=1), pytest.raises(LensError, match="block"):
            taps.remove()
        newer = compile_taps(llm, "resid_post", layers=0, progress=False)
    with newer:
        assert_recorded(llm, engine, sites="resid_post", layers=[0])


@pytest.mark.engine(MIXTRAL_HERE)
def test_an_experiment_never_compares_compiled_steps_with_eager_ones(llm, monkeypatch):
    def is_compiled(experiment, *arguments, **options):
        found = set()
        with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch.setattr(block, "is_covered", lambda *a: (c := is_covered(*a), found.add(c))[0])
            experiment(llm, *arguments, **options)
        assert not [one for one in caught if "runs eagerly" in str(one.message)]
        return found

    masking = {"held_out": {"a": PROMPTS}, "controls": 1, "progress": False}
    with compile_taps(llm, moe_layers=[1, 2], progress=False):
        pair = [40, 41, 42], [40, 50, 42]
        assert is_compiled(patching_sweep, *pair, (60, 61), progress=False) == {False}
        assert is_compiled(batch_sensitivity, "Hi", (1, 2), sites="resid_post") == {False}
        assert is_compiled(knock_out, {"a": {1: [0]}, "b": {2: [1]}}, **masking) == {True}
        assert is_compiled(knock_out, {"a": {1: [0]}, "b": {3: [1]}}, **masking) == {False}


@pytest.mark.engine(MIXTRAL_HERE)
def test_the_prefix_cache_and_the_random_numbers_are_not_spoiled(llm):
    prompt = token_prompt(300, seed=14)

    def sampled():
        torch.manual_seed(0)
        yield
        yield sequences(generate(llm, PROMPTS, 8, temperature=1))

    def cached_run():
        (output,) = generate(llm, [prompt], 4, logprobs=0)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    cached_run()
    before, (_, expected) = cached_run(), sampled()
    assert before[0] > 0
    next(run := sampled())
    with compile_taps(llm, "resid_post", layers=1, progress=False):
        assert cached_run() == before
        with intervene(llm, Steer(1, ONE)):
            assert cached_run()[1] != before[1]
        assert cached_run() == before
    assert next(run) == expected


@pytest.mark.engine(LLAMA)
def test_faults_in_compiled_steps_are_loud_and_store_no_wrong_row(
    llm, engine, monkeypatch, tmp_path
):
    fire, steps = TapBuffers.fire, []

    def miss_a_tap_later(buffers, number, *rest):
        steps.extend([number] * (number == 0))
        if len(steps) != 4 or number != 1:
            fire(buffers, number, *rest)

    with compile_taps(llm, layers=[0, 1], progress=False):
        overflow = [
            Ablate(0),
            Steer(1, ONE.sign() * 3e38),
            Steer(1, ONE.sign(), 10, match_norm=True),
        ]
        with pytest.raises(LensError, match="1 or 2 gave NaN"), intervene(llm, overflow):
            generate(llm, "Hi")
        with monkeypatch.context() as patch:
            patch.setattr(TapBuffers, "fire", miss_a_tap_later)
            with pytest.raises(LensError), capture(llm, tmp_path / "t", layers=[0, 1]):  # noqa: PT012
                first = generate(llm, "Hi", 2)
                generate(llm, "Ho", 3)
        assert_matches(open_trace(tmp_path / "t"), first, engine.path)
        assert_recorded(llm, engine, layers=[0, 1])


@pytest.mark.engine(LLAMA)
@pytest.mark.parametrize("fault", ["stale rows", "no change", "cannot compile"])
def test_taps_that_fail_their_proof_are_taken_out(llm, engine, monkeypatch, fault):
    fire, before = TapBuffers.fire, on_workers(llm, "footprint")
    planted = {
        "stale rows": lambda self, n, rows, used: fire(self, n, [t.roll(1, 0) for t in rows], used),
        "no change": lambda self, n, rows, used: fire(self, n, rows, ()),
    }
    message = "resid_post of layer 2 differs from an eager capture"
    with monkeypatch.context() as patch:
        if fault in planted:
            patch.setattr(TapBuffers, "fire", planted[fault])
        else:
            target = "lensvllm.engine.worker.compiled_taps.taps.call_tap"
            patch.setattr(target, lambda *_: torch._dynamo.graph_break())
            message = "could not be compiled"
        with pytest.raises(LensError, match=message):
            compile_taps(llm, layers=2, progress=False)
        if fault == "no change":
            with compile_taps(llm, layers=2, tolerance=2, progress=False) as taps:
                assert 0.2 < taps.error < 2
    assert on_workers(llm, "footprint") == before
    with staying_compiled(llm):
        generate(llm)
    assert_recorded(llm, engine, is_eager=True)


@pytest.mark.engine(LLAMA)
def test_what_cannot_work_is_refused_before_anything_is_compiled(llm, monkeypatch):
    before = on_workers(llm, "compilations")
    with pytest.raises(LensError, match=r"q cannot have a compiled tap\. Choose from embed"):
        compile_taps(llm, "q")
    monkeypatch.setattr(
        "lensvllm.engine.worker.compiled_taps.installation.spare_bytes", lambda _: 1000
    )
    with pytest.raises(
        LensError, match=r"need \d+ kB for 32 rows.*spare 1(\.0+)? kB.*fewer layers"
    ):
        compile_taps(llm)
    assert on_workers(llm, "compilations") == before


@pytest.mark.engine(Engine("llama"))
def test_an_eager_engine_has_nothing_to_compile_into(llm):
    with pytest.raises(LensError, match="without enforce_eager"):
        compile_taps(llm)
