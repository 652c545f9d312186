"""Values that only one argument has a reason to meet, so that the table has no probe for them."""

import copy
import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
import xarray as xr

import lensvllm
from lensvllm import Ablate, Hook, LensWarning, Steer, capture, collect, open_trace, replay
from lensvllm.errors import UsageError
from lensvllm.plan.token_texts import token_with_text
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.reference import reference_sites
from tests.support.fleet import MIXTRAL_HERE
from tests.support.traces import random_sites, request, write_trace
from tests.support.truth import assert_matches, generate, greedy, reference

HALF = "caf\ud83d"
ONES = np.ones(128)
EQUIVALENTS = {
    "resid_pre": "'resid_post' of the layer before, and 'embed' for layer 0",
    "blocks.2.hook_resid_pre": "'resid_post' of the layer before.*with layers=",
    "pattern": r"sites=\['q', 'k'\], and trace.attention",
    "result": "capture 'z', and multiply",
    "hook_z": "z is 'z'",
    "blocks.2.attn.hook_z": "z is 'z'.*with layers=",
}


def enter(block):
    with block:
        pass


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "t", [request("ab")], random_sites(2, hidden=4))


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_an_analysis_gives_the_equivalent_of_a_transformer_lens_name(trace, name):
    for call in (
        lambda: trace.pool(name),
        lambda: trace.activations.norms(site=name),
        lambda: trace.plot.norms(site=name),
        lambda: lensvllm.compare(trace, trace, sites=name),
    ):
        with pytest.raises(UsageError, match=EQUIVALENTS[name]) as caught:
            call()
        assert "Did you mean" not in str(caught.value)


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_run_gives_the_equivalent_of_a_transformer_lens_name(llm, engine):
    for name, said in EQUIVALENTS.items():
        for call in (
            lambda site: enter(capture(llm, sites=site)),
            lambda site: enter(lensvllm.intervene(llm, Ablate(1, site))),
            lambda site: enter(lensvllm.intervene(llm, Hook(print, site))),
            lambda site: lensvllm.patching_sweep(llm, [40], [41], answers=(60, 61), site=site),
            lambda site: reference_sites(reference(engine.path), [40], sites=site),
        ):
            with pytest.raises(UsageError, match=said) as caught:
                call(name)
            assert "Did you mean" not in str(caught.value)


@pytest.mark.engine(MIXTRAL_HERE)
def test_logit_tokens_are_named_by_text_in_every_call(llm, engine):
    asked, ids = [" the", 50, "a"], llm.get_tokenizer().convert_tokens_to_ids(["Ġthe", "a"])
    ids.insert(1, 50)
    with capture(llm, sites="logits", logit_tokens=asked) as trace:
        outputs = generate(llm, ["The cat"], 1)
    assert_matches(trace, outputs, engine.path)
    model = reference(engine.path)
    for other in (
        trace,
        collect(llm, ["The cat"], None, logit_tokens=iter(asked), labels={"n": [0]}),
        *(replay(one, trace, logit_tokens=asked) for one in (llm, model, engine.path)),
    ):
        assert other.dataset.logit_token.values.tolist() == ids
    by_text, by_id = (reference_sites(model, [40], logit_tokens=t)["logits"] for t in (asked, ids))
    assert np.array_equal(by_text, by_id)
    with pytest.raises(UsageError, match=r"must be one token.*' the the' as \[' the', ' the'\]"):
        enter(capture(llm, logit_tokens=" the the"))


