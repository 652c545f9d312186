"""Engine settings under which a tap would see a shard, a part or nothing of the truth."""

from __future__ import annotations

import os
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


Refusal = tuple[Callable[[Any], bool], str, str]

_REFUSED: list[Refusal] = [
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
_IN_A_PROCESS: list[Refusal] = [
    (
        _above_one("parallel_config.data_parallel_size"),
        "data parallelism inside one engine, except on a server",
        "data_parallel_size=1, and run one LLM for each share of the prompts",
    ),
]
_ON_A_SERVER: list[Refusal] = [
    (
        lambda config: (
            _above_one("parallel_config.data_parallel_size")(config)
            and config.model_config.is_moe
            and not config.model_config.enforce_eager
        ),
        "MoE data parallelism in compiled code: its ranks step together, and one that leaves "
        "compiled code while the others stay has not been proved",
        "--enforce-eager, or with tensor and expert parallelism in its place",
    ),
    (
        _is_set("parallel_config.local_engines_only"),
        "external or hybrid load balancing, where no API server reaches every engine",
        "vLLM's own balancing: no --data-parallel-external-lb, -hybrid-lb or -rank",
    ),
    (
        _is_set("parallel_config.enable_elastic_ep"),
        "elastic expert parallelism, whose new engines would know no open block",
        "enable_elastic_ep=False",
    ),
    (
        _is_set("kv_transfer_config.kv_connector"),
        "a server with a KV connector, whose prompts another engine may compute",
        "no kv_transfer_config",
    ),
    (
        _is_set("speculative_config.enable_adaptive_verification"),
        "a server with adaptive verification, under which one user would get another's rows",
        "enable_adaptive_verification=False in speculative_config",
    ),
    (
        lambda config: os.environ.get("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0") != "0",
        "a server whose clients choose their requests' internal ids",
        "VLLM_DISABLE_REQUEST_ID_RANDOMIZATION unset",
    ),
]


def check_settings(config: Any) -> None:
    _refuse(config, [*_REFUSED, *_IN_A_PROCESS], "Build the LLM")


def check_server_settings(config: Any) -> None:
    _refuse(config, [*_REFUSED, *_ON_A_SERVER], "Start the server")


def _refuse(config: Any, refusals: list[Refusal], verb: str) -> None:
    for applies, what, fix in refusals:
        if applies(config):
            raise UnsupportedError(f"lensvllm cannot record {what}. {verb} with {fix}.")


def is_compiled(config: Any) -> bool:
    return bool(config.compilation_config.mode) or has_graphs(config)


def check_compilable(config: Any) -> None:
    compilation = config.compilation_config
    if not is_compiled(config):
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
