"""Record activations and expert routing from vLLM, and explore them in Jupyter.

>>> with lensvllm.capture(llm, "run.zarr") as trace:
...     llm.generate(prompts)
>>> trace.plot.expert_utilization()
"""

import lazy_loader

__version__ = "0.2.0"

# Every vLLM process imports this package, so the names in __init__.pyi load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `from lensvllm import *` must work where there is no torch, which `reference` and `Rows` need.
__all__ = [name for name in __all__ if name not in ("errors", "reference", "Rows")]
