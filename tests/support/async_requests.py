"""Requests to an ``AsyncLLM``."""

import asyncio
import itertools

# An AsyncLLM lives as long as its first loop, so a host has one. It runs only during a call.
RUNNER = asyncio.Runner()
_NUMBERS = itertools.count()


def stream(engine, prompt, max_tokens=4, name=None, **options):
    from vllm import SamplingParams

    options = {"temperature": 0, "ignore_eos": True, **options}
    params = SamplingParams(max_tokens=max_tokens, **options)
    return engine.generate(prompt, params, name or f"test-{next(_NUMBERS)}")


async def last(outputs):
    return [output async for output in outputs][-1]


async def answer(engine, prompt, max_tokens=4, name=None, **options):
    """With every sample in it."""
    from vllm.sampling_params import RequestOutputKind

    options = {"output_kind": RequestOutputKind.FINAL_ONLY, **options}
    return await last(stream(engine, prompt, max_tokens, name, **options))


async def answers(engine, prompts, max_tokens=4, **options):
    return await asyncio.gather(*(answer(engine, one, max_tokens, **options) for one in prompts))
