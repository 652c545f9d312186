"""Record notebooks/data/sample.zarr, the small real trace that opens without vLLM.

    python examples/make_sample.py out/sample.zarr

The committed copy is also the fixture that every release must open, so leave it as it is.
"""

import argparse
import json
from pathlib import Path

from vllm import LLM, SamplingParams

from lensvllm import capture

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = Path(__file__).parents[1] / "notebooks" / "data" / "prompts.json"
PROMPTS_A_DOMAIN = 4
QUESTIONS = {
    "code": "Write one line of Python that reverses a list.",
    "math": "What is 12 * 13?",
    "prose": "Say 你好 and describe the sea 🌊",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    store = parser.parse_args().store

    written = json.loads(PROMPTS.read_text())
    texts = [(d, text) for d in QUESTIONS for text in written[d][:PROMPTS_A_DOMAIN]]
    # Granite's default system message is long, and holds today's date.
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS.values()]

    llm = LLM(
        MODEL,
        dtype="bfloat16",
        max_model_len=256,
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 29,
        gpu_memory_utilization=0.3,
    )
    with capture(llm, store, layers=[12], moe_layers="all") as trace:
        llm.generate([text for _, text in texts], SamplingParams(max_tokens=1, temperature=0))
        llm.chat(chats, SamplingParams(max_tokens=20, temperature=0))
    trace.label(domain=[domain for domain, _ in texts] + list(QUESTIONS))
    print(trace)


if __name__ == "__main__":
    main()
