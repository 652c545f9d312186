"""An intervention changes the rows that it names and no others, whatever the scheduler does."""

import sys

import numpy as np
import pytest

from lensvllm import (
    ForceRouting,
    Hook,
    LensError,
    LensWarning,
    MaskExperts,
    Patch,
    Steer,
    capture,
    collect,
    intervene,
)
from tests.engine.discovery.test_families import MIXTRAL as EAGER
from tests.recording.test_scheduling import OVERLAPPED, POOLING, SPECULATING, TIGHT, metric
from tests.support.by_hand import Change, by_hand
from tests.support.fleet import MIXTRAL, MIXTRALS
from tests.support.treated import (
    DONOR,
    LENGTH,
    PROMPT,
    REPORTED,
    adding,
    assert_cases,
    assert_logprobs,
    assert_recorded,
    fed,
    setting,
    vector,
)
from tests.support.truth import generate, greedy, token_prompt

ADDED = vector(128)


def steer(**where):
    return Steer(1, ADDED, **where)


def steered(positions=None):
    return adding("resid_post", 1, ADDED, positions)


def note_norms(rows):
    rows.save(norm=rows.values.norm(dim=-1))


def assert_saved_once(trace):
    """The hook's results are those of the trace's own rows."""
    saved, rows = trace.saved["norm"], trace.dataset
    for label in ("request", "position", "token_id"):
        np.testing.assert_array_equal(saved[label], rows[label])
    expected = np.linalg.norm(rows.resid_post.sel(layer=saved.layer), axis=-1)
    np.testing.assert_allclose(saved, expected, rtol=1e-5)


@pytest.mark.engine(MIXTRAL)
def test_each_way_of_naming_positions(llm, engine):
    named = [
        ("prompt", [0, 1, 2, 3, 4, 5]),
        ("generated", [6, 7]),
        ("sampling", [5, 6, 7]),
        ("last_prompt", [5]),
        (0, [0]),
        (-2, [4]),
        ([7, -1, 5, 99], [5, 7]),
        (np.array([1, 6]), [1, 6]),
        (slice(-2, None), [4, 5]),
        (slice(2, -1), [2, 3, 4]),
        (slice(1, None, 3), [1, 4, 7]),
        (slice(4, sys.maxsize**2), [4, 5, 6, 7]),
    ]
    cases = {repr(given): (steer(positions=given), steered(rows)) for given, rows in named}
    assert_cases(llm, engine.path, cases)


@pytest.mark.engine(EAGER)
@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
def test_a_patch_pairs_its_source_rows_with_its_own(llm, engine, monkeypatch, kept_bytes):
    monkeypatch.setattr("lensvllm.interventions.targets._KEPT_AT_ONCE", kept_bytes)
    with capture(llm, layers=1) as both:
        outputs = generate(llm, [token_prompt(9, 3), token_prompt(4, 4)], 2)
    long, short = (by_hand(engine.path, fed(output))["resid_post", 1] for output in outputs)
    first, second = (both.select(request=number) for number in (0, 1))
    pairings = {
        "own positions": (Patch(second, 1), short, slice(5)),
        "a longer source": (Patch(first, 1), long[:8], slice(8)),
        "a source with gaps": (Patch(first.select(position=[2, 4]), 1), long[[2, 4]], [2, 4]),
        "ends": (Patch(both, 1, source_requests=0, positions=-1), long[[8]], [5]),
        "tails": (Patch(second, 1, positions=slice(-2, None)), short[2:4], [4, 5]),
        "the source's names": (Patch(second, 1, source_positions=[-1, 0]), short[[3, 0]], [5, 0]),
        "one for all": (
            Patch(first, 1, source_positions=-1, positions="sampling"),
            long[8],
            [5, 6, 7],
        ),
        "a range of one row": (Patch(second, 1, positions="generated"), short[[4]], [6]),
    }
    cases = {
        name: (patch, setting("resid_post", 1, values, at))
        for name, (patch, values, at) in pairings.items()
    }
    assert_cases(llm, engine.path, cases)
    for options, sources in [
        ({}, [long[8], short[3]]),
        ({"source_requests": [1, 0]}, [short[3], long[8]]),
    ]:
        with intervene(llm, Patch(both, 1, positions=-1, **options)):
            outputs = generate(llm, [PROMPT] * 2, 2, **REPORTED)
        for output, row in zip(outputs, sources, strict=True):
            assert_logprobs(engine.path, output, [setting("resid_post", 1, row, [LENGTH - 1])])


@pytest.mark.engine(MIXTRAL)
def test_rows_that_do_not_pair_are_refused_as_the_request_is_submitted(llm):
    with capture(llm, layers=1) as source:
        generate(llm, [DONOR, DONOR], 1)
    for patch, prompts, message in [
        (Patch(source, 1), [PROMPT] * 3, "no source for request 2"),
        (Patch(source, 1, positions="prompt"), [PROMPT, token_prompt(4)], "6 rows for request 1"),
    ]:
        with capture(llm, interventions=patch) as trace:
            with pytest.raises(LensError, match=message):
                generate(llm, prompts)
            generate(llm, [PROMPT])
        assert trace.requests.interventions.to_dict() == {0: "0"}


