"""Engine settings under which a tap would see a shard, a part or nothing of the truth."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from lensvllm.engine.cuda_graphs import has_graphs
from lensvllm.errors import UnsupportedError


def _get(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def _above_one(path: str) -> Callable[[Any], bool]:
    return lambda config: (_get(config, path) or 1) > 1


def _is_set(path: str) -> Callable[[Any], bool]:
    return lambda config: bool(_get(config, path))


_REFUSED: list[tuple[Callable[[Any], bool], str, str]] = [
    (
        _above_one("parallel_config.prefill_context_parallel_size"),
        "prefill context parallelism, which splits a prompt's rows between ranks",
        "prefill_context_parallel_size=1",
    ),
    (
        _above_one("parallel_config.decode_context_parallel_size"),
        "decode context parallelism",
        "decode_context_parallel_size=1",
    ),
    (
        _is_set("parallel_config.use_sequence_parallel_moe"),
        "sequence parallelism in MoE layers, which leaves each rank a share of the tokens",
        "data_parallel_size=1",
    ),
    (
        _is_set("parallel_config.enable_hc_sp"),
        "sequence parallelism, which leaves each rank a share of the tokens",
        "enable_hc_sp=False",
    ),
    (
        _is_set("parallel_config.use_ubatching"),
        "micro-batching (dual-batch overlap), which runs each layer on parts of a batch",
        "enable_dbo=False and no ubatch_size",
    ),
    (
        _above_one("parallel_config.data_parallel_size"),
        "data parallelism inside one engine, where routers see other ranks' tokens",
        "data_parallel_size=1, and run one LLM for each share of the prompts",
    ),
    (
        lambda config: (
            _get(config, "parallel_config.distributed_executor_backend") == "external_launcher"
            and _above_one("parallel_config.world_size")(config)
        ),
        "the external launcher, under which an LLM reaches only one of its ranks",
        "distributed_executor_backend='mp' or 'ray'",
    ),
    (
        _is_set("cache_config.kv_sharing_fast_prefill"),
        "kv_sharing_fast_prefill, which runs later layers on few of the rows",
        "kv_sharing_fast_prefill=False",
    ),
    (
        _is_set("model_config.is_encoder_decoder"),
        "an encoder-decoder model",
        "a decoder-only model",
    ),
    (
        _is_set("model_config.is_diffusion"),
        "a diffusion model, which computes each position many times",
        "an autoregressive model",
    ),
]


def check_settings(config: Any) -> None:
    for applies, what, fix in _REFUSED:
        if applies(config):
            raise UnsupportedError(f"lensvllm cannot record {what}. Build the LLM with {fix}.")


def check_compilable(config: Any) -> None:
    compilation = config.compilation_config
    if not compilation.mode and not has_graphs(config):
        raise UnsupportedError(
            "This LLM has no compiled code or CUDA graphs to put taps in, so capture costs it "
            "little as it is. For the speed of both, build it without enforce_eager."
        )
    if compilation.mode.name == "STOCK_TORCH_COMPILE":
        raise UnsupportedError(
            "Taps cannot be compiled in under stock torch.compile, which traces again as shapes "
            "change. Build the LLM with vLLM's default compilation mode."
        )
    if not isinstance(config.additional_config, dict):
        raise UnsupportedError(
            "Compiled taps need a key of their own in vLLM's compile cache. Build the LLM with a "
            "dict as additional_config."
        )


def is_tested_version(version: str) -> bool:
    return re.match(r"0\.3[2-5](\D|$)", version) is not None
