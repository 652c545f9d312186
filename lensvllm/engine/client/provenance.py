"""What a store records of the engine, so that a run can be repeated."""

from __future__ import annotations

import hashlib
import json
import platform
import sys
from datetime import UTC, datetime
from typing import Any

from lensvllm.engine.client.engine_client import EngineClient
from lensvllm.engine.discovery.model_facts import EngineSettings, ModelFacts

_LIBRARIES = ("lensvllm", "vllm", "torch", "transformers", "zarr")
_NOT_OF_THE_MODEL = ("transformers_version", "_name_or_path")


def engine_settings(client: EngineClient) -> EngineSettings:
    config, model = client.config, client.config.model_config
    parallel, speculation = config.parallel_config, config.speculative_config
    engines = parallel.data_parallel_size
    settings = EngineSettings(
        is_moe=bool(model.is_moe),
        vocabulary_size=int(model.get_vocab_size()),
        generates=model.runner_type == "generate",
        has_lora=config.lora_config is not None,
        versions=versions(),
        model={
            "revision": client.revision,
            "dtype": str(model.dtype).removeprefix("torch."),
            "quantization": model.quantization,
            "config": plain_config(model.hf_config),
        },
        parallel={
            "tensor": parallel.tensor_parallel_size,
            "pipeline": parallel.pipeline_parallel_size,
            "expert": bool(parallel.enable_expert_parallel),
            "placement": str(parallel.expert_placement_strategy),
            "rebalanced": bool(parallel.enable_eplb),
            **({"data": engines} if engines > 1 else {}),
        },
        engine={
            "enforce_eager": bool(model.enforce_eager),
            "seed": model.seed,
            "max_model_len": model.max_model_len,
            "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
            "kv_cache_dtype": str(config.cache_config.cache_dtype),
            "speculation": speculation and str(speculation.method),
        },
    )
    # Some of vLLM's texts, such as a hub model's revision, are of subclasses of str.
    return EngineSettings(**json.loads(json.dumps(vars(settings))))


def model_provenance(facts: ModelFacts) -> dict[str, Any]:
    """What must stay the same for all rows of a store."""
    return {"model": facts.model, **facts.settings.model}


def plain_config(config: Any) -> Any:
    own = {name: value for name, value in config.to_dict().items() if name not in _NOT_OF_THE_MODEL}
    # Infinities are not JSON, and a store must open anywhere.
    return json.loads(json.dumps(own, default=str), parse_constant=str)


def versions() -> dict[str, str]:
    loaded = {n: str(sys.modules[n].__version__) for n in _LIBRARIES if sys.modules.get(n)}
    return {**loaded, "python": platform.python_version()}


def _weights(facts: ModelFacts) -> dict[str, str]:
    """From each way of sampling the weights to what it found. See ``store/weights.py``.

    Kernels and ranks arrange weights in their own ways, which only the norms escape.
    """
    workers = sorted(facts.workers, key=lambda worker: worker["rank"])
    form = [[w["weights"]["form"], w["model_class"], w["hardware"]] for w in workers]
    norms = {name: one for w in workers[::-1] for name, one in w["weights"]["norms"].items()}
    return {
        f"all-{_digest([form, facts.settings.versions['vllm']])}": _digest(
            [w["weights"]["values"] for w in workers]
        ),
        f"norms-{_digest([sorted(norms), workers[0]['model_class']])}": _digest(norms),
    }


def _digest(plain: Any) -> str:
    return hashlib.blake2b(json.dumps(plain, sort_keys=True).encode(), digest_size=8).hexdigest()


def run_provenance(facts: ModelFacts) -> dict[str, Any]:
    """What may differ between the captures that went into a store."""
    settings, worker = facts.settings, facts.workers[0]
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions() | settings.versions,
        "weights": _weights(facts),
        "parallel": settings.parallel,
        "engine": {
            "runner": worker["runner"],
            "model_class": worker["model_class"],
            "device": worker["device"].split(":")[0],
            "hardware": worker["hardware"],
            **settings.engine,
        },
    }
