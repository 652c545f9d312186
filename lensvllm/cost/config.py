"""Finding a model's config, and reading its settings under their many spellings."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lensvllm.errors import UnsupportedError, UsageError, WrongTypeError
from lensvllm.plan.arguments import is_integer, short, valid_path

_LARGEST_FILE = 16 << 20
_LARGEST_SIZE = 1 << 31
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SPELLINGS = {
    "hidden_size": ("n_embed", "hidden_size", "n_embd"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer", "num_layers"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
    "vocab_size": ("padded_vocab_size", "vocab_size"),
    "intermediate_size": ("intermediate_size", "ffn_hidden_size", "n_inner"),
    "head_dim": ("head_dim", "kv_channels", "attention_head_dim"),
    "num_kv_heads": ("num_kv_heads", "n_head_kv"),
    "n_positions": ("n_positions", "max_position_embeddings"),
    "num_experts": ("num_local_experts", "n_routed_experts", "num_experts"),
    "num_experts_per_tok": ("moe_topk", "top_k_experts", "num_experts_per_tok"),
    "dtype": ("dtype", "torch_dtype"),
}


class Config:
    """A setting that is ``null`` counts as absent."""

    def __init__(self, values: Mapping[str, Any], name: str) -> None:
        self.values, self.name = values, name

    def get(self, key: str, default: Any = None) -> Any:
        given = (self.values.get(spelling) for spelling in _SPELLINGS.get(key, (key,)))
        return next((value for value in given if value is not None), default)

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.refusal(f"its {key} is {short(value)}, where true or false belongs")
        return bool(value)

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        return self._checked(key, self.get(key, default), least)

    def sizes(self, key: str, default: int | None = None, least: int = 1) -> list[int]:
        """One for each layer, from a number or a list."""
        value, layers = self.get(key, default), self.size("num_hidden_layers")
        values = value if isinstance(value, list | tuple) else [value] * layers
        if len(values) != layers:
            raise self.refusal(f"its {key} lists {len(values)} values for {layers} layers")
        return [self._checked(key, one, least) for one in values]

    def refusal(self, why: str, advice: str = "Correct the config.") -> UnsupportedError:
        return UnsupportedError(f"The cost of {self.name} cannot be counted: {why}. {advice}")

    def _checked(self, key: str, value: Any, least: int) -> int:
        if value is None:
            raise self.refusal(
                f"its config has no {' or '.join(_SPELLINGS.get(key, (key,)))}",
                "Pass a dict that has it, or Transformers' config object, which fills in defaults.",
            )
        if not is_integer(value) or not least <= value <= _LARGEST_SIZE:
            raise self.refusal(
                f"its {key} is {short(value)}, not an integer from {least} to {_LARGEST_SIZE:,}"
            )
        return int(value)


def load_config(model: Any) -> Config:
    """From a dict, Transformers' config object, a folder, a JSON file or a name on the hub."""
    if isinstance(model, str | os.PathLike):
        return Config(_read(_locate(model)), os.fspath(model))
    values = model.to_dict() if hasattr(model, "to_dict") else model
    if not isinstance(values, Mapping):
        raise WrongTypeError(
            f"model= must be a folder, a name on the Hugging Face hub or a config as a dict, not "
            f"{type(model).__name__}. For a vllm.LLM, pass llm.model_config.hf_config."
        )
    kind = values.get("model_type")
    return Config(values, str(values.get("_name_or_path") or f"this {kind or 'unnamed'} model"))


def _locate(model: str | os.PathLike[str]) -> str:
    path = os.path.expanduser(valid_path(model, "model"))
    if os.path.exists(path):
        return os.path.join(path, "config.json") if os.path.isdir(path) else path
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or model.endswith(".json"):
        raise UsageError(
            f"There is no folder or file {short(path)}, and it is not a name on the Hugging Face "
            "hub, such as 'openai-community/gpt2'. Check the path."
        )
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UsageError(
            f"There is no folder {short(model)}, and fetching a config by name needs "
            "huggingface_hub. Run `pip install huggingface_hub`, or pass the config's folder, "
            "file or dict."
        ) from None
    try:
        return str(hf_hub_download(model, "config.json"))
    # The hub's errors have no common base: some are its HTTP client's.
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"There is no folder {short(model)}, and its config.json could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}: {reason}). Check the name, run `hf auth "
            "login` for a gated model, or pass the config's folder, file or dict."
        ) from error


def _read(path: str) -> dict[str, Any]:
    advice = "Pass a model's folder, or its config.json."
    try:
        with Path(path).open("rb") as file:
            text = file.read(_LARGEST_FILE + 1)
        values = json.loads(text) if len(text) <= _LARGEST_FILE else None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. {advice}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}. {advice}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} is not a model's config. {advice}")
    return values
