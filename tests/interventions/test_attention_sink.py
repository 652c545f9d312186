"""On Granite, where one expert builds the attention sink, what would undo it unasked warns."""

import warnings
from contextlib import contextmanager

import pytest

import lensvllm
from lensvllm import Ablate, BiasRouter, ForceRouting, MaskExperts, ScaleExperts, Steer
from tests.support.fleet import GRANITE, MIXTRAL_HERE
from tests.support.truth import generate

TEXT = "The old dog slept by the stove all day."
LAYER, EXPERT = 5, 4
LATER = slice(1, None)


@contextmanager
def expect(*warning):
    """Exactly one warning, which has each of these texts; or without any, none."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    said = [str(one.message) for one in caught if one.category is lensvllm.LensWarning]
    assert len(said) == bool(warning), said
    assert all(text in said[0] for text in warning), said


def enter(block):
    with block:
        pass


@pytest.mark.engine(GRANITE)
def test_a_change_that_undoes_the_sink_warns_unless_it_names_its_positions(llm):
    ones = [1.0] * 1024
    for make in [
        lambda **at: MaskExperts({LAYER: [EXPERT]}, **at),
        lambda **at: ScaleExperts({LAYER: [EXPERT]}, 0.0, **at),
        lambda **at: BiasRouter({LAYER: [EXPERT]}, -5.0, **at),
        lambda **at: ForceRouting({LAYER: range(8, 16)}, **at),
        lambda **at: Ablate(LAYER, "mlp_out", **at),
        lambda **at: Steer(12, ones, match_norm=True, **at),
    ]:
        with expect("First tokens can decide", "positions=slice(1, None)"):
            enter(lensvllm.intervene(llm, make(), make()))
        with expect():
            enter(lensvllm.intervene(llm, make(positions=LATER), make(positions="all")))
    harmless = [MaskExperts({LAYER: [9], 12: range(16)}), Ablate(12, "mlp_out"), Steer(12, ones)]
    with expect():
        enter(lensvllm.intervene(llm, harmless))


@pytest.mark.engine(GRANITE)
def test_knock_out_does_not_take_a_broken_sink_for_a_domains_loss(llm):
    def increase(**options):
        masks = {"prose": {LAYER: [EXPERT]}}
        with expect():
            result = lensvllm.knock_out(llm, masks, {"prose": TEXT}, controls=1, **options)
        return result.table.increase.item()

    assert abs(increase()) < 0.2
    assert increase(positions="all") > 2


@pytest.mark.engine(GRANITE)
def test_means_and_ranges_that_hold_the_sink_warn(llm):
    def read(block):
        with block as result:
            generate(llm, [TEXT, TEXT], 1)
        return result

    with expect("pool='mean'", "tokens='prompt_but_first'"):
        read(lensvllm.capture(llm, layers=12, tokens="prompt", pool="mean"))
    with expect():
        read(lensvllm.capture(llm, layers=12, tokens="prompt_but_first", pool="mean"))
        trace = read(lensvllm.capture(llm, sites="mlp_out", layers=[LAYER, 12]))
    with expect("Ablate's mean", f"layer {LAYER}", "trace.select(position=slice(1, None))"):
        ablate = Ablate([12, LAYER], "mlp_out", mean=trace, positions=LATER)
        enter(lensvllm.intervene(llm, ablate))
    with expect():
        ablate = Ablate(LAYER, "mlp_out", mean=trace.select(position=LATER), positions=LATER)
        enter(lensvllm.intervene(llm, ablate))
    with expect("the ranges", f"layer {LAYER}", "tokens='prompt_but_first'"):
        whole = read(lensvllm.activation_ranges(llm, layers=LAYER))
    with expect():
        later = read(lensvllm.activation_ranges(llm, layers=LAYER, tokens="prompt_but_first"))
    assert whole.table.absmax.max() > 5 * later.table.absmax.max()


@pytest.mark.engine(MIXTRAL_HERE)
def test_a_model_without_a_sink_gives_no_warning(llm):
    changes = [Ablate(None, "mlp_out"), Steer(None, [1.0] * 128, match_norm=True)]
    with expect():
        with lensvllm.capture(llm, pool="mean", interventions=changes):
            generate(llm, TEXT, 1)
        with lensvllm.activation_ranges(llm, layers=1):
            generate(llm, TEXT, 1)