def test_of_two_tokens_with_one_text_the_tokenizers_own_is_taken():
    from tokenizers import Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    # As in Gemma, a newline comes before the fallback bytes, and a letter after them.
    names = ["\n", "<0x0A>", "<0x41>", "A", "▁", "▁A"]
    bpe = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [("▁", "A")]))
    bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe)
    vocabulary = Vocabulary.from_pieces([b"\n", b"\n", b"A", b"A", b" ", b" A"])
    found = [token_with_text(tokenizer, vocabulary, text, "token") for text in ("\n", "A", " A")]
    assert found == [0, 3, 5]


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_huge_argument_is_refused_without_being_read(llm):
    with capture(llm) as trace:
        generate(llm, ["Hi"], 1)
    million, rows = [0] * 10**6, [ONES.tolist()] * 10**7
    matrix = np.broadcast_to(ONES, (10**7, 128))
    tracemalloc.start()
    try:
        for call, said in (
            (lambda: enter(capture(llm, layers=range(10**9))), "at most 16,384"),
            (lambda: enter(capture(llm, layers=million)), "at most 16,384"),
            (lambda: enter(capture(llm, project=matrix)), "10,000,000 directions; the limit"),
            (lambda: enter(capture(llm, project=rows)), "10,000,000 directions; the limit"),
            (lambda: collect(llm, iter("ab"), None, labels={"n": range(10**12)}), "one value a"),
            (lambda: trace.select(layer=million), "more than 16,384"),
            (lambda: trace.label(a=itertools.cycle("xy")), "has at least 2 values"),
        ):
            with pytest.raises(UsageError, match=said) as caught:
                call()
            assert len(str(caught.value)) < 300
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_projection_that_would_lose_a_part_of_its_directions_is_refused(llm):
    import torch

    for complex_ones in (ONES * 1j, torch.ones(2, 128) * 1j, {"a": [1j] * 128}):
        with pytest.raises(UsageError, match="must be numbers that are real"):
            enter(capture(llm, project=complex_ones))
    by_layer = xr.DataArray(np.eye(4, 128), {"layer": range(4)}, ("layer", "hidden"))
    for project in (by_layer, by_layer.expand_dims(name=["a"]), {"a": by_layer}):
        with pytest.raises(UsageError, match="has a layer dimension, and embed has no layers"):
            enter(capture(llm, sites="embed", project=project))
    with capture(llm, sites="embed", project=by_layer.sel(layer=2)) as projected:
        generate(llm, ["Hi there"], 1)
    with capture(llm, sites="embed") as whole:
        generate(llm, ["Hi there"], 1)
    assert np.allclose(projected[0].embed_projection[:, 0], whole[0].embed[:, 2])


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_label_cannot_take_the_name_of_a_mean_or_a_projection(llm, tmp_path):
    for name, options in (
        ("resid_post_mean", {"pool": "mean"}),
        ("resid_post_projection", {"project": ONES}),
        ("model.norm", {"sites": "model.norm"}),
    ):
        with pytest.raises(UsageError, match=f"cannot be called '{name}'"):
            collect(llm, ["Hi"], tmp_path / "t", labels={name: ["a"]}, **options)
        assert not (tmp_path / "t").exists()
        trace = collect(llm, ["Hi"], None, **options)
        with pytest.raises(UsageError, match=f"cannot be called '{name}'"):
            trace.label(**{name: "a"})
        assert list(open_trace(trace.path).dataset) == [name]


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_lone_surrogate_is_named_as_the_cause_and_the_block_goes_on(llm):
    chat = [{"role": "user", "content": HALF}]
    with capture(llm) as trace:
        for call in (
            lambda: generate(llm, ["Hi", HALF], 1),
            lambda: generate(llm, [{"prompt": HALF, "prompt_token_ids": [40]}], 1),
            lambda: llm.chat(chat, greedy(1), use_tqdm=False),
        ):
            with pytest.raises(UsageError, match="character 3 is the lone surrogate"):
                call()
        generate(llm, ["café"], 1)
    assert trace.requests.prompt.tolist() == ["café"]
    for call in (
        lambda: collect(llm, [HALF], None),
        lambda: collect(llm, [chat], None),
        lambda: collect(llm, ["Hi"], None, labels={HALF: ["a"]}),
        lambda: enter(capture(llm, project={HALF: ONES})),
        lambda: lensvllm.knock_out(llm, {HALF: {1: [1]}}, {HALF: ["Hi there"]}),
        lambda: trace.label(**{HALF: "a"}),
    ):
        with pytest.raises(UsageError, match="character 3 is the lone surrogate"):
            call()


@pytest.mark.engine(MIXTRAL_HERE)
def test_spaces_that_the_tokenizer_drops_are_an_empty_prompt(llm, engine, monkeypatch):
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    assert collect(llm, ["   "], None).requests.prompt.tolist() == ["   "]
    stripping = AutoTokenizer.from_pretrained(engine.path)
    for name in ("max_chars_per_token", "max_token_id"):
        setattr(stripping, name, getattr(llm.renderer.tokenizer, name))
    stripping.backend_tokenizer.normalizer = normalizers.Strip()
    monkeypatch.setattr(llm.renderer, "tokenizer", stripping)
    with pytest.warns(LensWarning) as caught:
        trace = collect(llm, ["   ", "word " * 900, "Hi"], None)
    said = [str(warning.message) for warning in caught]
    assert said[0] == "Prompt 0 is left out: it is empty: it has no tokens."
    assert said[1].startswith("Prompt 1 is left out: it is too long")
    assert trace.requests.prompt.tolist() == ["Hi"]


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_result_is_pickled_after_its_block_and_not_inside_it(llm):
    for block, read in (
        (capture(llm), lambda trace: trace[0].resid_post.values.tolist()),
        (lensvllm.activation_ranges(llm, layers=0), lambda ranges: ranges.table.to_csv()),
        (lensvllm.intervene(llm, Steer(1, ONES)), lambda changed: changed.saved),
    ):
        with block as result:
            generate(llm, ["Hi"], 1)
            for duplicate in (pickle.dumps, copy.deepcopy):
                with pytest.raises(UsageError, match="inside its block"):
                    duplicate(result)
        assert read(pickle.loads(pickle.dumps(result))) == read(result)
