"""``activation_ranges``: what every linear layer's input reaches, reduced in the workers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lensvllm.analysis.first_tokens import warn_of_first_tokens
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.ranges import check_engine
from lensvllm.errors import UsageError, warn
from lensvllm.interventions.plan import Interventions, as_list
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag, short
from lensvllm.plan.layers import Layers, resolve_layers
from lensvllm.plan.tokens import BUT_FIRST
from lensvllm.ranges.result import Ranges
from lensvllm.ranges.sink import RangesSink
from lensvllm.recording.block import Block
from lensvllm.store.location import Location, StoreLike
from lensvllm.store.range_files import read_ranges

_TOKENS = ("prompt", "generated", "all", *BUT_FIRST.values())


@contextmanager
def activation_ranges(
    llm: Any,
    *,
    tokens: str = "prompt",
    layers: Layers = None,
    experts: bool = True,
    interventions: Interventions = (),
    layer: Layers = NOT_GIVEN,
) -> Iterator[Ranges]:
    """Collect the range of each input channel of every linear layer, over the block's requests.

    Args:
        llm: An ordinary ``vllm.LLM`` with no unfinished requests.
        tokens: Which rows to count: ``"prompt"``, ``"generated"`` or ``"all"``. The last two
            refuse speculative decoding, async scheduling and stop strings. ``"prompt_but_first"``
            and ``"all_but_first"`` leave out position 0.
        layers: An int, a slice or a sequence. Default: all, and what lies outside them (the head).
        experts: Also collect each expert's ranges, over the rows routed to it.
        interventions: Changes to make, in this order. The ranges are those after them.

    >>> with activation_ranges(llm) as ranges:
    ...     llm.generate(calibration_prompts, SamplingParams(max_tokens=1))
    >>> ranges.absmax("model.layers.0.mlp.down_proj")
    """
    layers = one_spelling(layers, layer)
    client, given = Client(llm), as_list(interventions)
    if not isinstance(tokens, str) or tokens not in _TOKENS:
        raise UsageError(
            f"tokens={short(tokens)} is not a selection of rows for ranges. Choose one of "
            f"{', '.join(map(repr, _TOKENS))}."
        )
    experts = flag(experts, "experts")
    check_engine(client.config, tokens)
    facts = discover(client)
    numbers = list(resolve_layers(layers, facts.layer_count, facts.model, "layers"))
    routers = [[n, facts.problem("expert_ids", (n,))] for n in numbers if n in facts.rules]
    sink = RangesSink(tokens, None if layers is None else numbers, routers * experts)
    if tokens in BUT_FIRST:
        warn_of_first_tokens(
            "the ranges inside an MLP",
            facts.first_token_ratios("mlp_hidden", numbers),
            "Keep them to calibrate, since a quantized model meets them too. To study the other "
            f"tokens, use tokens={BUT_FIRST[tokens]!r}.",
        )
    with Block(client, facts, given, [sink]):
        for note in sink.note_missing(facts, experts):
            warn(note)
        yield Ranges(sink.table)


def open_ranges(store: StoreLike) -> Ranges:
    """Read what ``ranges.save`` wrote, from a path or fsspec URL. It needs no vLLM or torch.

    >>> open_ranges("ranges.zarr").table
    """
    table = read_ranges(Location.parse(store))
    return Ranges(lambda: table)