@pytest.mark.engine(EAGER)
@pytest.mark.filterwarnings("error")
def test_a_source_that_does_not_line_up_warns_once_and_shows_where_the_tokens_part(llm):
    def run(given, *prompts):
        with intervene(llm, given):
            generate(llm, [{"prompt_token_ids": ids} for ids in prompts], 1)

    encode = llm.get_tokenizer().convert_tokens_to_ids
    whole, short, alike = (encode(list(text)) for text in ("abcXYde", "abcZde", "abcUVde"))
    with capture(llm) as source:
        (output,) = generate(llm, {"prompt_token_ids": whole}, 3)
    said = r"7 tokens and request 1 has 6.*position 3, they read \['X', 'Y', .* \['Z', 'd', 'e'\]"
    for given in (Patch(source, 1), ForceRouting(source)):
        with pytest.warns(LensWarning, match=said) as caught:
            run(given, alike, short, short)
        assert len(caught) == 1
    with pytest.warns(LensWarning, match="From position 5"):
        run(Patch(source, 1), whole[:5])
    run(Patch(source, 1), alike, fed(output), fed(output)[:-1], [*fed(output), 60, 61, 62])
    run([Patch(source, 1, positions=-1), Patch(source, 1, positions="all")], short)
    run(Patch(source.select(position=[1, 2]), 1), short)


@pytest.mark.engine(MIXTRAL)
def test_samples_and_later_calls_have_numbers_of_their_own(llm, engine):
    sampled = greedy(3, n=3, temperature=1, seed=1, **REPORTED)
    with capture(llm, interventions=[steer(requests=[1, 4]), steer(requests=4)]) as trace:
        (three,) = llm.generate(PROMPT, sampled, use_tqdm=False)
        control, twice = generate(llm, [PROMPT] * 2, 3, **REPORTED)
    assert list(trace.requests.interventions) == ["", "0", "", "", "0,1"]
    # vLLM reports one sample's prompt logprobs for all, so the trace is the witness.
    for sample, changes in enumerate([[], [steered()], []]):
        assert_recorded(trace[sample].compute(), by_hand(engine.path, fed(three, sample), changes))
    assert_logprobs(engine.path, control, [])
    assert_logprobs(engine.path, twice, [steered()] * 2)


@pytest.mark.engine(*MIXTRALS)
def test_positions_are_found_in_each_chunk_of_a_long_prompt(llm, engine):
    with capture(llm, layers=2) as source:
        (donor,) = generate(llm, token_prompt(140, 5), 1)
    every_other, edges = slice(61, 135, 2), [63, 64, 139]
    given = [steer(positions=[63, 64, -1]), Patch(source, 2, positions=every_other)]
    with capture(llm, interventions=given) as trace:
        (output,) = generate(llm, token_prompt(140), 2)
    assert list(trace.steps.tokens) == [64, 64, 12, 1]
    theirs = by_hand(engine.path, fed(donor))["resid_post", 2][every_other]
    changes = [steered(edges), setting("resid_post", 2, theirs, every_other)]
    assert_recorded(trace[0].compute(), by_hand(engine.path, fed(output), changes))


@pytest.mark.engine(TIGHT, TIGHT.but(runner="v2"))
def test_a_preempted_request_is_changed_again_and_saves_once(llm, engine):
    before = metric(llm, "num_preemptions")
    given = [steer(requests=[1, 2, 3], positions=[-1, 125]), Hook(note_norms, layers=[1, 3])]
    with capture(llm, sites="resid_post", interventions=given) as trace:
        outputs = generate(llm, [token_prompt(124, seed) for seed in range(4)], 9)
    assert metric(llm, "num_preemptions") > before
    for number, output in enumerate(outputs):
        truth = by_hand(engine.path, fed(output), [steered([123, 125])] if number else [])
        assert_recorded(trace[number].compute(), truth)
    assert_saved_once(trace)


@pytest.mark.engine(SPECULATING)
def test_drafts_are_changed_by_their_position_and_rejected_ones_save_nothing(llm, engine):
    names = "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens"
    before, thirds = np.array([metric(llm, name) for name in names]), slice(8, None, 3)
    given = [
        steer(positions=thirds),
        MaskExperts({2: [0, 1, 2]}, positions="generated"),
        Hook(note_norms, layers=1),
    ]
    with capture(llm, interventions=given) as trace:
        outputs = generate(llm, [PROMPT, DONOR], 30, allowed_token_ids=[70, 71, 72])
    accepted, drafted = np.array([metric(llm, name) for name in names]) - before
    assert 0 < accepted < drafted
    changes = [steered(thirds), Change("mask", 2, [0, 1, 2], slice(LENGTH, None))]
    for rows, output in zip(trace, outputs, strict=True):
        assert_recorded(rows.compute(), by_hand(engine.path, fed(output), changes))
    assert_saved_once(trace)


