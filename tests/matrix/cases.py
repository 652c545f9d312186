"""The tables of the support matrix: their rows, their columns, and the engine of each cell."""

from dataclasses import dataclass

from tests.support.engines import Engine
from tests.support.fleet import GRANITE, SMOLLM

FAMILIES = {
    "Mixtral": "mixtral",
    "Qwen2-MoE (shared expert)": "qwen2_moe",
    "Qwen3-MoE": "qwen3_moe",
    "OLMoE": "olmoe",
    "Granite-MoE": "granite_moe",
    "DeepSeek-V2": "deepseek_v2",
    "DeepSeek-V3": "deepseek_v3",
    "Hunyuan-MoE": "hunyuan_moe",
    "gpt-oss": "gpt_oss",
    "GLM-4-MoE": "glm4_moe",
    "Gemma 4 MoE": "gemma4_moe",
    "Llama": "llama",
    "Qwen2": "qwen2",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3",
    "Cohere": "cohere",
    "GPT-2": "gpt2",
    "GPT-NeoX": "gpt_neox",
    "LLaVA, given text": "llava",
}
REFERENCES = {"llama_gptq": "llama_gptq_plain"}
"""Where Transformers cannot load a checkpoint, the one that holds the same weights unpacked."""

_RUNNERS = {"0.32 V1": "v1", "0.32 V2": "v2", "0.35": "0.35"}
_BACK_END = {"model_impl": "transformers"}


@dataclass(frozen=True)
class Case:
    engine: Engine
    taps: bool

    def __str__(self):
        return f"{self.engine}{'-taps' * self.taps}"


@dataclass(frozen=True)
class Table:
    title: str
    rows: dict
    """A row's name, and its engine."""
    columns: dict
    """A column's name, and what it changes in the row's engine."""
    taps: bool = False
    """Whether every tap that the model can have is compiled into it first."""

    def case(self, row, column):
        compiled = {"compiled": True} if self.taps else {}
        return Case(self.rows[row].but(**self.columns[column], **compiled), self.taps)

    @property
    def cases(self):
        return [self.case(row, column) for row in self.rows for column in self.columns]


def _some(*models):
    return {name: Engine(model) for name, model in FAMILIES.items() if model in models}


TABLES = [
    Table(
        "Families, in float32",
        _some(*FAMILIES.values()),
        {name: {"runner": runner} for name, runner in _RUNNERS.items()},
    ),
    Table(
        "Families, in half precision",
        _some(*FAMILIES.values()),
        {
            "0.32 V1 bfloat16": {"dtype": "bfloat16"},
            "0.32 V1 float16": {"dtype": "float16"},
            "0.35 bfloat16": {"runner": "0.35", "dtype": "bfloat16"},
        },
    ),
    Table(
        "Two workers, in float32",
        _some("qwen2_moe", "deepseek_v3"),
        {
            f"{name} {kind}": {"runner": _RUNNERS[name], **change}
            for name in ("0.32 V1", "0.35")
            for kind, change in (
                ("TP", {"tp": 2}),
                ("PP", {"pp": 2}),
                ("TP+EP", {"tp": 2, "ep": True}),
            )
        },
    ),
    Table(
        "Compiled engines of every release, in float32",
        {name: engine.but(compiled=True) for name, engine in _some("mixtral", "llama").items()},
        {
            name: {"runner": runner}
            for name, runner in sorted({**_RUNNERS, "0.33": "0.33", "0.34": "0.34"}.items())
        },
    ),
    Table(
        'Forced through the Transformers back end (`model_impl="transformers"`), in float32',
        {
            name: engine.but(options=_BACK_END)
            for name, engine in _some("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3").items()
        },
        {"0.32 V1": {}, "0.35": {"runner": "0.35"}},
    ),
    Table(
        "Quantized",
        {
            "Llama, W8A8 int8 (compressed-tensors), float32": Engine("llama_w8a8"),
            "Llama, GPTQ 4-bit, bfloat16": Engine("llama_gptq", dtype="bfloat16"),
        },
        {"0.32 V1": {}, "0.35": {"runner": "0.35"}},
    ),
    Table(
        "Trained models, on 0.32 V1",
        {engine.model: engine for engine in (GRANITE, SMOLLM, Engine("openai-community/gpt2"))},
        {"float32": {}, "bfloat16": {"dtype": "bfloat16"}},
    ),
    Table(
        "With compiled taps at every site that can have one",
        {
            **_some(*FAMILIES.values()),
            "Mixtral, by the Transformers back end": Engine("mixtral", options=_BACK_END),
            "Llama, W8A8 int8": Engine("llama_w8a8"),
        },
        {"0.32 V1 float32": {}, "0.35 bfloat16": {"runner": "0.35", "dtype": "bfloat16"}},
        taps=True,
    ),
]
