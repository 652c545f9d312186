"""``compile_taps``: put taps into a running engine's compiled code."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from lensvllm.compiled_taps.proof import TapProof
from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.client.interrupts import deferred_interrupt
from lensvllm.engine.client.offline_llm.client import Client
from lensvllm.engine.client.stage_plans import tap_plans
from lensvllm.engine.client.support_checks import check_compilable
from lensvllm.engine.protocol import StagePlan
from lensvllm.errors import EngineError, LensError, UnsupportedError
from lensvllm.plan.argument_aliases import NOT_GIVEN, one_spelling
from lensvllm.plan.arguments import flag, number
from lensvllm.plan.layers import Layers, format_layers
from lensvllm.progress import stage_bar
from lensvllm.recording.options import CaptureOptions
from lensvllm.recording.planning import plan_recording
from lensvllm.units import format_bytes
from lensvllm.views.summaries.render import Summarized, Summary

_STAGES = 4


class CompiledTaps(Summarized):
    """What ``compile_taps`` returns. As a context manager, it removes the taps at its end.

    >>> with compile_taps(llm, layers=[2]) as taps:
    ...     print(taps)
    """

    def __init__(
        self, client: EngineClient, sites: dict[str, list[int]], memory: list[dict[str, int]]
    ) -> None:
        self._client, self._mark = client, secrets.token_hex(8)
        self.sites = sites
        """The layers of each tapped site."""
        self.buffer_rows: int = memory[0]["rows"]
        """The most rows of a step that goes through the fixed buffers, and so through a graph."""
        self.buffer_bytes: int = max(worker["needed"] for worker in memory)
        """What the buffers take on a device, at most."""
        self.error = 0.0
        """The largest median relative error against an eager capture, when they were proved."""

    def remove(self) -> None:
        """Give the engine its own compiled code back. Once these taps are gone, this does nothing.

        >>> compile_taps(llm, layers=[2]).remove()
        """
        present = self._client.ask("compiled_taps")[0]
        if present and present["mark"] == self._mark:
            _remove(self._client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _summarize(self) -> Summary:
        sites = {
            site: f"layers {format_layers(layers)}" if layers else "before layer 0"
            for site, layers in self.sites.items()
        }
        facts = {
            "buffers": f"{format_bytes(self.buffer_bytes)} a device, for {self.buffer_rows} rows",
            "proof": f"within {self.error:.1g} of an eager capture",
        }
        return Summary("CompiledTaps", self._client.model, facts=sites | facts, in_brackets=True)


def compile_taps(
    llm: Any,
    sites: str | Iterable[str] | None = None,
    layers: Layers = None,
    moe_layers: Layers | str = None,
    *,
    tolerance: float | None = None,
    progress: bool = True,
    layer: Layers = NOT_GIVEN,
    moe_layer: Layers | str = NOT_GIVEN,
) -> CompiledTaps:
    """Compile taps into the model, so that the blocks that they cover stay in compiled code.

    This takes about as long as compiling did when the engine started. It ends by proving the taps
    against an eager capture, and takes them out again if the two differ. It replaces earlier taps.

    A block is covered if it records only these sites and layers, in any way, and changes only
    them, with ``Steer``, ``SteerFeature``, ``Ablate``, ``MaskExperts`` and ``BiasRouter``. Any
    other runs eagerly.

    Args:
        llm: A ``vllm.LLM`` built without ``enforce_eager``, with no unfinished requests.
        sites: Any of ``embed``, ``resid_post``, ``attn_out``, ``resid_mid``, ``mlp_out`` and
            ``"router"``. ``"lens"`` and ``"logprobs"`` tap the layers that they are read from. The
            default is ``resid_post``, plus ``router`` on an MoE model.
        layers: As for ``capture``. Default: all.
        moe_layers: As for ``capture``. Default: the MoE layers among ``layers``.
        tolerance: Of the proof's median relative errors. By default 0.005 in float32, 0.03 in
            float16, 0.15 in bfloat16, 0.2 if quantized.
        progress: Show a bar.

    >>> taps = compile_taps(llm)
    >>> with capture(llm, interventions=Ablate(1)) as trace:
    ...     outputs = llm.generate(prompts, use_tqdm=False)
    >>> print(trace.steps.eager.any())
    False
    >>> taps.remove()
    """
    layers = one_spelling(layers, layer)
    moe_layers = one_spelling(moe_layers, moe_layer, "moe_layer")
    client, progress = Client(llm), flag(progress, "progress")
    if tolerance is not None:
        tolerance = number(tolerance, "tolerance", 0)
    return install_taps(client, CaptureOptions(sites, layers, moe_layers), tolerance, progress)


def install_taps(
    client: EngineClient, options: CaptureOptions, tolerance: float | None, progress: bool
) -> CompiledTaps:
    check_compilable(client.config)
    facts = discover(client)
    plans = tap_plans(facts, plan_recording(facts, options, adds_deepstack=False))
    plan = {"stages": [plan.to_dict() for plan in plans], "dtype": facts.stream_dtype}
    if facts.compiled_places is not None:
        _remove(client)
    memory = client.ask("taps_memory", **plan)
    _require_room(memory)
    taps = CompiledTaps(client, _layers_by_site(plans), memory)
    with stage_bar("Compiling taps", _STAGES, progress) as begin, ExitStack() as undo:
        begin("capturing eagerly")
        proof = TapProof(client, facts, taps.sites, taps.buffer_rows, tolerance)
        undo.callback(_remove, client)
        with _alone(client):
            begin(f"compiling, with {format_bytes(taps.buffer_bytes)} of buffers")
            _step(client, "compile_taps", mark=taps._mark, **plan)
            begin("capturing graphs")
            _step(client, "capture_graphs")
        begin("comparing")
        taps.error = proof.compare()
        undo.pop_all()
    return taps


def _layers_by_site(plans: list[StagePlan]) -> dict[str, list[int]]:
    sites: dict[str, list[int]] = {}
    for tap in (tap for plan in plans for tap in plan.taps):
        sites.setdefault(tap.site, []).extend([] if tap.layer is None else [tap.layer])
    return {site: sorted(layers) for site, layers in sites.items()}


def _require_room(memory: list[dict[str, int]]) -> None:
    for rank, worker in enumerate(memory):
        if worker["needed"] > worker["spare"]:
            raise UnsupportedError(
                f"The taps' buffers need {format_bytes(worker['needed'])} for {worker['rows']} "
                f"rows, and worker {rank} can spare {format_bytes(worker['spare'])}. Tap fewer "
                "layers or sites, or build the LLM with a lower gpu_memory_utilization or "
                "max_num_seqs."
            )


@contextmanager
def _alone(client: EngineClient) -> Iterator[None]:
    """The model cannot run until it is compiled again, so an interrupt must wait for that."""
    with client.exclusive(), deferred_interrupt(), client.shielded():
        yield


def _step(client: EngineClient, operation: str, **arguments: Any) -> None:
    try:
        client.ask(operation, **arguments)
    except LensError as error:
        raise EngineError(
            f"The taps could not be compiled into {client.model}, so blocks go on running "
            f"eagerly. Try fewer sites. {error}"
        ) from error


def _remove(client: EngineClient) -> None:
    with _alone(client):
        client.ask("remove_taps")
