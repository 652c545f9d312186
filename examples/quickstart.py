"""Capture a mixture of experts, and draw which experts its tokens visit."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import lensvllm

PROMPTS = [
    "The capital of France is Paris, a city known for",
    "Once upon a time, in a village at the edge of a dark forest,",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "SELECT name, COUNT(*) FROM orders GROUP BY name HAVING",
    "To solve 3x + 7 = 22, first subtract 7 from both sides:",
    "Photosynthesis turns sunlight, water and carbon dioxide into",
    "Der schnelle braune Fuchs springt über den faulen",
    "Dear hiring manager, I am writing to apply for",
]


@contextlib.contextmanager
def logging_to(log: Path):
    """Send this process's output, and that of the engine's processes, to a file."""
    sys.stdout.flush()
    terminal = {stream: os.dup(stream) for stream in (1, 2)}
    with log.open("w") as file:
        for stream in terminal:
            os.dup2(file.fileno(), stream)
        try:
            yield
        finally:
            sys.stdout.flush()
            for stream, saved in terminal.items():
                os.dup2(saved, stream)


def record(model: str, store: Path) -> lensvllm.Trace:
    from vllm import LLM, SamplingParams
    from vllm.platforms import current_platform

    options = {}
    if current_platform.is_cpu():
        # Capture needs none of these. They spare a CPU minutes of compiling and most of its RAM.
        options = {
            "enforce_eager": True,
            "kv_cache_memory_bytes": 1 << 30,
            "gpu_memory_utilization": 0.3,
        }
    llm = LLM(model, max_model_len=256, **options)

    with lensvllm.capture(llm, store, mode="w") as trace:
        llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=24))
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    log, page, store = (arguments.out / f"quickstart.{end}" for end in ("log", "html", "zarr"))
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")

    print(f"Running {arguments.model}; the first run downloads it. Engine log: {log}")
    try:
        with logging_to(log):
            trace = record(arguments.model, store)
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}\nThe engine's log is in {log}.")

    print(f"\n{trace}\n")
    if "expert_ids" in trace.dataset:
        shares = trace.experts.utilization()
        busiest = shares[shares.argmax(...)]
        print(
            f"Busiest: expert {busiest.expert.item()} of layer {busiest.moe_layer.item()} takes "
            f"{busiest.item():.0%} of the tokens; by chance it would take {shares.mean():.0%}."
        )
        figure = trace.plot.expert_utilization()
    else:
        print("This model has no experts, so the figure shows the residual stream's norm.")
        figure = trace.plot.norms()
    figure.write_html(page, include_plotlyjs=True)
    print(f"Figure: {page}")


if __name__ == "__main__":
    main()
