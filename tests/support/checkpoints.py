"""Tiny seeded checkpoints with a real tokenizer, built offline and cached by their recipe.

``checkpoint(name)`` takes a name from ``recipes.py``, or one of these, made from "llama":

llama_draft         A draft model that always proposes token 0.
llama_eagle         An EAGLE head that does.
llama_lora          A rank-8 adapter for ``LoRARequest``.
llama_lora_merged   The base with that adapter added in, as its reference.
llama_w8a8          compressed-tensors: int8 weights, and activations rounded to int8 per token.
llama_gptq          GPTQ: int4 weights in groups, activations untouched.
llama_gptq_plain    The same rounded weights as floats, as its reference.
"""

import copy
import functools
import hashlib
import importlib.metadata
import json
import shutil
from pathlib import Path

from tests.support.cache import cached_folder
from tests.support.recipes import EXTRA_RECIPES, RECIPES, VOCABULARY

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<image>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# Model-written text that only has to yield enough merges.
CORPUS = """
The capital of France is Paris, and the capital of Japan is Tokyo. The quick brown fox jumps over
the lazy dog. Once upon a time there was a small model that answered every question it was asked.
Hello world! A user writes to the assistant, and the system routes each token to a few experts.
Water boils at one hundred degrees, rivers run down to the sea, and mountains rise above the clouds.
def add(first, second): return first + second. What is two plus three? Explain why the sky is blue.
Researchers record activations from every layer, then compare them with an independent reference.
"""
LORA_RANK, LORA_ALPHA = 8, 16
GPTQ_GROUP = 32
_MOST_PARAMETERS = 100_000_000
_RECIPES = RECIPES | EXTRA_RECIPES


def checkpoint(name):
    """The folder of the checkpoint ``name``."""
    if name in _RECIPES:
        return checkpoint_of(name, _RECIPES[name])
    if name not in _DERIVED:
        raise KeyError(f"No tiny checkpoint is named {name!r}, only {[*_RECIPES, *_DERIVED]}.")
    return _cached(name, RECIPES["llama"], _DERIVED[name])


def checkpoint_of(name, recipe):
    """``recipe`` is a model type and its settings."""
    return _cached(name, recipe, functools.partial(_build, *recipe))


def _cached(name, recipe, fill):
    inputs = repr(recipe) + Path(__file__).read_text() + importlib.metadata.version("transformers")
    return cached_folder(f"{name}-{hashlib.sha256(inputs.encode()).hexdigest()[:10]}", fill)


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([CORPUS], trainer)
    assert bpe.get_vocab_size() == VOCABULARY
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token="<|endoftext|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def _randomize(model):
    """Give every block an output about as large as the stream, so that a lost term shows."""
    import torch

    generator = torch.Generator().manual_seed(0)
    config = model.config.get_text_config()
    embedding = model.get_input_embeddings().weight
    tied = embedding is model.get_output_embeddings().weight
    biases = [item for item in model.named_buffers() if "correction_bias" in item[0]]
    for name, tensor in [*model.named_parameters(), *biases]:
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor is embedding:
            # A large tied embedding would make the model repeat its input for ever.
            value = noise * (0.1 if tied else 1.0)
        elif name.endswith("bias"):
            value = 0.1 * noise
        elif tensor.ndim == 1:
            value = 1 + 0.2 * noise
        else:
            is_router = name.endswith(("gate.weight", "router.weight", "wg.weight", "layer.weight"))
            # Spread-out scores keep routing away from ties that rounding could flip.
            gain = 2.0 if is_router or "lm_head" in name or "embed_out" in name else 1.0
            transposed = config.model_type in ("gpt2", "gpt_oss") and not is_router
            fan_in = tensor.shape[-2 if transposed and "self_attn" not in name else -1]
            value = gain * noise / fan_in**0.5
        tensor.data.copy_(value)


def _build(model_type, settings, folder):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    multimodal = "vision_config" in settings
    auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
    with torch.device("meta"):
        size = getattr(transformers, auto).from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters even so")
    with torch.random.fork_rng(devices=[]):
        model = getattr(transformers, auto).from_config(config, dtype=torch.float32)
    _randomize(model)
    model.save_pretrained(folder)
    tokenizer = _tokenizer()
    tokenizer.save_pretrained(folder)
    if model_type == "qwen3_vl":
        _save_qwen_processor(tokenizer, folder)
    if model_type == "llava":
        _nest_vision_tower(folder / "model.safetensors")
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
        transformers.LlavaProcessor(
            images,
            tokenizer,
            patch_size=14,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=CHAT_TEMPLATE,
        ).save_pretrained(folder)


