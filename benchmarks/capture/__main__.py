"""What recording costs: lensvllm, vllm-lens and nnsight against plain vLLM on the same work.

Each contender's run stands between two runs of the baseline, and is divided by their mean.
"""

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial

from benchmarks.capture.contenders import Compiled, Nnsight, Plain, Remote, VllmLens, Workload

MODELS = {
    "smollm": ("HuggingFaceTB/SmolLM2-135M", "float32"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "bfloat16"),
}
SINGLE = Workload(1, 64, 64)
WARM_UP = Workload(1, 4, 2)
EVERY_LAYER = {"sites": "resid_post"}
ROUTING = {"sites": "router"}
PARTS = ("compiled", "eager", "peers", "features", "memory")
WORKLOADS = ("batch", "one", "prefill")


def paired_ratios(baseline, contenders, rounds):
    """Each contender's ratios to the baseline, and the baseline's own seconds."""
    ratios, seconds = defaultdict(list), [baseline()]
    for _ in range(rounds):
        for name, contender in contenders.items():
            taken = contender()
            seconds.append(baseline())
            ratios[name].append(taken / statistics.mean(seconds[-2:]))
    return ratios, seconds


def spread(values, digits=2):
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def table(title, baseline, contenders, workloads, rounds):
    """``baseline`` and each contender are (engine, *options of its run)."""

    def runner(engine, *options, work):
        # A worker spins for about a second after its last step, on cores that the next one needs.
        if engine is not runner.last:
            time.sleep(1.2)
            # After a long wait, an engine's first run is slower whatever it does.
            engine("run", WARM_UP)
        runner.last = engine
        return engine("run", work, *options)

    runner.last, cells = None, defaultdict(list)
    for work in workloads:
        runs = {name: partial(runner, *how, work=work) for name, how in contenders.items()}
        for how in {how[0]: how for how in (baseline, *contenders.values())}.values():
            runner(*how, work=work)
        ratios, seconds = paired_ratios(partial(runner, *baseline, work=work), runs, rounds)
        cells["Baseline, seconds"].append(spread(seconds))
        for name, values in ratios.items():
            cells[name].append(spread(values))
    print(f"\n| {title} | {' | '.join(map(str, workloads))} |\n{'|---' * (len(workloads) + 1)}|")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |", flush=True)


def after_the_block(plain, untouched, rounds):
    """The engine that was captured many times, against its own speed before the first time."""
    ratios = [plain("run", SINGLE) / statistics.median(untouched) for _ in range(rounds)]
    print(f"\nAfter the block, against before the first: {spread(ratios)}")
    print(f"An empty block, seconds: {spread([plain('run', None, {}) for _ in range(9)], 3)}")


def memory(plain, prompts):
    works = (Workload(count, 64, 2) for count in (prompts, 10 * prompts))
    plain("run", Workload(2, 8, 2), EVERY_LAYER)
    small, large = (plain("peak_memory", work, EVERY_LAYER) for work in works)
    print(f"Peak memory at 10 x the tokens: {large / small:.3f} ({small / 1e9:.2f} GB at 1 x)")


def against_eager(plain, is_moe, workloads, rounds):
    untouched = [plain("run", SINGLE) for _ in range(rounds + 1)][1:]
    contenders = {
        "lensvllm, every layer": (plain, EVERY_LAYER),
        "lensvllm, one layer": (plain, EVERY_LAYER | {"layers": 12}),
    }
    if is_moe:
        contenders["lensvllm, routing"] = plain, ROUTING
    table("Against eager vLLM", (plain,), contenders, workloads, rounds)
    after_the_block(plain, untouched, rounds)


def with_features(plain, workloads, rounds):
    contenders = {f"{size:,} features": (plain, {"features": size}) for size in (16_384, 131_072)}
    table("Against eager vLLM", (plain,), contenders, workloads, rounds)
    for name, (_, options) in contenders.items():
        seconds = [plain("run", None, options) for _ in range(rounds)]
        print(f"An empty block with {name}, seconds: {spread(seconds)}")


def against_compiled(compiled, tapped, is_moe, workloads, rounds):
    control = {"The second engine, before its taps": (tapped,)}
    table("Against compiled vLLM", (compiled,), control, workloads, rounds)
    print(f"\n{tapped('compile_taps')}")
    contenders = {
        "Compiled taps, no block open": (tapped,),
        "Compiled taps, steering": (tapped, None, True),
        **({"Compiled taps, routing": (tapped, ROUTING)} if is_moe else {}),
        "Compiled taps, every layer": (tapped, EVERY_LAYER),
        "Eagerly, every layer": (compiled, EVERY_LAYER),
    }
    table("Against compiled vLLM", (compiled,), contenders, workloads, rounds)


def measure(model, dtype, is_moe, arguments):
    parts, rounds, prompts = arguments.parts, arguments.rounds, arguments.prompts
    print(f"\n## {model}, {dtype}: median (least to most) of {rounds} ratios", flush=True)
    works = {"batch": Workload(prompts, 64, 32), "one": SINGLE, "prefill": Workload(prompts, 64, 1)}
    workloads = [works[name] for name in arguments.workloads]
    peers = [VllmLens, Nnsight] if "peers" in parts else []

    # No more than two engines live at once: each takes 4 to 7 GB on a CPU.
    def beside_peers(title, baseline):
        for kind in peers:
            with Remote(kind, model, dtype) as peer:
                contender = {f"{kind.peer}, every layer, in memory": (peer,)}
                table(title, (baseline,), contender, workloads, rounds)

    if "compiled" in parts:
        with Remote(Compiled, model, dtype) as compiled:
            with Remote(Compiled, model, dtype) as tapped:
                against_compiled(compiled, tapped, is_moe, workloads, rounds)
            beside_peers("Against compiled vLLM", compiled)
    if {"eager", "features", "memory"} & set(parts):
        with Remote(Plain, model, dtype) as plain:
            if "eager" in parts:
                against_eager(plain, is_moe, workloads, rounds)
                beside_peers("Against eager vLLM", plain)
            if "features" in parts:
                with_features(plain, workloads, rounds)
            if "memory" in parts:
                memory(plain, prompts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=32, help="how many in a batch")
    parser.add_argument("--dtype", help="in the place of each model's default here")
    arguments = parser.parse_args()
    for name in arguments.models:
        model, dtype = MODELS[name]
        measure(model, arguments.dtype or dtype, name == "granite", arguments)


if __name__ == "__main__":
    main()