@pytest.mark.engine(OVERLAPPED)
def test_a_step_past_the_end_of_a_request_saves_nothing(llm, engine):
    given = [steer(positions="generated"), Hook(note_norms, layers=1)]
    with intervene(llm, given):
        tokens = generate(llm, PROMPT, 3)[0].outputs[0].token_ids
    with capture(llm, interventions=given) as trace:
        (output,) = generate(llm, PROMPT, 9, stop_token_ids=[tokens[2]], **REPORTED)
    assert trace.steps.tokens.sum() > trace.dataset.sizes["token"]
    assert_logprobs(engine.path, output, [steered(slice(LENGTH, None))])
    assert_saved_once(trace)


@pytest.mark.engine(POOLING)
def test_pooling_calls_are_changed_too(llm, engine):
    with capture(llm, interventions=steer(requests=1, positions=-2)) as trace:
        llm.embed([PROMPT] * 2, use_tqdm=False)
    for rows, changes in zip(trace, [[], [steered([LENGTH - 2])]], strict=True):
        assert_recorded(rows.compute(), by_hand(engine.path, PROMPT["prompt_token_ids"], changes))


@pytest.mark.engine(MIXTRAL)
def test_appending_and_resuming_go_on_counting(llm, engine, tmp_path):
    ids, given = PROMPT["prompt_token_ids"], steer(requests=[0, 3])
    with pytest.warns(LensWarning, match="names request 3, and the last that ran was 1"):
        collect(llm, [ids] * 2, tmp_path / "a", interventions=given, progress=False)
    collected = collect(llm, [ids] * 4, tmp_path / "a", interventions=given, progress=False)
    collected.save(tmp_path / "b")
    with (
        pytest.warns(LensWarning, match="none of its requests ran"),
        capture(llm, tmp_path / "b", mode="a", interventions=given) as trace,
    ):
        generate(llm, PROMPT, 1)
    assert list(trace.requests.interventions) == ["0", "", "", "0", ""]
    for number, rows in enumerate(trace):
        changes = [steered()] if number in (0, 3) else []
        assert_recorded(rows.compute(), by_hand(engine.path, ids, changes))
    for other in ([], Steer(1, -ADDED, requests=[0, 3]), steer(requests=[0, 3], positions=1)):
        with (
            pytest.raises(LensError, match="differ in interventions"),
            capture(llm, tmp_path / "b", mode="a", interventions=other),
        ):
            pytest.fail("the block was entered")


@pytest.mark.engine(MIXTRAL)
def test_a_rollouts_routing_is_replayed_on_its_tokens_as_a_prompt(llm):
    with capture(llm, interventions=MaskExperts({(0, 1, 2, 3): [0, 1, 2]})) as rollout:
        outputs = generate(llm, [PROMPT, token_prompt(3)], 4)
    with capture(llm, interventions=ForceRouting(rollout)) as replayed:
        generate(llm, [{"prompt_token_ids": fed(output)} for output in outputs], 1)
    np.testing.assert_array_equal(replayed.dataset.expert_ids, rollout.dataset.expert_ids)
    np.testing.assert_allclose(replayed.dataset.resid_post, rollout.dataset.resid_post, atol=1e-4)


@pytest.mark.engine(EAGER)
def test_an_intervention_that_meets_no_row_says_so(llm):
    given = [
        steer(positions="generated"),
        steer(positions=-99),
        steer(requests=5),
        steer(requests=6),
    ]
    with pytest.warns(LensWarning) as caught, intervene(llm, given):
        generate(llm, [PROMPT] * 2, 1)
    notes = [str(warning.message) for warning in caught]
    assert ["left 2 of its requests as they were" in note for note in notes[:2]] == [True, True]
    assert "Intervention 2, Steer(layer=1, vector=<array (128,)>, requests=5), changed" in notes[2]
    assert notes[3:] == ["1 more interventions missed requests too."]
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.engine(EAGER)
def test_a_request_that_moves_up_after_an_abort_is_reported(llm):
    from tests.support.truth import greedy

    def cell():
        with capture(llm, interventions=Steer(0, np.ones(128), requests=1)) as trace:
            for name in ("dropped", "treated", "control"):
                llm.llm_engine.add_request(name, "Hi", greedy(2))
            llm.llm_engine.abort_request(["dropped"])
            while llm.llm_engine.has_unfinished_requests():
                llm.llm_engine.step()
        return trace

    with pytest.warns(LensWarning, match="2 requests moved to a smaller number"):
        trace = cell()
    assert trace.requests.interventions.tolist() == ["0", ""]