def _save_qwen_processor(tokenizer, folder):
    import transformers

    names = ("image_pad", "video_pad", "vision_start", "vision_end")
    tokenizer.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    sizes = {"patch_size": 16, "size": {"shortest_edge": 1 << 10, "longest_edge": 1 << 14}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    videos = transformers.Qwen3VLVideoProcessor(**sizes)
    transformers.Qwen3VLProcessor(images, tokenizer, videos).save_pretrained(folder)


def _nest_vision_tower(path):
    """Use the names of published LLaVA checkpoints, which are the only ones that vLLM reads."""
    from safetensors.torch import load, save_file

    tensors = load(path.read_bytes()).items()
    renamed = {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in tensors}
    save_file(renamed, path, {"format": "pt"})


def _llama():
    """The tiny Llama's tensors, and the module names of its projections."""
    from safetensors.torch import load_file

    tensors = load_file(checkpoint("llama") / "model.safetensors")
    return tensors, sorted(k.removesuffix(".weight") for k in tensors if k.endswith("proj.weight"))


def _save_llama(folder, tensors, quantization=None):
    from safetensors.torch import save_file

    shutil.copytree(checkpoint("llama"), folder, dirs_exist_ok=True)
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | {"quantization_config": quantization}, indent=2)
        )


def _lora(folder, merged):
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(1)
    tensors, projections = _llama()
    adapter = {}
    for name in projections:
        rows, columns = tensors[f"{name}.weight"].shape
        a = torch.randn(LORA_RANK, columns, generator=generator) / columns**0.5
        b = torch.randn(rows, LORA_RANK, generator=generator) * 0.05
        adapter[f"base_model.model.{name}.lora_A.weight"] = a
        adapter[f"base_model.model.{name}.lora_B.weight"] = b
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"] + LORA_ALPHA / LORA_RANK * b @ a
    if merged:
        _save_llama(folder, tensors)
        return
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
    config |= {"r": LORA_RANK, "lora_alpha": LORA_ALPHA}
    config["target_modules"] = sorted({name.rpartition(".")[2] for name in projections})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _w8a8(folder):
    import torch

    tensors, projections = _llama()
    for name in projections:
        weight = tensors[f"{name}.weight"]
        # Seven bits: without VNNI, sums of 8-bit products saturate in the CPU's kernel.
        scale = weight.abs().amax(1, keepdim=True) / 63
        tensors[f"{name}.weight"] = (weight / scale).round().to(torch.int8)
        tensors[f"{name}.weight_scale"] = scale
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    quantization |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    _save_llama(folder, tensors, quantization | {"config_groups": {"group_0": group}})


def _gptq(folder, plain):
    import torch

    def pack(values):
        """Eight 4-bit values from consecutive rows to one int32, lowest first."""
        shifts = 4 * torch.arange(8).view(1, 8, 1)
        return (values.long().unflatten(0, (-1, 8)) << shifts).sum(1).to(torch.int32)

    tensors, projections = _llama()
    for name in projections:
        groups = tensors.pop(f"{name}.weight").T.unflatten(0, (-1, GPTQ_GROUP))
        scales = (groups.abs().amax(1, keepdim=True) / 7).bfloat16().float()
        levels = (groups / scales).round().clamp(-8, 7)
        if plain:
            tensors[f"{name}.weight"] = (levels * scales).flatten(0, 1).T
            continue
        tensors[f"{name}.qweight"] = pack(levels.flatten(0, 1) + 8)
        tensors[f"{name}.scales"] = scales[:, 0].half()
        # The format stores each zero point, here 8, less one.
        tensors[f"{name}.qzeros"] = pack(torch.full_like(scales[:, 0].T, 7)).T
        tensors[f"{name}.g_idx"] = torch.arange(len(groups)).repeat_interleave(GPTQ_GROUP).int()
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": GPTQ_GROUP}
    _save_llama(folder, tensors, None if plain else quantization | {"sym": True, "desc_act": False})


def _eagle(folder):
    import torch

    tensors = {k.removeprefix("model."): v for k, v in _llama()[0].items()}
    tensors = {k: v for k, v in tensors.items() if k.startswith("layers.0.") and "input_l" not in k}
    _save_llama(folder, tensors | {"fc.weight": torch.zeros(128, 256)})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))


def _draft(folder):
    tensors = _llama()[0]
    _save_llama(folder, tensors | {"lm_head.weight": 0 * tensors["lm_head.weight"]})


_DERIVED = {
    "llama_draft": _draft,
    "llama_eagle": _eagle,
    "llama_lora": functools.partial(_lora, merged=False),
    "llama_lora_merged": functools.partial(_lora, merged=True),
    "llama_w8a8": _w8a8,
    "llama_gptq": functools.partial(_gptq, plain=False),
    "llama_gptq_plain": functools.partial(_gptq, plain=True),
}
