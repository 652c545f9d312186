"""Steer a model's mood by a difference of means, with treated and plain prompts in one batch."""

import argparse
import os
import sys

import lensvllm

# Model-written and model-labelled. The two of a pair differ in little but their mood.
PAIRS = [
    (
        "I had a wonderful day, and I feel so happy.",
        "I had a terrible day, and I feel so miserable.",
    ),
    (
        "The meal was delicious, and the staff were lovely.",
        "The meal was disgusting, and the staff were rude.",
    ),
    (
        "She smiled with joy when she saw her friends.",
        "She cried with grief when she lost her friends.",
    ),
    (
        "This is the best book that I have ever read.",
        "This is the worst book that I have ever read.",
    ),
    (
        "We loved the trip, and everything was beautiful.",
        "We hated the trip, and everything was ugly.",
    ),
    ("He felt proud, grateful and full of hope.", "He felt ashamed, bitter and full of despair."),
    (
        "The concert was amazing, and the crowd was delighted.",
        "The concert was awful, and the crowd was furious.",
    ),
    ("What a great idea, it works perfectly.", "What a stupid idea, it fails completely."),
]
PROMPTS = ["I went to the new restaurant, and the food was", "My first week at work has been"]
# The first token is an attention sink: its huge vector would swamp a mean.
AFTER_THE_FIRST = slice(1, None)


def mood_direction(llm, layer):
    """The mean stream of the happy sentences minus that of the sad ones."""
    from vllm import SamplingParams

    texts = [text for pair in PAIRS for text in pair]
    with lensvllm.capture(llm, sites="resid_post", layers=layer, tokens="prompt") as trace:
        llm.generate(texts, SamplingParams(max_tokens=1), use_tqdm=False)
    trace.label(mood=["happy", "sad"] * len(PAIRS))
    means = trace.select(position=AFTER_THE_FIRST).pool("resid_post").groupby("mood").mean()
    return means.sel(mood="happy") - means.sel(mood="sad")


def continuations(llm, layer, direction, scales):
    """What follows each of the prompts at each scale, by (prompt, scale)."""
    from vllm import SamplingParams

    jobs = [(prompt, scale) for prompt in PROMPTS for scale in scales]
    steers = [
        lensvllm.Steer(layer, direction, scale, requests=request, positions=AFTER_THE_FIRST)
        for request, (_, scale) in enumerate(jobs)
        if scale
    ]
    params = SamplingParams(temperature=0, max_tokens=14)
    with lensvllm.intervene(llm, steers):
        outputs = llm.generate([prompt for prompt, _ in jobs], params, use_tqdm=False)
    return {job: output.outputs[0].text for job, output in zip(jobs, outputs, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layer", type=int, default=20)
    parser.add_argument("--scale", type=float, default=2.0, help="in differences of means")
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM
    from vllm.platforms import current_platform

    # Steering needs none of these. They spare a CPU minutes of compiling and most of its RAM.
    on_cpu = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 1 << 29,
        "gpu_memory_utilization": 0.3,
    }
    options = on_cpu if current_platform.is_cpu() else {}
    llm = LLM(arguments.model, dtype="float32", max_model_len=128, **options)

    scales = (-arguments.scale, 0, arguments.scale)
    try:
        direction = mood_direction(llm, arguments.layer)
        texts = continuations(llm, arguments.layer, direction, scales)
    except lensvllm.LensError as error:
        sys.exit(str(error))
    for prompt in PROMPTS:
        print(f"\n{prompt}")
        for scale in scales:
            print(f"  {scale:+g}: {texts[prompt, scale]!r}")


if __name__ == "__main__":
    main()
