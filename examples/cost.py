"""What a token costs at each batch size: the estimate from the config, then a measured run."""

import argparse
import os
from pathlib import Path

import pandas as pd

import lensvllm

# Model-written openings on different subjects, so that a batch's tokens route differently.
PROMPTS = [
    "The capital of France is Paris, a city known for",
    "def fibonacci(n):\n    if n < 2:\n",
    "To solve 3x + 7 = 22, first",
    "Once upon a time, at the edge of a dark forest,",
    "SELECT name, COUNT(*) FROM orders GROUP BY",
    "Photosynthesis turns sunlight and water into",
    "Der schnelle braune Fuchs springt über den",
    "Dear hiring manager, I am writing to",
]


def record(model: str, batches: list[int], output_len: int, store: Path) -> lensvllm.Trace:
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    options = {}
    if current_platform.is_cpu():
        options = {"kv_cache_memory_bytes": 1 << 29, "gpu_memory_utilization": 0.3}
    # Every step is recorded, and so runs eagerly: compiling would only delay the start.
    llm = LLM(model, max_model_len=256, enforce_eager=True, **options)
    params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True)
    # An engine's first steps are slower than the rest.
    llm.generate(PROMPTS[0], SamplingParams(temperature=0, max_tokens=2), use_tqdm=False)

    sites = "expert_ids" if llm.model_config.is_moe else "embed"
    with lensvllm.capture(llm, store, sites=sites, mode="w", progress=False) as trace:
        for batch in batches:
            llm.generate(PROMPTS[:batch], params, use_tqdm=False)
    return trace


def decode_by_batch(steps: pd.DataFrame, batches: list[int]) -> pd.DataFrame:
    decode = steps[(steps.phase == "decode") & steps.requests.isin(batches)]
    decode = decode.assign(
        ms_per_token=decode.seconds / decode.tokens * 1e3,
        mb_per_token=decode.bytes / decode.tokens / 1e6,
    )
    columns = ["ms_per_token", "mb_per_token", "flops_utilization", "bandwidth_efficiency"]
    columns += [name for name in ("experts_read", "experts_at_random") if name in steps]
    return decode.groupby("requests")[columns].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--batches", type=int, nargs="+", default=[1, 2, 4, 8], choices=range(1, len(PROMPTS) + 1))
    add("--output-len", type=int, default=12)
    add("--peak-flops", type=float, help="such as 989e12 (default: measured)")
    add("--peak-bandwidth", type=float, help="such as 3.35e12 (default: measured)")
    add("--out", type=Path, default=Path("out"), help="folder for the results")
    arguments = parser.parse_args()
    model, batches, output_len = arguments.model, arguments.batches, arguments.output_len
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")

    estimate = lensvllm.estimate_cost(
        model, batch=max(batches), input_len=12, output_len=output_len
    )
    print(estimate, end="\n\n", flush=True)

    arguments.out.mkdir(parents=True, exist_ok=True)
    trace = record(model, batches, output_len, arguments.out / "cost.zarr")
    cost = trace.cost(peak_flops=arguments.peak_flops, peak_bandwidth=arguments.peak_bandwidth)
    print(cost, end="\n\n")
    print("Mean decode step, by batch size:")
    print(decode_by_batch(cost.steps, batches).round(2).to_string())
    page = arguments.out / "cost.html"
    cost.plot().write_html(page, include_plotlyjs=True)
    print(f"\nTimeline: {page}")


if __name__ == "__main__":
    main()
