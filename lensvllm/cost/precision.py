"""How many bytes a weight and a cached number take."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lensvllm.cost.config import Config
from lensvllm.errors import UsageError, did_you_mean
from lensvllm.plan.arguments import is_several, short

_DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2}
_OTHER_NAMES = {"float": "float32", "half": "float16"}
_CACHES = _DTYPES | dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "int8"), 1)
# A group of 128 has a 16-bit scale and a 4-bit zero point; one of FP4 has an 8-bit scale.
_BITS = {
    **dict.fromkeys(("fp8", "int8"), 8.0),
    **dict.fromkeys(("awq", "gptq"), 4 + 20 / 128),
    "int4": 4.0,
    "mxfp4": 4 + 8 / 32,
    "nvfp4": 4 + 8 / 16,
}
_QUANTIZED = frozenset({"attention_projections", "mlp", "experts", "shared_experts"})
_EXCEPTIONS = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")
_NEVER_QUANTIZED = re.compile(r"head|embed|norm|router|gate\$?$|vision|visual|projector")
_ALL_ATTENTION = re.compile(r"\D*self_attn[.*]*")


@dataclass(frozen=True)
class Precision:
    dtype: str
    kv_cache_dtype: str
    quantization: str | None
    bits: float
    """Of a quantized weight, with its share of scales and zero points."""
    quantized: frozenset[str]
    notes: list[str]

    @property
    def plain_bytes(self) -> int:
        return _DTYPES[self.dtype]

    @property
    def cache_bytes(self) -> int:
        return _CACHES[self.kv_cache_dtype]

    def matrix_bytes(self, component: str) -> float:
        return self.bits / 8 if component in self.quantized else self.plain_bytes

    def __str__(self) -> str:
        weights = f"{self.quantization} weights of {self.bits:.3g} bits in " * bool(self.quantized)
        cache = f", KV cache in {self.kv_cache_dtype}" * (self.kv_cache_dtype != self.dtype)
        return f"{weights}{self.dtype}{cache}"


def read_precision(c: Config, dtype: Any, kv_cache_dtype: Any, quantization: Any) -> Precision:
    """Each argument overrides the config, unless it is ``None``."""
    notes, inner = [], c.get("text_config")
    if _is_auto(dtype):
        dtype = c.get("dtype", isinstance(inner, Mapping) and Config(inner, c.name).get("dtype"))
        if not dtype:
            dtype = "bfloat16"
            notes.append("The config names no dtype, so bytes are for 16 bits. Give dtype=.")
    dtype = _one_of("dtype", dtype, _DTYPES)
    cache = _one_of(
        "kv_cache_dtype", dtype if _is_auto(kv_cache_dtype) else kv_cache_dtype, _CACHES
    )

    settings, parts = c.get("quantization_config", {}), _QUANTIZED
    if not isinstance(settings, Mapping):
        raise c.refusal(f"its quantization_config is {short(settings)}, where a dict belongs")
    is_own = isinstance(quantization, str) and quantization == settings.get("quant_method")
    if quantization is not None and not is_own:
        name = _one_of("quantization", quantization, _BITS | {"none": 0})
        bits = _BITS.get(name, 0)
    elif settings:
        name, bits = _stored_bits(Config(settings, c.name))
        parts = _quantized_parts(settings, notes)
    else:
        bits = c.size("quantization_bit", 0, least=0)
        name = f"int{bits}"
    if not bits:
        return Precision(dtype, cache, None, 0, frozenset(), notes)
    return Precision(dtype, cache, name, bits, parts, notes)


def _is_auto(dtype: Any) -> bool:
    return dtype is None or (isinstance(dtype, str) and dtype == "auto")


def _one_of(argument: str, value: Any, choices: Mapping[str, Any]) -> str:
    name = ("" if is_several(value) else str(value)).removeprefix("torch.")
    if (name := _OTHER_NAMES.get(name, name)) not in choices:
        raise UsageError(
            f"{argument}={short(value)} is not of a known size.{did_you_mean(name, choices)} "
            f"Give one of {', '.join(choices)}."
        )
    return name


def _stored_bits(q: Config) -> tuple[str, float]:
    method = str(q.get("quant_method"))
    if method in ("awq", "gptq"):
        bits = q.size("bits", q.get("w_bit"))
        group = q.size("group_size", q.get("q_group_size", 128), least=-1)
        return method, bits + ((16 + bits) / group if group > 0 else 0)
    if method == "bitsandbytes" and q.flag("load_in_4bit"):
        # A float32 scale for every 64 weights, which may itself be quantized in blocks of 256.
        return method, 4 + (8 + 32 / 256 if q.flag("bnb_4bit_use_double_quant") else 32) / 64
    if method in ("bitsandbytes", "fbgemm_fp8"):
        return method, 8
    if method == "compressed-tensors" and len(sizes := _scheme_bits(q)) == 1:
        return method, sizes.pop()
    if (name := str(q.get("quant_algo", method)).lower()) in _BITS:
        return name, _BITS[name]
    raise q.refusal(
        f"its quantization_config ({method}) does not give one known size for all weights",
        f"Give estimate_cost the nearest of quantization={', '.join(map(repr, _BITS))} or 'none'.",
    )


def _scheme_bits(q: Config) -> set[float]:
    groups, sizes = q.get("config_groups"), set()
    for group in groups.values() if isinstance(groups, Mapping) else ():
        if not isinstance(group, Mapping) or not isinstance(group.get("weights"), Mapping):
            return set()
        scheme = Config(group["weights"], q.name)
        bits, size = scheme.size("num_bits"), scheme.size("group_size", 0, least=-1)
        scale = 8 if scheme.get("type") == "float" else 16
        zero = 0 if scheme.flag("symmetric", True) else bits
        sizes.add(bits + ((scale + zero) / size if size > 0 else 0))
    return sizes


def _quantized_parts(settings: Mapping[str, Any], notes: list[str]) -> frozenset[str]:
    lists = [settings[key] for key in _EXCEPTIONS if isinstance(settings.get(key), list)]
    names = [str(name) for names in lists for name in names]
    names = [name for name in names if not _NEVER_QUANTIZED.search(name)]
    if others := [name for name in names if not _ALL_ATTENTION.fullmatch(name)]:
        notes.append(
            f"The config leaves {others[0]!r}{' and others' * (len(others) > 1)} unquantized; "
            "they are counted as quantized, so the bytes are too low."
        )
    return _QUANTIZED - {"attention_projections"} if len(others) < len(names) else _QUANTIZED
