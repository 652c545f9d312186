"""Load a checkpoint into Transformers in its plainest form."""

from __future__ import annotations

import copy
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from lensvllm.engine.client.vocabulary import read_vocabulary
from lensvllm.errors import UnsupportedError
from lensvllm.plan.arguments import choice, flag, valid_path, valid_text
from lensvllm.plan.token_texts import TokenId, token_with_text
from lensvllm.plan.vocabulary import Vocabulary
from lensvllm.units import format_bytes

DTYPES = ("float32", "bfloat16", "float16")


def load_model(
    name_or_path: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Any:
    """Load a causal language model, or a multimodal wrapper of one, on the CPU.

    Attention and experts run as plain PyTorch, with no fused kernel.

    >>> gpt2 = load_model("openai-community/gpt2")
    """
    name, dtype = valid_path(name_or_path, "name_or_path"), choice(dtype, "dtype", DTYPES)
    revision = None if revision is None else valid_text(revision, "revision")
    trust_remote_code = flag(trust_remote_code, "trust_remote_code")
    try:
        import torch
        import transformers
    except ImportError as error:
        raise UnsupportedError(
            f"The reference needs torch and transformers, and {error.name} cannot be imported. "
            "Both come with vLLM: run this where your engine is installed."
        ) from error

    source = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = "AutoModelForImageTextToText" if wrapper else "AutoModelForCausalLM"
        with _original_classes():
            with torch.device("meta"):
                outline = getattr(transformers, auto).from_config(
                    copy.deepcopy(config), trust_remote_code=trust_remote_code
                )
            _require_memory(name, outline.num_parameters() * getattr(torch, dtype).itemsize)
            model, report = getattr(transformers, auto).from_pretrained(
                name,
                dtype=getattr(torch, dtype),
                attn_implementation="eager",
                experts_implementation="eager",
                output_loading_info=True,
                **source,
            )
    except UnsupportedError:
        raise
    except (OSError, ValueError, ImportError) as error:
        raise UnsupportedError(
            f"Transformers cannot load {name} as a language model, so it cannot be the reference. "
            f"It says: {error}"
        ) from error
    # Transformers fills missing weights with random numbers and only warns.
    if missing := sorted(report["missing_keys"]):
        raise UnsupportedError(
            f"{name} lacks {len(missing)} weights that {type(model).__name__} needs, such as "
            f"{missing[0]}, so it cannot be the reference. Use one saved by Transformers."
        )
    return model.eval()


def load_tokenizer(checkpoint: str | os.PathLike[str]) -> Any:
    """``None`` for a checkpoint that was saved without one."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(checkpoint), trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # For some families, Transformers makes an empty tokenizer where it finds none.
    return tokenizer if tokenizer.vocab_size > 16 else None


def checkpoint_token_id(checkpoint: str | os.PathLike[str]) -> TokenId:
    """Finds tokens by their text. The tokenizer is loaded for the first one."""

    @cache
    def loaded() -> tuple[Any, Vocabulary]:
        tokenizer = load_tokenizer(checkpoint) if checkpoint else None
        return tokenizer, read_vocabulary(tokenizer, 0)

    return lambda text, argument: token_with_text(*loaded(), text, argument)


def _require_memory(name: str, needed: int) -> None:
    """Running out would end the user's kernel, and the engine with it."""
    import psutil

    if needed > (available := psutil.virtual_memory().available):
        raise UnsupportedError(
            f"As the reference, {name} takes {format_bytes(needed)} of memory, and "
            f"{format_bytes(available)} is free. Check a smaller model of the same family, or "
            "load one yourself and pass it as reference=."
        )


def _rewritten(value: object) -> bool:
    return isinstance(value, type) and any(
        b.__module__.startswith("vllm.") for b in value.__bases__
    )


@contextmanager
def _original_classes() -> Iterator[None]:
    """Stand fresh copies in for the model classes that an engine in this process has rewritten.

    vLLM's Transformers back end changes the decoder class in place, and from then on
    Transformers cannot build that architecture.
    """
    with ExitStack() as undo:
        for path, module in list(sys.modules.items()):
            if not (path.startswith("transformers") and ".modeling_" in path):
                continue
            classes = {
                name: value
                for name, value in vars(module).items()
                if _rewritten(value) and value.__module__ == path
            }
            if not classes or not module.__spec__ or not module.__spec__.loader:
                continue
            fresh = importlib.util.module_from_spec(module.__spec__)
            module.__spec__.loader.exec_module(fresh)
            # The auto classes look a model up in its package, not in its module.
            for holder in (module, sys.modules[path.rpartition(".")[0]]):
                for name, rewritten in classes.items():
                    if getattr(holder, name, None) is rewritten:
                        undo.callback(setattr, holder, name, rewritten)
                        setattr(holder, name, getattr(fresh, name))
        yield
