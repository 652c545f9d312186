"""``estimate_cost``: the FLOPs and bytes of a batch, from a config alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lensvllm.cost.architecture import COMPONENTS, read_architecture
from lensvllm.cost.config import load_config
from lensvllm.cost.counting import CostModel, expected_experts
from lensvllm.cost.precision import read_precision
from lensvllm.cost.work import Work, decode, prefill
from lensvllm.plan.arguments import integer
from lensvllm.units import format_amount, format_parameters
from lensvllm.views.summaries.render import Summarized, Summary

_LARGEST = 10**9


@dataclass(frozen=True, repr=False, eq=False)
class CostEstimate(Summarized):
    """What ``estimate_cost`` returns. Its numbers are the whole model's, for the whole batch.

    >>> cost = estimate_cost("openai-community/gpt2", input_len=99, output_len=9)
    >>> cost.components.decode_bytes / cost.decode_bytes
    """

    parameters: int
    """With the embedding."""
    active_parameters: int
    """Without the routed experts that a token does not visit."""
    weight_bytes: float
    """Scales and zero points included."""
    kv_cache_bytes: float
    """What the batch holds in the cache at its end."""
    prefill_flops: float
    """This and the next three are totals of the phase, over all of its steps."""
    prefill_bytes: float
    decode_flops: float
    decode_bytes: float
    components: pd.DataFrame
    """A column for each of the numbers, and a line for each part of the model: ``embedding``,
    ``attention_projections``, ``attention``, ``mlp``, ``router``, ``experts``, ``shared_experts``,
    ``norms``, ``head`` and ``recurrence``."""
    per_device: pd.DataFrame
    """The same for one of ``tensor_parallel`` devices. Each has a copy of the norms, routers,
    latent down projections and latent cache, and of KV heads if there are fewer than devices."""
    notes: list[str]
    """What was assumed or left out for this model."""
    _summary: Summary = field(kw_only=True)

    def _summarize(self) -> Summary:
        return self._summary


def estimate_cost(
    model: Any,
    *,
    batch: int = 1,
    input_len: int,
    output_len: int,
    tensor_parallel: int = 1,
    dtype: Any = None,
    kv_cache_dtype: Any = None,
    quantization: str | None = None,
) -> CostEstimate:
    """Count a model's parameters, and the FLOPs and bytes moved to serve a batch of requests.

    Prefill is one step, which gives the first token; decode is ``output_len - 1`` steps. FLOPs are
    those of matrix products, with the causal half of attention and the head on sampled rows only.
    Bytes are the weights that each step reads, and the KV cache read and written.

    Args:
        model: A folder, a ``config.json``, a config as a dict or as Transformers' object, or a name
            on the Hugging Face hub. A name needs ``huggingface_hub``, and fetches only the config.
        batch: How many requests run together, each with ``input_len`` and ``output_len`` tokens.
        tensor_parallel: The number of devices for ``per_device``.
        dtype: ``float32``, ``bfloat16`` or ``float16``. Default: the config's. vLLM serves a
            float32 checkpoint in 16 bits unless told otherwise, so give it for those.
        kv_cache_dtype: Those, ``fp8`` or ``int8``. Default: ``dtype``.
        quantization: ``fp8``, ``int8``, ``int4``, ``awq``, ``gptq``, ``mxfp4``, ``nvfp4`` or
            ``none``. Default: the config's, which may also be compressed-tensors or bitsandbytes.

    >>> config = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768}
    >>> config |= {"vocab_size": 50257, "n_positions": 1024}
    >>> cost = estimate_cost(config, batch=8, input_len=512, output_len=128)
    >>> cost.parameters, round(cost.prefill_flops / 1e9)
    (124439808, 735)
    """
    batch = integer(batch, "batch", 1, _LARGEST)
    ranks = integer(tensor_parallel, "tensor_parallel", 1, _LARGEST)
    input_len = integer(input_len, "input_len", 1, _LARGEST)
    output_len = integer(output_len, "output_len", 0, _LARGEST)
    config = load_config(model)
    built = read_architecture(config)
    precision = read_precision(config, dtype, kv_cache_dtype, quantization)
    job = batch, input_len, output_len, built.window
    phases = {"prefill": prefill(*job), "decode": decode(*job)}
    whole, share = (_table(CostModel(built, precision, n), phases, batch) for n in (1, ranks))
    whole = whole.astype({"parameters": "int64", "active_parameters": "int64"})

    notes = built.notes + precision.notes
    if built.experts:
        notes.append(
            "The experts' bytes assume that tokens choose at random. trace.cost() counts the "
            "experts that a run really read."
        )
    if built.positions and input_len + phases["decode"].passes > built.positions:
        notes.append(f"The model cannot run this long: it has {built.positions:,} positions.")
    totals = {name: whole[name].sum().item() for name in whole}
    facts = {
        "model": built.summary,
        "precision": str(precision),
        "job": f"batch {batch:,}; {input_len:,} tokens in and {output_len:,} out, each",
        **_facts(totals, phases),
    }
    lines = pd.concat([whole, whole.sum().to_frame("total").T])
    if ranks > 1:
        lines.loc[f"each of {ranks} devices"] = share.sum()
        facts["each device"] = _memory(share.sum())
    tables = {"components": _readable(lines).rename_axis(None)}
    summary = Summary(f"Cost of {config.name}", facts=facts, tables=tables, notes=notes)
    return CostEstimate(**totals, components=whole, per_device=share, notes=notes, _summary=summary)


def _table(costs: CostModel, phases: dict[str, Work], batch: int) -> pd.DataFrame:
    rows = sum(work.tokens for work in phases.values()) // batch
    columns = {
        "parameters": costs.parameters(),
        "active_parameters": costs.parameters(active=True),
        "weight_bytes": costs.weight_bytes(),
        "kv_cache_bytes": {
            "attention": batch * costs.cache_bytes(rows),
            "recurrence": batch * costs.state_bytes,
        },
    }
    for phase, work in phases.items():
        read = {
            number: work.passes * expected_experts(layer, work.tokens / max(work.passes, 1))
            for number, layer in costs.model.experts.items()
        }
        columns[f"{phase}_flops"] = costs.flops(work)
        columns[f"{phase}_bytes"] = costs.bytes(work, read)
    table = {name: [float(of.get(part, 0)) for part in COMPONENTS] for name, of in columns.items()}
    return pd.DataFrame(table, pd.Index(COMPONENTS, name="component"))


def _facts(totals: dict[str, Any], phases: dict[str, Work]) -> dict[str, str]:
    every, active = (format_parameters(totals[n]) for n in ("parameters", "active_parameters"))
    facts = {
        "parameters": every if every == active else f"{every}, of which {active} are active",
    }
    for phase, work in phases.items():
        if work.tokens:
            flops, moved = totals[f"{phase}_flops"], totals[f"{phase}_bytes"]
            facts[phase] = (
                f"{format_amount(flops / work.tokens, 'FLOP')} and "
                f"{format_amount(moved / work.tokens, 'B')} a token, "
                f"or {float(f'{flops / moved:.3g}'):,g} FLOP a byte"
            )
    return facts | {"memory": _memory(totals)}


def _memory(totals: Any) -> str:
    weights, cache = (format_amount(totals[n], "B") for n in ("weight_bytes", "kv_cache_bytes"))
    return f"{weights} of weights and {cache} of KV cache"


def _readable(lines: pd.DataFrame) -> pd.DataFrame:
    lines = lines[lines.any(axis=1)]
    columns = {
        "parameters": lines["parameters"].map(format_parameters),
        "active": lines["active_parameters"].map(format_parameters),
    }
    for phase in ("prefill", "decode"):
        for name, unit in (("FLOPs", "FLOP"), ("bytes", "B")):
            values = lines[f"{phase}_{name.lower()}"]
            columns[f"{phase} {name}"] = values.apply(format_amount, unit=unit)
    return pd.DataFrame(columns).replace(["0", "0 B", "0 FLOP"], "-")
