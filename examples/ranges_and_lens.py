"""Collect a model's activation ranges for SmoothQuant, then read its layers with the logit lens."""

import argparse
import os
from pathlib import Path

import lensvllm

# Model-written, and far too few to quantize a model with: give --text for that.
CALIBRATION = [
    "The committee met on Tuesday to discuss the budget, and adjourned without a vote.",
    "def fibonacci(n):\n    if n < 2:\n        return n\n    return fibonacci(n - 1)",
    "To solve 3x + 7 = 22, first subtract 7 from both sides, then divide by 3.",
    "Photosynthesis turns sunlight, water and carbon dioxide into sugar and oxygen.",
    "Der schnelle braune Fuchs springt über den faulen Hund.",
    "SELECT name, COUNT(*) FROM orders GROUP BY name HAVING COUNT(*) > 2;",
]
LONGEST = 512


def build(model: str):
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm import LLM
    from vllm.platforms import current_platform

    # lensvllm needs none of these. They spare a CPU minutes of compiling and most of its RAM.
    on_cpu = {
        "enforce_eager": True,
        "kv_cache_memory_bytes": 1 << 29,
        "gpu_memory_utilization": 0.3,
    }
    return LLM(model, max_model_len=LONGEST, **(on_cpu if current_platform.is_cpu() else {}))


def calibrate(llm, texts: list[str], out: Path) -> None:
    import torch
    from vllm import SamplingParams

    encode = llm.get_tokenizer().encode
    prompts = [{"prompt_token_ids": encode(text)[: LONGEST - 1]} for text in texts]
    with lensvllm.activation_ranges(llm) as ranges:
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)

    ranges.save(out / "ranges.zarr", mode="w")
    torch.save(ranges.act_scales(), out / "act_scales.pt")
    ranges.plot.outlier_channels().write_html(out / "ranges.html")
    hardest = ranges.table.nlargest(5, "ratio")[["absmax", "peak_channel", "ratio"]]
    print(f"{ranges}\n\nHardest to quantize, by the peak's ratio to the median channel:")
    print(hardest.round(1).to_string())


def read_layers(llm, prompt: str, out: Path) -> None:
    from vllm import SamplingParams

    with lensvllm.capture(llm, out / "lens.zarr", sites="lens", mode="w") as trace:
        (output,) = llm.generate(
            prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False
        )

    trace.plot.logit_lens(0).write_html(out / "lens.html")
    ranks = trace[0].lens_rank.isel(position=-1).to_series()
    behind = ranks.index[ranks > 0]
    settled = behind.max() + 1 if len(behind) else 0
    print(f"\nAfter {prompt!r} comes {output.outputs[0].text!r}.")
    print(f"It leads from layer {settled} on. Its rank by layer: {ranks.tolist()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="calibration text, one sample a line")
    parser.add_argument(
        "--prompt", default="The Eiffel Tower is in the city of", help="for the lens"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results")
    arguments = parser.parse_args()
    try:
        lines = arguments.text.read_text("utf-8").splitlines() if arguments.text else CALIBRATION
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read --text: {error}")
    if not (texts := [line for line in lines if line.strip()]):
        parser.error(f"{arguments.text} holds no text.")
    arguments.out.mkdir(parents=True, exist_ok=True)

    llm = build(arguments.model)
    calibrate(llm, texts, arguments.out)
    read_layers(llm, arguments.prompt, arguments.out)
    print(f"\nIn {arguments.out}: ranges.zarr, act_scales.pt, ranges.html, lens.zarr, lens.html")


if __name__ == "__main__":
    main()
